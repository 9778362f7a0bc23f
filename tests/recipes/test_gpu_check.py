import os
import subprocess
import sys
from pathlib import Path

import pytest

from stabilizer.recipes import gpu_check
from tests.recipes.command import run, summary_in

ROOT = Path(__file__).parents[2]


def make(arguments, **environment):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_it_runs_steps_from_a_copy_and_says_what_it_could_not_run(tmp_path):
    out = tmp_path / "out"
    done = make(f"--reduced --only triton --only compress --out {out}", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert done.returncode == 0, done.stdout + done.stderr
    steps = summary_in(out)["steps"]
    assert steps["triton"]["status"] == "passed" and summary_in(out / "triton")["parts"]["measure"]
    assert steps["compress"]["status"].startswith("not run")


def test_without_a_gpu_it_stops_at_once(tmp_path):
    done = make(f"--out {tmp_path / 'out'}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode and "--reduced" in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("limit", "status"), [(60, "failed"), (0.01, "out of time"), (-1, "out of time")])
def test_a_step_that_fails_or_overruns_is_reported(tmp_path, limit, status):
    step = gpu_check.Step("nonsense", "", 60)
    assert gpu_check._run(step, tmp_path, tmp_path / "step", reduced=False, limit=limit) == status


@pytest.mark.cuda
@pytest.mark.parametrize("model", ["gpt", "vit"])
def test_the_recipes_take_the_gpu_in_bf16(model, tmp_path):
    run("collapse", model, "--steps", 20, "--out", tmp_path)
    summary = summary_in(tmp_path)
    assert summary["hardware"]["precision"] == "bf16-mixed"
    assert all(0 < result["normalized_entropy"] <= 1 for result in summary["runs"].values())
