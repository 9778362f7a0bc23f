"""The ``stabilizer`` command."""

import io
import sys

import typer

from .commands import temperature
from .commands.bench_architectures import architectures
from .commands.bench_compress import compress
from .commands.bench_detect import detect
from .commands.bench_speed import speed
from .commands.collapse import collapse
from .commands.explain import explain
from .commands.inspect import inspect
from .commands.report import report
from .commands.sweep import sweep
from .errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (collapse, sweep, explain, report, inspect):
    app.command()(command)
app.add_typer(temperature.app, name="temperature")

bench = typer.Typer(no_args_is_help=True, help="Measure the library against its peers.")
for benchmark in (detect, speed, compress, architectures):
    bench.command()(benchmark)
app.add_typer(bench, name="bench")


@app.callback()
def about() -> None:
    """Reproduce, diagnose and prevent attention entropy collapse."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a job's output may take only ASCII, and ours has σ
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="stabilizer")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
