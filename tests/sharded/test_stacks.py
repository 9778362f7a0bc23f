"""On every stack, several processes equal one, or are refused before training starts."""

from contextlib import nullcontext
from functools import cache, partial

import pytest

from tests.sharded.decoder import HEADS
from tests.sharded.launch import on_ranks
from tests.sharded.scenarios import (
    UPDATE_LIMITS,
    assert_alike,
    scenario,
    scenarios,
    without_sigma_reparam,
    without_update_limit,
)
from tests.sharded.stacks import STACKS, alone, in_halves

QUICK = ("fsdp2",)
FOUR = ("hybrid", "tensor and fsdp2")
NAMES = ("long", "stop", "rescue", "repair", "σReparam", "unwatched", "healthy, rescue", "healthy, repair")
NAMES += ("QK-clip", "healthy, QK-clip", "σReparam, QK-clip", *UPDATE_LIMITS, "skip", "NaN, rescue")


def is_flat(stack):
    return stack.startswith(("fsdp1", "zero"))


def is_split(stack):
    return stack.startswith(("pipeline", "tensor by hand"))


@cache
def one_process(name, layers, reparam, limit, zero):
    with (
        nullcontext() if reparam else without_sigma_reparam(),
        nullcontext() if limit else without_update_limit(),
    ):
        return scenario(in_halves if zero else partial(alone, layers=layers), name)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.sharded] * (name not in QUICK)) for name in STACKS],
)
def run(request):
    stack = request.param
    names = [name for name in NAMES if stack != "tensor by hand" or not name.startswith("σReparam")]
    return stack, on_ranks(4 if stack.startswith(FOUR) else 2, scenarios, stack, names)


def check(run, name):
    stack, ranks = run
    layers, reparam = 4 if "interleaved" in stack else 2, not is_flat(stack) and not is_split(stack)
    limit = not is_flat(stack) and stack != "tensor by hand"
    expected = one_process(name, layers, reparam, limit, stack.startswith("zero"))
    assert_alike(ranks[0][name], expected)
    for rank in ranks[1:]:
        assert_alike(rank[name], ranks[0][name], exactly=True)
        assert rank[name]["events"] == ranks[0][name]["events"]
    return ranks[0][name], expected


def test_every_head_keeps_its_index(run):
    found, _ = check(run, "stop" if "gathered" in run[0] else "long")  # that one samples other queries
    assert {len(stats.entropy) for stats in found["samples"][0].layers.values()} == {HEADS}


def test_stop(run):
    found, _ = check(run, "stop")
    assert [event.kind for event in found["events"]] == ["warning", "spike", "collapse", "warning"]


def test_rescue(run):
    found, expected = check(run, "rescue")
    assert found["events"][-1].kind == "rescued"
    assert found["events"][-1].message == expected["events"][-1].message


def test_repair(run):
    if is_split(run[0]):
        assert all('Use on_collapse="rescue" or "stop"' in rank["repair"] for rank in run[1])
    else:
        found, expected = check(run, "repair")
        assert found["events"][-1].kind == "repaired"
        assert found["events"][-1].message == expected["events"][-1].message


def test_sigma_reparam_inside_the_optimizer(run):
    stack, ranks = run
    if is_flat(stack):
        assert all("fully_shard" in rank["σReparam"] for rank in ranks)
    elif stack not in ("tensor by hand", "pipeline, interleaved"):  # where one call does not take all weights
        check(run, "σReparam")
        check(run, "σReparam, QK-clip")


def test_qk_clip(run):
    stack, ranks = run
    if is_flat(stack):
        assert all("fully_shard" in rank["QK-clip"] for rank in ranks)
    else:
        first = check(run, "QK-clip")[0]["samples"][0]
        assert 0 < first.clipped_heads < HEADS * len(first.layers)


def test_limit_updates(run):
    stack, ranks = run
    if is_flat(stack) or stack == "tensor by hand":
        assert all("limit_updates needs whole matrices" in rank["limit"] for rank in ranks)
        return
    for name in ["limit", "limit, fine-tune"] + ["σReparam, limit"] * ("interleaved" not in stack):
        assert all(sample.update_scale < 0.25 for sample in check(run, name)[0]["samples"].values())
    assert all(rank["healthy, limit"]["losses"] == rank["unwatched"]["losses"] for rank in ranks)


def test_a_step_with_nan_on_one_rank_is_skipped_on_all(run):
    stack, ranks = run
    if stack.startswith("zero"):
        assert all("DeepSpeed hides" in rank["skip"] for rank in ranks)
    for name in ["NaN, rescue"] + ["skip"] * (not stack.startswith("zero")):
        found, _ = check(run, name)
        assert [(event.step, event.kind) for event in found["events"]] == [(1, "skipped")]
        assert found["samples"][4].skipped_steps == 1


def test_the_gradient_norm_is_that_of_one_process(run):
    found, expected = (one["samples"][2].signals for one in check(run, "healthy, rescue"))
    if run[0].startswith(("zero", "tensor by hand")):
        assert "grad_norm" not in found
    else:
        assert found["grad_norm"]["*"] == pytest.approx(expected["grad_norm"]["*"], rel=1e-4)


def test_a_healthy_run_is_bit_identical(run):
    clip = ["healthy, QK-clip"] * (not is_flat(run[0]))
    for rank in run[1]:
        for name in ["healthy, rescue"] + ["healthy, repair"] * (not is_split(run[0])) + clip:
            assert (rank[name]["losses"], rank[name]["warnings"]) == (rank["unwatched"]["losses"], [])
