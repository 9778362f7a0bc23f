"""As test_torch.py, for the private names of torch.distributed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.experimental import context_parallel

from stabilizer import _torch


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("original", [False, True])
def test_fsdp1_is_told_from_fsdp2(mesh, original):
    first = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"), use_orig_params=original)
    assert any(map(_torch.is_managed_by_fsdp1, first.modules()))
    assert not _torch.is_managed_by_fsdp1(fully_shard(nn.Linear(2, 2), mesh=mesh))


def test_the_mock_step_of_a_distributed_checkpoint_is_told_from_a_real_one():
    optimizer, seen = torch.optim.Adam((layer := nn.Linear(2, 2)).parameters()), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(_torch.is_priming_optimizer()))
    get_optimizer_state_dict(layer, optimizer)
    optimizer.step()
    assert seen == [True, False]


def test_context_parallelism_is_seen_while_it_lasts(mesh):
    with context_parallel(mesh, buffers=[torch.ones(2, 4)], buffer_seq_dims=[1]):
        assert _torch.in_context_parallel()
    assert not _torch.in_context_parallel()


def test_only_real_microbatches_of_a_pipeline_count(mesh):
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_pre_hook(lambda *_: seen.append(_torch.in_pipeline_rehearsal()))
    ScheduleGPipe(PipelineStage(layer, 0, 1, torch.device("cpu")), 2).step(torch.ones(4, 2))
    assert seen == [True, False, False]
