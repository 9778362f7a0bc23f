"""σReparam inside the optimizer on FSDP2's shards: where γ starts, writes, and full state dicts."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpointing

from stabilizer import sigma_reparam
from stabilizer.reparam import devices
from tests.reparam.test_distributed import fsdp2, gathered
from tests.reparam.tiny import GPT, assert_same_state, bare, svd_norm, train
from tests.sharded.launch import on_ranks

pytestmark = pytest.mark.sharded


def build(kind="new"):
    torch.manual_seed(0)
    model = GPT(32, 1).double()
    model.head = nn.Sequential(nn.Linear(32, 137), nn.Linear(137, 256)).double()
    if kind == "trained matrices":
        train(bare(model), torch.optim.AdamW(model.parameters(), 0.01), range(5))
        model.zero_grad()
    elif kind == "one trained gain, on the last rank":
        model.norm.weight.data[-1] = 1.1
    return model


def switched_on(model, lr=0.01, call=True):
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    return sigma_reparam(model, optimizer=optimizer, gamma=1.0) if call else model, optimizer


def written_on_the_last_rank():
    model, optimizer = switched_on(fsdp2(build()), lr=0.0)
    train(model, optimizer, [0])
    if dist.get_rank() == 1:
        model.head[1].weight.data.to_local().data.mul_(4)
    return gathered(model), gathered(train(model, optimizer, range(12)))


def resumed_from_the_first_rank(call_first):
    options = checkpointing.StateDictOptions(
        full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True
    )
    model, optimizer = switched_on(fsdp2(build()))
    train(model, optimizer, range(2))
    state = copy.deepcopy(checkpointing.get_optimizer_state_dict(model, optimizer, options=options))
    resumed, other = switched_on(fsdp2(build()), call=call_first)
    resumed.load_state_dict(model.state_dict())
    checkpointing.set_optimizer_state_dict(resumed, other, state, options=options)
    if not call_first:
        sigma_reparam(resumed, optimizer=other, gamma=1.0)
    return [gathered(train(*run, range(2, 4))) for run in ((resumed, other), (model, optimizer))]


TRAINED = ["trained matrices", "one trained gain, on the last rank"]


def every_case(folder):
    results = {kind: gathered(switched_on(fsdp2(build(kind)))[0]) for kind in ["new", *TRAINED]}
    results |= {("resumed", first): resumed_from_the_first_rank(first) for first in (False, True)}
    results["written", "host"] = written_on_the_last_rank()
    devices._HOST_DEVICES = ()
    results["written", "accelerator"] = written_on_the_last_rank()
    return results


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, every_case)


def test_a_new_model_starts_at_gamma(ranks):
    assert [svd_norm(rank["new"]["head.1.weight"]) for rank in ranks] == pytest.approx([1, 1])


@pytest.mark.parametrize("kind", TRAINED)
def test_a_trained_model_keeps_its_weights(ranks, kind):
    for rank in ranks:
        assert_same_state(rank[kind], build(kind), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("path", ["host", "accelerator"])
def test_a_write_to_one_shard_is_kept(ranks, path):
    for rank in ranks:
        assert_same_state(*rank["written", path], rtol=0.003, atol=0)


@pytest.mark.parametrize("call_first", [False, True])
def test_a_full_state_dict_that_only_the_first_rank_has_resumes_bit_for_bit(ranks, call_first):
    for rank in ranks:
        assert_same_state(*rank["resumed", call_first])
