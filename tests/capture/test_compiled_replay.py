"""A replay finds the right model, and leaves it as it was."""

import copy
from collections import deque

import pytest
import torch

import stabilizer
from tests.capture.test_compiled import NAMES, assert_measured, mixed, whole
from tests.models import Attention, Tiny, batches

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


@pytest.mark.parametrize("first", [True, False])
def test_a_frozen_copy_is_not_taken_for_the_model(first):
    def beside_a_copy(model, compile):
        frozen = copy.deepcopy(model).requires_grad_(False)
        return compile(lambda x: frozen(x) + model(x) if first else model(x) + frozen(x))

    assert assert_measured(Tiny, beside_a_copy) == NAMES


class Remembering(Tiny):
    def __init__(self):
        super().__init__()
        self.recent, self.state = deque(maxlen=8), {"losses": []}

    def forward(self, tokens):
        self.recent.append(1)
        self.state["losses"].append(1)
        return super().forward(tokens) / len(self.recent) / len(self.state["losses"])


def test_deques_and_nested_containers_are_put_back():
    assert assert_measured(Remembering, whole) == NAMES


class WrittenOut(Attention):
    def forward(self, x):
        q, k, v = self.split(x)
        return (q @ k.mT).softmax(-1) @ v


class Loop:
    def __init__(self, model):
        self.model = model

    def step(self, x):
        return self.model(x)


@pytest.mark.parametrize("through", ["an attribute", "an item"])
def test_a_model_that_the_function_reaches_through(through):
    torch.compiler.reset()
    model, x = WrittenOut(), torch.randn(2, 5, 16)
    state, monitor = {"model": model}, stabilizer.AttentionMonitor(model)
    function = Loop(model).step if through == "an attribute" else lambda x: state["model"](x)
    with monitor.watch(0):
        torch.compile(function, backend="aot_eager")(x)
    monitor.update(0)
    with stabilizer.measure(model) as expected:
        model(x)
    torch.testing.assert_close(monitor.latest.layers[""].entropy, expected[""].entropy)


def test_hooks_cause_no_recompilation_and_change_no_weight():
    def how(model, compile):
        calls.clear()
        first, second = (block.attn.qkv for block in model.blocks)
        first.register_forward_hook(lambda *_: calls.update(last=1))
        second.register_forward_pre_hook(lambda module, args: None)
        return compile(model)

    def build():
        model = mixed()  # so that every sample takes a replay
        model.blocks[0].attn.qkv.register_forward_hook(lambda module, args, output: 2 * output)
        return model

    calls = {}
    assert sorted(assert_measured(build, how, backend="eager", data=batches(2))) == NAMES
