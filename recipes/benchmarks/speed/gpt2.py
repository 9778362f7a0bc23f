"""GPT-2 small, compiled and in mixed precision: the step beside which costs are timed on a GPU."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.tokens import NextToken, python_manual
from ...model import GPT, LINEAR_STD
from .plan import Plan

COMPILED_GPT2 = "compiled 124M GPT, 65,536 tokens"


def next_token_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def step_cases(plan: Plan) -> Iterator[tuple[str, nn.Module, NextToken, Callable[..., Tensor]]]:
    """Yield each case's name, model, batches and loss: on a GPU that GPT, and else a layer of each width."""
    if plan.device == "cuda" and plan.seconds:
        yield COMPILED_GPT2, *compiled_gpt2(plan)
        return
    sequences, length = plan.limit_batch
    task = NextToken(python_manual(), length=length, batch_size=sequences)
    for width in plan.reparam_widths:
        torch.manual_seed(0)
        model = GPT(plan.architecture(layers=plan.layers, width=width), length=length).to(plan.device)
        yield f"width {width:,}, {sequences * length:,} tokens", model, task, next_token_loss


def compiled_gpt2(plan: Plan) -> tuple[nn.Module, NextToken, Callable[..., Tensor]]:
    """Return the model with a tied head, its batches of 32 × 1,024 tokens, and its loss. A step takes two."""
    model = GPT(plan.architecture(layers=12), vocab=50304, length=1024).to(plan.device)
    model.head.weight = model.embed.weight
    model.head.register_parameter("bias", None)
    nn.init.normal_(model.embed.weight, std=LINEAR_STD)
    loss = torch.autocast(plan.device, plan.dtype)(torch.compile(next_token_loss))
    return model, NextToken(python_manual(), length=1024, batch_size=32), loss
