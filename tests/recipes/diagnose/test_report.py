import math
from html.parser import HTMLParser

import lightning
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.recipes.commands.report import report
from stabilizer.recipes.diagnose import runs
from stabilizer.recipes.diagnose.runs import read_runs
from stabilizer.recipes.diagnose.verdict import judge
from stabilizer.recipes.errors import InputError
from stabilizer.records import Event, LayerStats, Sample
from stabilizer.report.board import Board
from stabilizer.report.scalars import MEAN_ENTROPY, scalars
from tests.integrations.harness import fit

LAYERS = ("blocks.1", "blocks.12")


def log(folder, steps, entropy=lambda step: 0.5, *, events=(), layers=LAYERS, board=True):
    """Write what the monitor would, with events as (step, kind, message, *layers)."""
    with SummaryWriter(str(folder)) as writer:
        text = Board(writer)
        if board:
            text.write(0, {}, [], None)
        for step in steps:
            value = torch.tensor([entropy(step)])
            stats = LayerStats(3 * value, value, (3 * value).exp(), 5 / value**2, torch.tensor([0.3]))
            for tag, scalar in scalars(Sample(step, dict.fromkeys(layers, stats), 2.0, 0.01)).items():
                writer.add_scalar(tag, scalar, step)
            for _, kind, message, *named in (event for event in events if event[0] == step):
                text.write(step, {}, [Event(step, kind, tuple(named), message)], None)


def falling(step):
    return max(0.02, 1 - step / 250)


def only(folder):
    (run,) = read_runs([folder])
    return run, judge(run)


def test_the_verdict_gives_the_onset_the_layers_and_the_advice(tmp_path):
    message = "Collapsed, but not in blocks.1. " + "Lower the learning-rate. " * 9 + "Then: warm up."
    events = [(150, "warning", "Soon."), (240, "collapse", message, "blocks.12")]
    log(tmp_path, range(0, 400, 10), falling, events=events)
    _, verdict = only(tmp_path)
    assert (verdict.status, verdict.cause.step, verdict.advice) == ("collapse", 240, [message])
    assert "step 150" in verdict.onset and "step 210" in verdict.onset
    assert [layer.name for layer in verdict.layers if layer.named] == ["blocks.12"]
    assert verdict.layers[0].at_event == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("kinds", "status", "step"),
    [
        ([], "healthy", None),
        (["warning"], "warning", 10),
        (["uniform"], "uniform", 10),
        (["collapse", "non_finite"], "collapse", 10),
        (["warning", "collapse", "rescued"], "rescued", 20),
        (["collapse", "recovered"], "recovered", 10),
        (["collapse", "recovered", "non_finite"], "non_finite", 30),
    ],
)
def test_the_last_trouble_decides(tmp_path, kinds, status, step):
    log(tmp_path, range(0, 100, 10), events=[(10 * i, kind, "Why.") for i, kind in enumerate(kinds, 1)])
    _, verdict = only(tmp_path)
    assert (verdict.status, verdict.cause and verdict.cause.step) == (status, step)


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
    assert "could not be read" in verdict.notes[0]


def test_a_log_without_attention_is_not_measured(tmp_path):
    log(tmp_path / "logs/found nothing", range(0, 100, 10), layers=[])
    with SummaryWriter(str(tmp_path / "logs/unwatched")) as writer:
        writer.add_scalar("train_loss", 1.5, 3)
    (tmp_path / "logs/events.out.tfevents.1").touch()
    (tmp_path / "logs/events.out.tfevents.2").write_text("no event file at all")
    assert [judge(run).status for run in read_runs([tmp_path])] == ["not measured"] * 3
    report([tmp_path / "logs"], tmp_path / "out")
    assert "healthy" not in Page(tmp_path / "out/report.html").text


def test_a_runs_side_logs_are_not_taken_for_unwatched_runs(tmp_path):
    watched = tmp_path / "stabilizer-20260301-100000"
    log(watched, range(10, 100, 10), events=[(50, "collapse", "Why."), (50, "warning", "Stopping.")])
    for folder, tag in [(tmp_path / "Mar01_09-59-58_node", "train/loss"), (watched / "hparams", "best")]:
        with SummaryWriter(str(folder)) as writer:
            writer.add_scalar(tag, 1.5, 3)
    assert only(tmp_path)[1].advice == ["Why.", "Stopping."]


def test_a_partial_log_is_not_called_healthy(tmp_path):
    log(tmp_path / "late", range(500, 600, 10))
    log(tmp_path / "short", [0])
    log(tmp_path / "stopped", range(0, 100, 10))
    log(tmp_path / "stopped", range(100, 200, 10), layers=[])
    assert [judge(run).status for run in read_runs([tmp_path])] == ["no alarm"] * 3


def test_scalars_without_events_are_judged_afterwards(tmp_path):
    log(tmp_path / "bad", range(0, 600, 10), falling, board=False)
    log(tmp_path / "good", range(0, 600, 10), board=False)
    assert [judge(run).status for run in read_runs([tmp_path])] == ["collapse", "healthy"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, capsys):
    name, layer, message = "<u>[red]$a_$ 实验", "<script>x</script>", "<i>{{ 7 * 7 }}</i> [/bold] &amp;"
    events = [(30, "non_finite", message)]
    log(
        tmp_path / name,
        range(0, 60, 10),
        lambda s: 0.5 if s < 30 else math.nan,
        events=events,
        layers=[layer],
    )
    log(tmp_path / "other", [0])
    report([tmp_path], tmp_path / "page.html")
    page, printed = Page(tmp_path / "page.html"), capsys.readouterr().out
    assert all(text in page.text for text in (name, layer, message))
    assert not page.tags & {"script", "u", "i", "link"}
    assert sorted(link[:4] for link in page.links) == ["#run"] * 2 + ["data"] * 3
    assert name in printed and message in printed


def test_bad_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no folder"):
        report([tmp_path / "missing"])
    with pytest.raises(InputError, match="no TensorBoard event files"):
        report([tmp_path])
    assert not any(tmp_path.iterdir())
    log(tmp_path / "a", [0])
    log(tmp_path / "b", [0])
    (tmp_path / "old.html").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        report([tmp_path], tmp_path / "old.html")
    assert (tmp_path / "old.html").read_text() == "mine"
    monkeypatch.setattr(runs, "MAX_FOLDERS", 1)
    with pytest.raises(InputError, match="in 2 folders"):
        report([tmp_path])
