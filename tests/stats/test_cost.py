"""What a step costs, by counting. Meta tensors stand in for a GPU's: reading one raises an error."""

import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import stabilizer
from stabilizer.stats.totals import attention_totals
from tests.integrations.harness import fit
from tests.models import Tiny
from tests.stats.cases import build, to_device


class Traffic(TorchDispatchMode):
    """Counts collectives and transfers from the meta device, for which it makes up ones."""

    def __init__(self):
        super().__init__()
        self.transfers = self.collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.collectives += "c10d" in func.namespace
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.transfers += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs)


def step(monitor, model, number):
    with monitor.watch(number):
        loss = model(torch.zeros(2, 300, dtype=torch.long, device=model.head.weight.device))
        loss.backward()
    monitor.update(number, loss=loss)


@pytest.mark.parametrize("layers", [1, 6])
def test_only_a_sampled_step_reads_the_device_and_only_once(layers):
    model = Tiny(layers=layers).to("meta")
    monitor, transfers = stabilizer.AttentionMonitor(model, every_n_steps=3), []
    for number in range(4):
        with Traffic() as traffic:
            step(monitor, model, number)
        transfers.append(traffic.transfers)
    assert transfers == [1, 0, 0, 1]
    assert monitor.latest.step == 3 and len(monitor.latest.layer_means("entropy")) == layers


@pytest.mark.parametrize("layers", [1, 6])
def test_only_a_sampled_step_communicates_and_at_most_twice(layers):
    model = Tiny(layers=layers)
    monitor, collectives = stabilizer.AttentionMonitor(model, every_n_steps=2), []
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        for number in range(5):  # the first sample also agrees on the layers' names
            with Traffic() as traffic:
                step(monitor, model, number)
            collectives.append(traffic.collectives)
    finally:
        dist.destroy_process_group()
    assert collectives[1:] == [0, 2, 0, 2]
    assert monitor.latest.step == 4


@pytest.mark.parametrize("name", ["causal", "padded on either side", "bias by head", "everything"])
@pytest.mark.parametrize("max_queries", [None, 16])
def test_statistics_never_read_the_device(name, max_queries):
    call, _ = to_device("meta", *build(40)[name])
    assert attention_totals(call, max_queries=max_queries).is_meta


class Reads(TorchFunctionMode):
    """Counts what would wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in {"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__"}
        return func(*args, **(kwargs or {}))


def test_the_callback_sets_no_hook_and_reads_only_the_loss_between_samples():
    def run(*callbacks):
        hooked, counts, reads = [], [], Reads()

        def look(trainer, module, loss):
            own = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules())
            modes = torch.overrides._get_current_function_mode_stack()
            hooked.append(bool(own or torch.nn.modules.module._has_any_global_hook() or modes != [reads]))

        probe = LambdaCallback(
            on_before_backward=look, on_train_batch_end=lambda *_: counts.append(reads.count)
        )
        with reads:
            fit(*callbacks, probe, count=6)
        return hooked, torch.tensor(counts).diff().tolist()

    _, plain = run()
    hooked, reads = run(stabilizer.EntropyCallback(5))
    assert hooked == [True, False, False, False, False, True]
    # The one read is of the loss, for a spike's replay. From a GPU it comes in the background.
    assert reads[:4] == [count + 1 for count in plain[:4]] and reads[4] > plain[4] + 1


@pytest.mark.cuda
def test_a_gpu_is_waited_for_once_in_a_sampled_step_and_never_between():
    model = Tiny(layers=3).cuda()
    monitor, waits = stabilizer.AttentionMonitor(model, every_n_steps=2), []
    step(monitor, model, 0)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for number in (1, 2):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                step(monitor, model, number)
            waits.append(sum("synchronizing" in str(warning.message) for warning in caught))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits == [0, 1]
