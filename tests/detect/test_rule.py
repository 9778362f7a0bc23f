import math
import random

import pytest

from tests.detect.streams import collapsing, healthy, kinds, play, ramp


def test_a_silent_collapse_gets_one_warning_and_one_alarm():
    warning, alarm = play(collapsing)
    assert (warning.kind, alarm.kind) == ("warning", "collapse")
    assert 1000 < warning.step < alarm.step < 1300


def test_the_message_says_where_how_far_at_what_rate_and_what_to_try():
    def run(step):
        if step < 500:
            return {"entropy": 0.6, "logit": 20}
        return {"entropy": [0.5, [0.02, 0.6, 0.02, 0.04], 0.17, 0.5], "logit": 5000}

    alarm = play(run, lr=0.003)[-1]
    assert alarm.layers == ("blocks.1", "blocks.2")
    for part in (
        "Step 510",
        "blocks.1 (heads 0, 2, 3), blocks.2 (all heads)",
        "from 0.6 to 0.17",
        "from 20 to 5,000",
        "learning rate is 0.003",
        "Go back to step 490 or earlier, and resume with max_lr=0.00038",
    ):
        assert part in alarm.message


def test_sigma_reparam_is_advised_only_for_a_new_model_that_lacks_it():
    assert "start again with limit_updates=True" in play(collapsing)[-1].message
    assert "sigma_reparam" not in play(collapsing, reparametrized=True)[-1].message
    assert "sigma_reparam" not in play(collapsing, range(900, 2000, 10))[-1].message


def test_the_message_stays_short_for_a_deep_model():
    alarm = play(collapsing, range(0, 1500, 50), layers=96)[-1]
    assert len(alarm.layers) == 96
    assert "and 92 more" in alarm.message and len(alarm.message) < 500


@pytest.mark.parametrize(("stretch", "every"), [(1, 1), (1, 50), (1000, 5000), (1000, 50_000)])
def test_the_alarm_comes_at_the_same_point_at_any_length_and_interval(stretch, every):
    events = play(lambda step: collapsing(step / stretch), range(0, 1400 * stretch, every))
    assert kinds(events) == ["warning", "collapse"]
    assert 1100 <= events[-1].step / stretch <= 1200


@pytest.mark.parametrize("missing", ["loss", "lr", "logit", "similarity"])
def test_collapse_is_found_without_one_of_the_readings(missing):
    events = play(collapsing, **{missing: None})
    assert kinds(events) == ["warning", "collapse"]
    assert "None" not in events[-1].message
    assert play(healthy, **{missing: None}) == []


def test_a_monitor_attached_in_mid_run_finds_the_collapse():
    assert kinds(play(collapsing, range(903, 2000, 10))) == ["warning", "collapse"]


QUIET = {
    "initialisation": lambda step: {"entropy": 1.0, "logit": 0.01, "similarity": 0.05},
    "tokens alike from initialisation": lambda step: {"entropy": 1.0, "logit": 0.1, "similarity": 1.0},
    "tokens alike on the first plateau": lambda step: (
        healthy(step) | {"entropy": 0.99, "similarity": 1.0 if 100 <= step < 140 else 0.3}
    ),
    "one layer with constant queries": lambda step: (
        healthy(step) | {"entropy": 0.9, "similarity": [1.0 if step else 0.3, 0.3, 0.3, 0.3]}
    ),
    "a last layer that is switched off": lambda step: (
        healthy(step)
        | {"entropy": [0.5, 0.5, 0.5, 1], "logit": [9, 9, 9, 0.1], "similarity": [0.3] * 3 + [min(step, 1)]}
    ),
    "copy heads": lambda step: {
        "entropy": ramp(step, 0, 100, 1, 0.01),
        "logit": ramp(step, 0, 400, 0.1, 900),
        "loss": ramp(step, 0, 100, 3.5, 0.001),
    },
    "attention sinks": lambda step: healthy(step) | {"entropy": ramp(step, 0, 900, 1, 0.15)},
    "one layer with huge logits": lambda step: (
        healthy(step) | {"logit": [ramp(step, 0, 900, 1, 1e5), 20, 20, 20]}
    ),
    "one layer that is sharp with small logits": lambda step: (
        healthy(step) | ({"entropy": [0.001, 0.5, 0.5, 0.5]} if step > 500 else {})
    ),
    "a sharp pretrained model": lambda step: {
        "entropy": [0.7, 0.6, 0.2, 0.05],
        "logit": [20, 50, 9e3, 1.5e5],
    },
    "a sharp pretrained model whose first batch was short": lambda step: {
        "entropy": [0.6, 0.3, 0.18, 0.16] if step else [0.6, 0.3, 0.2, 0.18],
        "logit": [20, 1.5e4, 5e4, 1e5] if step else [9, 2e3, 1e4, 2e4],
    },
    "one bad batch": lambda step: healthy(step) | ({"loss": 30} if step == 700 else {}),
    "isolated overflows": lambda step: healthy(step) | ({"loss": math.inf} if step % 70 < 20 else {}),
    "a negative loss": lambda step: healthy(step) | {"loss": -1 - step / 100},
    "a head that sees no key": lambda step: healthy(step) | {"logit": [-math.inf, 20, 20, 20]},
    "nothing measured": lambda step: dict.fromkeys(["entropy", "logit", "similarity", "loss", "lr"]),
}


