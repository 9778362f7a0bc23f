"""What the release of format 2 stored. Every later one must open it whole: never write these files again."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch

import stabilizer
from tests.stored import runs_format_2 as runs
from tests.stored.runs import PreTrainedModel, regress

STORED = Path(__file__).parent / "format-2"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
ACTIONS = [("repair", "repaired"), ("rescue", "rescued")]


def assert_ends_as_it_did(name, model, watcher):
    found, expected = runs.outcome(model, watcher), EXPECTED[name]
    assert found["events"] == expected["events"]
    assert found["lr"] == pytest.approx(expected["lr"])
    assert found["bias"] == pytest.approx(expected["bias"], abs=1e-5)


@pytest.mark.parametrize(("action", "name"), ACTIONS)
def test_a_lightning_run_goes_on_after_its_remedy(action, name):
    assert_ends_as_it_did(f"{name}.ckpt", *runs.fit(action, ckpt_path=STORED / f"{name}.ckpt"))


@pytest.mark.parametrize(("action", "name"), ACTIONS)
def test_a_plain_loop_goes_on_after_its_remedy(action, name):
    run = runs.build(on_collapse=action)
    for part, state in zip(run, torch.load(STORED / f"{name}.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    runs.train(*run, range(runs.SAVED_AT, runs.STEPS))
    assert_ends_as_it_did(f"{name}.pt", run[0], run[2])


def test_a_trainer_run_goes_on_after_its_repair(tmp_path):
    checkpoint = shutil.copytree(STORED / "checkpoint-20", tmp_path / "checkpoint-20")
    if numpy.__version__.startswith("1."):  # the Trainer cannot read the random state it saved under numpy 2
        (checkpoint / "rng_state.pth").unlink()
    resumed = runs.train_language(tmp_path, "repair", checkpoint=str(checkpoint))
    assert_ends_as_it_did("checkpoint-20", *resumed)


@pytest.mark.parametrize("name", ["stopped.ckpt", "stopped-sharded.ckpt"])
def test_the_checkpoint_of_a_stop_resumes(name):
    model, _, monitor = run = runs.build(max_lr=1e-3)
    first_step = monitor.resume(STORED / name)
    assert first_step == EXPECTED[name]["first_step"]
    runs.train(*run, range(first_step, runs.STEPS), jolt_at=None)
    assert_ends_as_it_did(name, model, monitor)


def assert_steps_as_it_did(name, model, optimizer):
    torch.testing.assert_close(regress(model, optimizer), torch.tensor(EXPECTED[name]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("call_first", [True, False])
def test_sigma_reparam_inside_an_optimizer_trains_on(call_first):
    saved, model = torch.load(STORED / "in-optimizer.pt", weights_only=True), PreTrainedModel()
    optimizer = torch.optim.AdamW(model.parameters())
    if call_first:
        stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    if not call_first:
        stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    assert_steps_as_it_did("in-optimizer.pt", model, optimizer)


def test_a_model_that_was_pickled_with_its_optimizer_trains_on():
    model, optimizer = torch.load(STORED / "pickled-with-optimizer.pt", weights_only=False)
    stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    assert_steps_as_it_did("in-optimizer.pt", model, optimizer)


def test_a_pickled_wrapped_model_trains_on():
    model = torch.load(STORED / "pickled.pt", weights_only=False)
    assert_steps_as_it_did("pickled.pt", model, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("name", ["events", "metrics.csv"])
def test_a_log_gives_its_events_and_layers(name):
    (verdict,) = stabilizer.diagnose(STORED / name)
    assert (verdict.status, verdict.first_step, verdict.last_step) == ("repaired", 0, 30)
    assert [(event.step, event.kind, list(event.layers)) for event in verdict.events] == [
        (event["step"], event["kind"], event["layers"]) for event in EXPECTED["logs"]
    ]
