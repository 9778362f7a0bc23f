"""Train what is not yet stored, and score the losses, the skipped steps and the causes."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tqdm import tqdm

import stabilizer
from stabilizer.cli.output import write_summary
from stabilizer.errors import InputError
from stabilizer.records import STREAKS

from .scenarios import BAD_BATCHES, BIT_FLIPS, DATA_CHANGES, FAMILIES, LR_JUMPS, Scenario, scenarios
from .training import METHODS, Run, train_run

Row = dict[str, Any]
_CLEAN_SEEDS = 5  # for the count of skipped steps in clean runs
_AFTERMATH = 50  # steps after a fault, in which a spike on good batches is the weights' doing
_JUDGING_CODE = ("bad_steps/*.py", "detect/*.py", "monitor/bad_steps.py")


def run(names: Sequence[str], store: Path, *, jobs: int = 1) -> dict[str, Any]:
    """Train these families in ``jobs`` processes, and return the summary."""
    planned = [one for name in names for one in planned_runs(name)]
    with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        try:
            results = pool.map(partial(result_of, store=store), planned)
            return summarize(
                dict(zip(planned, tqdm(results, total=len(planned), unit="run", disable=None), strict=True))
            )
        finally:
            pool.shutdown(cancel_futures=True)


def planned_runs(name: str) -> Iterator[Run]:
    family = FAMILIES[name]
    seed = family.seeds[0]
    yield from (Run(name, seed + i, "skip", Scenario()) for i in range(_CLEAN_SEEDS))
    lengths = {len(one.steps(family)) for one in scenarios(family) if one.kind in BAD_BATCHES}
    yield from (Run(name, seed, "nothing", Scenario(length=length)) for length in (0, *sorted(lengths)))
    for scenario in scenarios(family):
        methods = ["skip", "nothing"]
        if scenario.kind in BAD_BATCHES:  # What the oracle leaves out makes no difference to it.
            methods += ["clip", "six_sigma", *["oracle"] * (scenario.kind == BAD_BATCHES[0])]
        yield from (Run(name, seed, method, scenario) for method in methods)


def result_of(one: Run, store: Path) -> Row:
    """Read a run's result, after training it if it is not stored. A loss that is not finite is infinite."""
    version = f"-{_version()}" if one.method in ("skip", "nothing") else ""
    fault = "_".join(map(str, one.scenario)).replace(" ", "-")
    path = store / f"fault_{one.family}_{one.seed}_{fault}_{one.method}{version}.json"
    if not path.exists():
        write_summary(path, {"result": train_run(one)})
    try:
        result: Row = json.loads(path.read_bytes())["result"]
        return result | {"loss": math.inf if result["loss"] is None else result["loss"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Delete it to train it again.") from error


def summarize(results: dict[Run, Row]) -> dict[str, Any]:
    """Give each loss as its excess over a reference: 0.01 is 1% higher."""
    rows = [_row(one, results) for one in results]
    clean = [row for row in rows if not row["kind"] and row["method"] == "skip"]

    def spread(method: str, kinds: Iterable[str]) -> Row | None:
        values = [row["excess"] for row in rows if row["method"] == method and row["kind"] in kinds]
        return {"median": median(values), "worst": max(values), "runs": len(values)} if values else None

    groups = {"all": BAD_BATCHES, **{kind: [kind] for kind in BAD_BATCHES}}
    others = (*DATA_CHANGES, *LR_JUMPS, *BIT_FLIPS)
    return {
        "bad_batches": {
            method: {name: spread(method, kinds) for name, kinds in groups.items()} for method in METHODS
        },
        "other_faults": {kind: spread("skip", [kind]) for kind in others},
        "clean": {
            "steps": sum(FAMILIES[row["family"]].steps for row in clean),
            "skipped": sum(row["skipped"] for row in clean),
            "changed_without_a_skip": sum(not row["skipped"] and bool(row["excess"]) for row in clean),
        },
        "causes": {
            method: _cause_counts([r for r in rows if r["method"] == method])
            for method in ("skip", "nothing")
        },
        "runs": rows,
    }


def _row(one: Run, results: dict[Run, Row]) -> Row:
    """The reference is a clean run with as many good batches, or for other faults, doing nothing."""
    result, scenario = results[one], one.scenario
    steps = scenario.steps(FAMILIES[one.family])
    if scenario.kind in (*BAD_BATCHES, *BIT_FLIPS):
        scenario = Scenario(length=len(steps))
    reference = results.get(one._replace(method="nothing", scenario=scenario))
    return {
        "family": one.family,
        "seed": one.seed,
        "method": one.method,
        **one.scenario._asdict(),
        "loss": round(result["loss"], 5),
        "excess": reference and result["loss"] / reference["loss"] - 1,
        "skipped": result["skipped"],
        "spikes": [
            f"{step} {_true_cause(step, one.scenario, steps)} {cause}"
            for step, kind, cause in result["events"]
            if kind in STREAKS
        ],
    }


def _true_cause(step: int, scenario: Scenario, faulty: list[int]) -> str | None:
    """Return that of a spike which begins at this step, or None if no injected fault explains it."""
    if scenario.kind in DATA_CHANGES:
        return "data" if step in faulty[:_AFTERMATH] else None
    if step in faulty:
        return scenario.true_cause
    return "weights" if any(0 < step - earlier <= _AFTERMATH for earlier in faulty) else None


def _cause_counts(rows: list[Row]) -> dict[str, dict[str, int]]:
    """Count the spikes, by their true cause and then by the one that they were given."""
    counts: dict[str, dict[str, int]] = {}
    for _, truth, given in (spike.split() for row in rows for spike in row["spikes"]):
        own = counts.setdefault(truth, {})
        own[given] = own.get(given, 0) + 1
    return counts


@cache
def _version() -> str:
    """Hash the code that judges a step, since a change to it makes the stored results stale."""
    root = Path(stabilizer.__file__).parent
    files = sorted(file for pattern in _JUDGING_CODE for file in root.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
