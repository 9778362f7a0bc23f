"""Check the project on a GPU in under ten minutes, offline, from a checkout.

    python recipes/gpu_check.py [--out DIR] [--reduced]

The work goes in waves, the most valuable first. A wave's processes run side by side, one to a core, and
timings get a wave to themselves. What overruns its wave is stopped, and the last wave gets the time that is
left. This file imports nothing from the project, which need not be installed.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEADLINE = 570  # seconds
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_WORST_FIRST = ("failed", "out of time", "passed")


@dataclass(frozen=True)
class Step:
    command: str  # "pytest", or the arguments of ``stabilizer``; {out} is the folder of all results
    full: str = ""  # added to it on a GPU
    reduced: str = ""  # and for a trial on a CPU
    environment: dict[str, str] = field(default_factory=dict)
    model: str | None = None  # must be in the Hugging Face cache


STEPS = {
    "tests": Step("pytest -q -m cuda -p no:cacheprovider"),
    "gpt": Step("collapse gpt --size large", reduced="--lr 0.001 --steps 4"),
    "vit": Step("collapse vit --size large", reduced="--lr 0.001 --steps 4"),
    "speed": Step(
        "bench speed --only callback --only measure --only memory --only reparam", reduced="--quick"
    ),
    "triton": Step("bench speed --only measure", reduced="--quick", environment={"STABILIZER_TRITON": "1"}),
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
WAVES = [
    (("tests", "gpt", "vit"), 220),
    (("speed",), 180),
    (("triton",), 40),
    (("detect", "compress"), DEADLINE),
]


@dataclass
class Job:
    step: str
    arguments: list[str]  # of `python -m`
    log: Path
    environment: dict[str, str]
    status: str = "out of time"


def main() -> int:
    deadline = time.monotonic() + DEADLINE
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(time.strftime("logs/gpu-check-%Y%m%d-%H%M%S")))
    parser.add_argument("--reduced", action="store_true", help="a few steps of each, to try it on a CPU")
    parser.add_argument("--only", action="append", choices=STEPS, help="just this step; can be repeated")
    options = parser.parse_args()
    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"{out} already holds files. Pass a new or empty folder to --out.")
    if not options.reduced and not _holds("import torch; assert torch.cuda.is_available()"):
        parser.error("torch finds no CUDA device. To try the steps on a CPU, pass --reduced.")
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, object]] = {}

    def record(name: str, status: str, seconds: float) -> None:
        results[name] = {"status": status, "seconds": round(seconds)}
        summary = {"format": 1, "reduced": options.reduced, "cores": CORES, "steps": results}
        (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{name}: {status} ({round(seconds)} s)", flush=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the jobs are stopped too
    with tempfile.TemporaryDirectory() as folder:
        tree = _lay_out(Path(folder))
        for names, share in WAVES:
            began, jobs = time.monotonic(), []
            for name in (name for name in names if name in (options.only or STEPS)):
                if _is_cached(model := STEPS[name].model):
                    jobs += _jobs(name, tree, out, reduced=options.reduced)
                else:
                    record(name, f"not run: {model} is not in the Hugging Face cache", 0)
            until = min(deadline, began + (DEADLINE if options.only else share))
            for name, status in run_wave(jobs, tree, until=float("inf") if options.reduced else until):
                record(name, status, time.monotonic() - began)
    print(f"Summaries and logs: {out}")
    return int(any(result["status"] in _WORST_FIRST[:2] for result in results.values()))


def run_wave(jobs: list[Job], tree: Path, *, until: float, cores: int = CORES) -> Iterator[tuple[str, str]]:
    """Run the jobs in order, ``cores`` at a time. Yields each step and its status, as its last job ends."""
    waiting, running = list(jobs), dict[subprocess.Popen[bytes], Job]()
    steps = dict.fromkeys(job.step for job in jobs)
    threads = str(max(cores // max(len(jobs), 1), 1))

    def status(step: str) -> str:
        return min((job.status for job in jobs if job.step == step), key=_WORST_FIRST.index)

    try:
        while steps and time.monotonic() < until:
            while waiting and len(running) < cores:
                job = waiting.pop(0)
                running[_start(job, tree, threads)] = job
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                job.status = "failed" if process.returncode else "passed"
                if all(other.step != job.step for other in [*waiting, *running.values()]):
                    del steps[job.step]
                    yield job.step, status(job.step)
    finally:
        for process in running:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    yield from ((step, status(step)) for step in steps)


def _start(job: Job, tree: Path, threads: str) -> "subprocess.Popen[bytes]":
    fixed = {"PYTHONPATH": str(tree), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if inherited := os.environ.get("PYTHONPATH"):
        fixed["PYTHONPATH"] += os.pathsep + inherited
    environment = os.environ | fixed | {"OMP_NUM_THREADS": threads} | job.environment
    job.log.parent.mkdir(exist_ok=True)
    with job.log.open("wb") as log:
        command = [sys.executable, "-m", *job.arguments]
        return subprocess.Popen(command, cwd=tree, env=environment, stdout=log, stderr=log, process_group=0)


def _jobs(name: str, tree: Path, out: Path, *, reduced: bool) -> list[Job]:
    step = STEPS[name]
    words = f"{step.command} {step.reduced if reduced else step.full}".split()
    arguments = [word.replace("{out}", str(out)) for word in words]
    if arguments[0] != "pytest":
        arguments = ["stabilizer.cli", *arguments, "--out", str(out / name)]
        return [Job(name, arguments, out / f"{name}.log", step.environment)]
    # A process for each file, since a failed CUDA assertion spoils every later test in its process.
    files = sorted(path for path in tree.glob("tests/**/test_*.py") if b"mark.cuda" in path.read_bytes())
    logs = [out / name / f"{path.parent.name}-{path.stem}.log" for path in files]
    return [
        Job(name, [*arguments, str(path)], log, step.environment)
        for path, log in zip(files, logs, strict=True)
    ]


def _lay_out(tree: Path) -> Path:
    """The source as it would be installed, with the tests beside it."""
    for source, target in [
        ("stabilizer", "stabilizer"),
        ("recipes", "stabilizer/recipes"),
        ("tests", "tests"),
    ]:
        shutil.copytree(ROOT / source, tree / target)
    shutil.copy(ROOT / "pyproject.toml", tree)
    return tree


def _is_cached(model: str | None) -> bool:
    look = f"import huggingface_hub as hub; assert hub.try_to_load_from_cache({model!r}, 'config.json')"
    return model is None or _holds(look)


def _holds(code: str) -> bool:
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


if __name__ == "__main__":
    sys.exit(main())
