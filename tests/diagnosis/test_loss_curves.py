"""Logs of runs that had no monitor: spikes and divergence from the loss, in each format."""

import json
import math
import random

import pytest
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from tests.cli.command import run as command
from tests.diagnosis.logs import log

STEPS = range(10, 5001, 10)


def curve(extra=lambda step: 0.0, noise=0.01, seed=0):
    draw = random.Random(seed)
    return {step: 2 + 6 * math.exp(-step / 200) + draw.gauss(0, noise) + extra(step) for step in STEPS}


def as_csv(folder, loss, norm=None):
    rows = [f"{step},{value},{norm(step) if norm else ''}" for step, value in loss.items()]
    (folder / "metrics.csv").write_text("\n".join(["step,train_loss,grad_norm", *rows]) + "\n")


def as_events(folder, loss, norm):
    with SummaryWriter(folder) as writer:
        for step, value in loss.items():
            writer.add_scalar("train/loss", value, step)
            writer.add_scalar("train/grad_norm", norm(step), step)
            writer.add_scalar("grad_norm/encoder", 1.0, step)


def as_trainer_state(folder, loss, norm):
    history = [
        {"step": step, "loss": x, "grad_norm": norm(step), "learning_rate": 8e-4} for step, x in loss.items()
    ]
    (folder / "trainer_state.json").write_text(
        json.dumps({"log_history": [*history, {"step": 5000, "train_loss": 2.3}]})
    )


def only(folder):
    (verdict,) = stabilizer.diagnose(folder)
    return verdict


@pytest.mark.parametrize("write", [as_csv, as_events, as_trainer_state])
def test_a_spike_and_a_slow_divergence(write, tmp_path):
    loss = curve(lambda step: 0.8 * (step in (1500, 1510)) + max(step - 4000, 0) / 3000)
    write(tmp_path, loss, lambda step: 9.0 if step == 1500 else 0.5 + max(step - 3500, 0) / 500)
    verdict = only(tmp_path)
    assert (verdict.status, verdict.alarm) == ("diverged", True) and 4000 < verdict.incident.step < 4300
    assert "Attention was not measured" in verdict.headline and verdict.last_loss == pytest.approx(loss[5000])
    assert [(event.step, event.kind, event.cause) for event in verdict.spikes] == [(1500, "spike", None)]
    assert "the gradient norm rose from 0.5 to 9" in verdict.spikes[0].message
    assert "gradient norm grew" in verdict.likely_cause
    assert ("0.0001" in verdict.next_step) == (write is as_trainer_state)


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("points", [8, 40, 500])
def test_noise_is_no_divergence(noise, points, tmp_path):
    for seed in range(10):
        as_csv(tmp_path, dict(list(curve(noise=noise, seed=seed).items())[-points:]))
        assert only(tmp_path).status == "not measured"


def test_a_spike_that_has_passed_is_none_either(tmp_path):
    as_csv(tmp_path, curve(lambda step: 3.0 * (3000 <= step < 3300)))
    verdict = only(tmp_path)
    assert (verdict.status, [event.step for event in verdict.events]) == ("not measured", [3000])


def test_a_blow_up_in_the_last_points(tmp_path):
    as_csv(tmp_path, curve(lambda step: 3.0 * (step > 4960)))
    assert (only(tmp_path).status, only(tmp_path).incident.step) == ("diverged", 4970)


def test_the_trainers_loss_of_zero_with_a_nan_gradient(tmp_path):
    as_trainer_state(
        tmp_path, {s: x * (s < 3000) for s, x in curve().items()}, lambda s: 1.0 if s < 3000 else math.nan
    )
    assert (only(tmp_path).status, only(tmp_path).incident.step) == ("non_finite", 3000)


def test_such_zeros_in_the_middle_are_no_best_loss(tmp_path):
    gap = range(1000, 1100)
    as_trainer_state(
        tmp_path, {s: x * (s not in gap) for s, x in curve().items()}, lambda s: math.nan if s in gap else 1.0
    )
    verdict = only(tmp_path)
    assert verdict.status == "not measured" and "at 10 of its points, first at step 1000" in verdict.notes[0]


def test_a_loss_that_drifts_around_zero_has_not_diverged(tmp_path):
    as_csv(tmp_path, {step: step * 2e-6 for step in STEPS})
    assert only(tmp_path).status == "not measured"


@pytest.mark.parametrize("last", [9.0, math.nan])
def test_a_log_that_ends_on_two_bad_points_cannot_tell(last, tmp_path):
    as_csv(tmp_path, curve() | {4990: last, 5000: last})
    assert only(tmp_path).inconclusive and "has not diverged" not in only(tmp_path).headline


def test_a_second_streak_of_nan_at_the_end_is_an_alarm(tmp_path):
    as_csv(tmp_path, curve(lambda step: math.nan if 1000 < step <= 1200 or step > 4700 else 0))
    assert only(tmp_path).status == "non_finite"


def test_nan_in_a_tables_gaps_is_no_alarm(tmp_path):
    as_csv(tmp_path, curve(), lambda step: 1.0 if step % 100 == 10 else math.nan)
    assert only(tmp_path).status == "not measured"


def test_the_command_ends_every_verdict_with_a_cause_and_a_next_step(tmp_path, capsys):
    (tmp_path / "diverged").mkdir()
    as_csv(tmp_path / "diverged", curve(lambda step: 1.0 * (step == 1500) + (step > 4000)), lambda step: 1.0)
    log(tmp_path / "healthy", range(0, 100, 10))
    log(tmp_path / "collapsed", range(0, 100, 10), events=[(50, "collapse", "It has.", "blocks.1")])
    command("report", tmp_path, "--out", tmp_path / "page.html")
    lines = [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines()]
    starts = [i for i, line in enumerate(lines) if line in ("diverged", "healthy", "collapsed", "Report")]
    assert [lines[end - 2 : end] for end in starts[1:]] == [["Likely cause", "Next step"]] * 3
    assert (tmp_path / "page.html").read_text().count("Next step") == 3
