import math
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import lightning
import pytest
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch.callbacks import SpikeDetection

import stabilizer
from stabilizer.recipes.benchmarks.detection import families, rules
from stabilizer.recipes.benchmarks.detection.scores import loss_recovered
from stabilizer.recipes.benchmarks.detection.traces import INTERVAL, Trace
from stabilizer.recipes.experiments.harm import classify_harm
from stabilizer.records import ALARMS
from tests.cli.command import refusal, run, summary_in
from tests.integrations.harness import loader, trainer

TRACES = Path(__file__).parent / "traces"


def trace(losses, lr=1.0):
    return Trace(family="made-up", lr=lr, seed=0, losses=losses, samples=[])


@pytest.mark.parametrize(
    ("name", "alarm"),
    [
        ("collapse-from-the-start", "collapse"),
        ("collapse-after-a-raised-rate", "collapse"),
        ("collapse-with-tied-logits", "collapse"),
        ("post-norm-uniform", "uniform"),
        ("copy-heads", None),
        ("first-plateau", None),
        ("reparam-at-a-high-rate", None),
        ("sharp-pretrained", None),
    ],
)
@pytest.mark.parametrize("every", [5, 10, 20])
def test_recorded_runs_keep_their_verdicts(name, alarm, every):
    events = Trace.load(TRACES / f"{name}.json").events(every=every)
    assert [event.kind for event in events if event.kind in ALARMS] == [alarm] * bool(alarm)


def test_a_replayed_trace_gives_the_events_of_a_live_monitor(tmp_path):
    family = replace(families.FAMILIES["gpt"], steps=100)
    Trace.of(family.train(0.2, 0, stabilizer.EntropyCallback(INTERVAL)), family="", lr=0.2, seed=0).save(
        tmp_path / "trace"
    )
    live = family.train(0.2, 0, stabilizer.EntropyCallback()).events
    assert live and [(e.step, e.kind) for e in Trace.load(tmp_path / "trace").events()] == [
        (e.step, e.kind) for e in live
    ]


@pytest.mark.parametrize(
    ("best", "final", "lr", "expected"),
    [
        (2.0, 2.03, 2, "fine"),
        (2.0, 2.05, 2, "between"),
        (2.0, 2.19, 2, "between"),
        (2.0, 2.21, 2, "harmed"),
        (2.0, 2.7, 0.5, "fine"),
        (2.0, math.nan, 2, "harmed"),
        (0.01, 0.025, 2, "fine"),
        (0.01, 0.1, 2, "between"),
        (0.01, 0.12, 2, "harmed"),
    ],
)
def test_labels_come_from_the_final_loss(best, final, lr, expected):
    assert classify_harm(trace([6.0] + [final] * 40).final_loss, lr, best=best, best_lr=1) == expected


def test_a_held_out_loss_is_the_final_one():
    assert replace(trace([1.0] * 40), held_out_loss=3.0).final_loss == 3.0


def test_won_back_is_the_share_of_the_gap_that_closed():
    assert loss_recovered({"final_loss": 3.0, "best_loss": 2.0, "rescued_loss": 2.25}) == 0.75


@pytest.mark.parametrize("spike", [2.9, 3.5, 4.5, 9.0, math.nan])
def test_the_spike_rule_agrees_with_lightning(spike, tmp_path):
    class Replay(lightning.LightningModule):
        def training_step(self, batch, batch_idx):
            return torch.tensor(losses[batch_idx], requires_grad=True)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    losses, expected = [1.0] * 15 + [spike] + [1.0] * 3, None
    fitter = trainer(SpikeDetection(exclude_batches_path=tmp_path / "skipped.json"))
    try:
        fitter.fit(Replay(), loader([torch.zeros(1)] * len(losses)))
    except TrainingSpikeException:
        expected = fitter.fit_loop.batch_idx
    assert rules.lightning_spike(trace(losses)) == expected


@pytest.mark.parametrize(
    "name",
    [name for name, family in (families.TUNING | families.HELD_OUT).items() if family.held_out is None],
)
def test_every_family_trains_and_is_measured(name):
    family = replace(families.FAMILIES[name], steps=2)
    (sample,) = family.train(family.rates[0], 0, stabilizer.EntropyCallback()).samples
    assert len(sample.layer_means("max_logit")) >= 2


@pytest.mark.slow
def test_the_command_treats_a_collapse_and_replays_without_training(tmp_path, monkeypatch):
    small = replace(families.FAMILIES["vit"], rates=(0.008, 0.2), seeds=(0,))
    monkeypatch.setitem(families.FAMILIES, "vit", small)
    options = ["bench", "detect", "--family", "vit", "--traces", tmp_path / "traces", "--out"]
    run(*options, tmp_path / "first")
    fine, harmed = summary_in(tmp_path / "first")["runs"]
    assert (fine["label"], fine["events"], harmed["label"]) == ("fine", [], "harmed")
    for remedy in ("rescue", "repair", "recommended"):
        assert harmed[f"{remedy}_events"] and loss_recovered(harmed, remedy) > 0.8
    assert fine["repaired_loss"] == pytest.approx(fine["final_loss"], abs=1e-3)

    monkeypatch.setattr(families, "train", Mock(side_effect=RuntimeError("trained again")))
    run(*options, tmp_path / "second")
    assert summary_in(tmp_path / "second") == summary_in(tmp_path / "first")
    monkeypatch.setattr("stabilizer.recipes.benchmarks.detection.remedies._version", lambda: "changed")
    with pytest.raises(RuntimeError, match="trained again"):
        run(*options, tmp_path / "stale")
    (tmp_path / "traces" / "vit_0.2_0.format-2.json").write_text("{")
    assert "vit_0.2_0.format-2.json" in refusal(*options, tmp_path / "third")


@pytest.mark.slow
def test_the_large_family_trains_side_by_side_and_only_on_request(tmp_path, monkeypatch):
    options = ["bench", "detect", "--no-rescue", "--traces", tmp_path / "traces", "--out"]
    monkeypatch.setattr(families, "train", Mock(side_effect=RuntimeError("trained in this process")))
    run(*options, tmp_path / "out", "--family", "gpt-512-trial", "--jobs", 2)
    assert [row["held_out"] for row in summary_in(tmp_path / "out")["runs"]] == [True, True]
    for path in (tmp_path / "traces").iterdir():
        assert [len(layer["entropy"]) for layer in Trace.load(path).samples[0]["layers"].values()] == [8] * 8
    monkeypatch.setattr(
        "stabilizer.recipes.benchmarks.detection.run.run", asked := Mock(side_effect=LookupError)
    )
    with pytest.raises(LookupError):
        run(*options, tmp_path / "all")
    assert "stablelm" in asked.call_args.args[0] and not set(asked.call_args.args[0]) & set(
        families.ON_REQUEST
    )


def test_an_unknown_family_is_refused():
    assert "gpt-post" in refusal("bench", "detect", "--family", "no-such-family")
