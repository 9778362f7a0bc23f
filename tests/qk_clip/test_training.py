"""In a run, the monitor does what a clip written by hand for one model does, and nothing else."""

import copy
import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

import stabilizer
from tests.capture import stand_ins, test_compiled
from tests.capture.test_transformer_engine import DotProductAttention
from tests.integrations.loops import LOOPS, ONSET, Run
from tests.models import Attention, Tiny, batches, causal, nothing_attached
from tests.qk_clip.clipping import Joint, check_each_layer, clip_again, clip_once, max_logits

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
LIMIT = 0.9


def by_hand(model, batch):
    """Tiny's max logits by their definition, before the step. It returns the clip to apply after it."""
    peaks = {}

    def note(layer, args):
        q, k, _ = layer.split(args[0])
        peaks[layer] = (
            (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~causal(q.shape[2]), -math.inf).amax((0, 2, 3))
        )

    twin = copy.deepcopy(model)
    for block in twin.blocks:
        block.attn.register_forward_pre_hook(note)
    twin(batch)

    @torch.no_grad()
    def clip():
        for block, peak in zip(model.blocks, peaks.values(), strict=True):
            rows = (LIMIT / peak).clamp(max=1).sqrt().repeat_interleave(8).repeat(2)
            block.attn.qkv.weight[:32] *= rows[:, None]
            block.attn.qkv.bias[:32] *= rows

    return clip


def train(
    limit, *, build=Tiny, how=lambda model: model, hand=False, length=9, around=nullcontext, device="cpu"
):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = build().to(device)
    run, optimizer = how(model), torch.optim.AdamW(model.parameters(), 0.01)
    monitor = limit and stabilizer.AttentionMonitor(
        model, optimizer=optimizer, qk_clip=limit, every_n_steps=2
    )
    for step, batch in enumerate(batches(5, length=length)):
        clip = by_hand(model, batch) if hand and step % 2 == 0 else lambda: None
        with monitor.watch(step) if monitor else nullcontext():
            with around():
                loss = run(batch.to(device))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.update(step, loss=loss) if monitor else clip()
    assert nothing_attached()
    weights = [p.detach().cpu() for name, p in model.named_parameters() if not name.endswith("qkv.bias")]
    return weights, torch.get_rng_state()  # the keys' bias has no true gradient, so Adam follows its rounding


def assert_as_by_hand(found, **options):
    expected, unclipped = (train(None, hand=hand, **options)[0] for hand in (True, False))
    torch.testing.assert_close(found[0], expected, atol=2e-3, rtol=0)
    assert max((a - b).abs().max() for a, b in zip(expected, unclipped, strict=True)) > 0.02


@pytest.mark.parametrize("length", [9, 700])  # of the longer, a plain monitor would sample a few queries
def test_it_equals_a_clip_by_hand(length):
    assert_as_by_hand(train(LIMIT, length=length), length=length)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "how", [lambda model: model, pytest.param(torch.compile, marks=pytest.mark.real_gpu)]
)
def test_on_a_gpu(how):
    options = {"device": "cuda", "how": how, "around": partial(torch.autocast, "cuda", torch.bfloat16)}
    clipped, plain = (train(limit, **options)[0] for limit in (LIMIT, None))
    expected = train(None, hand=True)[0]

    def gap(weights):
        return sum((a - b).square().sum() for a, b in zip(weights, expected, strict=True))

    assert gap(clipped) < gap(plain) / 2


def checkpointed(reentrant):
    def how(model):
        model.run = partial(checkpoint, use_reentrant=reentrant)
        return model

    return how


def compiled(form):
    return partial(getattr(test_compiled, form), compile=partial(torch.compile, backend="aot_eager"))


WAYS = {f"checkpointed, reentrant={flag}": checkpointed(flag) for flag in (False, True)}
WAYS |= {form: compiled(form) for form in ("whole", "in_place", "function", "by_block", "kernel")}


@pytest.mark.parametrize("way", WAYS)
def test_checkpointed_and_compiled_models_are_clipped_alike(way):
    assert_as_by_hand(train(LIMIT, how=WAYS[way]))


