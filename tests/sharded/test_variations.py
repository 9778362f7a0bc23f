"""What real loops add to a stack, and what users get wrong."""

from functools import cache

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate

from stabilizer.optimizers import innermost
from tests.sharded import stacks
from tests.sharded.decoder import tokens
from tests.sharded.launch import on_ranks
from tests.sharded.scenarios import assert_alike, scenario, train, watch

pytestmark = pytest.mark.sharded


def with_dtensor_loss(collapses):
    backward = (stack := stacks.tensor(collapses)).backward
    stack.backward = lambda batch: DTensor.from_local(backward(batch), stacks.mesh(model=2), [Replicate()])
    return stack


def refusal(stack, **options):
    with pytest.raises(ValueError) as caught:
        watch(stack, **options)
    return str(caught.value)


def variations(_):
    runs = {"DTensor loss": scenario(with_dtensor_loss, "stop"), "traced": scenario(stacks.traced, "stop")}
    stack = stacks.fsdp2(False)
    validate = torch.no_grad()(lambda step: stack.model(tokens(step)))
    runs["validated"] = train(stack, watch(stack), range(5), after=validate)
    runs["not validated"] = scenario(stacks.fsdp2, "warn")
    for option in ("include", "exclude"):
        stack = stacks.pipeline(False)
        runs[option] = train(stack, watch(stack, **{option: "blocks.1"}), range(1))
    runs["mistyped"] = refusal(stack, include="blocks.2")
    stack = stacks.zero(False, stage=2)
    stack.model, stack.optimizer = stack.model.module, innermost(stack.optimizer)
    return runs | {"own optimizer": refusal(stack, on_collapse="rescue")}


@cache
def ranks():
    return on_ranks(2, variations)


@pytest.mark.parametrize("name", ["DTensor loss", "traced"])
def test_it_equals_one_process(name):
    assert_alike(ranks()[0][name], scenario(stacks.alone, "stop"))


def test_a_validation_between_steps_costs_no_signals():
    validated, plain = (ranks()[0][name]["samples"][4].signals for name in ("validated", "not validated"))
    assert validated == plain and len(plain["update_ratio"]) == 4


def test_patterns_are_checked_against_all_stages():
    for rank in ranks():
        assert list(rank["include"]["samples"][0].layers) == ["blocks.1.attn"]
        assert list(rank["exclude"]["samples"][0].layers) == ["blocks.0.attn"]
        assert "matches no module" in rank["mistyped"]


def test_the_optimizer_inside_deepspeeds_is_refused_since_it_lacks_the_master_weights():
    assert all("engine.optimizer" in rank["own optimizer"] for rank in ranks())
