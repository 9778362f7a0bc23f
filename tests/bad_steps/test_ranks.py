"""All ranks skip alike, and name the one whose batch was bad. tests/sharded has the other stacks."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.bad_steps.runs import Run, Weighted, adam, streak
from tests.sharded.launch import on_ranks
from tests.sharded.stacks import mesh

pytestmark = pytest.mark.slow
FAULTS = {22: "nan"} | streak(52, 54, "two rows")
WRAPPERS = {"ddp": DistributedDataParallel, "fsdp2": lambda net: fully_shard(net, mesh=mesh(dp=2))}


def train(wrap, options, faults, omit=(), **arguments):
    net = lambda: wrap(Weighted())  # noqa: E731
    run = Run(
        faults if dist.get_rank() else (), options, net=net, optimizer=partial(adam, fused=True), omit=omit
    )
    run.plain(61, **arguments)
    weights = [getattr(weight, "full_tensor", weight.detach)().detach() for weight in run.net.parameters()]
    return run.monitor and run.monitor.events, weights


def scenarios(folder):
    def glitch(run):
        if run.step == 32 and dist.get_rank():
            next(run.net.parameters()).grad.mul_(math.nan)

    found = {}
    for name, wrap in WRAPPERS.items():
        found[name] = train(wrap, {"skip_bad_steps": True}, FAULTS, snapshot_dir=folder / name)
        found[name, "saved"] = sorted(path.name[:26] for path in (folder / name).iterdir())
        found[name, "by hand"] = train(wrap, None, FAULTS, omit=FAULTS)
        found[name, "spike"] = train(wrap, {}, {52: "two rows"})
    found["glitch"] = train(WRAPPERS["ddp"], {"skip_bad_steps": True}, (), spoil=glitch)
    return found


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, scenarios)


@pytest.mark.parametrize("name", WRAPPERS)
def test_one_ranks_bad_batches_are_skipped_on_all(ranks, name):
    for rank in ranks:
        events, weights = rank[name]
        torch.testing.assert_close(weights, rank[name, "by hand"][1], atol=0, rtol=0)
        assert events == ranks[0][name][0]
        assert [(e.step, e.kind, e.cause) for e in events] == [
            (22, "skipped", "data"),
            (52, "skipped", "data"),
        ]
        assert all("on rank 1" in event.message for event in events)
        assert ("rows 2, 9," in events[1].message) == (name == "ddp")
    assert [saved[:24] for saved in ranks[1][name, "saved"]] == [
        f"bad-batch-step={s}-rank=1" for s in (22, 52)
    ]


@pytest.mark.parametrize(("name", "cause"), [("ddp", "data"), ("fsdp2", None)])
def test_a_spike_names_its_rank(ranks, name, cause):
    (event,) = ranks[0][name, "spike"][0]
    assert (event.step, event.kind, event.cause) == (52, "spike", cause) and "on rank 1" in event.message
    assert ranks[1][name, "spike"][0] == [event]


def test_a_gradient_that_is_bad_on_one_rank_only(ranks):
    assert [(e.step, e.kind, e.cause) for e in ranks[0]["glitch"][0]] == [(32, "skipped", "not_reproducible")]
    torch.testing.assert_close(ranks[0]["glitch"][1], ranks[1]["glitch"][1], atol=0, rtol=0)
