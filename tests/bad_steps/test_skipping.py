"""A skipped step is one that the loop never took, and a run without one is as it would be unwatched."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import stabilizer
from stabilizer._torch import DispatchMode
from tests.bad_steps.runs import Run, Weighted, adam, assert_same, batch_at, streak

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
SKIP = {"skip_bad_steps": True}
FAULTS = {0: "nan", 12: "inf", 45: "nan"} | streak(50, 53, "random")


class Counting(torch.optim.Optimizer):
    """Counts its steps and decays its weights whether or not they have a gradient, as some packages' do."""

    def __init__(self, net):
        super().__init__(net.parameters(), {"lr": 0.3, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] += 1
        for weight in group["params"]:
            weight.mul_(1 - 0.01 / group["count"]).sub_(
                0 if weight.grad is None else group["lr"] * weight.grad
            )


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def with_reparam(net, **options):
    stabilizer.sigma_reparam(net, optimizer=(optimizer := adam(net, **options)))
    return optimizer


OPTIMIZERS = {
    "AdamW": adam,
    "fused AdamW": partial(adam, fused=True),
    "fused SGD": lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=0.01, fused=True),
    "another package's": Counting,
    "a subclass": lambda net: Subclassed(net.parameters(), 0.01),
    "σReparam inside": with_reparam,
    "σReparam inside, fused": partial(with_reparam, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_equals_a_loop_that_leaves_those_steps_out(name):
    run = Run(FAULTS, SKIP, optimizer=OPTIMIZERS[name]).plain(61)
    assert_same(run, Run(FAULTS, optimizer=OPTIMIZERS[name], omit=FAULTS).plain(61))
    assert [event[:2] for event in run.events] == [(step, "skipped") for step in (0, 12, 45, 50)]
    assert run.monitor.latest.skipped_steps == len(FAULTS)
    assert (
        "found_inf" not in vars(run.optimizer) and not run.optimizer._optimizer_step_pre_hooks
    ) or "σ" in name


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_with_a_scaler_accumulation_and_clipping(fused, clip):
    runs, scalers = [], [torch.amp.GradScaler("cpu", growth_interval=1000) for _ in range(2)]
    for scaler, options, omit in zip(scalers, (SKIP, None), ((), FAULTS), strict=True):
        run = Run(FAULTS, options, optimizer=partial(adam, fused=fused), omit=omit)
        runs.append(run.plain(61, scaler=scaler, parts=2, clip=clip))
    assert_same(*runs)
    assert scalers[0].get_scale() == scalers[1].get_scale() == 65536  # which the data is no reason to lower
    assert runs[0].monitor.latest.skipped_steps == len(FAULTS)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_own_overflow_is_no_event_and_lowers_its_scale(fused):
    def overflow(run):
        run.net.head.bias.grad[0] += math.inf if run.step == 20 else 0

    scaler = torch.amp.GradScaler("cpu")
    run = Run((), SKIP, optimizer=partial(adam, fused=fused)).plain(31, scaler=scaler, spoil=overflow)
    assert (run.events, run.monitor.latest.skipped_steps, scaler.get_scale()) == ([], 0, 32768)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_that_has_grown_huge_skips_nothing(fused):
    runs = [Run((), options, optimizer=partial(adam, fused=fused)) for options in (SKIP, None)]
    assert_same(*(run.plain(15, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**90)) for run in runs))


def test_nan_gradients_that_no_scale_can_mend_are_reported_and_leave_the_scale_as_it_was():
    def spoil(run):
        run.net.head.bias.grad[0] += math.nan if 10 <= run.step < 50 else 0

    scaler = torch.amp.GradScaler("cpu")
    run = Run((), SKIP).plain(61, scaler=scaler, spoil=spoil, replays=False)
    assert (run.events, scaler.get_scale()) == ([(34, "skipped", None)], 65536)


def test_unfreezing_is_no_bad_step():
    run = Run((), SKIP)
    run.net.requires_grad_(False).blocks[1].norm.requires_grad_(True)
    run.plain(20, close=False).net.requires_grad_(True)
    assert run.plain(31).events == []


def test_a_step_that_the_loop_abandons_does_not_count_towards_the_next():
    run = Run((), SKIP).plain(40, close=False)
    with run.monitor.watch(40, batch=(batch := batch_at(40, "random"))):
        run.loss_of(batch).backward()
    run.optimizer.zero_grad()
    run.step = 41
    assert run.plain(45).events == []


def test_clipping_does_not_hide_a_large_gradient():
    run, twin = Run((), SKIP), Run(omit={40})
    for one in (run, twin):
        one.net.head.weight.register_hook(lambda gradient, one=one: gradient * (100 if one.step == 40 else 1))
        one.plain(45, clip=0.1, replays=False)
    assert_same(run, twin)
    assert "the gradient norm rose" in run.monitor.events[0].message


@pytest.mark.parametrize("loop", [Run.lightning, Run.trainer])
@pytest.mark.parametrize("fused", [False, True])
def test_in_a_trainer(loop, fused, tmp_path):
    clip = None if fused and loop is Run.lightning else 1.0
    run = loop(Run(FAULTS, SKIP, optimizer=partial(adam, fused=fused)), 61, tmp_path, parts=2, clip=clip)
    twin = Run(FAULTS, optimizer=partial(adam, fused=fused), omit=FAULTS).plain(61, parts=2, clip=clip)
    assert_same(run, twin, 1e-5)
    first = int(loop is Run.trainer)  # It counts from 1.
    causes = [(0, None), (12, "data"), (45, "data"), (50, "data")]
    assert run.events == [(first + step, "skipped", cause) for step, cause in causes]


@pytest.mark.parametrize("options", [SKIP, {"on_collapse": "rescue"}, SKIP | {"limit_updates": 100.0}])
def test_a_clean_run_is_bit_identical(options):
    net, optimizer = partial(Weighted, dropout=0.1), partial(adam, fused=True)
    run = Run((), options, net=net, optimizer=optimizer).plain(40, clip=1.0)
    assert_same(run, Run(net=net, optimizer=optimizer).plain(40, clip=1.0))
    assert run.events == [] and not hasattr(torch.autograd.backward, "stabilizer_original")


def test_two_optimizers_share_a_decision():
    net = Weighted()
    matrices = [weight for weight in net.blocks.parameters() if weight.ndim == 2]
    others = [weight for weight in net.parameters() if all(weight is not one for one in matrices)]
    optimizers = [torch.optim.AdamW(others, fused=True), torch.optim.Muon(matrices)]
    monitor = stabilizer.AttentionMonitor(net, optimizer=optimizers, **SKIP)
    for step in range(3):
        before = copy.deepcopy(net.state_dict())
        with monitor.watch(step):
            (loss := net(**batch_at(step))["loss"]).backward()
        net.head.bias.grad[0] += math.nan if step == 2 else 0
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        monitor.update(step, loss=loss)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


def test_a_batch_norms_statistics_are_put_back():
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    optimizer = adam(net)
    with pytest.warns(UserWarning, match="attention"):
        monitor = stabilizer.AttentionMonitor(net, optimizer=optimizer, **SKIP)
        for step, value in enumerate([1.0, 2.0, math.nan]):
            before = net[0].running_mean.clone(), net[0].running_var.clone()
            with monitor.watch(step):
                (loss := net(torch.randn(4, 3) * value).square().mean()).backward()
            optimizer.step()
            monitor.update(step, loss=loss)
    torch.testing.assert_close((net[0].running_mean, net[0].running_var), before, atol=0, rtol=0)
    assert before[0].any()


def test_a_fused_step_reads_nothing_from_its_device():
    run, read = Run(FAULTS, SKIP, optimizer=partial(adam, fused=True)), []
    run.plain(41, replays=False, close=False, every_n_steps=20)

    def note(function, args, kwargs):
        read.extend([function] * (function is torch.ops.aten._local_scalar_dense.default))
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, DispatchMode(note):
        patch.setattr("stabilizer.reparam.devices.has_dispatch_modes", lambda: False)
        patch.setattr(torch.Tensor, "tolist", read.append)
        run.plain(59, replays=False, close=False)
    assert read == []
    assert run.plain(61).monitor.latest.skipped_steps == len(FAULTS)


@pytest.mark.cuda
def test_a_fused_step_on_a_gpu_waits_for_nothing():
    net = Weighted().cuda()
    optimizer = adam(net, fused=True)
    monitor = stabilizer.AttentionMonitor(
        net, optimizer=optimizer, loss_fn=lambda batch: net(**batch)["loss"], every_n_steps=20, **SKIP
    )
    for step in range(21):
        batch = {name: x.cuda() for name, x in batch_at(step, "nan" if step == 19 else None).items()}
        torch.cuda.set_sync_debug_mode("error" if 1 < step < 19 else "default")
        try:
            with monitor.watch(step, batch=batch):
                (loss := net(**batch)["loss"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.update(step, loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [(event.step, event.kind) for event in monitor.events] == [(19, "skipped")]
    assert all(weight.isfinite().all() for weight in net.parameters())


def test_a_lasting_change_is_learned():
    run = Run(streak(60, 200, "reversed"), SKIP).plain(181)
    assert run.events[0] == (60, "skipped", "data") and "It has lasted" in run.monitor.events[0].message
    assert run.monitor.latest.skipped_steps == 50
    assert run.monitor.latest.loss < 1.2


def test_a_resumed_run_goes_on_in_the_middle_of_a_streak(tmp_path):
    faults = streak(52, 66, "random")
    first = Run(faults, SKIP).plain(57, close=False)
    torch.save(
        [first.net.state_dict(), first.optimizer.state_dict(), first.monitor.state_dict()], tmp_path / "last"
    )
    second = Run(faults, SKIP).plain(0, close=False)
    for part, state in zip(
        (second.net, second.optimizer, second.monitor), torch.load(tmp_path / "last"), strict=True
    ):
        part.load_state_dict(state)
    second.step = 57
    assert_same(second.plain(71), Run(faults, omit=faults).plain(71))
    assert second.monitor.latest.skipped_steps == 15
    assert [event.message[:27] for event in second.monitor.events] == ["Steps 52 to 66 were skipped"]


def test_bad_arguments():
    net = Weighted()
    with pytest.raises(ValueError, match=r"skip_bad_steps .* Pass optimizer="):
        stabilizer.AttentionMonitor(net, **SKIP)
    with pytest.raises(ValueError, match="True or False"):
        stabilizer.EntropyCallback(skip_bad_steps=6.0)
    with pytest.raises(TypeError, match="loss_fn must be a function"):
        stabilizer.AttentionMonitor(net, loss_fn=2.0)


def test_it_warns_if_the_optimizer_never_steps():
    with pytest.warns(UserWarning, match="cannot skip this run's bad steps"):
        Run((), SKIP, omit=range(30)).plain(30)
