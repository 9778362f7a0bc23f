import json
import math
import re
import subprocess
import sys
from statistics import fmean

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stabilizer.errors import InputError
from stabilizer.recipes import setups
from stabilizer.recipes.data.tokens import read_text
from stabilizer.recipes.experiments.find_lr import MAX_RUNS, find_stable_lr
from stabilizer.recipes.runner import TrainingResult
from stabilizer.records import ALARMS, Event
from tests.cli.command import refusal, run, summary_in

NAMES = ["baseline", "doubled", "doubled_repaired", "doubled_reparam", "doubled_limited"]


def alarms(result):
    return [event["kind"] for event in result["events"] if event["kind"] in ALARMS]


@pytest.mark.slow
def test_doubling_the_rate_collapses_and_every_remedy_helps(tmp_path, capsys):
    run("collapse", "gpt", "--steps", 400, "--out", tmp_path)
    results = [summary_in(tmp_path)["runs"][name] for name in NAMES]
    baseline, doubled, repaired, fixed, limited = results
    assert limited["final_loss"] <= 1.02 * baseline["final_loss"]
    assert doubled["lr"] == repaired["lr"] == fixed["lr"] == limited["lr"] == 2 * baseline["lr"]
    assert doubled["final_loss"] >= 1.2 * baseline["final_loss"]
    assert max(repaired["final_loss"], fixed["final_loss"]) <= 0.95 * doubled["final_loss"]
    assert alarms(doubled)[-1] == "collapse" and not any(map(alarms, (baseline, repaired, fixed, limited)))
    assert repaired["events"][0]["kind"] == "limited" and repaired["max_logit"] < doubled["max_logit"] / 5

    curves = EventAccumulator(str(tmp_path / "doubled")).Reload()
    last = [curves.Scalars(tag)[-1].value for tag in curves.Tags()["scalars"] if "normalized_entropy/" in tag]
    assert fmean(last) == pytest.approx(doubled["normalized_entropy"], abs=1e-5)
    assert Image.open(tmp_path / "collapse.png").width > 1000
    printed = "".join(capsys.readouterr())
    assert f"tensorboard --logdir {tmp_path}" in printed
    assert "\r" not in printed and printed.count("\n") < 25  # no terminal, so no progress bars


@pytest.mark.slow
def test_the_vit_learns_digits_and_says_when_the_rates_are_too_low(tmp_path, capsys):
    run("collapse", "vit", "--lr", 0.002, "--steps", 80, "--out", tmp_path)
    results = summary_in(tmp_path)["runs"]
    assert results["doubled"]["accuracy"] > 0.3 and not any(map(alarms, results.values()))
    assert "--find-lr" in capsys.readouterr().out


