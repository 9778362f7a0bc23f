import os
import time
from dataclasses import replace
from unittest import mock

import pytest

from stabilizer import measuring
from stabilizer.recipes.benchmarks.architectures.checking import check
from stabilizer.recipes.benchmarks.architectures.run import check_in_subprocess
from tests.cli.command import refusal, run, summary_in


@pytest.mark.slow
def test_the_command_counts_and_resumes(tmp_path):
    out = tmp_path / "out"
    run(
        "bench",
        "architectures",
        "--only",
        "llama",
        "--only",
        "transformers/resnet",
        "--timeout",
        90,
        "--out",
        out,
    )
    run(
        "bench", "architectures", "--only", "longformer", "--only", "longt5", "--timeout", 90, "--resume", out
    )
    summary = summary_in(out)
    assert summary["counts"]["all"] == {
        "right": 2,
        "declined": 1,
        "wrong": 0,
        "no attention": 1,
        "not built": 0,
    }
    assert summary["architectures"]["transformers/llama"]["check"] == "maps"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda entropy: entropy + 1e-3, "off by 0.001"),
        (lambda entropy: entropy.flip(0), "off by"),
        (lambda entropy: entropy[:2], "2 heads, not 6"),
        (lambda entropy: None, "no reason"),
    ],
)
def test_a_wrong_number_is_found_out(spoil, reason):
    def spoilt(totals, true=measuring.layer_stats):
        return replace(true(totals), entropy=spoil(true(totals).entropy))

    with mock.patch.object(measuring, "layer_stats", spoilt):
        result = check("transformers/llama")
    assert result["verdict"] == "wrong" and reason in result["reason"]


def dies_while_measured(name, *, on_stage):
    on_stage("wrong")
    os._exit(1)


def hangs_while_built(name, *, on_stage):
    time.sleep(600)


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_verdict():
    assert check_in_subprocess("", seconds=90, work=dies_while_measured) == {
        "verdict": "wrong",
        "reason": "its process died",
    }
    assert check_in_subprocess("", seconds=0.1, work=hangs_while_built)["verdict"] == "not built"


def test_refusals(tmp_path):
    assert "matches no architecture" in refusal("bench", "architectures", "--only", "lama")
    assert "holds no summary" in refusal("bench", "architectures", "--resume", tmp_path)
    assert "Leave out --out" in refusal("bench", "architectures", "--resume", tmp_path, "--out", tmp_path)
