import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stabilizer.recipes import gpu_check
from tests.cli.command import run, summary_in

ROOT = Path(__file__).parents[2]


def make(arguments, **environment):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_it_runs_every_step_from_a_copy_and_says_what_it_could_not_run(tmp_path):
    out = tmp_path / "out"
    done = make(f"--reduced --out {out}", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert done.returncode == 0, done.stdout + done.stderr
    steps = summary_in(out)["steps"]
    assert steps.pop("compress")["status"].startswith("not run")
    assert {name: step["status"] for name, step in steps.items()} == dict.fromkeys(steps, "passed")
    assert {*steps, "compress"} == set(gpu_check.STEPS) and summary_in(out / "step")["parts"]["step"]
    assert len(summary_in(out / "gpt")["runs"]) == len(summary_in(out / "vit")["runs"]) == 7


def test_without_a_gpu_it_stops_at_once(tmp_path):
    done = make(f"--out {tmp_path / 'out'}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode and "--reduced" in done.stderr and not (tmp_path / "out").exists()


def jobs_in(folder, **programs):
    """Step a_1 and step a_2 are two jobs of step a."""
    for name, program in programs.items():
        (folder / f"{name}.py").write_text(f"import os, time\n{program}")
    return [gpu_check.Job(name[0], [name], folder / f"{name}.log") for name in programs]


def run_wave(jobs, folder, *, seconds, cores):
    found, until = {}, time.monotonic() + seconds
    asyncio.run(gpu_check.run_wave(jobs, folder, found.__setitem__, until=until, cores=cores))
    return found


def test_a_waves_jobs_run_side_by_side(tmp_path):
    """Each of the two ends only once the other has begun."""
    meet = "open({!r}, 'w')\nwhile not os.path.exists({!r}): time.sleep(0.01)".format
    jobs = jobs_in(tmp_path, a=meet("x", "y"), b=meet("y", "x"), c_1="", c_2="exit(1)", c_3="")
    found = run_wave(jobs, tmp_path, seconds=100, cores=2)
    assert found == {"a": "passed", "b": "passed", "c": "failed"}


def test_what_overruns_is_stopped_and_what_waits_is_not_begun(tmp_path):
    jobs = jobs_in(tmp_path, a="time.sleep(999)", b="")
    found = run_wave(jobs, tmp_path, seconds=0.5, cores=1)
    assert found == {"a": "out of time", "b": "out of time"} and not (tmp_path / "b.log").exists()
    assert not [
        child
        for child in pytest.importorskip("psutil").Process().children()
        if child.cmdline()[-2:] == ["-m", "a"]
    ]


def test_every_step_has_a_wave_and_the_last_wave_has_time():
    assert [name for names, _ in gpu_check.WAVES for name in names] == list(gpu_check.STEPS)
    assert sum(share for _, share in gpu_check.WAVES[:-1]) + 120 <= gpu_check.DEADLINE < 600


@pytest.mark.cuda
@pytest.mark.parametrize("model", ["gpt", "vit"])
def test_the_recipes_take_the_gpu_in_bf16(model, tmp_path):
    run("collapse", model, "--steps", 20, "--out", tmp_path)
    summary = summary_in(tmp_path)
    assert summary["hardware"]["precision"] == "bf16-mixed"
    assert all(0 < result["normalized_entropy"] <= 1 for result in summary["runs"].values())
