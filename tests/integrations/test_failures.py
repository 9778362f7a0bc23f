"""A failure wherever the monitor touches a file, a logger or the user's code. Training must go on."""

import copy
import errno
import gc
import io
import logging
import resource
import shutil
import sys
import warnings
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerCallback

import stabilizer
from stabilizer.detect import Detector
from tests.integrations.harness import assert_identical, harmed
from tests.integrations.loops import KINDS, ONSET, STEPS, Run
from tests.models import Tiny, batches

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
FULL = OSError(errno.ENOSPC, "No space left on device")
BOARD = "torch.utils.tensorboard.SummaryWriter."


def logged(loop, run):
    """The loop, with TensorBoard as its logger. The Trainer's callback brings its own."""
    if loop is Run.plain:
        return run.plain(writer=SummaryWriter(run.folder))
    if loop is Run.lightning:
        (logger := TensorBoardLogger(run.folder)).save()  # Lightning's own file, which is not our affair
        return run.lightning(logger=logger, enable_autolog_hparams=False)
    return run.trainer()


@pytest.mark.parametrize("loop", KINDS)
@pytest.mark.parametrize(
    "place",
    [
        *(BOARD + method for method in ("add_scalar", "add_text", "add_image", "add_custom_scalars")),
        "stabilizer.loggers.tensorboard.heat_map",
        "stabilizer.loggers.writers.scalars",
    ],
)
def test_a_failure_in_logging_does_not_keep_a_rescue_from_working(loop, place, tmp_path):
    with mock.patch(place, side_effect=FULL), pytest.warns(match="stabilizer could not.*Training goes on"):
        run = logged(loop, Run(tmp_path, {"on_collapse": "rescue"}))
    assert (run.kinds[-1], len(run.rates)) == ("rescued", STEPS)


@pytest.mark.parametrize("loop", KINDS)
@pytest.mark.parametrize(
    ("action", "place"),
    [
        ("stop", "torch.save"),
        ("stop", "fsspec.implementations.local.LocalFileSystem.rm"),
        ("rescue", "torch.save"),
    ],
)
def test_a_failure_in_keeping_states_changes_no_healthy_run(loop, action, place, tmp_path):
    run = Run(tmp_path, {"on_collapse": action, "snapshot_dir": tmp_path / "kept"}, collapses=False)
    with mock.patch(place, side_effect=FULL), pytest.warns(match="No space left.*Training goes on"):
        loop(run)
    assert_identical(run.net, loop(Run(tmp_path, None, collapses=False)).net)
    assert place != "torch.save" or not list(tmp_path.glob("kept/*"))  # nothing half-written is left


