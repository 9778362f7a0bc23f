"""A layer has one name, however its model is wrapped, and whether or not every layer runs."""

import threading

import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import stabilizer
from tests.models import Attention, Tiny, assert_matches, batches, causal, reference

pytestmark = pytest.mark.filterwarnings("error:stabilizer", "ignore:FSDP")
NAMES = ["blocks.0.attn", "blocks.1.attn"]
WRAPPERS = {  # and what the wrapper puts before each name
    "compile": (lambda model: torch.compile(model, backend="eager"), "_orig_mod."),
    "Fabric": (lambda model: lightning.Fabric(accelerator="cpu").setup(model), "_forward_module."),
    "DDP": (nn.parallel.DistributedDataParallel, "module."),
    "DataParallel": (nn.DataParallel, "module."),
    "FSDP": (lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")), ""),
}


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def names(model, *inputs, **options):
    with stabilizer.measure(model, **options) as layers:
        model(*inputs)
    return list(layers)


@pytest.mark.parametrize(("wrap", "prefix"), WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_are_left_out_of_names_and_allowed_in_patterns(wrap, prefix, one_rank):
    model, batch, losses = wrap(Tiny()), batches(1)[0], []
    assert names(model, batch) == NAMES
    for pattern in "blocks.1", f"{prefix}blocks.1":
        assert names(model, batch, include=pattern) == NAMES[1:]
        assert names(model, batch, exclude=pattern) == NAMES[:1]
        with stabilizer.attention_temperature(model, {pattern: 0.1}):
            losses.append(model(batch))
    assert losses[0] == losses[1] != model(batch)


def test_a_users_own_attribute_called_module_stays():
    model = nn.Sequential()
    model.module = Attention()
    assert names(model, torch.randn(1, 4, 16)) == ["module"]


def test_data_parallels_replicas_are_pooled_under_the_originals_name():
    def replica(module):
        made = module._replicate_for_data_parallel()
        made._modules = {name: replica(child) for name, child in module.named_children()}
        vars(made).update({name: p.clone() for name, p in module.named_parameters(recurse=False)})
        return made

    model, x = nn.Sequential(Attention()), torch.randn(4, 5, 16)
    with stabilizer.measure(model) as layers:
        threads = [threading.Thread(target=replica(model), args=(half,)) for half in x.chunk(2)]
        for action in threading.Thread.start, threading.Thread.join:
            list(map(action, threads))
    assert_matches(layers["0"], reference(*model[0].split(x)[:2], causal(5)))


class Dropping(Tiny):
    dropped = ()

    def run(self, block, x):
        return x if block in self.dropped else block(x)


def test_layer_drop_is_no_mistake():
    model, batch = Dropping(), batches(1)[0]
    model.dropped = [model.blocks[0]]
    assert names(model, batch) == NAMES[1:]
    with stabilizer.attention_temperature(model, {"blocks.0": 0.1}):
        model(batch)
        model.dropped = ()
        tempered = model(batch)
    assert tempered != model(batch)
    model.dropped = list(model.blocks)
    with pytest.warns(match="found no attention.*LayerDrop"):
        assert names(model, batch) == []
