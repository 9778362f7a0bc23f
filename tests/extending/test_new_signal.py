"""A new signal takes one file, new_signal.py, and one line in a list."""

from unittest import mock

import pytest

from stabilizer import signals
from tests.extending.new_signal import NormGain
from tests.integrations.faults import Loop


@pytest.fixture(autouse=True)
def listed():
    signals.SIGNALS.append(NormGain)
    yield
    signals.SIGNALS.remove(NormGain)


def test_it_is_measured_and_logged_beside_the_others():
    logged = {}
    loop = Loop(writer=lambda values, step: logged.update(values)).train(11)
    gains = {
        f"norm_gain/blocks.{i}.norm": block.norm.weight.mean().item()
        for i, block in enumerate(loop.net.blocks)
    }
    assert {tag: value for tag, value in logged.items() if "norm_gain" in tag} == pytest.approx(gains)
    assert all(abs(gain - 1) > 1e-3 for gain in gains.values()) and "update_ratio/blocks.0" in logged


@pytest.mark.parametrize("method", ["before_step", "watch", "sums", "values"])
def test_its_failure_costs_no_other_number(method):
    with mock.patch.object(NormGain, method, side_effect=KeyError), pytest.warns(match="measure norm_gain"):
        sample = Loop().train(1).monitor.latest
    assert len(sample.layers) == 2 and "update_ratio" in sample.signals
