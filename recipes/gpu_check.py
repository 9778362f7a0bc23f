"""Check the project on a GPU in under ten minutes, offline, from a checkout.

    python recipes/gpu_check.py [--out DIR] [--reduced]

The work goes in waves, the most valuable first. A wave's processes run side by side, one to a core, and
timings get a wave to themselves. What overruns its wave is stopped, and the last wave gets the time that is
left. This file imports nothing from the project, which need not be installed.
"""

import argparse
import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEADLINE = 570  # seconds
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Status(StrEnum):
    """How a job ended, the worst first. A step has the worst status of its jobs."""

    FAILED = "failed"
    OUT_OF_TIME = "out of time"
    PASSED = "passed"


@dataclass(frozen=True)
class Step:
    """One part of the check, which can be chosen with ``--only``."""

    command: str  # "pytest", or the arguments of ``stabilizer``; {out} is the folder of all results
    full: str = ""  # added to it on a GPU
    reduced: str = ""  # and for a trial on a CPU
    model: str | None = None  # must be in the Hugging Face cache


STEPS = {
    "tests": Step("pytest -v -m cuda -p no:cacheprovider --tb=short"),
    "gpt": Step("collapse gpt --all-remedies", full="--size large", reduced="--steps 4"),
    "vit": Step("collapse vit --all-remedies", full="--size large", reduced="--steps 4"),
    "step": Step("bench speed --only step", reduced="--quick"),
    "speed": Step("bench speed --only measure --only memory --only callback", reduced="--quick"),
    "sweep": Step(
        "sweep --size small --setting standard --seeds 1 --method baseline --method limit_updates",
        full="--lr 0.005 --lr 0.01 --lr 0.04 --lr 0.16",
        reduced="--lr 0.01 --steps 4",
    ),
    # Eight at a time, so that the first seed's rates are all stored even if the second's run out of time.
    "detect": Step(
        f"bench detect --no-rescue --traces {{out}}/traces --jobs {min(CORES, 8)}",
        full="--family gpt-512",
        reduced="--family gpt-512-trial",
    ),
    "compress": Step(
        "bench compress",
        full="--passages 4 --keys 5",
        reduced="--prompt-tokens 128 --passages 1 --keys 1",
        model="HuggingFaceTB/SmolLM2-135M",
    ),
}
WAVES = [  # the steps that run side by side, and the seconds that they get
    (("tests", "gpt", "vit"), 240),
    (("step",), 140),
    (("speed",), 70),
    (("sweep", "detect", "compress"), DEADLINE),
]


@dataclass(frozen=True)
class Job:
    """One process of a step."""

    step: str
    arguments: list[str]  # of `python -m`
    log: Path


