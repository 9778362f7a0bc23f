import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import stabilizer
from tests.models import Tiny, batches, nothing_attached

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def train(build, *, every=None, steps=5):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    monitor = stabilizer.AttentionMonitor(model, every_n_steps=every) if every else mock.MagicMock()
    for step, batch in enumerate(batches(steps)):
        with monitor.watch(step):
            loss = model(batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.update(step, loss=loss)
    return model, monitor


def assert_unchanged_and_measured(build, like=Tiny, every=2):
    (plain, _), (watched, monitor) = train(build), train(build, every=every)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert nothing_attached()
    expected = train(like, every=every)[1].latest.layers
    assert list(monitor.latest.layers) == list(expected)
    for name, stats in monitor.latest.layers.items():
        torch.testing.assert_close(vars(stats), vars(expected[name]), atol=5e-3, rtol=0)  # two trainings
    return watched


def save_matmuls(context, op, *args, **kwargs):
    matmuls = (torch.ops.aten.addmm.default, torch.ops.aten.bmm.default, torch.ops.aten.mm.default)
    return CheckpointPolicy.MUST_SAVE if op in matmuls else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, save_matmuls)},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_activation_checkpointing(options):
    class Checkpointed(Tiny):
        def run(self, block, x):
            return checkpoint(block, x, **options)

    assert_unchanged_and_measured(partial(Checkpointed, 0.1), like=partial(Tiny, 0.1))


def test_the_first_sample_reports_the_number_of_layers(caplog):
    with caplog.at_level(logging.INFO, "stabilizer"):
        train(Tiny, every=2)
    assert caplog.messages.count("Watching 2 attention layers.") == 1


def test_the_first_step_is_sampled_whatever_its_number():
    model = Tiny()
    monitor = stabilizer.AttentionMonitor(model)
    for step in (7, 8):
        with monitor.watch(step):
            model(batches(1)[0])
        monitor.update(step)
    assert (monitor.latest.step, monitor.latest.loss, monitor.latest.lr) == (7, None, None)


@pytest.mark.parametrize(
    "broken", ["measuring.attention_totals", "detect.Detector.update", "monitor.sampler.intercept"]
)
def test_a_failure_inside_the_monitor_is_reported_and_training_is_unchanged(broken):
    plain, _ = train(Tiny)
    with mock.patch(f"stabilizer.{broken}", side_effect=MemoryError("no room")), pytest.warns() as caught:
        watched, _ = train(Tiny, every=1)
    assert sum("no room" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_an_unmeasured_layer_logs_nothing_rather_than_zero():
    model, writer = nn.Linear(2, 2).requires_grad_(False), mock.Mock()
    monitor = stabilizer.AttentionMonitor(model, writer=writer)
    with monitor.watch(0):
        model(torch.ones(2))
    with pytest.warns(match="found no attention"):
        monitor.update(0, loss=1.5)
    assert writer.add_scalar.call_args_list == [
        mock.call("stabilizer/log_id", mock.ANY, 0),
        mock.call("stabilizer/loss", 1.5, 0),
    ]


def test_state_from_a_later_version_is_refused():
    monitor = stabilizer.AttentionMonitor(Tiny())
    with pytest.raises(ValueError, match="Upgrade stabilizer"):
        monitor.load_state_dict(monitor.state_dict() | {"format": 99})


def test_the_replicas_of_data_parallel_count_as_their_model():
    def replica(module):
        """As torch.nn.parallel.replicate makes one, which needs a GPU."""
        copy = module._replicate_for_data_parallel()
        copy._modules = {name: replica(child) for name, child in module._modules.items()}
        vars(copy).update({name: p if p is None else p.clone() for name, p in module._parameters.items()})
        return copy

    model, (batch,) = Tiny(), batches(1)
    with stabilizer.measure(model) as expected:
        model(batch)
    with stabilizer.measure(model) as layers, ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda half: replica(model)(half), batch.chunk(2)))
    assert list(layers) == list(expected)
    for name, stats in layers.items():
        torch.testing.assert_close(vars(stats), vars(expected[name]))
