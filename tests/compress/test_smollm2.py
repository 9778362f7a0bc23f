"""SmolLM2-135M in float32, against values from a separate implementation."""

import pytest
import torch
import transformers

from stabilizer.compress import kv_budget, rank_layers
from stabilizer.compress.pruning import watch_blocks
from stabilizer.compress.stack import find_stack
from stabilizer.stats.similarity import adjacent_similarity
from tests.compress.decoders import Masked, generate, logits
from tests.heads.licence import apache_ids

pytestmark = pytest.mark.download
NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def ids():
    return apache_ids(transformers.AutoTokenizer.from_pretrained(NAME))


def assert_row(similarity, expected):
    """Layers 0, 1, 5, 11, 16, 20 and 29, then the mean of all 30."""
    found = [*similarity[[0, 1, 5, 11, 16, 20, 29]].tolist(), similarity.mean().item()]
    assert len(similarity) == 30 and found == pytest.approx(expected, abs=0.002)


def test_q_similarity_of_the_last_32_queries_after_rope(model, ids):
    with torch.no_grad(), kv_budget(model, 128) as evictions:
        model(ids, logits_to_keep=1)
    assert_row(evictions[0].q_similarity[0], [0.612, 0.640, 0.677, 0.644, 0.788, 0.690, 0.786, 0.719])


def test_q_similarity_of_all_queries_before_rope(model, ids):
    assert_row(rank_layers(model, ids).q_similarity, [0.749, 0.786, 0.751, 0.768, 0.854, 0.677, 0.805, 0.769])


def test_q_similarity_of_adjacent_queries_before_rope(model, ids):
    found, stack = [], find_stack(model)
    with watch_blocks(stack, lambda *block: found.append(adjacent_similarity(block[-1]).mean())):
        stack.decoder(ids, use_cache=False)
    assert_row(torch.stack(found), [0.728, 0.790, 0.787, 0.824, 0.927, 0.827, 0.874, 0.838])


def test_eviction_equals_masking_the_evicted_keys(model, ids):
    reference = Masked(model)
    kept = reference.evict(ids[:, :160], 64, window=32)
    with kv_budget(model, 64) as evictions:
        output = generate(model, ids[:, :160])
    assert evictions[0].kept.tolist() == [kept]
    torch.testing.assert_close(logits(output), logits(reference.generate(ids[:, :160])), atol=2e-3, rtol=0)
