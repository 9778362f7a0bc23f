"""Exports from wandb, which have the columns and rows that somebody chose."""

import csv
import json

import pytest

import stabilizer
from tests.diagnosis.logs import LAYERS

STEPS = range(0, 400, 10)
EVENTS = ("stabilizer/event/", "event_")


def values(entropy, logit, loss, lr=0.01):
    """A sample in which only the last layer is as given."""
    row = {
        "stabilizer/normalized_entropy": (0.9 + entropy) / 2,
        "stabilizer/max_logit": logit,
        "stabilizer/loss": loss,
        "stabilizer/loss_noise": 0.01,
        "stabilizer/lr": lr,
        "update_ratio/blocks.1": 0.001,
    }
    for layer, (share, largest) in zip(LAYERS, [(0.9, 1.0), (entropy, logit)], strict=True):
        row[f"attention_normalized_entropy/{layer}"], row[f"attention_max_logit/{layer}"] = share, largest
        row[f"attention_entropy/{layer}"], row[f"attention_effective_span/{layer}"] = 2 * share, 7**share
    return row


def healthy():
    """By step. The loss falls from 4 to 1 in the first 100."""
    return {step: values(0.9, 2.0, max(1.0, 4 - 0.03 * step)) for step in STEPS}


def marks(kind):
    return {f"stabilizer/event/{kind}": 1, f"event_{kind}/{LAYERS[1]}": 1}


def collapsed():
    log = healthy() | {step: values(0.01, 5000.0, 3.0) for step in STEPS if step >= 200}
    log[200] |= marks("warning")
    log[210] |= marks("collapse")
    return log


def repaired():
    """The repair sets the loss back to where it began, and it never gets as low again."""
    log = collapsed() | {step: values(0.9, 2.0, 4 - step / 1000, lr=0.001) for step in STEPS if step > 210}
    log[210] |= marks("repaired")
    return log


def write(path, rows):
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, dict.fromkeys(tag for row in rows for tag in row), quoting=csv.QUOTE_ALL)
        table.writeheader()
        table.writerows(rows)
    return path


def chart(folder, runs, *, only=("",), without=(), prefix=""):
    """Diagnose a chart of the tags that start with one of ``only``, and with none of ``without``."""
    rows = [
        {"Step": step}
        | {
            f"{name} - {prefix}{tag}{suffix}": value
            for name, log in runs.items()
            for tag, value in log.get(step, {}).items()
            for suffix in ("", "__MIN", "__MAX")
            if tag.startswith(only) and not tag.startswith(without)
        }
        for step in STEPS
    ]
    return stabilizer.diagnose(write(folder / "export.csv", rows))


def test_a_chart_of_several_runs(tmp_path):
    found = chart(
        tmp_path, {"lr - high": collapsed(), "low": healthy(), "again": healthy(), "fix": repaired()}
    )
    assert [(verdict.name, verdict.status, verdict.inconclusive) for verdict in found] == [
        ("lr - high", "collapse", False),
        ("low", "healthy", False),
        ("again", "healthy", False),
        ("fix", "repaired", False),
    ]
    assert [(layer.name, layer.flagged) for layer in found[0].layers] == [
        (LAYERS[0], False),
        (LAYERS[1], True),
    ]


@pytest.mark.parametrize("prefix", ["", "train/"])
@pytest.mark.parametrize(
    "columns",
    [
        {"without": EVENTS},
        {"without": ("stabilizer/event/collapse", "event_collapse")},
        {"without": ("stabilizer/event/",)},
        {"only": ("attention_normalized_entropy", "attention_max_logit")},
        {"only": ("stabilizer/loss", "attention_normalized_entropy")},
        {"only": ("stabilizer/loss", "stabilizer/normalized_entropy", "stabilizer/event/collapse")},
    ],
)
def test_a_collapse_is_found_whatever_event_columns_are_missing(tmp_path, columns, prefix):
    (verdict,) = chart(tmp_path, {"run": collapsed()}, prefix=prefix, **columns)
    assert verdict.status == "collapse" and verdict.incident.step in (210, 220)


def test_the_whole_models_tags_show_a_collapse_of_all_layers_and_rule_out_none(tmp_path):
    everywhere = collapsed()
    for step in range(200, 400, 10):
        everywhere[step]["stabilizer/normalized_entropy"] = 0.01
    runs = {"all": everywhere, "one": collapsed(), "none": healthy()}
    found = chart(tmp_path, runs, only=("stabilizer/",), without=EVENTS)
    assert [(verdict.alarm, verdict.inconclusive) for verdict in found] == [
        (True, True),
        *[(False, True)] * 2,
    ]
    assert (found[0].incident.step, found[0].layers, found[2].status) == (210, [], "no alarm")


def test_a_chart_without_the_collapsed_layer_is_inconclusive(tmp_path):
    hidden = (f"attention_normalized_entropy/{LAYERS[1]}", *EVENTS)
    (verdict,) = chart(tmp_path, {"run": collapsed()}, without=hidden)
    assert not verdict.alarm and verdict.inconclusive


def test_some_columns_do_not_show_health(tmp_path):
    (verdict,) = chart(tmp_path, {"run": healthy()}, only=("attention_normalized", "attention_max"))
    assert (verdict.status, verdict.inconclusive) == ("no alarm", False)


@pytest.mark.parametrize(
    ("without", "status"),
    [
        (EVENTS, "no alarm"),
        (("stabilizer/lr", *EVENTS), "no alarm"),
        (("stabilizer/event/repaired", "event_", "attention_effective_span"), "no alarm"),
        (("stabilizer/event/collapse", "event_collapse"), "repaired"),
    ],
)
def test_a_repaired_run_has_no_standing_alarm(tmp_path, without, status):
    (verdict,) = chart(tmp_path, {"run": repaired()}, without=without)
    assert (verdict.status, verdict.inconclusive) == (status, status == "no alarm")
    assert (verdict.incident.kind, verdict.incident.step) == ("collapse", 210)


