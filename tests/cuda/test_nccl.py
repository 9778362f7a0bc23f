"""Two ranks over NCCL equal one process on a CPU. They share one GPU, as if each had a machine of its own."""

from functools import cache, partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from tests.sharded.decoder import Decoder
from tests.sharded.launch import on_ranks
from tests.sharded.lightning_fsdp import assert_equal_one_process, fsdp_runs
from tests.sharded.scenarios import assert_alike, scenario
from tests.sharded.stacks import alone, by_rank, split_heads, stack_of

pytestmark = [pytest.mark.cuda, pytest.mark.real_gpu]
NAMES = ("rescue", "repair", "σReparam, limit", "QK-clip", "skip")


@cache
def mesh():
    return init_device_mesh("cuda", (2,))


def on_gpu(stack):
    backward = stack.backward
    stack.backward = lambda batch: backward(batch.cuda())
    return stack


def ddp(collapses):
    model = torch.nn.parallel.DistributedDataParallel(Decoder().cuda())
    return on_gpu(stack_of(model, collapses, share=by_rank()))


def fsdp2(collapses, **options):
    model = Decoder()
    for module in [*model.blocks.values(), model]:
        fully_shard(module, mesh=mesh(), **options)
    return on_gpu(stack_of(model, collapses, share=by_rank()))


def tensor(collapses):
    return on_gpu(stack_of(split_heads(Decoder().cuda(), mesh()), collapses))


STACKS = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "tensor": tensor,
    "fsdp2 with offload": partial(fsdp2, offload_policy=CPUOffloadPolicy()),
}


def all_runs(folder):
    runs = {(stack, name): scenario(build, name) for stack, build in STACKS.items() for name in NAMES}
    return runs | {"lightning": fsdp_runs(folder, "cuda")}


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, all_runs, backend="nccl")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stack", STACKS)
def test_a_plain_loop(ranks, stack, name):
    assert_alike(ranks[0][stack, name], scenario(alone, name))
    assert ranks[1][stack, name]["events"] == ranks[0][stack, name]["events"]


def test_lightning_with_fsdp(ranks):
    assert_equal_one_process(ranks[0]["lightning"])
