"""One rank's failures, and ways of splitting attention that cannot be measured."""

from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import stabilizer
from tests.sharded import stacks
from tests.sharded.decoder import STEPS, Attention, tokens
from tests.sharded.launch import on_ranks
from tests.sharded.scenarios import assert_alike, scenario, train, watch

pytestmark = pytest.mark.sharded

# What fails on the second rank, under which action, and the answer to the alarm then.
FAILURES = {
    "stabilizer.measuring.attention_totals": ("repair", None),
    "stabilizer.monitor.sampler.entries_of": ("repair", None),
    "stabilizer.loggers.writers.Writers.write": ("repair", "repaired"),
    "stabilizer.remedies.weight_bounds.estimate_spectral_norms": ("repair", "repaired"),
    "stabilizer.remedies.weight_bounds._cap": ("repair", "warning"),
    "stabilizer.remedies.snapshots.QueuedCopy": ("rescue", "warning"),
    "torch.distributed.checkpoint.filesystem._write_item": ("stop", "warning"),
}


def failing_runs(folder):
    runs = {}
    for place, (action, _) in FAILURES.items():
        options = {"snapshot_dir": folder / "kept"} if action == "stop" else {}
        monitor = watch(stack := stacks.tensor(True), on_collapse=action, **options)
        with mock.patch(place, side_effect=MemoryError("no room")) if dist.get_rank() else nullcontext():
            runs[place] = train(stack, monitor)
    return runs


@cache
def failed():
    return on_ranks(2, failing_runs)


@pytest.mark.parametrize("place", FAILURES)
def test_one_ranks_failure_hangs_nobody_and_all_agree(place):
    first, second = (rank[place] for rank in failed())
    assert [(e.step, e.kind) for e in first["events"]] == [(e.step, e.kind) for e in second["events"]]
    assert first["losses"] == second["losses"]
    assert "no room" in str([second["warnings"], second["events"]])
    if last := FAILURES[place][1]:
        assert [event.kind for event in first["events"] if event.kind not in ("spike", "limited")][2] == last
    else:  # half of the heads must not pass for the layer
        assert len(first["losses"]) == STEPS or first["events"][-1].kind == "warning"
        assert {stats.entropy for one in first["samples"].values() for stats in one.layers.values()} == {None}


def ring(self, x):
    """Each rank attends to its own keys, and then to its neighbour's."""
    q, k, v = (part.contiguous() for part in self.heads(x))
    y, theirs = F.scaled_dot_product_attention(q, k, v), torch.empty_like(k)
    other = 1 - dist.get_rank()
    for request in [dist.isend(k.detach(), other), dist.irecv(theirs, other)]:
        request.wait()
    return self.out((y + F.scaled_dot_product_attention(q, theirs, v)).transpose(1, 2).flatten(2))


def ulysses(self, x):
    """The ranks trade parts of the sequence for heads."""
    q, k, v = self.heads(x)
    dist.all_to_all_single(traded := torch.empty(q.shape, dtype=q.dtype), q.detach().contiguous())
    return self.out(F.scaled_dot_product_attention(traded, k, v).transpose(1, 2).flatten(2))


def bidirectional(self, x):
    """The one form that torch's context parallelism runs on a CPU."""
    with sdpa_kernel(SDPBackend.MATH):
        return self.out(F.scaled_dot_product_attention(*self.heads(x)).transpose(1, 2).flatten(2))


def odd_runs(_):
    runs = {}
    for forward in (ring, ulysses):
        with mock.patch.object(Attention, "forward", forward):
            runs[forward.__name__] = scenario(stacks.alone, "warn")
    with mock.patch.object(Attention, "forward", ulysses):
        (stack := stacks.alone(False)).model.compile(backend="aot_eager")
        runs["compiled"] = train(stack, watch(stack), range(3))
    stack, batch = stacks.alone(False), tokens(0, 8)
    stack.backward = lambda _: stack.model(batch).sum()
    with (
        context_parallel(stacks.mesh(cp=2), buffers=[batch], buffer_seq_dims=[1]),
        mock.patch.object(Attention, "forward", bidirectional),
    ):
        runs["torch"] = train(stack, watch(stack), range(1))
    runs["heads"] = scenario(lambda _: stacks.megatron(False, told=False), "warn")
    runs["layers"] = scenario(lambda _: stacks.pipeline(False, as_module=True, renumbered=True), "warn")
    runs["stages"] = scenario(lambda _: stacks.pipeline(False, renumbered=True), "warn")
    return runs


@cache
def odd():
    return on_ranks(2, odd_runs)[0]


@pytest.mark.parametrize("kind", ["torch", "ring", "ulysses", "compiled"])
def test_context_parallelism_is_declined_with_the_reason(kind):
    layers = [stats for sample in odd()[kind]["samples"].values() for stats in sample.layers.values()]
    assert layers and set(layers) == {stabilizer.LayerStats()}
    assert "context parallelism" in odd()[kind]["warnings"][-1]


@pytest.mark.parametrize(("kind", "remedy"), [("heads", "tensor_parallel="), ("layers", "PipelineStage")])
def test_ranks_that_hold_different_things_under_one_name_are_told_what_to_pass(kind, remedy):
    (said,) = odd()[kind]["warnings"]
    assert "different weights for 'blocks.0.attn'" in said and remedy in said


def test_stages_that_each_count_their_layers_from_zero_are_kept_apart():
    found, expected = odd()["stages"], scenario(stacks.alone, "warn")
    for sample in expected["samples"].values():
        for i in range(2):
            sample.layers[f"stage{i}.blocks.0.attn"] = sample.layers.pop(f"blocks.{i}.attn")
    assert_alike(found, expected)
