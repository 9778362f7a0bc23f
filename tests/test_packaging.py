import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file(tmp_path):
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
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    (wheel,) = (tmp_path / "dist").glob("attention_stabilizer-*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("stabilizer/")} == expected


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
