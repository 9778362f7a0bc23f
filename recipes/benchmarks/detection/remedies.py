"""Train a run again with each remedy, and with the recommended setting."""

import hashlib
import json
import math
from functools import cache
from pathlib import Path
from typing import Any

import stabilizer
from stabilizer.cli.output import write_summary
from stabilizer.errors import InputError
from stabilizer.records import ALARMS, STREAKS

from ..faults.scenarios import BAD_BATCHES, LR_JUMPS, STARTS, UNDER_FAULTS, Scenario
from ..faults.scenarios import FAMILIES as FAULT_FAMILIES
from ..faults.training import RECOMMENDED, Run, train_run
from .families import FAMILIES
from .scores import REMEDIES, Row

_OPTIONS: dict[str, dict[str, Any]] = {
    "rescue": {"on_collapse": "rescue"},
    "repair": {"on_collapse": "repair"},
    "recommended": RECOMMENDED,
}
_BAD_STEPS = 10  # in a row
_DECIDING_CODE = ("bad_steps", "detect", "remedies", "reparam", "monitor", "update_limit")


def treated(row: Row, store: Path) -> Row:
    """Return a run's final loss and events under each of the ``REMEDIES``. Stored ones are not trained.

    Runs with no label get only the recommended setting, and that is only for each family's first seed.
    """
    family, found = FAMILIES[row["family"]], {}
    if row["label"] != "between":
        found["rescue"] = _result(row, "rescue", store)
        # The two do the same until an alarm, or in a fine-tune until any event.
        kinds = {kind for _, kind in found["rescue"]["events"]}
        is_same = not (kinds if family.held_out else kinds & set(ALARMS))
        found["repair"] = found["rescue"] if is_same else _result(row, "repair", store)
    if row["seed"] == family.seeds[0]:
        found["recommended"] = _result(row, "recommended", store)
    return {
        key: one[part] for name, one in found.items() for key, part in zip(REMEDIES[name], one, strict=True)
    }


def under_faults(name: str, store: Path) -> list[Row]:
    """Return how far above a clean run the recommended setting ends, after each fault in this family."""
    if name not in UNDER_FAULTS:
        return []
    family = FAULT_FAMILIES[name]

    def loss(method: str, scenario: Scenario) -> float:
        path = (
            store
            / f"fault_{name}_{'_'.join(map(str, scenario)).replace(' ', '-')}_{method}-{_version()}.json"
        )
        if not path.exists():
            result = train_run(Run(name, family.seeds[0], method, scenario))
            write_summary(path, {"final_loss": result["loss"], "events": []})
        return float(_read(path)["final_loss"])

    lengths = dict.fromkeys(BAD_BATCHES, _BAD_STEPS) | {
        kind: min(n, family.steps) for kind, (_, n) in LR_JUMPS.items()
    }
    rows = []
    for kind, length in lengths.items():
        clean = loss("nothing", Scenario(length=_BAD_STEPS * (kind in BAD_BATCHES)))  # as many good batches
        for start in STARTS:
            excess = loss("recommended", Scenario(kind, start, int(length))) / clean - 1
            rows.append({"family": name, "fault": kind, "start": start, "excess": round(excess, 4)})
    return rows


def _result(row: Row, remedy: str, store: Path) -> Row:
    name, lr, seed = row["family"], row["lr"], row["seed"]
    path = store / f"{name}_{lr:g}_{seed}.{remedy}-{_version()}.json"
    if not path.exists():
        trained = FAMILIES[name].train(lr, seed, stabilizer.EntropyCallback(**_OPTIONS[remedy]))
        events = [[event.step, event.kind] for event in trained.events if event.kind not in STREAKS]
        write_summary(path, {"final_loss": trained.final_loss, "events": events})
    return _read(path)


def _read(path: Path) -> Row:
    try:
        stored = json.loads(path.read_bytes())
        loss = math.inf if stored["final_loss"] is None else round(stored["final_loss"], 5)
        return {"final_loss": loss, "events": stored["events"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error}). Delete it to train it again.") from error


@cache
def _version() -> str:
    """Hash the code that decides a remedy, since a change to it makes the stored results stale."""
    root = Path(stabilizer.__file__).parent
    files = sorted(file for part in _DECIDING_CODE for file in root.glob(f"{part}/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
