"""Whatever logger a real run had, the findings are those of its monitor."""

import csv
import io
import re

import pytest
import torch
from lightning.fabric import loggers as fabric
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import stabilizer
from stabilizer.loggers import tensorboard
from tests.diagnosis.logs import falling, log
from tests.integrations.harness import time_to_spare
from tests.integrations.loops import Run


def assert_found(folder, run, status):
    (verdict,) = stabilizer.diagnose(folder)
    said = [(event.step, event.kind, event.layers) for event in run.watcher.events if event.kind != "limited"]
    assert (verdict.status, [(e.step, e.kind, e.layers) for e in verdict.events]) == (status, said)
    latest = run.watcher.latest
    assert verdict.last_loss == pytest.approx(latest.loss)
    entropies = {layer.name: layer.last for layer in verdict.layers}
    assert entropies == pytest.approx(latest.layer_means("normalized_entropy"))
    return verdict


@pytest.mark.parametrize(("action", "status"), [("warn", "collapse"), ("rescue", "rescued")])
@pytest.mark.parametrize("prefix", ["", "x"])
@pytest.mark.parametrize("kinds", [[CSVLogger], [TensorBoardLogger], [CSVLogger, TensorBoardLogger]])
def test_lightnings_loggers(tmp_path, kinds, prefix, action, status):
    loggers = [kind(tmp_path, prefix=prefix) for kind in kinds]
    with time_to_spare():
        run = Run(tmp_path, {"on_collapse": action, "log_heads": True}).lightning(logger=loggers)
    verdict = assert_found(tmp_path, run, status)
    for layer in verdict.layers:
        assert layer.head_entropies == pytest.approx(run.watcher.latest.layers[layer.name].entropy.tolist())
    alarm = next(event for event in verdict.events if event.kind == "collapse")
    assert "attention has collapsed" in alarm.message


def test_the_trainers_own_log_is_the_same_run_and_stands_alone(tmp_path):
    run = Run(tmp_path, {}).trainer(report_to="tensorboard", logging_steps=4)
    assert assert_found(tmp_path, run, "collapse").events == run.watcher.events
    (own,) = (path for path in tmp_path.glob("runs/*") if not path.name.startswith("stabilizer"))
    assert_found(own, run, "collapse")