@pytest.mark.parametrize("way", ["plain", "autocast", *WAYS])
def test_a_healthy_run_is_bit_identical(way):
    around = partial(torch.autocast, "cpu", torch.bfloat16, way == "autocast")
    runs, graphs = [], []
    for limit in (100.0, None):
        before = counters["stats"]["unique_graphs"]
        runs.append(
            train(limit, build=partial(Tiny, 0.1), how=WAYS.get(way, lambda model: model), around=around)
        )
        graphs.append(counters["stats"]["unique_graphs"] - before)
    torch.testing.assert_close(*runs, atol=0, rtol=0)
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_undoes_a_jump_of_the_logits(loop, tmp_path):
    run = loop(Run(tmp_path, {"qk_clip": 5.0}))
    assert max(run.watcher.latest.layer_means("max_logit").values()) < 10 and "collapse" not in run.kinds
    plain = loop(Run(tmp_path / "plain", None))
    torch.testing.assert_close(run.weights[:ONSET], plain.weights[:ONSET], atol=0, rtol=0)


def test_the_count_is_logged():
    torch.manual_seed(0)
    model, writer = Tiny(), mock.Mock(spec=lambda values, step: None)
    run = partial(model, batches(1)[0])
    limit = float(torch.cat([*max_logits(model, run).values()]).sort()[0][1]) * 1.001
    for options, expected in [(limit, 2), (100, 0)]:
        clip_once(model, run, options, writer=writer)
        assert writer.call_args.args[0]["stabilizer/clipped_heads"] == expected


