import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_pure_and_holds_every_source_file(tmp_path):
    for name in ("stabilizer", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        prefix + path.relative_to(tmp_path).as_posix()
        for name, prefix in (("stabilizer", ""), ("recipes", "stabilizer/"))
        for path in (tmp_path / name).rglob("*")
        if path.is_file()
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, check=True)
    (wheel,) = (tmp_path / "dist").glob("attention_stabilizer-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if name.startswith("stabilizer/")}
    assert wheel.name.endswith("-py3-none-any.whl")
    assert held == expected


@pytest.mark.parametrize("value", ["0", "1", "off"])
def test_the_switch_for_compiled_kernels_is_ignored(value):
    """Users' job scripts may still set it."""
    script = (
        "import torch, stabilizer\n"
        "layer, x = stabilizer.sigma_reparam(torch.nn.MultiheadAttention(136, 2)), torch.randn(5, 136)\n"
        "with stabilizer.measure(layer) as layers:\n"
        "    layer(x, x, x)[0].sum().backward()\n"
        "torch.optim.SGD(layer.parameters()).step()\n"
        "print(bool(layers[''].entropy.isfinite().all()))"
    )
    environment = os.environ | {"STABILIZER_NATIVE": value}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert run.stdout.strip() == "True" and "STABILIZER_NATIVE" not in run.stderr


def test_importing_loads_no_framework():
    heavy = {
        "lightning",
        "torchmetrics",
        "transformers",
        "tensorboard",
        "matplotlib",
        "PIL",
        "triton",
        "typer",
        "torch._dynamo",
        "torch.distributed.tensor",
    }
    script = f"import sys, stabilizer; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
