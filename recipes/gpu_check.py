"""Run the CUDA tests, both large recipes and the benchmarks in under ten minutes, offline, from a checkout.

    python recipes/gpu_check.py [--out DIR] [--reduced]

It imports nothing from the project, which need not be installed.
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
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEADLINE = 570  # seconds


@dataclass(frozen=True)
class Step:
    command: str  # "pytest", or the arguments of ``stabilizer``
    reduced: str  # added to it for a trial on a CPU
    limit: int  # seconds
    environment: dict[str, str] = field(default_factory=dict)
    model: str | None = None  # must be in the Hugging Face cache


STEPS = {
    "tests": Step("pytest -q -m cuda", "", 150),
    "gpt": Step("collapse gpt --size large", "--lr 0.001 --steps 4", 180),
    "vit": Step("collapse vit --size large", "--lr 0.001 --steps 4", 150),
    "triton": Step("bench speed --only measure", "--quick", 60, {"STABILIZER_TRITON": "1"}),
    "speed": Step("bench speed", "--quick", 240),
    "detect": Step("bench detect --traces traces --family gpt-deep", "--no-rescue", 120),
    "compress": Step(
        "bench compress --passages 4 --keys 5",
        "--prompt-tokens 256 --passages 1 --keys 1",
        120,
        model="HuggingFaceTB/SmolLM2-135M",
    ),
}


def main() -> int:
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
    with tempfile.TemporaryDirectory() as folder:
        tree = _lay_out(Path(folder))
        steps = {name: step for name, step in STEPS.items() if name in (options.only or STEPS)}
        deadline = time.monotonic() + DEADLINE
        for name, step in steps.items():
            began = time.monotonic()
            limit = None if options.reduced else min(step.limit, deadline - began)
            status = _run(step, tree, out / name, reduced=options.reduced, limit=limit)
            results[name] = {"status": status, "seconds": round(time.monotonic() - began)}
            summary = {"format": 1, "reduced": options.reduced, "steps": results}
            (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
            print(f"{name}: {status} ({results[name]['seconds']} s)", flush=True)
    print(f"Summaries and logs: {out}")
    return int(any(result["status"] in ("failed", "out of time") for result in results.values()))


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


def _holds(code: str) -> bool:
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def _run(step: Step, tree: Path, out: Path, *, reduced: bool, limit: float | None) -> str:
    cached = (
        f"import huggingface_hub as hub; assert hub.try_to_load_from_cache({step.model!r}, 'config.json')"
    )
    if step.model and not _holds(cached):
        return f"not run: {step.model} is not in the Hugging Face cache"
    if limit is not None and limit <= 0:
        return "out of time"
    arguments = step.command.split() + step.reduced.split() * reduced
    if arguments[0] == "pytest":  # only these files, since collecting the others takes a while
        arguments += [
            str(path) for path in tree.glob("tests/**/test_*.py") if b"mark.cuda" in path.read_bytes()
        ]
    else:
        arguments = ["stabilizer.recipes.cli", *arguments, "--out", str(out)]
    environment = os.environ | {"PYTHONPATH": str(tree), "HF_HUB_OFFLINE": "1"} | step.environment
    with out.with_suffix(".log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=tree,
            env=environment,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


if __name__ == "__main__":
    sys.exit(main())
