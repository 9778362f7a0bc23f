"""A rescue or a repair skips what is not finite, and never cuts the learning rate for the data's fault."""

import math

import pytest

from tests.bad_steps.runs import Run, assert_same, streak

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
REMEDIES = pytest.mark.parametrize("remedy", ["rescue", "repair"])


@REMEDIES
@pytest.mark.parametrize("replays", [False, True])
def test_batches_that_are_not_finite_cost_only_their_own_steps(remedy, replays):
    faults = {20: "inf", 23: "inf", 31: "nan"} | streak(40, 79, "nan")
    run = Run(faults, {"on_collapse": remedy}).plain(91, replays=replays)
    assert_same(run, Run(faults, omit=faults).plain(91))
    assert {kind for _, kind, _ in run.events} == {"skipped"} and run.monitor.healthy


@REMEDIES
def test_an_alarm_after_bad_data_leaves_the_learning_rate(remedy):
    run = Run(streak(100, 125, "random"), {"on_collapse": remedy}).plain(171)
    alarm = next(event for event in run.monitor.events if event.kind == "diverged")
    assert alarm.cause == "data" and "max_lr" not in alarm.message
    assert ("rescued" in [kind for _, kind, _ in run.events]) == (remedy == "rescue")
    assert run.monitor.latest.lr == 0.01 and run.held_out_loss < 1.1


@REMEDIES
@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.slow
def test_so_does_a_long_streak_of_nan_which_is_reported_while_it_lasts(remedy, replays):
    run = Run(streak(40, 149, "nan"), {"on_collapse": remedy}).plain(101, replays=replays, close=False)
    assert "the run is learning nothing" in run.monitor.events[0].message and not run.monitor.healthy
    assert ("non_finite" in [kind for _, kind, _ in run.events]) == (not replays)
    assert run.plain(201).monitor.latest.lr == 0.01 and run.held_out_loss < 1.1


@pytest.mark.parametrize("replays", [False, True])
def test_finite_weights_that_give_nan_on_every_batch_are_rescued(replays):
    def ruin(run):
        if run.step == 44:
            run.net.embed.weight.data.fill_(3e38)

    run = Run((), {"on_collapse": "rescue"}).plain(141, replays=replays, spoil=ruin)
    (alarm,) = (event for event in run.monitor.events if event.kind == "non_finite")
    assert (alarm.cause, alarm.step <= 50) == (("weights", True) if replays else (None, False))
    assert math.isfinite(run.held_out_loss) and run.held_out_loss < 2


def test_damaged_weights_are_not_frozen_by_skipping():
    run = Run((), {"skip_bad_steps": True}).plain(131, spoil=ruin_at(62))
    assert run.events[0] == (63, "skipped", "weights")
    assert run.monitor.latest.skipped_steps == 8 and run.held_out_loss < 1.5


@pytest.mark.parametrize("action", ["warn", "stop"])
@pytest.mark.slow
def test_nor_does_the_advice_blame_it(action):
    said = " ".join(
        e.message for e in Run(streak(100, 125, "random"), {"on_collapse": action}).plain(131).monitor.events
    )
    assert "resume with skip_bad_steps=True" in said and "max_lr" not in said and "lower rate" not in said


def ruin_at(step):
    return lambda run: run.step == step and run.net.head.weight.data.neg_()


@pytest.mark.parametrize("replays", [False, True])
def test_skipping_does_not_hide_damaged_weights_from_a_checkpoint(replays):
    run = Run((), {"skip_bad_steps": True}).plain(62, replays=replays, close=False)
    assert run.monitor.healthy
    for steps in range(64, 75):
        assert not run.plain(steps, spoil=ruin_at(62), close=False).monitor.healthy


def test_nor_from_the_check_at_the_end_of_the_run():
    run = Run((), {"skip_bad_steps": True, "on_collapse": "rescue"}).plain(97, spoil=ruin_at(92))
    assert run.events == [(93, "skipped", "weights"), (96, "diverged", "weights"), (96, "rescued", None)]
    assert run.held_out_loss < 1.1
