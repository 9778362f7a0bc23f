"""Other shapes of weight and other ways to place them, against one process."""

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import stabilizer
from stabilizer.distributed import raise_on_all_ranks
from stabilizer.remedies import weight_bounds
from tests.sharded.launch import on_ranks
from tests.sharded.stacks import mesh

pytestmark = pytest.mark.sharded

LAYOUTS = {  # a weight's shape, and its placements on a 2 × 2 mesh
    "uneven rows and columns": ((131, 135), [Shard(0), Shard(1)]),
    "fewer rows than ranks": ((3, 7), [Shard(0), Shard(0)]),
    "packed gate and up": ((136, 132), [Shard(1), _StridedShard(0, split_factor=2)]),
    "replicated": ((5, 6), [Replicate(), Replicate()]),
    "convolution": ((6, 4, 3, 3), [Shard(0), Shard(1)]),
    "whole experts": ((3, 6, 5), [Replicate(), Shard(0)]),
    "split experts": ((2, 130, 132), [Shard(1), Shard(0)]),
}


class Experts(nn.Module):
    pass


def trained(_, sharded):
    """Each weight after steps under σReparam, and after a cap at half its norm."""

    def place(tensor, placements):
        return (
            distribute_tensor(tensor, mesh(a=2, b=2), placements, src_data_rank=None) if sharded else tensor
        )

    def whole():
        return {
            n: (m.weight.full_tensor() if sharded else m.weight).detach().clone() for n, m in model.items()
        }

    torch.manual_seed(0)
    model = nn.ModuleDict()
    for name, (shape, placements) in LAYOUTS.items():
        model[name] = Experts() if len(shape) == 3 else nn.Linear(1, 1, bias=False)
        model[name].weight = nn.Parameter(place(torch.randn(shape, dtype=torch.float64), placements))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    for _ in range(3):
        for name, (shape, placements) in LAYOUTS.items():
            model[name].weight.grad = place(torch.randn(shape, dtype=torch.float64), placements)
        optimizer.step()
    stepped, weights = whole(), weight_bounds.trained_weights(model, [optimizer])
    with raise_on_all_ranks():
        healthy = weight_bounds.measure(weights)
        counts = weight_bounds.enforce(weights, {key: [0, high / 2] for key, (_, high) in healthy.items()})
    return stepped, healthy, counts, whole()


def test_sigma_reparam_and_the_cap_on_every_layout():
    expected = trained(None, False)
    assert expected[2] == (len(LAYOUTS), 0)
    for rank in on_ranks(4, trained, True):
        torch.testing.assert_close(rank, expected, atol=1e-6, rtol=1e-6)


def pretrained_sample(_, folder, sharded):
    options = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=2)} if sharded else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()
    monitor, ids = stabilizer.AttentionMonitor(model), torch.arange(24).view(2, 12)
    with monitor.watch(0):
        model(ids, labels=ids).loss.backward()
    monitor.update(0)
    return {name: vars(stats) for name, stats in monitor.latest.layers.items()}


@pytest.mark.parametrize("kind", ["llama", "phi3"], ids=["grouped queries", "gathered queries"])
def test_the_tensor_parallel_plans_of_transformers(kind, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    found = on_ranks(2, pretrained_sample, tmp_path, True)[1]
    torch.testing.assert_close(found, pretrained_sample(None, tmp_path, False), atol=1e-4, rtol=1e-4)
