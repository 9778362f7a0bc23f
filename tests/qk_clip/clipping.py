"""One monitored step on a fixed input, and the max logits of that input."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

import stabilizer


def max_logits(model, run):
    torch.manual_seed(0)
    with stabilizer.measure(model) as layers, torch.no_grad():
        run()
    return {name: stats.max_logit for name, stats in layers.items()}


def clip_once(model, run, limit, **options):
    """The monitor, and its warnings. No optimizer steps, so only the clip changes the weights."""
    if "optimizer" not in options:  # an idle one spares the monitor its search
        options["optimizer"] = torch.optim.SGD(model.parameters())
    monitor = stabilizer.AttentionMonitor(model, qk_clip=limit, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        with monitor.watch(0):
            torch.manual_seed(0)
            run()
        monitor.update(0)
    return monitor, [str(one.message) for one in caught if "stabilizer" in str(one.message)]


def clip_again(monitor, step, run):
    with monitor.watch(step):
        run()
    monitor.update(step)


def check_each_layer(model, run, *, tolerance=1e-4, **options):
    """Clip one layer at a time, since a clip changes what later layers are given. Returns those declined."""
    declined = {}
    for layer in max_logits(model, run):
        before = max_logits(model, run)[layer]
        limit = float(before.max() + before.min().clamp(min=0)) / 2 if len(before) > 1 else float(before) / 2
        try:
            monitor, said = clip_once(model, run, limit, include=layer or None, **options)
        except ValueError as error:
            declined[layer] = str(error)
            assert torch.equal(max_logits(model, run)[layer], before)
            continue
        after, over = max_logits(model, run)[layer], before > limit
        assert not said and over.any() and monitor.latest.clipped_heads == over.sum()
        torch.testing.assert_close(after, before.clamp(max=limit), rtol=tolerance, atol=0)
        assert options.get("optimizer") or tolerance > 1e-4 or torch.allclose(after[~over], before[~over])
    return declined


class Joint(nn.Module):
    """Two kinds of token, each with its own projections. The second kind comes after the first token."""

    def __init__(self, written_out=False):
        super().__init__()
        self.text, self.image, self.written_out = nn.Linear(8, 16), nn.Linear(8, 16), written_out

    def forward(self, text, image=None):
        both = self.text(text)
        both = both if image is None else torch.cat([both[:, :1], self.image(image), both[:, 1:]], 1)
        q, k = both.unflatten(-1, (2, 2, 4)).permute(2, 0, 3, 1, 4)
        return (q @ k.mT).softmax(-1) @ k if self.written_out else F.scaled_dot_product_attention(q, k, k)
