import pytest
import torch
import torch.nn.functional as F

from stabilizer.metrics import QuerySimilarity
from stabilizer.stats.similarity import adjacent_similarity, lag_similarity


def by_loop(query, real, *, adjacent, window):
    """[heads], one pair at a time."""
    means = []
    for vectors, marks in zip(query.double(), real, strict=True):
        kept = [t for t in range(len(marks)) if marks[t]][-(window or 0) :]
        pairs = [(s, t) for s in kept for t in kept if (t == s + 1 if adjacent else s < t)]
        if pairs:
            cosines = [F.cosine_similarity(vectors[:, s], vectors[:, t]) for s, t in pairs]
            means.append(torch.stack(cosines).mean(0))
    return torch.stack(means).mean(0).float()


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize("window", [None, 3, 50])
def test_the_metric_pools_padded_batches_exactly(adjacent, window):
    query = torch.randn(5, 2, 9, 4) + 0.5
    real = torch.ones(5, 9, dtype=torch.long)
    real[1, :3] = real[2, 6:] = real[3, 1:] = real[4, 7] = 0
    expected = by_loop(query, real, adjacent=adjacent, window=window)
    query.transpose(1, 2)[real == 0] = torch.nan
    metric = QuerySimilarity(adjacent=adjacent, window=window)
    metric(query[:1])
    metric(query[1:], real[1:])
    torch.testing.assert_close(metric.compute(), expected)


@pytest.mark.parametrize("adjacent", [False, True])
def test_a_single_query_has_no_similarity(adjacent):
    assert QuerySimilarity(adjacent=adjacent)(torch.randn(2, 3, 1, 4)).isnan().all()


def test_half_precision_and_autocast_do_not_change_it():
    query = (torch.randn(1, 2, 300, 8) + 1).bfloat16()
    with torch.autocast("cpu"):
        value = QuerySimilarity()(query)
    torch.testing.assert_close(value, QuerySimilarity()(query.float()))


def test_bad_arguments_are_refused():
    metric, query = QuerySimilarity(), torch.randn(2, 3, 5, 4)
    with pytest.raises(ValueError, match="at least 2"):
        QuerySimilarity(window=1)
    with pytest.raises(ValueError, match=r"\[batch, tokens\]"):
        metric.update(query, torch.ones(2, 4))
    with pytest.raises(ValueError, match="additive"):
        metric.update(query, torch.full((2, 5), -torch.inf))
    metric.update(query)
    with pytest.raises(ValueError, match="one metric per layer"):
        metric.update(query[:, :2])


def test_a_steady_turn_gives_the_cosine_of_its_angle():
    angles = 0.3 * torch.arange(40.0)
    vectors = torch.stack([angles.cos(), angles.sin()], -1) * (1 + torch.rand(40, 1))
    torch.testing.assert_close(adjacent_similarity(vectors), angles[1].cos())
    torch.testing.assert_close(lag_similarity(vectors, 12), angles[:13].cos())
