"""The Hugging Face Trainer's ``trainer_state.json``, alone and in its output folder."""

import json
import shutil
from pathlib import Path

import pytest

import stabilizer
from stabilizer.integrations import huggingface
from tests.integrations.loops import STEPS, Run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It collapses, and its history keeps the layers' values of the last two samples only."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface, "_MAX_DETAILED_ENTRIES", 2)
        return Run(tmp_path_factory.mktemp("output"), {}).trainer(save_strategy="steps", save_steps=8)


def test_the_last_state_has_every_event_and_does_not_date_a_fall_that_it_has_lost(run):
    (verdict,) = stabilizer.diagnose(run.folder / f"checkpoint-{STEPS}/trainer_state.json")
    assert (verdict.status, verdict.events) == ("collapse", run.watcher.events)
    assert (verdict.first_step, verdict.last_step, verdict.inconclusive) == (1, STEPS, False)
    entropies = {layer.name: layer.last for layer in verdict.layers}
    assert entropies == pytest.approx(run.watcher.latest.layer_means("normalized_entropy"))
    assert [layer.sharp_since for layer in verdict.layers] == [None, None]
    assert f"begin at step {STEPS - 2}" in verdict.notes[0]


def test_a_healthy_state_is_healthy_although_its_old_entries_are_thin(run):
    assert [verdict.status for verdict in stabilizer.diagnose(run.folder / "checkpoint-8")] == ["healthy"]


def test_the_output_folder_is_one_run(run):
    assert stabilizer.diagnose(run.folder)[0].layers == stabilizer.diagnose(run.folder / "runs")[0].layers
    for paths in ([run.folder], sorted(run.folder.glob("checkpoint-*"))):
        (verdict,) = stabilizer.diagnose(*paths)
        assert (verdict.events, verdict.last_step) == (run.watcher.events, STEPS)


def test_a_resumed_run_is_one_run_too(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "output")
    resumed = Run(folder, {}, collapses=False)
    resumed.trainer(str(folder / "checkpoint-8"), save_strategy="steps", save_steps=STEPS)
    for path in (folder, folder / f"checkpoint-{STEPS}"):
        (verdict,) = stabilizer.diagnose(path)
        assert (verdict.status, verdict.first_step, verdict.last_step) == ("healthy", 1, STEPS)
        assert verdict.last_loss == pytest.approx(resumed.watcher.latest.loss)


def test_a_state_that_a_kill_cut_short(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "output")
    path = folder / f"checkpoint-{STEPS}/trainer_state.json"
    path.write_bytes(path.read_bytes()[:500])
    assert [verdict.status for verdict in stabilizer.diagnose(folder)] == ["collapse"]
    with pytest.raises(ValueError, match="not valid JSON"):
        stabilizer.diagnose(path)


def test_the_checkpoints_of_a_run_without_a_monitor_are_one_run(tmp_path):
    for last in (10, 20):
        (folder := tmp_path / f"checkpoint-{last}").mkdir()
        history = [{"loss": 1 / step, "step": step} for step in range(5, last + 1, 5)]
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert [(one.status, one.last_loss) for one in stabilizer.diagnose(tmp_path)] == [("not measured", 0.05)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_an_earlier_release_gives_its_events(version):
    path = Path(__file__).parents[1] / f"stored/format-{version}/checkpoint-20/trainer_state.json"
    stored = json.loads(path.read_bytes())["stateful_callbacks"]["stabilizer"]["events"]
    (verdict,) = stabilizer.diagnose(path)
    assert stored and [event.message for event in verdict.events] == [event["message"] for event in stored]
