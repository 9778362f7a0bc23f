import math

import pytest
import torch

from stabilizer.recipes.experiments.explain import spans_by_position
from stabilizer.recipes.model import GPT, Architecture
from tests.cli.command import run, summary_in


@pytest.mark.slow
def test_the_figures_hold_the_known_values(tmp_path):
    run("explain", "--out", tmp_path)
    summary = summary_in(tmp_path)

    def at(part, curve, *values):
        return [summary[part][curve][summary[part]["values"].index(value)] for value in values]

    expected = [0.082, 0.864, 1.573, 1.923, 2.052, 2.078]
    assert at("temperature", "entropy", 0.2, 0.5, 1, 2, 5, 20) == pytest.approx(expected, abs=1e-3)
    assert at("head_size", "unscaled", 4, 16, 64, 256) == pytest.approx([1.76, 0.90, 0.41, 0.19], abs=0.03)
    assert at("head_size", "scaled", 4, 16, 64, 256) == pytest.approx([2.365] * 4, abs=0.03)
    assert at("length", "entropy", 4096) == pytest.approx([math.log(4096) - 0.5], abs=0.05)  # unit variance
    copy = summary["copy"]
    assert copy["accuracy"] > 0.99 and min(map(min, copy["normalized_entropy"])) < 0.2
    assert copy["events"] == []
    assert (tmp_path / "entropy.png").exists() and (tmp_path / "copy.png").exists()


def test_span_by_position_is_that_of_the_attention_map():
    model, tokens = GPT(Architecture(layers=1), length=8), torch.randint(256, (5, 8))
    block = model.blocks[0]
    block.attn.qkv.weight.data *= 10
    q, k, _ = block.attn.project(block.attn_norm(model.embed(tokens) + model.positions))
    weights = (q @ k.mT / 4 + torch.full((8, 8), -math.inf).triu(1)).softmax(-1)
    expected = torch.special.entr(weights).sum(-1).mean(0).exp()
    torch.testing.assert_close(spans_by_position(model, tokens)[0].float(), expected, atol=1e-3, rtol=0)
