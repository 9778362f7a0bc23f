"""The models beside whose training steps the costs are timed."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.tokens import NextToken, python_manual
from ...model import GPT, LINEAR_STD
from .plan import Plan

Case = tuple[str, nn.Module, NextToken, Callable[..., Tensor]]  # its name, model, batches and loss


def next_token_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def step_cases(plan: Plan) -> Iterator[tuple[str, nn.Module, NextToken]]:
    """Yield a model of each width."""
    sequences, length = plan.limit_batch
    task = NextToken(python_manual(), length=length, batch_size=sequences)
    for width in plan.reparam_widths:
        torch.manual_seed(0)
        model = GPT(plan.architecture(layers=plan.layers, width=width), length=length).to(plan.device)
        yield f"width {width:,}, {sequences * length:,} tokens", model, task


def compiled_gpt2(plan: Plan) -> Case:
    """Return GPT-2 small with a tied head, in mixed precision."""
    torch.manual_seed(0)
    model = GPT(plan.architecture(layers=12), vocab=50304, length=1024).to(plan.device)
    model.head.weight = model.embed.weight
    model.head.register_parameter("bias", None)
    nn.init.normal_(model.embed.weight, std=LINEAR_STD)
    loss = torch.autocast(plan.device, plan.dtype)(torch.compile(next_token_loss))
    task = NextToken(python_manual(), length=1024, batch_size=32)
    return "compiled 124M GPT, 32,768 tokens", model, task, loss