@pytest.mark.parametrize("name", QUIET)
def test_stays_quiet_on(name):
    assert play(QUIET[name]) == []


def test_a_noisy_loss_around_zero_raises_nothing():
    """The mean of ten steps has a deviation of 1, so one step is 3.6 from the next on average."""
    noise = random.Random(0)
    events = play(
        lambda step: healthy(step) | {"loss": noise.gauss(0, 1)}, range(0, 10_000, 10), loss_noise=3.6
    )
    assert events == []


def test_tokens_that_become_alike_and_stay_so_are_uniform():
    def run(step):
        return {"entropy": 0.995, "logit": 10, "similarity": [0.4, 0.4, 1, 1] if step >= 100 else 0.1}

    warning, alarm = play(run)
    assert (warning.kind, warning.step, alarm.kind, alarm.step) == ("warning", 150, "uniform", 200)
    assert alarm.layers == ("blocks.2", "blocks.3")
    assert "from 0.1 to 1" in alarm.message


def test_tokens_that_are_one_by_the_last_layer_are_uniform():
    def run(step):
        merged = {"entropy": [0.3, 0.9, 0.9, 1], "similarity": [0.1, 0.9, 0.95, 1], "loss": 3.3}
        return merged if step >= 30 else {"entropy": 1.0, "logit": 0.1, "loss": 5.5}

    alarm = play(run)[-1]
    assert (alarm.kind, alarm.layers) == ("uniform", ("blocks.3",))


@pytest.mark.parametrize(("logit", "expected"), [(30, ["warning", "uniform"]), (1, [])])
def test_under_dropout_tokens_are_only_nearly_alike(logit, expected):
    def run(step):
        nearly = {"entropy": 0.6, "logit": logit, "similarity": 0.985, "loss": 3.3}
        return nearly if step >= 30 else {"entropy": 1.0, "logit": 0.1, "loss": 5.5}

    assert kinds(play(run)) == expected


@pytest.mark.parametrize("loss", [6.0, None])
def test_uniform_does_not_wait_when_it_undoes_training(loss):
    def run(step):
        return healthy(step) if step < 1500 else {"entropy": 1.0, "similarity": 1.0, "loss": loss}

    assert [(event.kind, event.step) for event in play(run)] == [("warning", 1500), ("uniform", 1510)]


def test_a_diverging_loss_with_healthy_attention_is_called_that():
    events = play(lambda step: healthy(step) | ({"loss": 5.0} if 1000 <= step < 1200 else {}))
    assert kinds(events) == ["warning", "recovered"]
    assert "loss is diverging, but attention looks healthy" in events[0].message


def test_a_loss_that_is_read_only_now_and_then_is_still_followed():
    def run(step):
        return healthy(step) | {"loss": None if step % 100 else 5.0 if step >= 1000 else 2.5}

    assert [(event.kind, event.step) for event in play(run)] == [("warning", 1100)]


def test_one_collapsed_layer_is_an_alarm_once_the_loss_diverges():
    def run(step):
        return healthy(step) | ({"entropy": [0.01, 0.5, 0.5, 0.5], "loss": 5.0} if step >= 1000 else {})

    alarm = play(run)[-1]
    assert (alarm.kind, alarm.layers) == ("collapse", ("blocks.0",))


