"""σReparam's step time and memory, beside a plain model and torch's ``spectral_norm`` on the same layers."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import stabilizer

from ...console import quiet_libraries
from ...data.tokens import NextToken, python_manual
from ...model import GPT
from .gpt2 import next_token_loss
from .plan import Plan
from .timing import Measurement, interleave, percent_more, summarise

_WRAPPER = "wrapper"
_IN_OPTIMIZER = "in the optimizer"
_PEER = "spectral_norm"
_BATCHES = 8  # in a step with accumulation


def measurements(plan: Plan) -> Iterator[Measurement]:
    sequences, length = plan.reparam_batch
    task = NextToken(python_manual(), length=length, batch_size=sequences)
    for width in plan.reparam_widths:
        case, models = f"width {width:,}", _models(plan, width)
        steps = {
            arm: _make_step(model, task, plan, in_optimizer=arm == _IN_OPTIMIZER)
            for arm, model in models.items()
        }
        yield from _compare_with_spectral_norm(case, steps, plan, targets={_WRAPPER: 1.0})
        tokens, _ = next(task.batches(torch.Generator(plan.device).manual_seed(0)))
        kept = {arm: kept_for_backward(model, tokens) for arm, model in models.items()}
        weights = sum(m.weight.nbytes for m in models["plain"].modules() if isinstance(m, nn.Linear))
        for arm in (_WRAPPER, _IN_OPTIMIZER, _PEER):
            copies = (kept[arm] - kept["plain"]) / weights
            yield Measurement(case, f"{arm}, copies of the weights kept", "×", copies)
        steps = {arm: partial(step, _BATCHES) for arm, step in steps.items()}
        # The wrapper's time goes to more rounds, since these steps are long and their costs small.
        del steps[_WRAPPER]
        longer = replace(plan, least_rounds=3 * plan.least_rounds)
        yield from _compare_with_spectral_norm(
            f"{case}, {_BATCHES} batches", steps, longer, targets={_IN_OPTIMIZER: 0.25}
        )


def _compare_with_spectral_norm(
    case: str, steps: dict[str, Any], plan: Plan, *, targets: dict[str, float]
) -> Iterator[Measurement]:
    times = interleave(steps, plan, share=1.25)
    yield summarise(case, "plain step", "ms", [1000 * seconds for seconds in times["plain"]])
    added = {
        arm: summarise(case, arm, "%", percent_more(times[arm], times["plain"]))
        for arm in steps
        if arm != "plain"
    }
    yield from added.values()
    for arm, target in targets.items():
        ours, peer = added[arm].value, added[_PEER].value
        assert ours is not None and peer is not None
        yield Measurement(
            case, f"{arm}, added time over {_PEER}'s", "×", ours / peer if peer > 0 else None, target
        )


def kept_for_backward(model: nn.Module, inputs: Tensor) -> int:
    """Return the bytes that autograd saves in a forward pass, less the parameters themselves."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()  # held, so no address repeats
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(inputs)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in parameters)


def _models(plan: Plan, width: int) -> dict[str, nn.Module]:
    torch.manual_seed(0)
    plain = GPT(plan.architecture(layers=plan.layers, width=width), length=plan.reparam_batch[1]).to(
        plan.device
    )
    wrapped, in_optimizer, peer = (copy.deepcopy(plain) for _ in range(3))
    for layer in [module for module in peer.modules() if isinstance(module, nn.Linear)]:
        spectral_norm(layer)
    with quiet_libraries(show_warnings=True):
        stabilizer.sigma_reparam(wrapped, gamma=1.0)
    return {"plain": plain, _WRAPPER: wrapped, _IN_OPTIMIZER: in_optimizer, _PEER: peer}


def _make_step(model: nn.Module, task: NextToken, plan: Plan, *, in_optimizer: bool) -> Callable[..., None]:
    """Return a function that takes a training step, on real text: tracking σ depends on the updates."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    if in_optimizer:
        with quiet_libraries(show_warnings=True):
            stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    batches = task.batches(torch.Generator(plan.device).manual_seed(0))

    def step(count: int = 1) -> None:
        for inputs, targets in islice(batches, count):
            next_token_loss(model, inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
