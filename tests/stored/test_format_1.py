"""What the first release stored. Every later one must open it whole: never write these files again."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import stabilizer
from stabilizer.detect import Detector
from tests.integrations.harness import NO_LIMIT, Module, fit, harmed
from tests.models import Tiny
from tests.stored import runs

STORED = Path(__file__).parent / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
FIXTURE = Path(__file__).parent / "rescued-format-1.ckpt"
SAVED_AT = 24


def build():
    return Module(Tiny(layers=1, width=8), lr=2.0)


def test_a_stored_rescued_run_resumes_with_its_events_history_and_lowered_rate():
    (stored,) = torch.load(FIXTURE, weights_only=True)["callbacks"].values()
    callback = stabilizer.EntropyCallback(2, "rescue")
    fit(callback, build=build, count=2, max_epochs=2, ckpt_path=FIXTURE)

    earlier = [stabilizer.Event(**event) for event in stored["events"]]
    assert "rescued" in [event.kind for event in earlier] and callback.events[: len(earlier)] == earlier
    assert callback.latest.step == SAVED_AT
    rescue = stored["rescue"]
    warmed = (SAVED_AT - rescue["rescued_at"]) / rescue["warmup"]
    assert callback.latest.lr == pytest.approx(2.0 / 8 * warmed)
    history = callback.state_dict()["detector"]["history"]
    before = stored["detector"]["history"]
    assert (history["age"], history["first"]["loss"]) == (before["age"] + 2, before["first_loss"])


def test_the_stored_state_comes_back_whole():
    (stored,) = torch.load(FIXTURE, weights_only=True)["callbacks"].values()
    monitor = stabilizer.AttentionMonitor(build())
    monitor.load_state_dict(stored)
    assert_migrated(monitor.state_dict(), stored)


def assert_migrated(state, stored):
    assert state["events"] == [event | {"cause": None} for event in stored["events"]]
    assert state["loss"] == stored["loss"]
    new, old = state["detector"], stored["detector"]
    for key in ("seen_since", "grave", "safe"):
        assert new[key] == old[key]
    assert new["incident"] == (old["incident"] and old["incident"] | {"loss": None})
    for key in ("first_step", "age", "weight", "rises", "non_finite_losses", "lowest_similarities"):
        assert new["history"][key] == old["history"][key]
    for level in ("now", "usual", "before"):
        assert new["history"][level].items() >= old["history"][level].items()
    assert new["history"]["first"]["loss"] == old["history"]["first_loss"]


def moments(events):
    return [[event.step, event.kind] for event in events]


def test_a_wrapped_state_dict_and_its_optimizer_state_train_on():
    saved = torch.load(STORED / "wrapped.pt", weights_only=True)
    model = stabilizer.sigma_reparam(runs.PreTrainedModel())
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loaded = {key: value for key, value in model.state_dict().items() if not key.endswith("_merge_reparam")}
    kept = saved["model"] | {"2.weight_leaders": saved["model"]["2.weight_leaders"][:4]}
    torch.testing.assert_close(loaded, kept, atol=0, rtol=0)
    outputs = runs.regress(model, optimizer)
    torch.testing.assert_close(outputs, torch.tensor(EXPECTED["next_outputs"]), atol=1e-4, rtol=0)


def test_a_pickled_wrapped_model_computes_trains_and_exports():
    model = torch.load(STORED / "pickled.pt", weights_only=False)
    outputs = runs.regress(model, torch.optim.SGD(model.parameters(), 0.0))
    torch.testing.assert_close(outputs, torch.tensor(EXPECTED["outputs"]), atol=1e-4, rtol=0)
    runs.regress(model, torch.optim.SGD(model.parameters(), 0.1))
    exported = model.save_pretrained(state_dict=model.state_dict())["2.weight"]
    gamma = model[2].weight_gamma.item()
    assert torch.linalg.matrix_norm(exported, 2).item() == pytest.approx(gamma, rel=0.01)


def test_a_monitors_state_from_between_the_warning_and_the_alarm_goes_on_to_the_alarm():
    saved = torch.load(STORED / "monitor.pt", weights_only=True)
    model = runs.seeded_tiny()
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=2)
    monitor.load_state_dict(saved)
    assert_migrated(monitor.state_dict(), saved)
    runs.sharpening(monitor, model, range(18, 25))
    assert moments(monitor.events) == [[16, "warning"], [18, "collapse"]]


@pytest.mark.parametrize(("cause", "kind"), [("saturation", "collapse"), ("alike", "uniform")])
def test_an_alarm_that_stands_in_a_stored_state_is_said_again(cause, kind):
    saved = torch.load(STORED / "monitor.pt", weights_only=True)
    saved["detector"]["incident"]["said"].append("alarm")  # format 1 had one word for both kinds
    saved["detector"] |= {"seen_since": {cause: 16}, "grave": []}
    model = runs.seeded_tiny()
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=2)
    monitor.load_state_dict(saved)
    runs.sharpening(monitor, model, range(18, 19))
    assert moments(monitor.events) == [[16, "warning"], [18, kind]]
    assert "still standing" in monitor.events[-1].message


def test_a_lightning_checkpoint_from_mid_rescue_rolls_back_to_the_snapshot_that_it_carries():
    """Without an update limit, and where the loss shows harm, a rescue does what it did in that format."""
    with mock.patch.object(Detector, "health", harmed):
        module, callback = runs.fit_jolted(ckpt_path=STORED / "mid-rescue.ckpt", **NO_LIMIT)
    assert moments(callback.events) == EXPECTED["rescue_events"]
    assert "back at step 15" in callback.events[-1].message
    assert callback.latest.lr == pytest.approx(EXPECTED["rescue_lr"])
    assert module.net.head.bias.tolist() == pytest.approx(EXPECTED["rescue_bias"], abs=1e-6)


def test_a_trainer_checkpoint_resumes_with_its_events_and_history(tmp_path):
    checkpoint = shutil.copytree(STORED / "checkpoint-20", tmp_path / "checkpoint-20")
    if numpy.__version__.startswith("1."):  # the Trainer cannot read the random state it saved under numpy 2
        (checkpoint / "rng_state.pth").unlink()
    stored = json.loads((checkpoint / "trainer_state.json").read_bytes())["stateful_callbacks"]["stabilizer"]
    callback = runs.train_language(tmp_path, checkpoint=str(checkpoint))
    assert [event.message for event in callback.events[:2]] == [
        event["message"] for event in stored["events"]
    ]
    assert callback.latest.step == 24
    later = json.loads((tmp_path / "checkpoint-24/trainer_state.json").read_bytes())["stateful_callbacks"]
    history, before = later["stabilizer"]["detector"]["history"], stored["detector"]["history"]
    assert (history["age"], history["first"]["loss"]) == (before["age"] + 4, before["first_loss"])


def test_an_event_folder_gives_its_curves_events_and_layers():
    (verdict,) = stabilizer.diagnose(STORED / "events")
    assert (verdict.status, verdict.first_step, verdict.last_step) == ("collapse", 0, 24)
    assert [event.message for event in verdict.events] == [
        event["message"] for event in EXPECTED["monitor_events"]
    ]
    assert [layer.name for layer in verdict.layers if layer.flagged] == EXPECTED["monitor_events"][-1][
        "layers"
    ]


def test_a_sweep_goes_on_from_its_summary(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    before = json.loads((folder / "summary.json").read_bytes())["runs"]
    runs.sweep(folder, "--lr", "0.02")
    after = json.loads((folder / "summary.json").read_bytes())["runs"]
    assert (after[:4], len(after)) == (before, 16)
