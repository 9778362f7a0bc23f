import lightning
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.diagnosis.runs import read_runs
from stabilizer.diagnosis.verdict import judge
from stabilizer.report.scalars import MEAN_ENTROPY
from tests.diagnosis.logs import falling, log, only
from tests.integrations.harness import fit


@pytest.mark.parametrize(
    ("first", "second"),
    [(".", "."), ("version_9", "version_10"), ("stabilizer-20260301-100000", "stabilizer-20260302-090000")],
)
def test_a_resume_replaces_the_steps_it_repeats(tmp_path, first, second):
    log(tmp_path / first, range(0, 400, 10), falling, events=[(50, "warning", "A."), (240, "collapse", "B.")])
    log(tmp_path / second, range(100, 300, 10), lambda step: 0.625, events=[(150, "recovered", "C.")])
    run, verdict = only(tmp_path)
    expected = {step: falling(step) if step < 100 else 0.625 for step in range(0, 300, 10)}
    assert run.series[MEAN_ENTROPY] == pytest.approx(expected)
    assert [event.kind for event in verdict.events] == ["warning", "recovered"]
    assert any("collapse: B." in note for note in verdict.notes)


def test_steps_that_go_back_within_a_file_are_a_resume(tmp_path):
    log(tmp_path, [0, 10, 20, 30, 20, 30, 40])
    assert only(tmp_path)[0].steps == [0, 10, 20, 30, 40]


def test_a_resume_is_joined_to_the_run_that_it_looks_like(tmp_path):
    log(tmp_path / "version_0", range(0, 200, 10), lambda step: 0.8)
    log(tmp_path / "version_1", range(0, 200, 10), lambda step: 0.3)
    log(tmp_path / "version_2", range(200, 300, 10), lambda step: 0.78)
    log(tmp_path / "version_3", range(200, 300, 10), lambda step: 0.3, layers=["other"])
    assert [run.name for run in read_runs([tmp_path])] == ["version_0 + version_2", "version_1", "version_3"]
    assert len(read_runs(sorted(tmp_path.iterdir()))) == 4


def test_a_resume_does_not_absorb_a_run_that_it_is_unlike(tmp_path):
    log(tmp_path / "version_0", range(0, 300, 10), lambda step: 0.1, events=[(240, "collapse", "Why.")])
    log(tmp_path / "version_1", range(100, 300, 10), lambda step: 0.8)
    found = stabilizer.diagnose(tmp_path, tmp_path / "version_1")
    assert [verdict.status for verdict in found] == ["collapse", "no alarm"]


def test_a_fresh_start_in_the_same_folder_hides_nothing(tmp_path):
    log(tmp_path, range(0, 100, 10), events=[(50, "collapse", "Why.")])
    log(tmp_path, range(0, 100, 10))
    found = read_runs([tmp_path])
    assert [judge(run).status for run in found] == ["collapse", "healthy"]
    assert found[0].name != found[1].name


def test_a_lightning_run_is_followed_into_its_next_version(tmp_path):
    def train(max_epochs, *callbacks, **options):
        monitor = stabilizer.EntropyCallback(2)
        fit(
            monitor, *callbacks, count=4, max_epochs=max_epochs, logger=TensorBoardLogger(tmp_path), **options
        )
        return monitor.latest

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    train(2, saver, enable_checkpointing=True)
    latest = train(3, ckpt_path=tmp_path / "epoch=0.ckpt")
    run, verdict = only(tmp_path)
    assert (run.name, run.steps) == ("version_0 + version_1", [0, 2, 4, 6, 8, 10])
    expected = latest.layer_means("normalized_entropy")
    assert {layer.name: layer.last for layer in verdict.layers} == pytest.approx(expected)


def test_linked_folders_are_read_once(tmp_path):
    log(tmp_path / "elsewhere", [0])
    log(tmp_path / "logs/b", [0])
    for link, target in [("a", "../elsewhere"), ("a_latest", "b"), ("loop", ".")]:
        (tmp_path / "logs" / link).symlink_to(target)
    assert [run.name for run in read_runs([tmp_path / "logs"])] == ["a", "b"]


def test_a_killed_run_is_read_up_to_the_cut(tmp_path):
    log(tmp_path, range(0, 400, 10), falling, events=[(240, "collapse", "Why.")])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-2001])
    run, verdict = only(tmp_path)
    assert verdict.status == "collapse" and 340 < run.steps[-1] < 390
    assert "killed or is still writing" in verdict.notes[0] and not verdict.inconclusive


def test_a_runs_side_logs_are_not_taken_for_unwatched_runs(tmp_path):
    watched = tmp_path / "stabilizer-20260301-100000"
    log(watched, range(10, 100, 10), events=[(50, "collapse", "Why."), (50, "warning", "Stopping.")])
    for folder, tag in [(tmp_path / "Mar01_09-59-58_node", "train/loss"), (watched / "hparams", "best")]:
        with SummaryWriter(str(folder)) as writer:
            writer.add_scalar(tag, 1.5, 3)
    assert only(tmp_path)[1].advice == ["Why.", "Stopping."]
