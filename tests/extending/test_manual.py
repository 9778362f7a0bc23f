import re
from pathlib import Path

FOLDER = Path(__file__).parent


def test_the_manual_quotes_the_files_that_are_tested_here():
    page = (FOLDER.parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
    files = [
        (FOLDER / f"new_{name}.py").read_text(encoding="utf-8") for name in ("kernel", "signal", "remedy")
    ]
    assert re.findall(r"```python\n(.*?)```", page, re.DOTALL) == files
