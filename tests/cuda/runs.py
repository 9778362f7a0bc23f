"""A run on a CUDA device in a plain loop, and a count of the host's waits for it."""

import warnings
from contextlib import contextmanager, nullcontext

import torch

import stabilizer
from tests.bad_steps.runs import Weighted, batch_at


@contextmanager
def counting_waits():
    """Yields a list, which at the block's end has the place of each wait."""
    waits = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found = [f"{one.filename}:{one.lineno}" for one in caught if "synchronizing CUDA" in str(one.message)]
    waits += [place for place in found if "grad_scaler" not in place]  # its own, as in its `state_dict`
    assert [str(one.message) for one in caught if str(one.message).startswith("stabilizer")] == []


class Run:
    """Without ``options``, nothing watches. ``prepare(run)`` comes before the monitor."""

    def __init__(self, options=None, *, faults=(), dtype=torch.bfloat16, fused=True, prepare=None, **net):
        torch.manual_seed(0)
        self.net, self.faults, self.dtype, self.step = Weighted(**net).cuda(), dict(faults), dtype, 0
        self.lr = 0.16 / self.net.embed.embedding_dim
        self.optimizer = torch.optim.AdamW(self.net.parameters(), self.lr, fused=fused)
        self.scaler = torch.amp.GradScaler("cuda", enabled=dtype == torch.float16)
        self.forward, self.monitor, self.waits = self.net, None, {}
        if prepare:
            prepare(self)
        if options is not None:
            self.monitor = stabilizer.AttentionMonitor(
                self.net, optimizer=self.optimizer, scaler=self.scaler, loss_fn=self.loss_of, **options
            )

    def loss_of(self, batch):
        with torch.autocast("cuda", self.dtype, enabled=self.dtype is not None):
            return self.forward(**batch)["loss"]

    def train(self, until):
        for self.step in range(self.step, until):  # noqa: B020
            batch = {name: x.cuda() for name, x in batch_at(self.step, self.faults.get(self.step)).items()}
            with counting_waits() as self.waits[self.step]:
                with self.monitor.watch(self.step, batch=batch) if self.monitor else nullcontext():
                    self.scaler.scale(loss := self.loss_of(batch)).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
                if self.monitor:
                    self.monitor.update(self.step, loss=loss)
        self.step = until
        return self

    def sharpen(self):
        for block in self.net.blocks:
            block.attn.qkv.weight.detach()[: 2 * block.attn.qkv.in_features] *= 60
        return self

    @property
    def events(self):
        return [(event.step, event.kind, event.cause) for event in self.monitor.events]

    @property
    def held_out_loss(self):
        with torch.no_grad():
            return self.net(**{name: x.cuda() for name, x in batch_at(10**6).items()})["loss"].item()
