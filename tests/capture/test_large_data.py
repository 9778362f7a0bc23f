"""A sample's work does not grow with the data that compiled code can reach, and that data stays as it is."""

import copy
import sys
from collections import deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import stabilizer
from stabilizer.capture import compiled
from stabilizer.capture.replay import ReachableState
from tests.capture.test_compiled import Written
from tests.models import Attention

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
X = torch.randn(2, 6, 16, generator=torch.Generator().manual_seed(0))
LONG = 2000


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def compiled_step(model, use_data):
    use_data = torch.compiler.disable(use_data)
    return torch.compile(lambda: (use_data(), model(X)), backend="eager")


def sample(monitor, step, number=0):
    with monitor.watch(number):
        step()
    monitor.update(number)
    return {name: stats.entropy is not None for name, stats in monitor.latest.layers.items()}


def count_calls(function):
    calls, earlier = 0, sys.getprofile()

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(earlier)
    return calls


def nested_rows(shards):
    return [[{"seen": 0} for _ in range(900)] for _ in range(shards)]


def chain(length):
    head = None
    for _ in range(length):
        head = SimpleNamespace(rest=head)
    return head


@pytest.mark.parametrize("build", [nested_rows, lambda size: chain(1000 * size)])
def test_the_work_does_not_grow_with_nested_data(build):
    def work(data):
        return count_calls(lambda: ReachableState(lambda: data.rest).save()())

    assert work(build(60)) < 1.1 * work(build(15))


@pytest.mark.parametrize("kind", [Attention, Written])
def test_data_that_is_only_read_is_not_copied_and_the_layer_is_measured(kind):
    class Uncopied(list):
        def __iter__(self):
            raise AssertionError("it was copied or searched")

    model, seen = nn.Sequential(kind()), []
    model.rows = nested_rows(15)
    data = Uncopied(range(LONG))
    step = compiled_step(model, lambda: seen.append(data[0] + model.rows[14][0]["seen"]))
    assert sample(stabilizer.AttentionMonitor(model), step) == {"0": True}
    assert seen == [0]


def bump(counts):
    counts[0] += 1


def bump_a_row(shards):
    for shard in shards:
        row = shard[-1]
        row["seen"] += 1


class Row:
    seen = 0

    def __eq__(self, other):
        return self.seen == other.seen

    __hash__ = None

    def visit(self):
        self.seen += 1


def grow_unseen(data):
    data += [1]


@pytest.mark.parametrize(
    ("data", "change"),
    [
        (list(range(LONG)), lambda data: data.pop()),
        (list(range(LONG)), grow_unseen),
        (dict.fromkeys(range(LONG), 0), bump),
        (deque(range(LONG), maxlen=LONG), lambda data: data.append(1)),
        (nested_rows(15), bump_a_row),
        ([Row() for _ in range(LONG)], lambda rows: rows[0].visit()),
    ],
)
def test_code_that_changes_large_data_is_not_replayed(data, change):
    expected, model = copy.deepcopy(data), nn.Sequential(Written())
    change(expected)
    with pytest.warns(match="too large to put back"):
        layers = sample(stabilizer.AttentionMonitor(model), compiled_step(model, lambda: change(data)))
    assert not any(layers.values())
    assert data == expected


def test_large_data_is_also_recognised_as_a_bound_argument():
    reach = ReachableState(partial(bump, dict.fromkeys(range(LONG), 0)))
    with pytest.raises(stabilizer.capture.Unmeasurable):
        reach.protect_left_out_data(may_refuse=True)


def test_a_counter_beside_large_data_is_rewound():
    class Loader:
        def __init__(self):
            self.rows, self.position, self.taken = [X] * LONG, 0, []

        def take(self):
            self.position += 1
            row = self.rows[self.position]
            self.taken.append(row)
            return row

    model, loader = nn.Sequential(Written()), Loader()
    assert sample(stabilizer.AttentionMonitor(model), compiled_step(model, loader.take)) == {"0": True}
    assert loader.position == len(loader.taken) == 1


def test_nothing_is_saved_once_a_replay_is_ruled_out():
    model, data = nn.Sequential(Attention()), list(range(LONG))
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=1)
    step = compiled_step(model, lambda: data.pop())
    with pytest.warns(match="too large to put back"):
        sample(monitor, step)
    with mock.patch.object(compiled.ReachableState, "save") as save:
        assert any(sample(monitor, step, 1).values())
    save.assert_not_called()


def test_where_a_replay_cannot_be_declined_large_data_is_put_back():
    counts = dict.fromkeys(range(LONG), 0)
    reach = ReachableState(lambda: bump(counts))
    reach.protect_left_out_data(may_refuse=False)
    restore = reach.save()
    bump(counts)
    restore()
    assert counts[0] == 0
