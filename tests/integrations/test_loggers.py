"""Scalars and events reach the logger that the user has. wandb runs offline, and MLflow on a local store."""

import csv
import json
from collections import defaultdict
from unittest import mock

import lightning
import pytest
from lightning.pytorch import loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stabilizer
from tests.integrations.loops import KINDS, STEPS, Run

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
RESCUE = {"on_collapse": "rescue"}


def assert_complete(curves, run):
    """``curves`` maps each tag to its values by step."""
    latest = run.watcher.latest
    for name, stats in latest.layers.items():
        curve = curves[f"attention_entropy/{name}"]
        assert set(curve) >= set(range(2, STEPS, 2))
        assert curve[latest.step] == pytest.approx(stats.entropy.mean().item())
    assert len(set(curves["stabilizer/log_id"].values())) == 1 and not curves["stabilizer/resumed_log_id"]
    assert run.kinds == ["warning", "limited", "collapse", "rescued"]
    for event in run.watcher.events:
        assert curves[f"stabilizer/event/{event.kind}"] == {event.step: 1}
        assert all(curves[f"event_{event.kind}/{layer}"] == {event.step: 1} for layer in event.layers)


def by_tag(rows, step="step"):
    curves = defaultdict(dict)
    for row in rows:
        for tag, value in row.items() if step in row else ():
            curves[tag.removeprefix("train/")][int(row[step])] = value
    return curves


def from_csv(folder):
    (path,) = folder.rglob("metrics.csv")
    rows = csv.DictReader(path.read_text().splitlines())
    return by_tag({tag: float(value) for tag, value in row.items() if value} for row in rows)


def from_tensorboard(folder):
    logs = EventAccumulator(str(folder)).Reload()
    return by_tag({tag: p.value, "step": p.step} for tag in logs.Tags()["scalars"] for p in logs.Scalars(tag))


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    for name, value in (settings | dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR"], str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def wandb_rows(folder):
    """The history in an offline run's file: 32 KB blocks of records, which may be cut in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, record = next(folder.rglob("offline-run-*/*.wandb")).read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 2**15) < 7:
            place += room
        size, piece = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
        if piece in (1, 4):  # whole, or the last
            items, record = Record.FromString(record).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.parametrize("loop", KINDS)
def test_wandb(loop, wandb, tmp_path):
    run = Run(tmp_path, RESCUE)
    wandb.init()
    arguments, step = {
        Run.plain: ({"writer": wandb.log}, "_step"),
        Run.lightning: ({"logger": loggers.WandbLogger(experiment=wandb.run)}, "trainer/global_step"),
        Run.trainer: ({"report_to": "wandb"}, "train/global_step"),
    }[loop]
    loop(run, **arguments)
    wandb.finish()
    rows = list(wandb_rows(tmp_path))
    assert_complete(by_tag(rows, step), run)
    with (export := tmp_path / "history.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, sorted({tag for row in rows for tag in row}))
        table.writeheader()
        table.writerows(rows)
    (verdict,) = stabilizer.diagnose(export)
    assert verdict.status == "rescued"
    assert [(e.step, e.kind) for e in verdict.events] == [
        (e.step, e.kind) for e in run.watcher.events if e.kind != "limited"
    ]


@pytest.mark.parametrize("loop", KINDS)
def test_mlflow(loop, tmp_path, monkeypatch):
    store = (tmp_path / "store").as_uri()
    settings = {"DISABLE_TELEMETRY": "true", "ALLOW_FILE_STORE": "true", "TRACKING_URI": store}
    for name, value in settings.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    mlflow, run = pytest.importorskip("mlflow"), Run(tmp_path, RESCUE)
    mlflow.set_tracking_uri(store)
    with mlflow.start_run() as active:
        run_id = active.info.run_id
        arguments = {
            Run.plain: {"writer": mlflow.log_metrics},
            Run.lightning: {"logger": loggers.MLFlowLogger(tracking_uri=store, run_id=run_id)},
            Run.trainer: {"report_to": "mlflow"},
        }[loop]
        loop(run, **arguments)
    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    points = [
        p for tag in client.get_run(run_id).data.metrics for p in client.get_metric_history(run_id, tag)
    ]
    assert_complete(by_tag({p.key: p.value, "step": p.step} for p in points), run)


def test_a_list_of_lightning_loggers_in_a_plain_loop(tmp_path):
    board = loggers.TensorBoardLogger(tmp_path, "board")
    run = Run(tmp_path, RESCUE).plain(writer=[board, lightning.fabric.loggers.CSVLogger(tmp_path)])
    assert_complete(from_csv(tmp_path), run)
    assert_complete(from_tensorboard(board.log_dir), run)
    assert "stabilizer/events/text_summary" in EventAccumulator(board.log_dir).Reload().Tags()["tensors"]


def test_lightnings_csv_logger(tmp_path):
    run = Run(tmp_path, RESCUE).lightning(logger=loggers.CSVLogger(tmp_path))
    assert_complete(from_csv(tmp_path), run)


def test_fabrics_log_dict(tmp_path):
    logger = lightning.fabric.loggers.CSVLogger(tmp_path)
    run = Run(tmp_path, RESCUE).fabric(loggers=logger)
    logger.finalize("success")
    assert_complete(from_csv(tmp_path), run)


def test_accelerates_log(tmp_path):
    run = Run(tmp_path, RESCUE).accelerate(log_with="tensorboard")
    assert_complete(from_tensorboard(tmp_path / "run"), run)


def test_the_trainers_history_and_tensorboard_and_not_its_console(tmp_path, capsys):
    run = Run(tmp_path, RESCUE).trainer(report_to="tensorboard", logging_steps=4)
    history = by_tag(run.hugging_face.state.log_history)
    assert_complete(history, run)
    assert run.watcher.events[-1].message in history["stabilizer/message"][run.watcher.events[-1].step]
    assert list(history["loss"]) == list(range(4, STEPS + 1, 4))  # its own entries are all there
    (own,) = (path for path in tmp_path.glob("runs/*") if not path.name.startswith("stabilizer"))
    assert_complete(from_tensorboard(own), run)
    assert "entropy" not in capsys.readouterr().out


def test_a_writer_that_takes_only_scalars(tmp_path):
    writer = mock.Mock(spec=["add_scalar"])
    run = Run(tmp_path, RESCUE).plain(writer=writer)
    points = (call.args for call in writer.add_scalar.call_args_list)
    assert_complete(by_tag({tag: value, "step": step} for tag, value, step in points), run)
