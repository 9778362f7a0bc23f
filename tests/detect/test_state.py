import io
import json

import pytest
import torch

from stabilizer.detect import Detector
from tests.detect.streams import collapsing, healthy, kinds, play, ramp, sample


def safe_steps(run, steps):
    detector, safe = Detector(), []
    for step in steps:
        detector.update(sample(step, **run(step)))
        safe += [step] * detector.health.is_safe
    return safe


def test_a_new_detector_is_safe():
    assert Detector().health.is_safe


def test_the_last_safe_step_is_early_in_the_onset():
    assert 990 <= safe_steps(collapsing, range(0, 2000, 10))[-1] <= 1050  # the warning comes near 1,100


def test_a_long_run_that_settles_at_a_low_entropy_is_safe_again():
    def run(step):
        return healthy(step) | {
            "entropy": ramp(step, 0, 5000, 1, 0.25),
            "logit": ramp(step, 0, 5000, 0.1, 50),
        }

    assert set(range(15_000, 100_000, 500)) <= set(safe_steps(run, range(0, 100_000, 500)))


@pytest.mark.parametrize("cut", [0, 10, 1050, 1100, 1110])
def test_a_resumed_detector_says_what_an_unbroken_one_would(cut):
    first, second, file = Detector(), Detector(), io.BytesIO()
    events = play(collapsing, range(0, cut, 10), first)
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    assert second.health.is_safe == first.health.is_safe
    assert events + play(collapsing, range(cut, 2000, 10), second) == play(collapsing)


def resumed(run, steps):
    first, second = Detector(), Detector()
    play(run, steps, first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return second


def test_a_standing_alarm_is_said_again_once_after_a_resume():
    (alarm,) = play(collapsing, range(1500, 2000, 10), resumed(collapsing, range(0, 1500, 10)))
    assert (alarm.kind, alarm.step, len(alarm.layers)) == ("collapse", 1500, 4)
    assert "still standing" in alarm.message


def test_a_standing_alarm_is_not_said_again_if_the_resumed_run_is_well():
    assert kinds(play(healthy, range(1500, 2000, 10), resumed(collapsing, range(0, 1500, 10)))) == [
        "recovered"
    ]


def test_one_state_can_be_rolled_back_to_twice():
    detector = Detector()
    play(collapsing, range(0, 900, 10), detector)
    state = detector.state_dict()
    stored = json.dumps(state)
    for start in (900, 5000):
        detector.load_state_dict(state)
        events = play(
            lambda step, at=start: collapsing(step - at + 900), range(start, start + 600, 10), detector
        )
        assert kinds(events) == ["warning", "collapse"]
    assert json.dumps(state) == stored


def test_the_history_is_bounded():
    def values(steps):
        detector = Detector()
        play(healthy, range(steps), detector)
        return json.dumps(detector.state_dict(), allow_nan=False).count(",")

    assert values(20) == values(2000)


def test_a_state_of_another_format_is_refused_and_changes_nothing():
    detector = Detector()
    play(healthy, range(3), detector)
    state = detector.state_dict()
    with pytest.raises(ValueError, match="format 99"):
        detector.load_state_dict(state | {"format": 99})
    assert detector.state_dict() == state