@pytest.mark.slow
def test_a_second_run_leaves_the_first_alone_and_repeats_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("collapse", "gpt", "--steps", 4)
    first = tmp_path / "logs" / "collapse-gpt"
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    run("collapse", "gpt", "--steps", 4)
    assert "already holds files" in refusal("collapse", "gpt", "--out", first)
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == before
    assert summary_in(first.with_name("collapse-gpt-2")) == summary_in(first)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"short", "too short"),
        ("é".encode("utf-16") * 999, "UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_unusable_text_is_refused_before_anything_is_written(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert cause in refusal("collapse", "gpt", "--data", tmp_path / "text", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    ["--lr 0", "--lr nan", "--devices 0", "--devices many", "--strategy no", "--strategy ddp_spawn"],
)
def test_a_bad_option_is_named_before_anything_is_written(tmp_path, options):
    assert options.split()[0] in refusal("collapse", "gpt", *options.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_error_is_one_line(tmp_path):
    command = [sys.executable, "-m", "stabilizer.cli", "collapse", "gpt", "--data", "absent"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_text_saved_on_windows_gives_the_same_tokens(tmp_path):
    (tmp_path / "text").write_bytes("café\r\nau lait\r\n".encode("utf-8-sig"))
    assert bytes(read_text(tmp_path / "text", at_least=1).tolist()) == "café\nau lait\n".encode()


@pytest.mark.slow
def test_a_diverged_run_is_valid_json(tmp_path):
    run("collapse", "gpt", "--lr", "1e30", "--steps", 12, "--out", tmp_path)
    strict = json.loads((tmp_path / "summary.json").read_bytes(), parse_constant=pytest.fail)
    assert strict["runs"]["doubled"]["final_loss"] is None
    assert alarms(strict["runs"]["doubled"]) == ["non_finite"]


@pytest.mark.slow
def test_two_processes_write_one_result(tmp_path):
    options = ["collapse", "vit", "--steps", "4", "--devices", "2", "--strategy", "ddp"]
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two devices")
    done = subprocess.run(
        [sys.executable, "-m", "stabilizer.cli", *options],
        cwd=tmp_path,
        capture_output=True,
        timeout=200,
    )
    assert done.returncode == 0 and done.stdout.count(b"Summary:") == 1, done.stderr.decode()
    (folder,) = (tmp_path / "logs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]
    assert [len(list((folder / name).glob("events.*"))) for name in NAMES] == [1] * len(NAMES)
    assert summary_in(folder)["hardware"]["devices"] == "2"


@pytest.mark.parametrize("recipe", [setups.gpt, setups.vit])
def test_the_large_models_have_ten_million_parameters_and_read_their_data(recipe):
    setup = recipe(large=True)
    model = setup.build(0)
    inputs, targets = next(setup.task.batches(torch.Generator()))
    assert sum(parameter.numel() for parameter in model.parameters()) >= 10_000_000
    assert model(inputs[:1]).shape[:-1] == targets[:1].shape


def scripted(final_losses, alarmed=()):
    """Runs that start at a loss of 5."""
    return lambda lr: TrainingResult(
        [5.0] + [final_losses[lr]] * 40, [], [Event(0, "collapse", (), "")] * (lr in alarmed)
    )


def test_the_search_stops_at_the_first_harmed_rate():
    losses = {1: 4.0, 2: 2.0, 4: 2.15, 8: 2.25, 16: 5.0}  # harm begins at 10% above the best
    lr, tried = find_stable_lr(scripted(losses), 1)
    assert (lr, list(tried)) == (4, [1, 2, 4, 8])


def test_the_search_goes_down_from_a_rate_that_already_fails():
    lr, tried = find_stable_lr(scripted({2: 2.0, 4: 3.0, 8: math.nan}, alarmed=[4]), 8)
    assert (lr, list(tried)) == (2, [8, 4, 2])


@pytest.mark.slow
def test_seeds_are_compared_with_their_best_plain_rate(tmp_path, capsys):
    run(
        "collapse",
        "gpt",
        "--norm",
        "pre",
        "--lr",
        0.001,
        "--steps",
        6,
        "--ladder",
        "--seeds",
        2,
        "--out",
        tmp_path,
    )
    printed = capsys.readouterr().out
    for seed in (0, 1):
        summary = summary_in(tmp_path / f"seed-{seed}")
        plain = {row["lr"]: row["final_loss"] for row in summary["ladder"] if not row["reparam"]}
        assert list(plain) == pytest.approx([0.00025, 0.0005, 0.000707, 0.001, 0.001414, 0.002], rel=1e-3)
        assert (summary["seed"], summary["architecture"]["norm"]) == (seed, "pre")
        gap = summary["runs"]["doubled_reparam"]["final_loss"] / min(plain.values()) - 1
        assert re.search(
            rf"^ *{seed} +{min(plain.values()):.3f} .* {re.escape(f'{gap:+.1%}')}", printed, re.M
        )
    assert (tmp_path / "ladder.png").exists()


def test_the_search_gives_up():
    with pytest.raises(InputError, match=f"from 1 to {2 ** (MAX_RUNS - 1)}"):
        find_stable_lr(scripted({2**i: 2.0 for i in range(99)}), 1)


@pytest.mark.slow
def test_the_found_pair_becomes_the_baseline_and_the_doubled_run(tmp_path):
    run("collapse", "gpt", "--find-lr", "--lr", 0.02, "--steps", 20, "--out", tmp_path)
    summary = summary_in(tmp_path)
    assert [summary["runs"][name] for name in NAMES[:2]] == summary["search"][-2:]
    assert all(any((tmp_path / name).glob("events.*")) for name in NAMES)
