import pytest
import torch

import stabilizer
from tests.models import causal, reference


@pytest.mark.parametrize("normalize", [False, True])
def test_batches_of_different_sizes_pool_exactly(normalize):
    q, k = torch.randn(5, 4, 12, 8), torch.randn(5, 2, 12, 8)
    field = "normalized_entropy" if normalize else "entropy"
    metric = stabilizer.AttentionEntropy(normalize=normalize)
    first = metric(q[:1], k[:1], causal=True)
    metric.update(q[1:], k[1:], causal(12))
    torch.testing.assert_close(first, reference(q[:1], k[:1], causal(12))[field].float())
    torch.testing.assert_close(metric.compute(), reference(q, k, causal(12))[field].float())


def test_no_query_gives_nan():
    metric, q = stabilizer.AttentionEntropy(), torch.randn(1, 2, 3, 4)
    metric.update(q, q, torch.zeros(3, 3, dtype=torch.bool))
    assert metric.compute().isnan().all()


def test_wrong_shapes_are_refused():
    metric, q = stabilizer.AttentionEntropy(), torch.randn(1, 2, 3, 4)
    with pytest.raises(ValueError, match=r"\[batch, heads, queries, size\]"):
        metric.update(q[0], q[0])
    metric.update(q, q)
    with pytest.raises(ValueError, match="one metric per layer"):
        metric.update(q[:, :1], q[:, :1])


@pytest.mark.parametrize(
    "mask", [torch.ones(2, 1, 1, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.bool)]
)
def test_a_tokenizers_mask_is_refused_with_the_way_to_pass_it(mask):
    metric, q = stabilizer.AttentionEntropy(), torch.randn(2, 2, 3, 4)
    with pytest.raises(ValueError, match=r"mask\.bool\(\)\[:, None, None\]"):
        metric.update(q, q, mask)
