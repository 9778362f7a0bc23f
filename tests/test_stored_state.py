"""A checkpoint with callback state of format 1. Every later version must resume it: never rewrite it."""

from pathlib import Path

import pytest
import torch

import stabilizer
from tests.integrations.harness import Module, fit
from tests.models import Tiny

FIXTURE = Path(__file__).parent / "fixtures" / "rescued-format-1.ckpt"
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
    assert (history["age"], history["first_loss"]) == (before["age"] + 2, before["first_loss"])


def test_the_stored_state_comes_back_whole():
    (stored,) = torch.load(FIXTURE, weights_only=True)["callbacks"].values()
    monitor = stabilizer.AttentionMonitor(build())
    monitor.load_state_dict(stored)
    assert monitor.state_dict() == {key: stored[key] for key in ("format", "detector", "events", "loss")}
