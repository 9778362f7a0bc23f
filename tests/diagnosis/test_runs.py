import lightning
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.loggers.scalars import LOG_ID, MEAN_ENTROPY, RESUMED_LOG_ID, event_marks
from stabilizer.loggers.tensorboard import TensorBoardWriter
from stabilizer.records import Event
from tests.diagnosis.logs import falling, log, only
from tests.integrations.harness import fit
from tests.integrations.loops import STEPS, Run


@pytest.mark.parametrize(
    ("first", "second"),
    [(".", "."), ("version_9", "version_10"), ("stabilizer-20260301-100000", "stabilizer-20260302-090000")],
)
def test_a_resume_replaces_the_steps_it_repeats(tmp_path, first, second):
    log(
        tmp_path / first,
        range(0, 400, 10),
        falling,
        events=[(50, "warning", "A."), (240, "collapse", "B.")],
        ids=[1],
    )
    log(
        tmp_path / second,
        range(100, 300, 10),
        lambda step: 0.625,
        events=[(150, "recovered", "C.")],
        ids=[2, 1],
    )
    run, verdict = only(tmp_path)
    expected = {step: falling(step) if step < 100 else 0.625 for step in range(0, 300, 10)}
    assert run.series[MEAN_ENTROPY] == pytest.approx(expected)
    assert [event.kind for event in verdict.events] == ["warning", "recovered"]
    assert any("collapse: B." in note for note in verdict.notes)


def test_steps_that_go_back_without_an_id_are_another_run(tmp_path):
    log(tmp_path, [0, 10, 20, 30, 20, 30, 40])
    assert [run.steps for run in stabilizer.diagnose(tmp_path).logs] == [[0, 10, 20, 30], [20, 30, 40]]


def test_a_resume_is_joined_to_the_run_that_it_names_and_not_to_the_one_that_it_looks_like(tmp_path):
    log(tmp_path / "a", range(0, 200, 10), lambda step: 0.8, ids=[1])
    log(tmp_path / "b", range(0, 200, 10), lambda step: 0.3, ids=[2**24])
    log(tmp_path / "c", range(200, 300, 10), lambda step: 0.8, ids=[3, 2**24])
    for logdirs in ([tmp_path], sorted(tmp_path.iterdir())):
        assert [run.name for run in stabilizer.diagnose(*logdirs)] == ["a", "b + c"]


@pytest.mark.parametrize("folder", ["version_0", "version_1"])
@pytest.mark.parametrize(("first", "second"), [((), ()), ((), [2]), ([1], [2]), ([1], [2, 7])])
def test_a_later_part_without_proof_hides_no_alarm(tmp_path, folder, first, second):
    log(tmp_path / "version_0", range(0, 400, 10), falling, events=[(240, "collapse", "Why.")], ids=first)
    log(tmp_path / folder, range(100, 400, 10), lambda step: 0.6, ids=second)
    assert [verdict.status for verdict in stabilizer.diagnose(tmp_path)] == ["collapse", "no alarm"]


def test_two_resumes_of_one_checkpoint_are_two_runs(tmp_path):
    log(tmp_path / "a", range(0, 100, 10), ids=[1])
    log(tmp_path / "b", range(100, 200, 10), events=[(150, "collapse", "Why.")], ids=[2, 1])
    log(tmp_path / "c", range(100, 200, 10), ids=[3, 1])
    found = [(verdict.name, verdict.status, verdict.first_step) for verdict in stabilizer.diagnose(tmp_path)]
    assert found == [("a + b", "collapse", 0), ("a + c", "healthy", 0)]


def test_an_alarm_after_the_last_sample_stands_until_a_resume_goes_back_before_it(tmp_path):
    log(tmp_path, range(0, 100, 10), ids=[1])
    with SummaryWriter(str(tmp_path)) as writer:
        end = Event(97, "non_finite", (), "The weights.")
        TensorBoardWriter(writer).write(97, {LOG_ID: 1} | event_marks([end]), [end], None)
    verdict = only(tmp_path)[1]
    assert (verdict.status, verdict.events, verdict.last_step) == ("non_finite", [end], 90)
    log(tmp_path, range(100, 200, 10), ids=[2, 1])
    verdict = only(tmp_path)[1]
    assert verdict.status == "healthy" and any("The weights." in note for note in verdict.notes)


def test_a_writer_that_is_closed_on_the_way_still_logs_one_run(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        run = Run(tmp_path, {}, before_step=lambda done: done % 8 == 7 and writer.close())
        run.plain(writer=writer)
    assert len(list(tmp_path.iterdir())) == 3
    found, verdict = only(tmp_path)
    assert (found.steps, verdict.events) == (list(range(0, STEPS, 2)), run.watcher.events)


def test_monitors_that_share_a_log_resume_as_one_run(tmp_path):
    def write(name, firsts, steps):
        with SummaryWriter(str(tmp_path / name)) as writer:
            for step in steps:
                for ids in (ids for first, ids in firsts if first == step):
                    for tag, value in zip((LOG_ID, RESUMED_LOG_ID), ids, strict=False):
                        writer.add_scalar(tag, value, step)
                    writer.add_scalar(MEAN_ENTROPY, 0.5, step)
                writer.add_scalar(MEAN_ENTROPY, 0.5, step)

    write("a", [(0, [1]), (0, [2])], [0, 10, 20])
    write("b", [(30, [3, 1]), (40, [4, 2])], [30, 40, 50])
    assert only(tmp_path)[0].steps == [0, 10, 20, 30, 40, 50]


def test_a_fresh_start_in_the_same_folder_hides_nothing(tmp_path):
    log(tmp_path, range(0, 100, 10), events=[(50, "collapse", "Why.")])
    log(tmp_path, range(0, 100, 10))
    verdicts = stabilizer.diagnose(tmp_path)
    found = verdicts.logs
    assert [verdict.status for verdict in verdicts] == ["collapse", "healthy"]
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
    log(tmp_path / "elsewhere", [0], ids=[1])
    log(tmp_path / "logs/b", [0], ids=[2])
    for link, target in [("a", "../elsewhere"), ("a_latest", "b"), ("loop", ".")]:
        (tmp_path / "logs" / link).symlink_to(target)
    assert [run.name for run in stabilizer.diagnose(tmp_path / "logs").logs] == ["a", "b"]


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
