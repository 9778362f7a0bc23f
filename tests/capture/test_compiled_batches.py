"""A compiled function is measured on the batch that it took, and still takes each batch once."""

import random
from collections import UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import stabilizer
from tests.capture.test_compiled import Written
from tests.models import Attention, assert_matches, causal, reference

pytestmark = pytest.mark.filterwarnings("error:stabilizer", "ignore:Dynamo does not know")
DATA = list(torch.randn(3, 2, 6, 16, generator=torch.Generator().manual_seed(0)))
compile = partial(torch.compile, backend="eager")


@dataclass
class Batch:
    x: torch.Tensor


class Loop:
    """It holds the model, and reaches it only through another method."""

    def __init__(self, model):
        self.parts, self.position = {"model": model}, 0

    def step(self):
        self.position += 1
        return self.run(DATA[self.position - 1])

    def run(self, x):
        return self.parts["model"](x)


def from_a_closure(model):
    step = compile(lambda: model(x))
    for x in DATA:  # noqa: B007
        yield step()


def from_a_dataclass(model):
    return map(compile(lambda batch: model(batch.x)), map(Batch, DATA))


def popped_from_a_mapping(model):
    return map(compile(lambda batch: model(batch.pop("x"))), (UserDict(x=x) for x in DATA))


def popped_from_a_list(model):
    waiting = list(DATA)
    step = compile(lambda: model(waiting.pop(0)))
    return (step() for _ in DATA)


def by_a_counter(model):
    step = compile(Loop(model).step)
    return (step() for _ in DATA)


def expected_of(model, x):
    q, k, _ = model[0].split(x)
    return reference(q, k, scale=1) if isinstance(model[0], Written) else reference(q, k, causal(6))


def samples(model, steps):
    """The layers of two steps, after checking that each step had its own batch."""
    monitor, found = stabilizer.AttentionMonitor(model, every_n_steps=1), []
    for step, x in enumerate(DATA[:2]):
        with monitor.watch(step):
            output = next(steps)
        monitor.update(step)
        torch.testing.assert_close(output, model(x))
        found.append(monitor.latest.layers)
    return found


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("kind", [Attention, Written])
@pytest.mark.parametrize(
    "way", [from_a_closure, from_a_dataclass, popped_from_a_mapping, popped_from_a_list, by_a_counter]
)
def test_each_way_to_get_a_batch(way, kind):
    model = nn.Sequential(kind())
    for layers, x in zip(samples(model, way(model)), DATA, strict=False):
        assert list(layers) == ["0"]
        assert_matches(layers["0"], expected_of(model, x))


def test_a_generator_of_the_users_own_is_rewound():
    model, draws = nn.Sequential(Written()), random.Random(0)
    choose = torch.compiler.disable(lambda: DATA[draws.randrange(3)])
    monitor, expected = stabilizer.AttentionMonitor(model), random.Random(0)
    with monitor.watch(0):
        compile(lambda: model(choose()))()
    monitor.update(0)
    assert_matches(monitor.latest.layers["0"], expected_of(model, DATA[expected.randrange(3)]))
    assert draws.random() == expected.random()


def from_an_iterator(model):
    loader = iter(torch.utils.data.DataLoader(DATA, batch_size=None))
    take = torch.compiler.disable(lambda: next(loader))
    step = compile(lambda: model(take()))
    return (step() for _ in DATA)


def test_behind_an_iterator_kernels_are_measured_and_no_batch_is_lost():
    model = nn.Sequential(Attention())
    for layers, x in zip(samples(model, from_an_iterator(model)), DATA, strict=False):
        (stats,) = layers.values()
        assert_matches(stats, expected_of(model, x))


def test_behind_an_iterator_hand_written_attention_is_reported_as_not_measured():
    model = nn.Sequential(Written())
    with pytest.warns(match="takes items from an iterator.*Pass it its batch"):
        found = samples(model, from_an_iterator(model))
    assert [stats.entropy for layers in found for stats in layers.values()] == [None, None]


def test_a_compiled_update_that_holds_the_model_is_no_forward_pass():
    model, average = nn.Sequential(Attention()), torch.zeros(48)
    update = compile(lambda: average.add_(model[0].qkv.bias))
    found = samples(model, ((model(x), update())[0] for x in DATA))
    torch.testing.assert_close(average, 2 * model[0].qkv.bias)
    assert_matches(found[0]["0"], expected_of(model, DATA[0]))
