"""The benchmark of injected faults: its faults, its baseline, and its scores."""

import math
from dataclasses import replace

import pytest
import torch

from stabilizer.recipes.benchmarks.faults import scenarios
from stabilizer.recipes.benchmarks.faults.report import tables
from stabilizer.recipes.benchmarks.faults.run import planned_runs, result_of, summarize
from stabilizer.recipes.benchmarks.faults.scenarios import Scenario, with_flipped_bit
from stabilizer.recipes.benchmarks.faults.training import Run, SixSigmaRule
from tests.cli.command import refusal


def test_a_short_run_with_skipping_equals_the_oracle_and_one_without_is_lost(tmp_path, monkeypatch):
    monkeypatch.setitem(scenarios.FAMILIES, "gpt", replace(scenarios.FAMILIES["gpt"], steps=30, warmup=5))
    runs = [Run("gpt", 0, method, Scenario("nan", "late", 4)) for method in ("skip", "oracle", "nothing")]
    runs.append(Run("gpt", 0, "nothing", Scenario(length=4)))
    summary = summarize({run: result_of(run, tmp_path) for run in runs})
    skip, oracle, nothing, clean = summary["runs"]
    assert (skip["loss"], skip["skipped"], nothing["loss"]) == (oracle["loss"], 4, math.inf)
    assert summary["bad_batches"]["skip"]["nan"]["worst"] == pytest.approx(
        skip["loss"] / clean["loss"] - 1, abs=1e-4
    )
    assert summary["causes"]["skip"] == {"data": {"data": 1}}
    assert len(tables(summary)) == 4 and len(list(tmp_path.iterdir())) == 4


def test_every_fault_has_its_reference_and_no_family_is_both_tuned_on_and_scored():
    planned = set(planned_runs("llama"))
    lengths = {
        len(run.scenario.steps(scenarios.FAMILIES["llama"])) for run in planned if run.method == "oracle"
    }
    assert lengths == {3, 10, 40}
    assert all(Run("llama", 11, "nothing", Scenario(length=length)) in planned for length in lengths)
    assert not scenarios.TUNING.keys() & scenarios.HELD_OUT.keys()


def test_one_bit_flips():
    flipped = with_flipped_bit(torch.full((3, 4), 0.5), torch.Generator().manual_seed(0))
    assert sorted(flipped.flatten().tolist()) == [0.5] * 11 + [2.0**127]


def test_the_common_rule():
    rule = SixSigmaRule()
    assert not any(rule.is_bad(2.0 + 0.1 * (-1) ** i, 1.0) for i in range(200))
    assert [rule.is_bad(*step) for step in ((2.55, 1.0), (2.9, 1.0), (2.0, 1.1), (math.nan, 1.0))] == [
        False,
        True,
        True,
        True,
    ]


def test_an_unknown_family_is_refused(tmp_path):
    assert "--family takes gpt" in refusal(
        "bench", "detect", "--faults", "--family", "vit", "--traces", tmp_path
    )
