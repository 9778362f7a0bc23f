"""Run the command line in this process."""

import json

import pytest

from stabilizer.cli.app import app
from stabilizer.errors import InputError


def run(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        run(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def summary_in(folder):
    return json.loads((folder / "summary.json").read_bytes())