@pytest.mark.parametrize("width", [16, 144])  # σ from the Gram matrix, and from power iteration
@pytest.mark.parametrize("inside", [False, True])
def test_sigma_reparam_does_not_undo_a_clip(inside, width):
    """After a further step at a rate of zero, in which σ is found again."""
    torch.manual_seed(0)
    model, batch = Tiny(layers=1, width=width), batches(1)[0]
    model.blocks[0].attn.qkv.weight.data[: width // 2] *= 8  # the first head's queries, which now make σ
    model = model if inside else stabilizer.sigma_reparam(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.001, weight_decay=0)
    if inside:
        stabilizer.sigma_reparam(model, optimizer=optimizer, gamma=6.0)

    def step():
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    optimizer.param_groups[0]["lr"] = 0.0
    (before,) = max_logits(model, partial(model, batch)).values()
    saved = copy.deepcopy(optimizer.param_groups[0].get("sigma_reparam", []))
    clip_once(model, partial(model, batch), limit := 1.1 * float(before[1]), optimizer=optimizer)
    for state, now in zip(saved, optimizer.param_groups[0].get("sigma_reparam", []), strict=True):
        assert all(torch.equal(state[name], now[name]) for name in ("scale", "step", "exp_avg"))
    step(), step()
    (after,) = max_logits(model, partial(model, batch)).values()
    assert before[0] > 2 * limit and after.tolist() == pytest.approx([limit, float(before[1])], rel=0.005)


class Flash(Attention):
    packed = False

    def forward(self, x):
        q, k, v = self.split(x).transpose(2, 3)
        if not self.packed:
            return stand_ins.flash_attn_func(q, k, v, causal=True)
        offsets = torch.tensor([0, 3, 9, 14], dtype=torch.int32)
        flat = (one.flatten(0, 1) for one in (q, k, v))
        return stand_ins.flash_attn_varlen_func(*flat, offsets, offsets, 6, 6, causal=True)


class HandedOver(Attention):
    def forward(self, x):
        stabilizer.observe_attention(*self.split(x)[:2], layout="bhtd", causal=True)


class OnTransformerEngine(Attention):
    """The stand-in returns its queries, so they would seem to serve more if it were not given zeros."""

    def __init__(self):
        super().__init__()
        self.core = DotProductAttention(num_attention_heads=2)

    def forward(self, x):
        return self.core(*self.split(x).permute(0, 3, 1, 2, 4))


Packed = type("PackedAttention", (Flash,), {"packed": True})


@pytest.mark.parametrize("kind", [Flash, Packed, HandedOver, OnTransformerEngine])
def test_fused_kernels(kind):
    torch.manual_seed(0)
    model = nn.Sequential(kind())
    assert check_each_layer(model, partial(model, torch.randn(2, 7, 16))) == {}


def test_a_layer_that_runs_later_is_found_then():
    torch.manual_seed(0)
    model, x = nn.ModuleList(Attention() for _ in range(3)), torch.randn(2, 7, 16)
    monitor, _ = clip_once(model, partial(model[0], x), 0.1, every_n_steps=1)
    clip_again(monitor, 1, lambda: (model[1](x), model[2](x)))
    assert max_logits(model, partial(model[2], x))["2"].tolist() == pytest.approx([0.1, 0.1], rel=1e-4)


def test_weights_that_the_first_batch_did_not_use_are_found_later():
    torch.manual_seed(0)
    model, text, image = Joint(), torch.randn(2, 5, 8), 9 * torch.randn(2, 5, 8)
    monitor, _ = clip_once(model, partial(model, text), 0.5, every_n_steps=1)
    clip_again(monitor, 1, run := partial(model, text, image))
    assert max_logits(model, run)[""].tolist() == pytest.approx([0.5, 0.5], rel=1e-4)


@pytest.mark.parametrize("value", [0.0, math.inf])
def test_a_first_batch_that_tells_nothing_is_no_refusal(value):
    torch.manual_seed(0)
    model, x = Attention(), torch.randn(2, 7, 16)
    before = copy.deepcopy(model.state_dict())
    monitor, said = clip_once(model, partial(model, torch.full_like(x, value)), 0.01, every_n_steps=1)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    clip_again(monitor, 1, run := partial(model, x))
    assert max_logits(model, run)[""].tolist() == pytest.approx([0.01] * 2, rel=1e-4)
    assert ["probed again" in one for one in said] == [True] * (value == 0)  # the monitor skips a NaN batch


def test_large_logits_in_fp16():
    torch.manual_seed(0)
    model, x = Joint(written_out=True).half(), 12 * torch.randn(2, 7, 8).half()
    assert check_each_layer(model, partial(model, x), tolerance=0.01) == {}


class Flex(Attention):
    def forward(self, x):
        return flex_attention.flex_attention(*self.split(x), block_mask=self.mask)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(monkeypatch):
    """On a CPU it refuses inputs that need a gradient, though the probe takes none through it."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    torch.manual_seed(0)
    model, x = Flex(), torch.randn(2, 40, 16)
    model.mask = flex_attention.create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 40, "cpu")
    assert check_each_layer(model, torch.no_grad()(partial(model, x))) == {}


def test_a_head_that_is_not_finite_or_has_only_negative_logits_is_left_alone():
    torch.manual_seed(0)
    model, x = Attention(), torch.randn(2, 7, 16)
    monitor, _ = clip_once(model, partial(model, x), 100.0, every_n_steps=1)
    model.qkv.bias.data[:32] = torch.tensor([math.inf, 30, 1, -30]).repeat_interleave(8)
    before = copy.deepcopy(model.state_dict())
    clip_again(monitor, 1, partial(model, x))
    assert monitor.latest.layers[""].max_logit[1] < -100 and monitor.latest.clipped_heads == 0
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("limit", [0, -1.0, math.nan, math.inf, True, "100"])
def test_a_bad_limit_is_refused_at_once(limit):
    for watcher in (partial(stabilizer.AttentionMonitor, Tiny()), stabilizer.EntropyCallback):
        with pytest.raises(ValueError, match=r"qk_clip must be .* such as 100\.0"):
            watcher(qk_clip=limit)


def test_master_weights_are_refused_at_once():
    model = Tiny()
    optimizer = torch.optim.AdamW(copy.deepcopy(model).parameters())
    with pytest.raises(ValueError, match="copies of them"):
        stabilizer.AttentionMonitor(model, optimizer=optimizer, qk_clip=100.0)
