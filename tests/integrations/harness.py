import copy
import math
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import lightning.pytorch
import torch

from stabilizer import Event
from stabilizer.detect import Detector
from stabilizer.records import Condition
from stabilizer.remedies import treatment
from tests.models import Tiny, batches

NO_LIMIT = {"limit_updates": math.inf}  # so that a remedy has to cut the learning rate


class Training:
    """Mixed into either package's LightningModule."""

    def __init__(self, net=None, lr=0.01):
        super().__init__()
        self.net, self.lr = net or Tiny(dropout=0.1), lr

    def training_step(self, batch, batch_idx):
        loss = self.net(batch)
        self.log("own_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Module(Training, lightning.pytorch.LightningModule):
    pass


def selective(net=None):
    """With attention as a pretrained model's, so that no remedy takes it for a new one."""
    net = net or Tiny()
    for block in net.blocks:
        block.attn.qkv.weight.data[:32] *= 3
    return net


def trainer(*callbacks, package=lightning.pytorch, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "log_every_n_steps": 1,
        "max_epochs": 1,
    }
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(*callbacks, build=Module, count=12, ckpt_path=None, **options):
    torch.manual_seed(0)
    module = build()
    trainer(*callbacks, **options).fit(module, loader(batches(count)), ckpt_path=ckpt_path)
    return module


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)


def assert_identical(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


class Scripted:
    """Stands in for the detector: safe before step ``onset``, with an alarm at each step in ``alarms``."""

    in_trouble = False

    def __init__(self, onset, alarms):
        self.onset, self.alarms, self.steps, self.real = onset, alarms, [], Detector()

    @property
    def health(self):
        """What the latest sample says by itself is real."""
        return replace(
            self.real.health,
            is_safe=not self.steps or self.steps[-1] < self.onset,
            is_learning_fast=False,
            is_collapsed=False,
            is_in_trouble=self.in_trouble,
            shows_harm=True,
            began_new=False,
            acceptable_loss=None,
        )

    def update(self, sample):
        self.steps.append(sample.step)
        self.real.update(sample)
        return [Event(sample.step, "collapse", ("a",), "scripted")] if sample.step in self.alarms else []

    def condition(self, check):
        return Condition.HEALTHY if self.health.is_safe else Condition.UNHEALTHY

    def has_onset(self, check):
        return False

    def finish(self, check, last_lrs):
        return []

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = list(state["steps"])


_health = Detector.health.fget
harmed = property(lambda detector: replace(_health(detector), shows_harm=True))
"""In the place of ``Detector.health``, for a model on random tokens, whose loss no collapse can raise."""


@contextmanager
def time_to_spare():
    """Have remedies take a run of a few dozen steps for one that is long enough for them to pay off."""
    with (
        mock.patch.object(treatment, "_CHEAP_SHARE", math.inf),
        mock.patch.object(
            treatment.Treatment, "_steps_left", lambda *_, is_last_step: 0 if is_last_step else math.inf
        ),
    ):
        yield


def scripted(onset, *alarms):
    return mock.patch("stabilizer.monitor.monitor.Detector", lambda: Scripted(onset, alarms))


class History(lightning.pytorch.Callback):
    """The weights and Adam's first moment before each step."""

    def __init__(self):
        self.before = {}

    def on_train_batch_start(self, trainer, module, *_):
        moments = [state["exp_avg"] for state in trainer.optimizers[0].state.values()]
        self.before[trainer.global_step] = copy.deepcopy((module.state_dict(), moments))
