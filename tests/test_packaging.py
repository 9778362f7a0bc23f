import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).parents[1]
DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf", "sklearn": "scikit-learn"}  # where the names differ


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


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_every_third_party_import_is_declared():
    """As a dependency, or in an extra for users. It is not enough that another dependency brings it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = {re.match(r"[\w-]+", line)[0] for line in chain(project["dependencies"], *extras)}
    undeclared = {
        f"{package} in {path.relative_to(ROOT)}"
        for path in chain((ROOT / "stabilizer").rglob("*.py"), (ROOT / "recipes").rglob("*.py"))
        for package in imported_packages(path)
        if package not in {*sys.stdlib_module_names, "stabilizer"}
        and DISTRIBUTIONS.get(package, package.replace("_", "-")) not in declared
    }
    assert not undeclared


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
    for_the_command = {"matplotlib", "jinja2", "rich", "typer", "stabilizer.cli", "stabilizer.recipes"}
    script = (
        f"import sys, stabilizer; print(sorted({heavy} & set(sys.modules)))\n"
        f"stabilizer.diagnose; print(sorted({for_the_command} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "[]"]
