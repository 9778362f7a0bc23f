"""Run mypy and import-linter on the source as it is installed, where recipes/ is stabilizer.recipes."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

root = Path(__file__).resolve().parents[1]
tools = Path(sys.executable).parent
with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(root / "stabilizer", Path(folder, "stabilizer"))
    shutil.copytree(root / "recipes", Path(folder, "stabilizer", "recipes"))
    shutil.copy(root / "pyproject.toml", folder)
    commands = (
        [tools / "mypy", "--cache-dir", root / ".mypy_cache", "stabilizer"],
        [tools / "lint-imports", "--no-cache"],
    )
    environment = os.environ | {"PYTHONPATH": folder}
    sys.exit(max(subprocess.run(command, cwd=folder, env=environment).returncode for command in commands))