def main() -> int:
    """Run the waves, write summary.json after each step, and return the exit status."""
    deadline = time.monotonic() + DEADLINE
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(time.strftime("logs/gpu-check-%Y%m%d-%H%M%S")))
    parser.add_argument("--reduced", action="store_true", help="a few steps of each, to try it on a CPU")
    parser.add_argument("--only", action="append", choices=STEPS, help="just this step; can be repeated")
    options = parser.parse_args()
    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"{out} already holds files. Pass a new or empty folder to --out.")
    if not options.reduced and not _succeeds("import torch; assert torch.cuda.is_available()"):
        parser.error("torch finds no CUDA device. To try the steps on a CPU, pass --reduced.")
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, object]] = {}

    def record(name: str, status: str, began: float) -> None:
        seconds = round(time.monotonic() - began)
        results[name] = {"status": status, "seconds": seconds}
        summary = {"format": 1, "reduced": options.reduced, "cores": CORES, "steps": results}
        (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{name}: {status} ({seconds} s)", flush=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs are stopped too
    with tempfile.TemporaryDirectory() as folder:
        tree = _copy_source(Path(folder))
        for names, allowed in WAVES:
            began, jobs = time.monotonic(), []
            for name in (name for name in names if name in (options.only or STEPS)):
                if _is_cached(model := STEPS[name].model):
                    jobs += _jobs_of_step(name, tree, out, reduced=options.reduced)
                else:
                    record(name, f"not run: {model} is not in the Hugging Face cache", time.monotonic())
            until = min(deadline, began + (DEADLINE if options.only else allowed))
            report = partial(record, began=began)
            asyncio.run(run_wave(jobs, tree, report, until=None if options.reduced else until))
    print(f"Summaries and logs: {out}")
    return int(any(result["status"] in (Status.FAILED, Status.OUT_OF_TIME) for result in results.values()))


async def run_wave(
    jobs: list[Job],
    tree: Path,
    report: Callable[[str, Status], object],
    *,
    until: float | None,
    cores: int = CORES,
) -> None:
    """Run the jobs in order, ``cores`` at a time, and ``report`` each step's status as its last job ends.

    ``until`` is the ``time.monotonic()`` at which running jobs are killed. None sets no limit.
    """
    free_cores = asyncio.Semaphore(cores)
    threads = max(cores // max(len(jobs), 1), 1)

    async def run_in_time(job: Job) -> Status:
        if until is None or time.monotonic() < until:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until), free_cores:
                    return await _run_job(job, tree, threads)
        return Status.OUT_OF_TIME

    async def run_step(step: str) -> None:
        statuses = await asyncio.gather(*(run_in_time(job) for job in jobs if job.step == step))
        report(step, min(statuses, key=list(Status).index))

    await asyncio.gather(*map(run_step, dict.fromkeys(job.step for job in jobs)))


async def _run_job(job: Job, tree: Path, threads: int) -> Status:
    """Run one process to its end. If the task is cancelled, kill it and the processes that it started."""
    python_path = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    environment = {
        **os.environ,
        "PYTHONPATH": python_path,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(threads),
    }
    job.log.parent.mkdir(exist_ok=True)
    with job.log.open("wb") as log:
        command = [sys.executable, "-m", *job.arguments]
        process = await asyncio.create_subprocess_exec(
            *command, cwd=tree, env=environment, stdout=log, stderr=log, process_group=0
        )
    try:
        return Status.FAILED if await process.wait() else Status.PASSED
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):  # it has only just ended
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise


def _jobs_of_step(name: str, tree: Path, out: Path, *, reduced: bool) -> list[Job]:
    """Return the processes that make up a step."""
    step = STEPS[name]
    words = f"{step.command} {step.reduced if reduced else step.full}".split()
    arguments = [word.replace("{out}", str(out)) for word in words]
    if arguments[0] != "pytest":
        arguments = ["stabilizer.cli", *arguments, "--out", str(out / name)]
        return [Job(name, arguments, out / f"{name}.log")]
    # A process for each file, since a failed CUDA assertion spoils every later test in its process.
    files = sorted(path for path in tree.glob("tests/**/test_*.py") if b"mark.cuda" in path.read_bytes())
    logs = [out / name / f"{path.parent.name}-{path.stem}.log" for path in files]
    return [Job(name, [*arguments, str(path)], log) for path, log in zip(files, logs, strict=True)]


def _copy_source(tree: Path) -> Path:
    """Copy the source into ``tree`` as it would be installed, with the tests beside it."""
    for source, target in [
        ("stabilizer", "stabilizer"),
        ("recipes", "stabilizer/recipes"),
        ("tests", "tests"),
    ]:
        shutil.copytree(ROOT / source, tree / target)
    shutil.copy(ROOT / "pyproject.toml", tree)
    return tree


def _is_cached(model: str | None) -> bool:
    """Tell whether a model is in the Hugging Face cache. None stands for a step that needs no model."""
    look = f"import huggingface_hub as hub; assert hub.try_to_load_from_cache({model!r}, 'config.json')"
    return model is None or _succeeds(look)


def _succeeds(code: str) -> bool:
    """Tell whether Python code runs without an error in a new process."""
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


if __name__ == "__main__":
    sys.exit(main())