def test_an_alarm_whose_remedy_column_was_dropped_stands_but_is_inconclusive(tmp_path):
    runs = {"repaired": repaired(), "untreated": collapsed()}
    found = chart(tmp_path, runs, without=("stabilizer/event/repaired", "event_repaired"))
    assert [(verdict.alarm, verdict.inconclusive) for verdict in found] == [(True, True), (True, False)]
    assert "cannot tell" in found[0].notes[0]


def diverged(*, until=400):
    """From step 200 the loss is up and the weights move faster, while attention stays sound."""
    trouble = values(0.9, 2.0, 3.0) | {"update_ratio/blocks.1": 0.02}
    return healthy() | dict.fromkeys(range(200, until, 10), trouble)


@pytest.mark.parametrize(
    ("without", "expected"),
    [
        (EVENTS, [("diverged", False), ("recovered", False), ("healthy", False)]),
        (("stabilizer/loss_noise", *EVENTS), [("no alarm", True), ("no alarm", False), ("healthy", False)]),
    ],
)
def test_a_diverged_loss_is_never_healthy_when_the_events_are_lost(tmp_path, without, expected):
    runs = {"lasting": diverged(), "passing": diverged(until=250), "none": healthy()}
    found = chart(tmp_path, runs, without=without)
    assert [(verdict.status, verdict.inconclusive) for verdict in found] == expected


def test_a_lower_rate_alone_is_not_taken_for_a_remedy(tmp_path):
    log = collapsed() | {step: values(0.01, 1000.0, 3.0, lr=0.001) for step in STEPS if step > 210}
    assert chart(tmp_path, {"run": log}, without=EVENTS)[0].status == "collapse"


def test_a_second_collapse_whose_event_was_lost_stands(tmp_path):
    log = repaired() | {step: values(0.01, 5000.0, 3.7, lr=0.001) for step in STEPS if step >= 300}
    (verdict,) = chart(tmp_path, {"run": log})
    assert [(one.kind, one.step, one.ended) for one in verdict.incidents] == [
        ("collapse", 210, 210),
        ("collapse", 310, None),
    ]


def test_an_alarm_about_the_weights_stands_although_attention_is_sound(tmp_path):
    log = healthy()
    log[300]["stabilizer/event/non_finite"] = 1
    del log[390]["stabilizer/loss"]
    (verdict,) = chart(tmp_path, {"run": log}, without=("attention_effective_span",))
    assert (verdict.status, verdict.incident.step, verdict.incident.layers) == ("non_finite", 300, ())


def test_the_mean_of_a_group_of_runs_is_inconclusive(tmp_path):
    rows = [
        {"Step": step} | {f"group - {tag}": x for tag, x in row.items()} for step, row in healthy().items()
    ]
    tag = f"group - attention_normalized_entropy/{LAYERS[1]}"
    rows = [row | {f"{tag}__MIN": 0.01, f"{tag}__MAX": 0.99} for row in rows]
    (verdict,) = stabilizer.diagnose(write(tmp_path / "export.csv", rows))
    assert (verdict.status, verdict.inconclusive) == ("no alarm", True) and "grouping" in verdict.notes[0]


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl"])
@pytest.mark.parametrize(
    ("axis", "prefix"), [("_step", ""), ("trainer/global_step", ""), ("train/global_step", "train/")]
)
def test_a_history_goes_by_the_trainers_step(tmp_path, axis, prefix, suffix):
    rows = [
        {"_step": count, axis: step} | {prefix + tag: value for tag, value in row.items()}
        for count, (step, row) in enumerate(collapsed().items())
    ]
    rows.append({"_step": 1000, "eval/accuracy": 0.5})
    path = tmp_path / f"history{suffix}"
    if suffix == ".csv":
        write(path, rows)
    else:
        path.write_text(json.dumps(rows) if suffix == ".json" else "\n".join(map(json.dumps, rows)))
    (verdict,) = stabilizer.diagnose(path)
    assert (verdict.name, verdict.status) == (path.name, "collapse")
    assert (verdict.incident.step, verdict.last_step) == (210, 390)


def test_two_histories_in_one_table_are_two_runs_unless_their_rows_are_mixed(tmp_path):
    rows = [{"_step": step} | row for log in (collapsed(), healthy()) for step, row in log.items()]
    path = write(tmp_path / "export.csv", rows)
    assert [verdict.status for verdict in stabilizer.diagnose(path)] == ["collapse", "healthy"]
    (mixed,) = stabilizer.diagnose(write(path, sorted(rows, key=lambda row: row["_step"])))
    assert mixed.inconclusive and "another run" in mixed.notes[0]


def test_a_point_beside_decimal_commas_is_not_guessed_at(tmp_path):
    (path := tmp_path / "export.csv").write_text("step;stabilizer/normalized_entropy\n0;0,9\n1.000;0,8\n")
    (verdict,) = stabilizer.diagnose(path)
    assert verdict.last_step == 0 and "line 3 has '1.000'" in verdict.notes[0]


def test_a_chart_over_time_and_renamed_tags_are_refused_with_the_cause(tmp_path):
    path = write(tmp_path / "export.csv", [{"Relative Time (Process)": 3.5, "run - stabilizer/loss": 2.0}])
    with pytest.raises(ValueError, match="x-axis"):
        stabilizer.diagnose(path)
    with pytest.raises(ValueError, match="Keep the tags' names"):
        stabilizer.diagnose(write(path, [{"step": 0, "Stabilizer/loss": 2.0, "Stabilizer/max logit": 900}]))
