"""The ``stabilizer`` command: ``report``, ``inspect``, and whatever the recipes add."""

import io
import sys

import typer

from ..errors import InputError
from ..recipes.commands import add_commands
from .inspect import inspect
from .report import report

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
add_commands(app)
app.command()(report)
app.command()(inspect)


@app.callback()
def about() -> None:
    """Reproduce, diagnose and prevent attention entropy collapse."""


def main() -> None:
    """Run the command line. Bad input is reported in one line, with exit status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a job's output may take only ASCII, and ours has σ
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="stabilizer")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
