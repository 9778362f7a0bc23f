import math

import pytest
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from tests.diagnosis.logs import damage, falling, log, only


def statuses(folder):
    return [verdict.status for verdict in stabilizer.diagnose(folder)]


def log_kinds(folder, kinds):
    events = [(10 * i, kind, "Why.") for i, kind in enumerate(kinds.split(), 1)]
    log(folder, range(0, 100, 10), events=events, ids=[1])


def test_the_verdict_gives_the_onset_the_layers_and_the_advice(tmp_path):
    message = "Collapsed, but not in blocks.1. " + "Lower the learning-rate. " * 9 + "Then: warm up."
    events = [(150, "warning", "Soon."), (240, "collapse", message, "blocks.12")]
    log(tmp_path, range(0, 400, 10), falling, events=events)
    _, verdict = only(tmp_path)
    assert (verdict.status, verdict.incident.step, verdict.advice) == ("collapse", 240, [message])
    assert "step 150" in verdict.onset and "step 210" in verdict.onset
    assert [layer.name for layer in verdict.layers if layer.flagged] == ["blocks.12"]
    assert verdict.layers[0].at_incident == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("kinds", "status", "step"),
    [
        ("", "healthy", None),
        ("warning", "warning", 10),
        ("uniform", "uniform", 10),
        ("collapse non_finite", "non_finite", 20),
        ("collapse collapse", "collapse", 10),  # said again after a resume
        ("collapse warning", "collapse", 10),  # as when a remedy gives up
        ("warning collapse rescued", "rescued", 20),
        ("collapse recovered", "recovered", 10),
        ("collapse repaired warning", "warning", 30),
        ("collapse repaired warning recovered", "recovered", 10),
        ("collapse recovered non_finite", "non_finite", 30),
    ],
)
def test_the_last_state_decides(tmp_path, kinds, status, step):
    log_kinds(tmp_path, kinds)
    (verdict,) = stabilizer.diagnose(str(tmp_path))
    assert (verdict.status, verdict.incident and verdict.incident.step) == (status, step)
    assert verdict.alarm == (status in ("uniform", "non_finite", "collapse"))
    assert bool(verdict.advice) == (verdict.alarm or status == "warning")


def test_every_incident_is_listed(tmp_path):
    log_kinds(tmp_path, "warning collapse repaired warning recovered diverged")
    found = [(one.kind, one.began, one.step, one.ended, one.outcome) for one in only(tmp_path)[1].incidents]
    assert found == [
        ("collapse", 10, 20, 30, "repaired"),
        ("warning", 40, 40, 50, "recovered"),
        ("diverged", 60, 60, None, None),
    ]


def test_an_incident_has_the_layers_of_all_its_alarms(tmp_path):
    layers = [f"h.{i}" for i in range(12)]
    events = [
        (10, "warning", "A.", "h.11"),
        (20, "collapse", "B.", *layers[:9]),
        (30, "non_finite", "C.", "h.9"),
    ]
    log(tmp_path, range(0, 100, 10), events=events, layers=layers)
    assert [layer.name for layer in only(tmp_path)[1].layers if layer.flagged] == layers[:10]


@pytest.mark.parametrize("share", [0.2, 0.35, 0.5, 0.51, 0.52, 0.53])
@pytest.mark.parametrize("early", [[], [(10, "collapse", "A."), (10, "repaired", "B.")]])
def test_a_damaged_log_vouches_for_nothing(tmp_path, share, early):
    log(tmp_path, range(0, 400, 10), events=[*early, (380, "collapse", "Unread.")])
    damage(tmp_path, share)
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert (verdict.status, verdict.inconclusive) == ("no alarm", True)
    assert "the file is damaged" in verdict.notes[0]


def test_a_partial_log_is_not_called_healthy(tmp_path):
    log(tmp_path / "late", range(500, 600, 10), ids=[1])
    log(tmp_path / "short", [0], ids=[2])
    log(tmp_path / "stopped", range(0, 100, 10), ids=[3])
    log(tmp_path / "stopped", range(100, 200, 10), layers=[], ids=[4, 3])
    log(tmp_path / "holed", range(0, 100, 10), ids=[5])
    log(tmp_path / "holed", range(500, 600, 10), ids=[6, 5])
    log(tmp_path / "cut", range(0, 100, 10), ids=[7])
    (path,) = (tmp_path / "cut").iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    assert statuses(tmp_path) == ["no alarm"] * 5


def test_a_repair_does_not_vouch_for_a_loss_that_ends_as_nan(tmp_path):
    log_kinds(tmp_path, "collapse repaired")
    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("stabilizer/log_id", 1, 100)
        writer.add_scalar("stabilizer/loss", math.nan, 100)
    assert statuses(tmp_path) == ["no alarm"]


def test_the_users_own_loss_tells_how_a_run_went_on(tmp_path):
    ends = [("nan", 93, math.nan), ("unwatched", 500, 2.0), ("fine", 93, 2.0), ("masked", 85, math.nan)]
    for number, (name, step, loss) in enumerate(ends, 1):
        log(tmp_path / name, range(0, 100, 10), ids=[number])
        with SummaryWriter(str(tmp_path / name)) as writer:
            writer.add_scalar("train/loss", loss, step)
    found = [(verdict.status, verdict.inconclusive) for verdict in stabilizer.diagnose(tmp_path)]
    assert found == [("no alarm", True), ("no alarm", True), ("healthy", False), ("healthy", False)]


@pytest.mark.parametrize(
    ("story", "status", "layers"),
    [
        ("10 warning a, 10 warning b, 20 collapse a, 20 collapse b, 50 recovered a", "collapse", ["b"]),
        ("10 warning a, 20 warning b, 30 collapse a, 40 collapse b, 50 recovered b", "collapse", ["a"]),
        ("10 collapse a, 20 warning b, 50 recovered b, 60 warning b", "collapse", ["a"]),
        ("20 collapse a, 20 collapse b, 50 recovered a, 60 recovered b", "recovered", ["b"]),
        (
            "10 warning a, 20 collapse b, 30 non_finite c, 50 recovered c",
            "recovered",
            ["b", "c"],
        ),  # one monitor
    ],
)
def test_one_monitors_recovery_does_not_end_anothers_alarm(tmp_path, story, status, layers):
    events = [(int(step), kind, "Why.", layer) for step, kind, layer in map(str.split, story.split(", "))]
    log(tmp_path, range(0, 100, 10), events=events, layers="abc")
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert (verdict.status, list(verdict.incident.layers)) == (status, layers)


def test_a_log_without_attention_is_not_measured(tmp_path):
    log(tmp_path / "found nothing", range(0, 100, 10), layers=[])
    with SummaryWriter(str(tmp_path / "unwatched")) as writer:
        writer.add_scalar("train_loss", 1.5, 3)
    (tmp_path / "events.out.tfevents.1").touch()
    (tmp_path / "events.out.tfevents.2").write_text("no event file at all")
    assert statuses(tmp_path) == ["not measured"] * 3


def test_scalars_without_events_are_judged_afterwards(tmp_path):
    log(tmp_path / "bad", range(0, 600, 10), falling, board=False)
    log(tmp_path / "good", range(0, 600, 10), board=False)
    assert statuses(tmp_path) == ["collapse", "healthy"]


def test_no_log_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="no folder"):
        stabilizer.diagnose(tmp_path / "missing")
    (tmp_path / "metrics.csv").write_text("epoch,step\n0,1\n", encoding="utf-16")
    with pytest.raises(ValueError, match="Save it as CSV in UTF-8"):
        stabilizer.diagnose(tmp_path)
