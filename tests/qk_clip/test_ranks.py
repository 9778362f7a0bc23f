"""Replicas with other data stay alike. tests/sharded/test_stacks.py compares each stack with one process."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import stabilizer
from tests.qk_clip.clipping import Joint, clip_again, clip_once, max_logits
from tests.sharded.decoder import HEADS, Decoder, tokens
from tests.sharded.launch import on_ranks
from tests.sharded.stacks import mesh, shard

LIMIT = 1.0


def clipped(model, **options):
    """The first layer's max logits on this rank's data, before and after."""
    batch = tokens(dist.get_rank())
    before = max_logits(model, lambda: model(batch))
    clip_once(model, lambda: model(batch).sum().backward(), LIMIT, **options)
    return before["blocks.0.attn"], max_logits(model, lambda: model(batch))["blocks.0.attn"]


def one_rank_skips_a_layer():
    model = Decoder()
    monitor = stabilizer.AttentionMonitor(model, qk_clip=0.1, every_n_steps=1)
    counts = []
    for step in range(2):
        with monitor.watch(step):
            for block in list(model.blocks.values())[: 1 if step == 0 and dist.get_rank() else 2]:
                block(model.embed(tokens(0)) * 3)
        monitor.update(step)
        counts.append(monitor.latest.clipped_heads)
    return counts, model.state_dict()


def one_rank_has_no_images():
    torch.manual_seed(0)
    model, (text, image) = Joint(), torch.randn(2, 2, 5, 8)
    monitor, said = clip_once(
        model, lambda: model(text, image if dist.get_rank() else None), 0.1, every_n_steps=1
    )
    assert monitor.latest.clipped_heads == 0 and "different weights of it" in said[0]
    clip_again(monitor, 1, lambda: model(text, image))
    assert monitor.latest.clipped_heads == 2
    return model.state_dict()


def metrics_that_one_rank_has_not_updated():
    entropy, similarity = stabilizer.AttentionEntropy(), stabilizer.QuerySimilarity()
    if dist.get_rank():
        entropy.update(torch.zeros(1, 3, 8, 4), torch.zeros(1, 3, 8, 4))
        similarity.update(torch.ones(1, 3, 8, 4))
    return entropy.compute().tolist(), similarity.compute().tolist()


def work(folder):
    warnings.filterwarnings("error", "stabilizer")
    replica, apart = DistributedDataParallel(Decoder()), Decoder()
    for module in (apart.blocks["0"].attn.q, apart.blocks["1"].attn.q, apart):
        fully_shard(module, mesh=mesh(dp=2))
    with pytest.raises(ValueError, match="Wrap whole blocks"):
        clipped(apart)
    wrapped = shard(stabilizer.sigma_reparam(Decoder()), mesh(dp=2))
    found = {"ddp": clipped(replica), "wrapped and sharded": clipped(wrapped)}
    found["images"] = one_rank_has_no_images()
    found["metrics"] = metrics_that_one_rank_has_not_updated()
    return found | {"weights": replica.state_dict(), "skipped": one_rank_skips_a_layer()}


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, work)


@pytest.mark.parametrize("stack", ["ddp", "wrapped and sharded"])
def test_the_greatest_logit_of_all_ranks_comes_down_to_the_limit(ranks, stack):
    before, after = torch.stack([torch.stack(rank[stack]) for rank in ranks]).amax(0)
    assert (before > LIMIT).any() and (before < LIMIT).any()
    assert not torch.equal(ranks[0][stack][0], ranks[1][stack][0])
    torch.testing.assert_close(after, before.clamp(max=LIMIT), rtol=1e-3, atol=0)


def test_replicas_stay_alike_even_if_one_has_not_seen_a_layer(ranks):
    for key in ("weights", "skipped", "images"):
        torch.testing.assert_close(ranks[0][key], ranks[1][key], atol=0, rtol=0)
    first, second = ranks[0]["skipped"][0]
    assert first == HEADS <= second


def test_a_metric_needs_no_update_on_every_rank(ranks):
    """It is here because these ranks are running anyway."""
    for rank in ranks:
        assert rank["metrics"] == (pytest.approx([math.log(8)] * 3), pytest.approx([1.0] * 3))
