"""A new remedy takes one file, new_remedy.py, and one line in a list."""

import pytest

import stabilizer
from stabilizer import remedies
from tests.extending.new_remedy import SlowDown
from tests.integrations.loops import KINDS, LR, STEPS, Run
from tests.models import Tiny

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


@pytest.fixture(autouse=True)
def listed():
    remedies.REMEDIES.append(SlowDown)
    yield
    remedies.REMEDIES.remove(SlowDown)


@pytest.mark.parametrize("loop", KINDS)
def test_it_acts_in_every_kind_of_loop(loop, tmp_path):
    run = loop(Run(tmp_path, {"on_collapse": "slow_down"}))
    assert run.kinds == ["warning", "collapse", "warning"]
    done = run.watcher.events[-1].step + (loop is not Run.trainer)  # the Trainer counts from 1
    assert run.rates == pytest.approx([LR] * done + [LR / 10] * (STEPS - done))


def test_what_it_did_survives_a_resume_under_another_remedy(tmp_path):
    first, again = Run(tmp_path, {"on_collapse": "slow_down"}).plain(), Run(tmp_path, None)
    monitor = stabilizer.AttentionMonitor(again.net, optimizer=again.optimizer)
    monitor.load_state_dict(first.watcher.state_dict())
    with monitor.watch(STEPS + 1):
        again.optimizer.step(lambda: again.net.head.bias.sum().backward())
    assert again.rates == pytest.approx([LR / 10])


def test_what_it_needs_is_asked_for():
    with pytest.raises(ValueError, match=r"slow_down.*Pass optimizer="):
        stabilizer.AttentionMonitor(Tiny(), on_collapse="slow_down")