def test_scalars_as_tensors_under_two_prefixes(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:

        def under(prefix):
            return lambda values, step: [
                writer.add_scalar(prefix + tag, value, step, new_style=True) for tag, value in values.items()
            ]

        Run(tmp_path, {}).plain(writer=under("student/"))
        Run(tmp_path, {}, collapses=False).plain(writer=under("teacher/"))
        writer.add_tensor("student/train_loss", torch.ones(3), 30)
        writer.add_scalar("val/attention_entropy/own", 1.0, 30)
    found = [(verdict.name.split()[-1], verdict.status) for verdict in stabilizer.diagnose(tmp_path)]
    assert found == [("(student)", "collapse"), ("(teacher)", "healthy")]


def test_the_users_own_loss_as_a_tensor(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for step in range(3):
            writer.add_scalar("train/loss", step / 2, step, new_style=True, double_precision=step == 1)
    assert stabilizer.diagnose(tmp_path).logs[0].loss == {0: 0, 1: 0.5, 2: 1}


def test_the_overview_finds_prefixed_tags():
    charts = tensorboard._LAYOUT["Overview"]
    for tag in ("attention_entropy/a", "x-attention_entropy/a"):
        assert [name for name, (_, [pattern]) in charts.items() if re.match(pattern, tag)] == [
            "Entropy in nats, all layers"
        ]


@pytest.mark.parametrize("ids", [(), [1]])
def test_the_copies_of_a_run_are_one_run_that_goes_as_far_as_any(tmp_path, ids):
    log(tmp_path / "original", range(0, 100, 10), ids=ids)
    log(tmp_path / "same", range(0, 100, 10), ids=ids)
    log(tmp_path / "longer", range(0, 400, 10), lambda step: min(0.5, falling(step)), board=False, ids=ids)
    (verdict,) = stabilizer.diagnose(tmp_path)
    assert (verdict.status, verdict.last_step) == ("collapse", 390)


def test_two_runs_with_one_seed_are_two_runs(tmp_path):
    log(tmp_path / "a", range(0, 100, 10), ids=[1])
    log(tmp_path / "b", range(0, 100, 10), ids=[2])
    assert [verdict.name for verdict in stabilizer.diagnose(tmp_path)] == ["a", "b"]


def test_two_loggers_of_one_kind_are_one_run(tmp_path):
    run = Run(tmp_path, {}).plain(writer=[fabric.CSVLogger(tmp_path, name) for name in "ab"])
    assert_found(tmp_path, run, "collapse")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The run, and the rows that it logged."""
    folder = tmp_path_factory.mktemp("table")
    run = Run(folder, {}).lightning(logger=CSVLogger(folder))
    return run, list(csv.reader(next(folder.rglob("metrics.csv")).read_text().splitlines()))


def as_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


SAVED = {
    "excel": lambda rows: "\ufeff" + as_text(rows),
    "german": lambda rows: as_text(
        [rows[0], *([cell.replace(".", ",") for cell in row] for row in rows[1:])], delimiter=";"
    ),
    "titled": lambda rows: as_text([["My run"], [], *rows, [""] * len(rows[0])], delimiter="\t"),
    "pandas": lambda rows: as_text(
        [["", *rows[0]], *([i, *(cell and float(cell) for cell in row)] for i, row in enumerate(rows[1:]))]
    ),
    "capitals": lambda rows: as_text([[tag.upper() for tag in rows[0]], *rows[1:]]),
    "title case": lambda rows: as_text([[tag.title() for tag in rows[0]], *rows[1:]]),
    "newest first": lambda rows: as_text([rows[0], *reversed(rows[1:])]),
    "gaps as NaN": lambda rows: as_text([[cell or "NaN" for cell in row] for row in rows]),
    "gaps as 0": lambda rows: as_text([[cell or 0 for cell in row] for row in rows]),
    "no last line end": lambda rows: as_text(rows).rstrip(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(table, tmp_path, form):
    run, rows = table
    (path := tmp_path / "my run.csv").write_bytes(SAVED[form](rows).encode())
    assert not assert_found(path, run, "collapse").inconclusive


def test_a_bad_row_is_named_and_an_unfinished_one_is_no_damage(table, tmp_path):
    rows, path = [list(row) for row in table[1][:8]], tmp_path / "metrics.csv"
    path.write_text(as_text(rows))
    assert stabilizer.diagnose(tmp_path)[0].status == "healthy"
    path.write_text(as_text(rows)[:-90])
    (cut,) = stabilizer.diagnose(tmp_path)
    assert (cut.status, cut.inconclusive, cut.last_step) == ("no alarm", False, 10)
    rows[3][rows[0].index("stabilizer/loss")] = "#VALUE!"
    path.write_text(as_text(rows))
    (bad,) = stabilizer.diagnose(tmp_path)
    assert (bad.status, bad.inconclusive) == ("no alarm", True) and "line 4 has '#VALUE!'" in bad.notes[0]


def test_zeros_at_the_end_are_damage_and_a_foreign_table_is_not(table, tmp_path):
    for name, text in [("run", as_text(table[1][:8]) + "\0" * 999), ("eval", "task,score\nmmlu,0.3\n")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.csv").write_text(text)
    found = [(verdict.status, verdict.inconclusive) for verdict in stabilizer.diagnose(tmp_path)]
    assert found == [("no alarm", True), ("not measured", False)]


def test_a_tables_layers_come_in_the_order_of_their_numbers(tmp_path):
    layers = [f"h.{i}" for i in range(12)]
    tags = ["step", *sorted(f"attention_normalized_entropy/{layer}" for layer in layers)]
    (tmp_path / "metrics.csv").write_text(as_text([tags, [0] + [0.5] * 12]))
    assert [layer.name for layer in stabilizer.diagnose(tmp_path)[0].layers] == layers


def test_fabrics_two_loggers_are_one_run(tmp_path):
    loggers = [kind(tmp_path) for kind in (fabric.CSVLogger, fabric.TensorBoardLogger)]
    run = Run(tmp_path, {}).fabric(loggers=loggers)
    for logger in loggers:
        logger.finalize("success")
    assert_found(tmp_path, run, "collapse")


def test_tables_are_joined_by_their_ids(table, tmp_path):
    run, (header, *rows) = table
    column = header.index("stabilizer/log_id")
    resumed = [*rows[5][:column], 1, *rows[5][column + 1 :], rows[0][column]]
    for name, part in [("version_10", [resumed, *rows[6:]]), ("version_9", rows[:7])]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.csv").write_text(as_text([[*header, "stabilizer/resumed_log_id"], *part]))
    assert assert_found(tmp_path, run, "collapse").name == "version_9 + version_10"
