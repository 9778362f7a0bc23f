import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
BUILDS_KERNELS = sys.platform == "linux" and platform.machine() == "x86_64" and bool(shutil.which("gcc"))
ASK = "from stabilizer import native; print(native.__file__, native.library() is not None)"


def ask(folder, **variables):
    environment = os.environ | {"STABILIZER_NATIVE": ""} | variables
    return subprocess.run(
        [sys.executable, "-c", ASK], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("compiler", [True, False])
def test_the_wheel_holds_every_source_file_and_the_kernels_if_they_build(tmp_path, compiler):
    for name in ("stabilizer", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        prefix + path.relative_to(tmp_path).as_posix()
        for name, prefix in (("stabilizer", ""), ("recipes", "stabilizer/"))
        for path in (tmp_path / name).rglob("*")
        if path.is_file()
    }
    environment = os.environ | ({} if compiler else {"CC": "no-such-compiler"})
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, env=environment, check=True)
    (wheel,) = (tmp_path / "dist").glob("attention_stabilizer-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
        held = {name for name in archive.namelist() if name.startswith("stabilizer/")}
    assert {name for name in held if not name.endswith(".so")} == expected
    runs = compiler and BUILDS_KERNELS and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert ask(site).stdout.strip() == f"{site / 'stabilizer/native/__init__.py'} {runs}"


def test_the_kernels_can_be_switched_off():
    assert ask(ROOT, STABILIZER_NATIVE="0").stdout.split()[-1] == "False"
    assert "STABILIZER_NATIVE is 'off'. Set it to 0" in ask(ROOT, STABILIZER_NATIVE="off").stderr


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
    }
    script = f"import sys, stabilizer; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
