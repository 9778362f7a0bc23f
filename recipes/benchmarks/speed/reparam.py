"""σReparam's step time and memory, beside a plain model and torch's ``spectral_norm`` on the same layers."""

import copy
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import stabilizer

from ...console import console
from ...data.tokens import NextToken, python_manual
from ...model import GPT
from .plan import Plan
from .timing import Figure, interleave, percent_more, summarise

_OURS, _PEER = "σReparam", "spectral_norm"


def figures(plan: Plan) -> Iterator[Figure]:
    sequences, length = plan.reparam_batch
    task = NextToken(python_manual(), length=length, batch_size=sequences)
    for width in plan.reparam_widths:
        case, models = f"width {width:,}", _models(plan, width)
        steps = {arm: _stepper(model, task, plan) for arm, model in models.items()}
        times = interleave(steps, plan, share=1.25)
        yield summarise(case, "plain step", "ms", [1000 * seconds for seconds in times["plain"]])
        ours, peer = (
            summarise(case, arm, "%", percent_more(times[arm], times["plain"])) for arm in (_OURS, _PEER)
        )
        yield from (ours, peer)
        assert ours.value is not None and peer.value is not None
        share = ours.value / peer.value if peer.value > 0 else None
        yield Figure(case, "added time, ours over spectral_norm's", "×", share)

        tokens, _ = next(task.batches(torch.Generator(plan.device).manual_seed(0)))
        kept = {arm: kept_for_backward(model, tokens) for arm, model in models.items()}
        weights = sum(m.weight.nbytes for m in models["plain"].modules() if isinstance(m, nn.Linear))
        for arm in (_OURS, _PEER):
            yield Figure(
                case, f"{arm}, copies of the weights kept", "×", (kept[arm] - kept["plain"]) / weights
            )


def kept_for_backward(model: nn.Module, inputs: Tensor) -> int:
    """Bytes that autograd saves in a forward pass, less the parameters themselves."""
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
    ours, peer = copy.deepcopy(plain), copy.deepcopy(plain)
    for layer in [module for module in peer.modules() if isinstance(module, nn.Linear)]:
        spectral_norm(layer)
    with console(messages=True):
        stabilizer.sigma_reparam(ours, gamma=1.0)
    return {"plain": plain, _OURS: ours, _PEER: peer}


def _stepper(model: nn.Module, task: NextToken, plan: Plan) -> Callable[[], None]:
    """One whole training step in fp32, on real text: how hard σ is to follow depends on the updates."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    batches = task.batches(torch.Generator(plan.device).manual_seed(0))

    def step() -> None:
        inputs, targets = next(batches)
        F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