@contextmanager
def disk():
    """Yields a switch that makes every write to a file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda full: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]) if full else limits)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("loop", KINDS)
@pytest.mark.parametrize("action", ["stop", "rescue"])
def test_a_disk_that_fills_up_for_good(loop, action, tmp_path, capsys):
    options = {"on_collapse": action, "snapshot_dir": tmp_path / "kept"}
    with disk() as fill, pytest.warns(match="Training goes on"):
        run = logged(loop, Run(tmp_path, options, False, before_step=lambda done: fill(done > 4)))
    assert len(run.rates) == STEPS
    assert len(list(tmp_path.rglob("*tfevents*"))) < 7  # and not one for each sample


def test_tensorboard_is_written_again_once_the_disk_has_room(tmp_path, capsys):
    with disk() as fill, SummaryWriter(tmp_path) as writer, pytest.warns(match="write to TensorBoard"):

        def before_step(done):
            if done == 5:  # its thread must have met the full disk by now
                with suppress(OSError):
                    writer.flush()
            fill(done in (3, 4))

        Run(tmp_path, {}, before_step=before_step).plain(writer=writer)
    curves = [EventAccumulator(str(path)).Reload() for path in tmp_path.iterdir()]
    steps = {p.step for logs in curves if logs.Tags()["scalars"] for p in logs.Scalars("stabilizer/loss")}
    assert steps >= set(range(10, STEPS, 2))


def test_a_writer_that_raises_one_object_again_and_again_pins_no_memory():
    def train_step(step):
        with monitor.watch(step):
            loss = model(batches(1)[0])
        losses.append(weakref.ref(loss))
        monitor.update(step, loss=loss)

    def writer(values, step):
        raise error

    model, losses, error = Tiny(), [], OSError("gone")
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=1, writer=writer)
    with pytest.warns(match="gone") as caught:
        for step in range(5):
            train_step(step)
    gc.collect()
    assert (len(caught), [loss() for loss in losses]) == (1, [None] * 5)


def test_one_broken_writer_does_not_silence_the_next_and_is_tried_again(tmp_path):
    flaky, steady = mock.Mock(spec=print, side_effect=[FULL] + [None] * 99), mock.Mock(spec=print)
    with pytest.warns(match="log its scalars"):
        Run(tmp_path, {}).plain(writer=[flaky, steady])
    assert flaky.call_count == steady.call_count == STEPS // 2


def test_a_csv_file_that_cannot_be_saved(tmp_path):
    with mock.patch.object(CSVLogger, "save", side_effect=FULL), pytest.warns(match="No space left"):
        assert len(Run(tmp_path, {}).plain(writer=CSVLogger(tmp_path)).rates) == STEPS


@pytest.mark.parametrize("loop", KINDS)
def test_a_failing_on_event(loop, tmp_path):
    notify = mock.Mock(side_effect=ConnectionError("no pager"))
    with pytest.warns(match="could not call on_event.*no pager"):
        run = loop(Run(tmp_path, {"on_collapse": "rescue", "on_event": notify}))
    assert (notify.call_count, run.kinds[-1], len(run.rates)) == (4, "rescued", STEPS)


def test_a_trainers_callback_that_chokes_on_our_logs(tmp_path):
    class Strict(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            assert "stabilizer/loss" not in logs

    with pytest.warns(match="log its scalars to Strict"):
        assert len(Run(tmp_path, {}).trainer(callbacks=[Strict()]).rates) == STEPS


def test_a_trainers_log_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "runs").touch()
    with pytest.warns(match="write to TensorBoard"):
        assert "collapse" in Run(tmp_path, {}).trainer().kinds


class Full(io.TextIOBase):
    def write(self, text):
        raise FULL


@pytest.mark.parametrize("stderr", ["full", "closed", "a handler that raises"])
def test_neither_an_event_nor_a_warning_needs_stderr(stderr, tmp_path, monkeypatch):
    stream, handler = Full(), logging.Handler()  # which has no emit
    if stderr == "closed":
        (stream := io.StringIO()).close()
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler] * ("handler" in stderr))
    monkeypatch.setattr(sys, "stderr", stream)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: print(message, file=stream)
        run = Run(tmp_path, {"on_event": mock.Mock(side_effect=FULL)}).plain()
    assert (run.kinds, len(run.rates)) == (["warning", "collapse"], STEPS)


@pytest.mark.parametrize("loop", KINDS)
@pytest.mark.parametrize("action", ["stop", "rescue"])
@pytest.mark.parametrize("lost", [1, 2])
def test_a_scratch_cleaner_takes_the_older_state_or_both(loop, action, lost, tmp_path):
    def clean(done):
        if done == ONSET + 3:
            pattern = "kept/*" if action == "stop" else "kept/*/*"
            for path in sorted(tmp_path.glob(pattern), key=lambda path: path.stat().st_mtime_ns)[:lost]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    with mock.patch.object(Detector, "health", harmed):
        run = loop(
            Run(tmp_path, {"on_collapse": action, "snapshot_dir": tmp_path / "kept"}, before_step=clean)
        )
    path, said = run.watcher.checkpoint_path, run.watcher.events[-1].message
    if lost == 1:
        assert Path(path).exists() if action == "stop" else run.kinds[-1] == "rescued"
    else:
        assert path is None and len(run.rates) < STEPS
        assert ("are gone" if action == "stop" else "cannot be read") in said


def test_a_checkpoint_is_saved_without_a_snapshot_that_is_gone(tmp_path):
    def clean(done):
        if done == ONSET + 3:
            shutil.rmtree(tmp_path)
            with pytest.warns(match="put its snapshot into the checkpoint"):
                states.append(run.watcher.state_dict())

    states, run = [], Run(tmp_path, {"on_collapse": "rescue", "snapshot_dir": tmp_path}, before_step=clean)
    run.plain()
    assert states[0]["rescue"]["snapshots"] == {} and states[0]["events"]


def test_a_snapshot_on_disk_keeps_state_that_is_no_tensor(tmp_path):
    class Counter(torch.nn.Module):
        seen = np.zeros(1)

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    def count(done):
        seen.append(int(run.net.counter.seen[0]))
        run.net.counter.seen = run.net.counter.seen + 1

    seen, run = [], Run(tmp_path, {"on_collapse": "rescue", "snapshot_dir": tmp_path}, before_step=count)
    run.net.counter = Counter()
    done = run.plain().watcher.events[-1].step + 1
    assert f"back at step {seen[done]}." in run.watcher.events[-1].message


@pytest.mark.parametrize("part", ["model's keys", "optimizer", "scaler"])
def test_a_rollback_that_fails_part_way_changes_nothing(part, tmp_path, monkeypatch):
    def spoil(done):
        if done == ONSET + 1 and part == "model's keys":
            run.net.head.register_buffer("mask", torch.ones(1))
        elif done == ONSET + 1:
            owner = run.optimizer if part == "optimizer" else torch.amp.GradScaler
            monkeypatch.setattr(owner, "load_state_dict", mock.Mock(side_effect=MemoryError))

    def note(event):
        states[event.kind] = copy.deepcopy((run.net.state_dict(), run.optimizer.state_dict()["state"]))

    states = {}
    run = Run(tmp_path, {"on_collapse": "rescue", "on_event": note}, before_step=spoil)
    with mock.patch.object(Detector, "health", harmed):
        run.plain()
    assert run.watcher.should_stop and not run.watcher.healthy
    assert "Nothing was changed" in run.watcher.events[-1].message
    torch.testing.assert_close(states["warning"], states["collapse"], atol=0, rtol=0)
