"""Harm that attention does not show."""

import random
from functools import partial
from statistics import fmean

import pytest

from stabilizer.detect import Detector
from stabilizer.records import loss_noise
from tests.detect.streams import collapsing, healthy, kinds, play, ramp


def raised(step, *, updates):
    late = {"loss": 3.2, "update_ratio": updates} if step >= 1000 else {"update_ratio": 0.002}
    return healthy(step) | late


def test_a_loss_that_rises_with_the_updates_is_an_alarm_that_names_the_blocks():
    alarm = play(lambda step: raised(step, updates=[0.01, 0.01, 0.03, 0.02]))[-1]
    assert (alarm.kind, alarm.step, alarm.layers) == ("diverged", 1020, ("blocks.2", "blocks.3"))
    assert "update ratio there went from 0.002 to 0.025" in alarm.message


def test_harder_data_raises_the_loss_and_no_alarm():
    assert "diverged" not in kinds(play(lambda step: raised(step, updates=0.002)))


def test_a_higher_rate_that_does_no_harm_is_quiet():
    assert play(lambda step: healthy(step) | {"update_ratio": 0.02 if step >= 1000 else 0.002}) == []


@pytest.mark.parametrize(("peak", "alarm"), [(0.003, False), (0.03, True)])
def test_harder_data_at_a_warm_restart_is_an_alarm_only_above_the_old_peak(peak, alarm):
    def run(step):
        lr = ramp(step, 200, 1000, 0.003, 0.0001) if step < 1000 else peak
        return raised(step, updates=None) | {"lr": lr, "update_ratio": 2 * lr}

    assert ("diverged" in kinds(play(run))) == alarm


def fine_tuning(level, *, seed, spread, every=10):
    """A pretrained model's samples, from the noisy loss of each step."""
    noise = random.Random(seed)
    losses = [level(step) * noise.lognormvariate(0, spread) for step in range(600)]

    def run(step):
        return {
            "entropy": 0.45,
            "loss": fmean(losses[max(step - every + 1, 0) : step + 1]),
            "loss_noise": loss_noise(losses[max(step - every, 0) : step + 1]),
            "update_ratio": 0.001 * min(step + 1, 50) / 50,
        }

    return play(run, range(0, 600, every))


def test_fine_tuning_that_makes_the_model_worse_is_an_alarm():
    alarm = fine_tuning(lambda step: ramp(step, 0, 10, 3, 5), seed=0, spread=0.05)[-1]
    assert alarm.kind == "diverged" and alarm.step <= 40
    assert "sigma_reparam" not in alarm.message


def test_a_blow_up_in_the_first_steps_does_not_pass_for_noise():
    def level(step):
        return 2 if step == 0 else 20 - 12 * (step % 2) if step < 10 else ramp(step, 10, 60, 10, 3)

    assert "diverged" in kinds(fine_tuning(level, seed=0, spread=0.05))


def test_a_blow_up_that_subsides_far_above_the_start_is_an_alarm_and_no_recovery():
    losses = {0: 4.3, 10: 37.5, 20: 25.1, 30: 12.1, 40: 8.9, 50: 7.7, 60: 7.2, 70: 6.3}
    noises = {0: None, 10: 6.5, 20: 5.4}

    def run(step):
        return {
            "entropy": 0.45,
            "loss": losses[step],
            "loss_noise": noises.get(step, 0.8),
            "update_ratio": 0.01,
        }

    assert kinds(play(run, list(losses))) == ["warning", "diverged"]


@pytest.mark.parametrize("every", [1, 10, 50])
@pytest.mark.parametrize("spread", [0.05, 0.2, 0.5])
def test_noisy_fine_tuning_raises_no_alarm(spread, every):
    def level(step):
        return ramp(step, 0, 600, 3, 2.7)

    runs = [fine_tuning(level, seed=seed, spread=spread, every=every) for seed in range(10)]
    assert not any("diverged" in kinds(events) for events in runs)


