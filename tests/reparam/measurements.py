"""For docs/results/reparam.md: `python -m tests.reparam.measurements {choices,tracking,vectors}`."""

import itertools
import logging
import math
import sys
from statistics import fmean

import torch

from stabilizer.reparam import decay_groups, power_iteration, sigma_reparam
from tests.reparam.tiny import GPT, loss_of, norm_errors, text


def run(model, groups, *, lr, steps, seed, rows=16, after_step=lambda: None):
    """Mean loss of the last 40 steps, with 50 steps of warm-up and a cosine over 600."""
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / 50) * (1 + math.cos(math.pi * step / 600)) / 2
    )
    losses = []
    for step in range(steps):
        loss = loss_of(model, text(1000 * seed + step, rows))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        after_step()
    return sum(losses[-40:]) / len(losses[-40:])


def choices():
    for gamma, decay in [(1.0, "none"), (None, "none"), (1.0, "matrices"), (1.0, "everything")]:
        losses = []
        for seed in range(3):
            torch.manual_seed(seed)
            model = sigma_reparam(GPT(64, 4), gamma=gamma)
            groups = decay_groups(model, weight_decay=0.0 if decay == "none" else 0.1)
            if decay == "everything":
                groups = [{"params": list(model.parameters()), "weight_decay": 0.1}]
            losses.append(run(model, groups, lr=0.032, steps=600, seed=seed))
        print(f"gamma={gamma}, decay on {decay}:", *(f"{loss:.3f}" for loss in losses), flush=True)


def tracking():
    for width, layers, lr in [(64, 4, 0.032), (256, 1, 0.001), (384, 1, 0.001), (768, 1, 0.001)]:
        torch.manual_seed(0)
        model, errors = sigma_reparam(GPT(width, layers), gamma=1.0), []
        watch = lambda model=model, errors=errors: errors.extend(norm_errors(model))  # noqa: E731
        run(model, model.parameters(), lr=lr, steps=200, seed=0, rows=8, after_step=watch)
        over = sum(error > 0.01 for error in errors)
        print(
            f"width {width}, lr {lr}: worst {max(errors):.2%}, over 1% in {over} of {len(errors)}", flush=True
        )


def vectors():
    for count in (1, 2, 4, 12):
        power_iteration.SUBSPACE_SIZE, losses, errors = count, [], []
        for seed in range(6):
            torch.manual_seed(seed)
            model, steps = sigma_reparam(GPT(192, 1), gamma=1.0), itertools.count()

            def watch(model=model, steps=steps, errors=errors):
                errors.extend(norm_errors(model) if next(steps) % 10 == 0 else ())

            groups = decay_groups(model, weight_decay=0.1)
            losses.append(run(model, groups, lr=0.004, steps=600, seed=seed, after_step=watch))
        row = [f"{loss:.3f}" for loss in (*losses, fmean(losses))]
        print(f"{count} vectors:", *row[:-1], f"mean {row[-1]}, worst σ {max(errors):.1%}", flush=True)


if __name__ == "__main__":
    logging.getLogger("stabilizer.reparam").setLevel(logging.WARNING)
    {"choices": choices, "tracking": tracking, "vectors": vectors}[sys.argv[1]]()