@pytest.mark.parametrize("statistic", ["entropy", "logit"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_names_the_first_layer_once(statistic, bad):
    def run(step):
        broken = {statistic: [0.5, [0.5, 0.5, bad, 0.5], bad, bad], "loss": math.nan}
        return healthy(step) | (broken if step >= 500 else {})

    (event,) = play(run)
    assert (event.kind, event.step, event.layers[0]) == ("non_finite", 500, "blocks.1")
    assert "first in blocks.1 (head 2), and in 2 later layers" in event.message


def test_non_finite_is_reported_at_the_first_sample_and_after_a_collapse():
    assert kinds(play(healthy, [0], entropy=math.nan)) == ["non_finite"]
    events = play(lambda step: collapsing(step) | ({"entropy": math.nan} if step > 1800 else {}))
    assert kinds(events) == ["warning", "collapse", "non_finite"]


def test_a_loss_that_stays_nan_with_finite_attention_is_a_warning():
    (event,) = play(lambda step: healthy(step) | ({"loss": math.nan} if step >= 500 else {}))
    assert event.kind == "warning" and "NaN" in event.message and "attention looks healthy" in event.message


def test_a_dip_that_passes_is_recovered_and_a_second_one_is_a_new_incident():
    def run(step):
        return collapsing(1400) if 500 <= step < 700 or step >= 1500 else healthy(step)

    assert kinds(play(run)) == ["warning", "collapse", "recovered", "warning", "collapse"]


def test_hovering_at_the_threshold_is_one_incident():
    def run(step):
        hovering = {"entropy": 0.25, "logit": 75 if step % 200 < 50 else 55}
        return healthy(step) | (hovering if step >= 800 else {})

    assert kinds(play(run)) == ["warning"]


@pytest.mark.parametrize(
    ("loss", "logit", "expected"),
    [
        (lambda step: 6 * 0.9992**step, 450, ["warning"]),
        (lambda step: 2.5, 450, ["warning", "collapse"]),
        (lambda step: 2.5, 50, []),
        (lambda step: 0.5, 450, []),
    ],
    ids=["learning fast", "level", "level with smaller logits", "solved"],
)
def test_how_much_saturation_is_tolerated_depends_on_the_loss(loss, logit, expected):
    def run(step):
        sharp = {"entropy": 0.25, "logit": logit} if step >= 1500 else {}
        return healthy(step) | sharp | {"loss": loss(step) if step else 6.0}

    assert kinds(play(run)) == expected


def test_unmeasured_attention_is_not_a_recovery():
    def run(step):
        return collapsing(step) if step < 1500 else dict.fromkeys(["entropy", "logit", "similarity"])

    assert kinds(play(run)) == ["warning", "collapse"]


def test_a_run_that_is_sick_at_the_first_sample_gets_its_alarm_at_the_second():
    warning, alarm = play(collapsing, range(1500, 2000, 10))
    assert (warning.step, alarm.kind, alarm.step) == (1500, "collapse", 1510)
    assert "Go back to an earlier checkpoint" in alarm.message


def test_a_collapse_under_qk_norm_needs_no_large_logits():
    def run(step):
        return healthy(step) | {"entropy": ramp(step, 500, 900, 0.8, 0.01), "logit": min(step / 50 + 1, 12)}

    assert kinds(play(run))[-1] == "collapse"


def test_two_collapsed_layers_of_many_are_named():
    def run(step):
        entropy, logit = [0.5] * 24, [30.0] * 24
        if step >= 1000:
            entropy[3], entropy[17], logit[3], logit[17] = 0.02, 0.05, 900, 400
        return healthy(step) | ({"entropy": entropy, "logit": logit} if step >= 300 else {})

    assert [event.kind for event in play(run, range(0, 1020, 10), layers=24)] == ["warning"]  # still falling
    alarm = play(run, layers=24, loss=2.5)[-1]
    assert (alarm.kind, alarm.step, alarm.layers) == ("collapse", 1010, ("blocks.3", "blocks.17"))


def test_a_late_collapse_is_measured_against_the_recent_loss_and_not_the_first():
    def run(step):
        hurt = {"entropy": [0.1, 0.5, 0.5, 0.5], "loss": 3.4} if step >= 90_000 else {}
        return healthy(step) | {"loss": ramp(step, 0, 3000, 11, 3)} | hurt

    alarm = play(run, range(0, 100_000, 100))[-1]
    assert (alarm.kind, alarm.step, alarm.layers) == ("collapse", 90_200, ("blocks.0",))


def test_a_collapse_is_reported_after_uniform():
    def run(step):
        alike = {"entropy": 1.0, "similarity": 1.0, "loss": 3.3}
        return healthy(step) if step < 500 else alike if step < 1400 else collapsing(step) | {"loss": 3.3}

    assert kinds(play(run)) == ["warning", "uniform", "collapse"]