@pytest.mark.parametrize(("final_loss", "expected"), [(3.3, ["warning", "diverged"]), (1.0, [])])
def test_weights_that_grow_are_an_alarm_only_if_the_loss_is_stuck(final_loss, expected):
    def run(step):
        loss = ramp(step, 0, 30, 5.5, 3.3) * ramp(step, 30, 300, 1, final_loss / 3.3)
        size = 0.02 + step * 0.001
        return healthy(step) | {
            "loss": loss,
            "weight_rms": [size, size, 2 * size, size],
            "update_ratio": 0.02,
        }

    events = play(run)
    assert kinds(events) == expected
    assert all("weights keep growing" in event.message for event in events)


@pytest.mark.parametrize(("decays", "expected"), [(False, ["warning", "diverged"]), (True, [])])
def test_updates_that_vanish_on_a_plateau_are_a_stall_unless_the_rate_fell(decays, expected):
    def run(step):
        share = 0.01 if step >= 500 else 1
        stuck = {"loss": ramp(step, 0, 30, 5.5, 3.3), "update_ratio": 0.02 * share, "weight_rms": 0.1}
        return healthy(step) | stuck | {"logit": 5.0, "lr": 0.01 * (share if decays else 1)}

    events = play(run, range(0, 600, 10))
    assert kinds(events) == expected
    assert all("stalled" in event.message for event in events)


def stalling(step):
    """On its first plateau from step 20, and off it again after step 1,000."""
    loss = ramp(step, 0, 20, 5, 3.1) * ramp(step, 1000, 1100, 1, 0.7)
    return {"entropy": 0.98, "loss": loss, "update_ratio": ramp(step, 0, 60, 0.2, 0.0002), "weight_rms": 0.1}


def test_a_stall_stands_until_the_loss_falls_and_its_remedy_is_a_new_start():
    events = play(stalling)
    assert kinds(events) == ["warning", "diverged", "recovered"] and events[-1].step > 1000
    assert "Start again with max_lr=0.00013." in events[1].message


def test_a_run_that_resumes_stalled_says_so_again():
    before, after = Detector(), Detector()
    play(stalling, range(0, 500, 10), before)
    after.load_state_dict(before.state_dict())
    (again,) = play(stalling, range(500, 900, 10), after)
    assert (again.step, again.kind) == (500, "diverged") and "Start again" in again.message


def test_no_state_on_the_way_into_a_stall_is_safe_to_go_back_to():
    detector = Detector()
    play(stalling, [0], detector)
    for step in range(10, 100, 10):
        play(stalling, [step], detector)
        assert not detector.health.is_safe


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ["warning", "diverged"]),
        ({"update_ratio": 0.001}, []),  # a long run's logits creep up
        ({"logit": 15.0}, []),
    ],
)
def test_logits_that_grow_while_a_new_model_learns_nothing(changes, expected):
    def run(step):
        growing = {"entropy": ramp(step, 0, 200, 1, 0.7), "logit": ramp(step, 30, 200, 1, 40)}
        return growing | {"loss": ramp(step, 0, 30, 5.5, 3.3), "update_ratio": 0.02}

    events = play(run, range(0, 400, 10), **changes)
    assert kinds(events) == expected and all("logits keep growing" in event.message for event in events)


def outlived(step, *, updates):
    """Attention saturates early, and the loss falls on to half. At step 6,000 it rises again."""
    if step < 1000:
        return healthy(step) | {"update_ratio": 0.002}
    loss = ramp(step, 1400, 4000, 2.5, 1.25) if step < 6000 else 2.0
    return collapsing(step) | {"loss": loss, "update_ratio": 0.002 if step < 6000 else updates}


@pytest.mark.parametrize(("updates", "later"), [(0.02, [(6020, "collapse")]), (0.002, [])])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_an_alarm_that_the_run_has_outlived_does_not_hide_a_later_failure(updates, later, is_resumed):
    run, detector = partial(outlived, updates=updates), Detector()
    assert kinds(play(run, range(0, 2000, 10), detector)) == ["warning", "collapse"]
    if is_resumed:  # from a state that does not have the loss at the alarm
        state = detector.state_dict()
        del state["incident"]["loss"]
        detector.load_state_dict(state)
    events = [event for event in play(run, range(2000, 8000, 10), detector) if event.step > 2000]
    assert [(event.step, event.kind) for event in events] == later
    assert all("5990" in event.message for event in events)  # the step to go back to
