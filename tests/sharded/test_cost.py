"""What a rank sends and keeps. With -s it prints the figures of docs/sharded.md."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stabilizer
from tests.sharded import stacks
from tests.sharded.decoder import WIDTH, Decoder, tokens
from tests.sharded.launch import on_ranks
from tests.sharded.scenarios import train, watch

pytestmark = pytest.mark.sharded
LAYERS, HEADS = 80, 64


class Traffic(TorchDispatchMode):
    """Each collective's name and bytes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented
        if "c10d" in str(func):
            self.calls.append((func.__name__, sum(x.nbytes for x in tree_leaves(args) if torch.is_tensor(x))))
        return func(*args, **kwargs or {})


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out = nn.Linear(HEADS, 2 * HEADS), nn.Linear(2 * HEADS, HEADS)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (-1, 2)).transpose(1, 2)
        return x + self.out(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)) / LAYERS


def sample_traffic(_):
    found = {}
    for shares in (1, 2):
        torch.manual_seed(0)
        model = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        for layer in model if shares > 1 else ():
            over = stacks.mesh(dp=dist.get_world_size() // 2, tp=2)["tp"]
            parallelize_module(layer, over, {"q": ColwiseParallel(), "out": RowwiseParallel()})
        monitor = stabilizer.AttentionMonitor(model, every_n_steps=2)
        for step in range(5):
            with monitor.watch(step), torch.no_grad():
                model(torch.randn(1, 4, HEADS))
            with Traffic() as traffic:
                monitor.update(step, loss=1.0, lr=0.1)
            found[shares, step] = traffic.calls
    return found


def test_a_sample_takes_two_all_reduces_whose_size_does_not_depend_on_the_ranks():
    two, four = (on_ranks(count, sample_traffic)[-1] for count in (2, 4))
    for shares in (1, 2):
        assert two[shares, 4] == four[shares, 4] and four[shares, 3] == []
        names, sizes = zip(*four[shares, 4], strict=True)
        assert names == ("allreduce_.default",) * 2
        assert sum(sizes) == 8 * (LAYERS * (7 * HEADS + shares) + 5 * 2 * LAYERS + 136 + 3 * 2)
        first = [(len(rank[shares, 0]), sum(size for _, size in rank[shares, 0])) for rank in (two, four)]
        print(f"\n{shares} shares: {sum(sizes):,} bytes. The first sample, on 2 and 4 ranks: {first}")


def holdings(_, name):
    """The entries in a snapshot, and the largest collective of σReparam's step and of a repair."""
    monitor = watch(stack := stacks.STACKS[name](False), on_collapse="rescue")
    train(stack, monitor, range(3))
    snapshot = list(monitor._remedy._snapshots.kept.values())[-1].result()
    found = {"snapshot": sum(x.numel() for x in tree_leaves(snapshot) if torch.is_tensor(x))}
    if name == "fsdp2":
        stabilizer.sigma_reparam(stack.model, optimizer=stack.optimizer, include="blocks")
        stack.backward(tokens(0))
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            stack.step()
        found["step"] = [call.args[0].numel() for call in reduce.call_args_list]
    return found


@pytest.mark.parametrize("stack", ["fsdp2", "fsdp1", "zero 1", "zero 3"])
def test_a_snapshot_holds_one_ranks_shards_and_sigma_reparam_sends_only_vectors(stack):
    whole = 3 * sum(weight.numel() for weight in Decoder().parameters())  # with Adam's two moments
    for rank in on_ranks(2, holdings, stack):
        assert rank["snapshot"] == pytest.approx(whole / 2, rel=0.01)
        if stack == "fsdp2":  # for eight matrices of one shape
            assert rank["step"] == [32, 8, *[8 * 4 * WIDTH] * 4, 8 * WIDTH]
