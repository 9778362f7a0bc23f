"""The ``stabilizer`` command."""

import sys

import typer

from .commands.collapse import collapse
from .errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(collapse)


@app.callback()
def about() -> None:
    """Reproduce, diagnose and prevent attention entropy collapse."""


def main() -> None:
    try:
        app(prog_name="stabilizer")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
