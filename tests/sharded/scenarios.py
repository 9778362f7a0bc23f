"""What is done with a stack, alike on one process and on several."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stabilizer
from stabilizer.distributed import local_shard, rank, world_size
from stabilizer.optimizers import held_weights
from tests.sharded.decoder import STEPS, WIDTH, tokens
from tests.sharded.stacks import STACKS

ACTIONS = ("stop", "rescue", "repair")
LIMIT = 1.0  # which some heads are above, and some below
UPDATE_LIMITS = {"limit": 0.005, "limit, fine-tune": True, "healthy, limit": 100.0, "σReparam, limit": 0.005}


def as_if_trained(model):
    """Move the gains off their constant start, alike on every stack."""
    for part in [stage.submod for stage in model] if isinstance(model, list) else [model]:
        for name, gain in part.named_parameters():
            if name.endswith("norm.weight") and gain.shape == (WIDTH,):
                values = torch.linspace(0.5, 1.5, WIDTH, dtype=gain.dtype)
                if isinstance(gain, DTensor):
                    values = distribute_tensor(values, gain.device_mesh, gain.placements)
                gain.detach().copy_(values)


def spoil_last_ranks_gradient(step):
    """In step 1. DeepSpeed shows its optimizer the gradients only inside its own step."""

    def spoil(optimizer, *_):
        if done:
            return
        done.append(True)
        gradients = [
            local_shard(weight.grad) for weight in held_weights(optimizer) if weight.grad is not None
        ]
        max(gradients, key=torch.numel).fill_(torch.nan)

    if step == 1 and rank() == world_size() - 1:
        done = []
        register_optimizer_step_pre_hook(spoil)


def watch(stack, **options):
    return stabilizer.AttentionMonitor(
        stack.model, optimizer=stack.optimizer, every_n_steps=2, **stack.options | options
    )


def train(stack, monitor, steps=range(STEPS), *, length=9, after=lambda step: None, spoil=lambda step: None):
    """The samples, the events, this rank's own losses, and the warnings."""
    samples, losses = {}, []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in steps:
            with monitor.watch(step) if monitor else nullcontext():
                loss = stack.backward(tokens(step, length))
            spoil(step)
            stack.step()
            losses.append(loss.item() if isinstance(loss, torch.Tensor) else loss)
            if monitor:
                monitor.update(step, loss=loss)
                samples |= {monitor.latest.step: monitor.latest} if monitor.latest else {}
                after(step)
                if monitor.should_stop:
                    break
    said = [str(one.message) for one in caught if "stabilizer" in one.filename]
    return {"samples": samples, "events": monitor and monitor.events, "losses": losses, "warnings": said}


def scenario(build, name):
    """Its outcome, or the message with which it was refused."""
    stack = build(name in ACTIONS)
    try:
        if name.startswith("σReparam"):
            module = stack.model[0].submod if isinstance(stack.model, list) else stack.model
            stabilizer.sigma_reparam(module, optimizer=stack.optimizer, gamma=1.0)
        action = name.split()[-1] if name.endswith(ACTIONS) else "warn"
        limit = 100.0 if name == "healthy, QK-clip" else LIMIT if name.endswith("QK-clip") else None
        options = {"on_collapse": action, "qk_clip": limit, "limit_updates": UPDATE_LIMITS.get(name, False)}
        options["skip_bad_steps"] = name == "skip"
        if name == "limit, fine-tune":
            as_if_trained(stack.model)
        monitor = None if name == "unwatched" else watch(stack, **options)
    except ValueError as error:
        return str(error)
    if name in ("skip", "NaN, rescue"):
        return train(stack, monitor, range(5), spoil=spoil_last_ranks_gradient)
    if name == "long":  # so that only some queries are measured
        return train(stack, monitor, range(1), length=300)
    return train(stack, monitor, range(STEPS if name in ACTIONS else 5))


def scenarios(folder, stack, names):
    return {name: scenario(STACKS[stack], name) for name in names}


def without_sigma_reparam():
    return mock.patch("stabilizer.remedies.recovery.RecoveryPolicy.select_for_reparam", lambda _: None)


def without_update_limit():
    return mock.patch("stabilizer.monitor.update_limit.UpdateLimitOption.switch_on", lambda *_, **__: False)


def assert_alike(found, expected, *, exactly=False):
    """The same events and layers in the same order, and per-head statistics and losses to 1e-4."""
    assert not isinstance(found, str), found
    assert found["warnings"] == []
    assert [(e.step, e.kind, e.layers) for e in found["events"]] == [
        (e.step, e.kind, e.layers) for e in expected["events"]
    ]
    assert found["samples"].keys() == expected["samples"].keys()
    for step, sample in found["samples"].items():
        other, tolerance = expected["samples"][step], 0 if exactly else 1e-4
        assert sample.loss == pytest.approx(other.loss, abs=tolerance, rel=tolerance)
        # A cap leaves equal singular values, among which rounding picks σReparam's direction.
        tolerance *= 10 if any(e.kind == "repaired" and e.step < step for e in found["events"]) else 1
        assert sample.clipped_heads == other.clipped_heads
        assert (sample.update_scale or 0) == pytest.approx(other.update_scale or 0, rel=tolerance, abs=0)
        assert list(sample.layers) == list(other.layers)
        values = [
            {
                "lr": one.lr and 1e3 * one.lr,
                **{name: vars(x) for name, x in one.layers.items()},
            }
            for one in (sample, other)
        ]
        torch.testing.assert_close(*values, atol=tolerance, rtol=tolerance, msg=lambda m, s=step: f"{s}: {m}")
