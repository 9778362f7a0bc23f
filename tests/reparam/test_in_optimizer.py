"""σReparam inside the optimizer. The independent answer is the wrapper, with autograd's gradients."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import stabilizer
from stabilizer import decay_groups, merge_reparam, sigma_reparam
from tests.reparam.tiny import GPT, assert_same_state, gradients, loss_of, svd_norm, text, train

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CLOSE = {"rtol": 1e-6, "atol": 1e-7}
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=0.02, betas=(0.8, 0.95), eps=1e-6),
    "fused": partial(torch.optim.AdamW, lr=0.02, eps=1e-6, fused=True),
    "foreach": partial(torch.optim.Adam, lr=0.01, eps=1e-6, foreach=True, maximize=True),
    "SGD": partial(torch.optim.SGD, lr=0.2),
    "momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "Nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
}


def build(model, kind="AdamW"):
    return OPTIMIZERS[kind](decay_groups(model, weight_decay=0.1))


def switched_on(kind="AdamW", gamma=1.0, model=None):
    torch.manual_seed(0)
    model = GPT() if model is None else model
    optimizer = build(model, kind)
    return sigma_reparam(model, optimizer=optimizer, gamma=gamma), optimizer


def saved(*parts):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("gamma", [1.0, None])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_trains_as_the_wrapper_does(kind, gamma):
    start = GPT().double()
    nn.init.zeros_(start.blocks[0].down.weight)
    wrapped = sigma_reparam(copy.deepcopy(start), gamma=gamma)
    train(wrapped, build(wrapped, kind), range(12))
    assert_same_state(train(*switched_on(kind, gamma, start), range(12)), merge_reparam(wrapped), **CLOSE)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.wide = nn.Conv2d(4, 6, 3, groups=2), nn.Linear(6, 300)
        self.large, self.attention = nn.Linear(300, 136), nn.MultiheadAttention(136, 2, kdim=6, vdim=6)
        self.sometimes = nn.Linear(136, 136)

    def forward(self, x, step):
        x = self.conv(x).flatten(2).mT
        x = self.attention(self.large(self.wide(x).tanh()), x, x)[0]
        return (self.sometimes(x) if step % 3 == 1 else x).sin().mean()


@pytest.mark.parametrize("device", DEVICES)
def test_convolutions_attention_and_layers_without_a_gradient(device):
    start = Mixed().to(device, torch.float64, memory_format=torch.channels_last)
    wrapped, x = sigma_reparam(copy.deepcopy(start), gamma=1.0), torch.randn(2, 4, 5, 5).to(device).double()
    for model, optimizer in [(wrapped, build(wrapped, "momentum")), switched_on("momentum", model=start)]:
        for step in range(6):
            optimizer.zero_grad()
            model(x, step).backward()
            optimizer.step()
    assert_same_state(start, merge_reparam(wrapped), rtol=1e-4, atol=1e-5)


class Experts(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.up, self.position = nn.Parameter(weights.clone()), nn.Parameter(torch.ones(3, 5))


@pytest.mark.parametrize("device", DEVICES)
def test_packed_experts_train_as_separate_matrices(device):
    weights, x = torch.randn(3, 7, 5).double().to(device), torch.randn(3, 4, 5).double().to(device)
    packed, separate = Experts(weights), nn.ModuleList(nn.Linear(5, 7) for _ in weights)
    for layer, weight in zip(separate, weights, strict=True):
        layer.weight.data = weight.clone()
        layer.bias = nn.Parameter(weights.new_zeros(7), requires_grad=False)  # which shows that it is new
    first, second = switched_on(model=packed)[1], build(sigma_reparam(separate, gamma=1.0))
    for _ in range(8):
        (x @ packed.up.mT).sin().sum().backward()
        sum(layer(rows).sin().sum() for layer, rows in zip(separate, x, strict=True)).backward()
        for optimizer in (first, second):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(packed.up, torch.stack([layer.weight for layer in merge_reparam(separate)]))
    assert packed.position.eq(1).all()


@pytest.mark.parametrize("muon_first", [True, False])
def test_muon_beside_adamw(muon_first):
    start = GPT(16, 1).double()
    wrapped = sigma_reparam(copy.deepcopy(start), gamma=1.0)
    for model in (wrapped, start):
        hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
        rest = [p for p in model.parameters() if not any(p is other for other in hidden)]
        both = [torch.optim.AdamW(rest, 0.02, (0.9, 0.95), 1e-8, 0), torch.optim.Muon(hidden, 0.02)]
        if model is start:
            sigma_reparam(model, optimizer=both, gamma=1.0)
        for step in range(6):
            loss_of(model, text(step)).backward()
            for optimizer in both[::-1] if muon_first else both:
                optimizer.step()
                optimizer.zero_grad()
    assert_same_state(start, merge_reparam(wrapped), rtol=1e-4, atol=1e-5)


def test_the_model_stays_plain_and_the_state_is_small():
    plain = GPT(64)
    model, optimizer = switched_on(gamma=None, model=copy.deepcopy(plain))
    assert_same_state(model, plain)
    parameters = list(model.parameters())
    train(model, optimizer, range(2))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
        assert not (ours._forward_hooks or ours._forward_pre_hooks or ours._backward_hooks)
    assert list(model.state_dict()) == list(plain.state_dict()) and len(optimizer.param_groups) == 2
    [state] = optimizer.state_dict()["param_groups"][0]["sigma_reparam"]
    numbers = sum(value.numel() for value in state.values() if isinstance(value, torch.Tensor))
    assert numbers <= 9 * (2 * 256 + 7)


@pytest.mark.parametrize("scheduled", ["before", "after"])
@pytest.mark.filterwarnings("error")
def test_switched_on_in_the_middle_of_a_scheduled_run(scheduled):
    model = GPT().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.7)
    scheduler = schedule(optimizer) if scheduled == "before" else None
    wrapped = sigma_reparam(copy.deepcopy(train(model, optimizer, range(3))))
    sigma_reparam(model, optimizer=optimizer)
    other = torch.optim.SGD(wrapped.parameters(), 0.3)
    for net, own, rates in [
        (model, optimizer, scheduler or schedule(optimizer)),
        (wrapped, other, schedule(other)),
    ]:
        for step in range(3, 8):
            train(net, own, [step])
            rates.step()
    assert_same_state(model, merge_reparam(wrapped), **CLOSE)


@pytest.mark.parametrize("compiled", ["model", "model and step"])
def test_switching_it_on_recompiles_no_model(compiled):
    def run(compile):
        torch.manual_seed(0)
        model = GPT(16, 1).double()
        optimizer, forward = build(model), compile(model)
        step = compile(lambda: optimizer.step()) if "step" in compiled else lambda: optimizer.step()
        for number in range(5):
            if number == 2:
                sigma_reparam(forward, optimizer=optimizer, gamma=1.0)
            optimizer.zero_grad()
            graphs = counters["stats"]["unique_graphs"]
            loss_of(forward, text(number)).backward()
            assert not number or counters["stats"]["unique_graphs"] == graphs
            step()
        return model

    torch.compiler.reset()
    assert_same_state(
        run(partial(torch.compile, backend="aot_eager")), run(lambda f: f), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "order", ["call model optimizer", "call optimizer model", "model call optimizer", "model optimizer call"]
)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_resume_continues_bit_for_bit_in_any_order(order, dtype, steps):
    model, optimizer = switched_on(model=GPT().to(dtype))
    weights, state = saved(train(model, optimizer, range(steps)), optimizer)
    resumed = GPT().to(dtype)
    other = build(resumed)
    for what in order.split():
        if what == "call":
            sigma_reparam(resumed, optimizer=other, gamma=1.0)
        else:
            (resumed if what == "model" else other).load_state_dict(weights if what == "model" else state)
    assert_same_state(train(resumed, other, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_a_state_from_before_the_switch_loads_and_the_weights_keep_their_scale():
    model = GPT().double()
    optimizer = build(model)
    weights, state = saved(train(model, optimizer, range(4)), optimizer)
    resumed, other = switched_on(model=GPT().double())
    resumed.load_state_dict(weights)
    other.load_state_dict(state)
    sigma_reparam(model, optimizer=optimizer)
    assert_same_state(train(resumed, other, range(4, 7)), train(model, optimizer, range(4, 7)), **CLOSE)


def test_loading_its_own_state_changes_nothing():
    """Accelerate does, to move it."""
    model, optimizer = switched_on()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_state(train(model, optimizer, range(3)), train(*switched_on(), range(3)))


@pytest.mark.parametrize("edit", ["scaled", "replaced", "dead rows revived", "swapped out and back"])
def test_weights_that_someone_else_sets_are_taken_as_they_are(edit):
    model = GPT()
    model.head.weight.data[128:] = 0
    model, optimizer = switched_on("SGD", model=model)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    weight = train(model, optimizer, [0]).head.weight
    with torch.no_grad():
        if edit == "scaled":
            weight.mul_(0.9)
        elif edit == "swapped out and back":
            weight.copy_(weight.clone())
        else:
            weight[128 * (edit != "replaced") :].normal_()
    expected = weight.detach().clone()
    torch.testing.assert_close(train(model, optimizer, range(3)).head.weight, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("how", ["closure", "closure by name", "accumulation", "subclass"])
def test_other_ways_to_step(how):
    class Subclass(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    model = GPT().double()
    expected = train(*switched_on(model=copy.deepcopy(model)), range(4))
    optimizer = build(model)
    if how == "subclass":
        optimizer = Subclass(optimizer.param_groups)
    sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    for step in range(4):

        def closure(step=step):
            optimizer.zero_grad()
            for half in text(step).chunk(2):
                (loss_of(model, half) / 2).backward()
            return step

        if how == "accumulation" or (how == "subclass" and step % 2):
            closure()
            optimizer.step()
        else:
            assert (optimizer.step(closure) if how == "closure" else optimizer.step(closure=closure)) == step
    assert_same_state(model, expected, **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["AdamW", "fused"])
def test_a_grad_scaler_and_the_step_that_it_skips(kind, device):
    def run(scaler, steps):
        torch.manual_seed(0)
        model, optimizer = switched_on(kind, model=GPT().to(device))
        for step in steps:
            before = copy.deepcopy(model)
            optimizer.zero_grad()
            scaler.scale(loss_of(model, text(step).to(device)) * (torch.inf if step < 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if step < 0:
                assert_same_state(model, before)
        return model

    scaled = run(torch.amp.GradScaler(device), [-1, 0, 1, -1, 2, 3])
    assert_same_state(
        scaled, run(torch.amp.GradScaler(device, enabled=False), range(4)), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_weights_learn_as_well_as_wrapped_ones(device):
    start = GPT(32, 1).to(device, torch.bfloat16)
    wrapped, losses = sigma_reparam(copy.deepcopy(start), gamma=1.0), []
    for model, optimizer in [(wrapped, build(wrapped)), switched_on(model=start)]:
        for step in range(60):
            optimizer.zero_grad()
            loss_of(model, text(step, 8).to(device)).backward()
            optimizer.step()
        losses.append(loss_of(model.float(), text(-1, 64).to(device)).item())
    assert losses[1] < 3.2 and losses[1] == pytest.approx(losses[0], rel=0.03)


@pytest.mark.parametrize("where", ["closure", "update"])
def test_a_step_that_fails_leaves_the_weights_and_can_be_repeated(where):
    model, optimizer = switched_on(model=GPT().double())
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    loss_of(model, text(2)).backward()
    weights, grads = copy.deepcopy(model.state_dict()), gradients(model)

    def fail(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimizer, "_init_group", fail)
        optimizer.step(fail if where == "closure" else None)
    assert_same_state(model, weights, rtol=1e-14, atol=0)
    assert_same_state(gradients(model), grads, rtol=1e-9, atol=1e-15)
    optimizer.step()
    torch.manual_seed(0)
    assert_same_state(model, train(*switched_on(model=GPT().double()), range(3)), **CLOSE)


@pytest.mark.parametrize("ours", ["first", "last"])
def test_other_hooks_see_the_effective_weights_and_a_ceiling_holds_for_gamma(ours):
    model, seen = GPT().double(), []
    expected, slow = switched_on(model=copy.deepcopy(model))
    optimizer = torch.optim.AdamW(decay_groups(model, weight_decay=0.1), 5.0, (0.8, 0.95), 1e-6)
    if ours == "first":
        sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    optimizer.register_step_pre_hook(lambda *_: seen.append(svd_norm(model.head.weight)))
    optimizer.register_step_post_hook(lambda *_: seen.append(svd_norm(model.head.weight)))
    with stabilizer.AttentionMonitor(model, optimizer=optimizer, max_lr=0.02).watch(0):
        pass
    if ours == "last":
        sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    assert_same_state(train(model, optimizer, [0]), train(expected, slow, [0]), **CLOSE)
    assert seen == [pytest.approx(1), pytest.approx(svd_norm(model.head.weight))]


def test_gamma_can_pass_through_zero():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer, values = torch.optim.SGD(layer.parameters(), 0.5), []
    sigma_reparam(layer, optimizer=optimizer)
    for _ in range(4):
        optimizer.zero_grad()
        layer.weight.sum().backward()
        optimizer.step()
        values.append(layer.weight.item())
    assert values == pytest.approx([0.5, 0, -0.5, -1])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("LBFGS", "cannot train γ inside LBFGS. Use Adam"),
        ("another model's", "not in the optimizer"),
        ("NaN", "head: the weight holds NaN"),
        ("a scheduler", "optimizer must be a torch optimizer"),
        ("none", "not in the optimizer"),
    ],
)
def test_refusals_change_nothing(case, message):
    model = GPT()
    optimizer = {
        "LBFGS": torch.optim.LBFGS(model.parameters()),
        "another model's": build(GPT()),
        "a scheduler": torch.optim.lr_scheduler.LinearLR(build(model)),
        "none": [],
    }.get(case, build(model))
    if case == "NaN":
        model.head.weight.data[0, 0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        sigma_reparam(model, optimizer=optimizer, gamma=1.0)
    assert_same_state(model, before, rtol=0, atol=0, equal_nan=True)
    assert not any("sigma_reparam" in group for group in getattr(optimizer, "param_groups", []))


def test_a_second_call_adds_only_what_the_first_left_out():
    model = GPT().double()
    expected = train(*switched_on(model=copy.deepcopy(model)), range(3))
    optimizer = build(model)
    for include in ("blocks.0", None, None):
        sigma_reparam(model, optimizer=optimizer, gamma=1.0, include=include)
    assert_same_state(train(model, optimizer, range(3)), expected, **CLOSE)


@pytest.mark.cuda
def test_a_step_never_waits_for_the_gpu():
    model, optimizer = switched_on("fused", model=GPT(192).cuda())
    loss_of(model, text(0).cuda()).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.head.weight.isfinite().all()
