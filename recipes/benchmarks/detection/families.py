"""The benchmark's runs. A family is one model, task and schedule, trained at several rates and seeds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stabilizer

from ...data.images import Classify, digits
from ...data.tokens import Copy, NextToken, Reverse, library_source, python_manual
from ...model import GPT, Architecture
from ...runner import Schedule, Task, TrainingResult, train, warmup_cosine
from ...setups import build_model
from .models import (
    Encoder,
    bert,
    decoder,
    experts,
    gpt,
    gpt1,
    gpt2,
    manual_tokens,
    opt,
    pretrained,
    soft_capped,
    vit,
)


def _doublings(lowest: float, count: int = 6) -> tuple[float, ...]:
    return tuple(lowest * 2**i for i in range(count))


@dataclass(frozen=True, kw_only=True)
class Family:
    """One model, task and schedule, with the learning rates and seeds at which it is trained."""

    model: Callable[[], nn.Module]
    task: Callable[[], Task]
    rates: tuple[float, ...] = _doublings(0.004)
    seeds: tuple[int, ...] = (0, 1)
    steps: int = 400
    warmup: int = 40
    reparam: bool = False
    muon: bool = False
    raised_from: float | None = None  # the rate at first; the run's own rate holds after that
    raised_share: float = 0.5  # of the steps, before the rate changes
    raised_over: int = 1  # steps, in equal factors
    held_out: Callable[[], Tensor] | None = None  # [sequences, tokens], whose loss is then the final one
    needs: str | None = None  # an optional package

    @property
    def raised_at(self) -> int | None:
        return None if self.raised_from is None else round(self.raised_share * self.steps)

    @property
    def onset(self) -> str:
        """Whether too high a rate meets a new model, one that is mostly trained, or a pretrained one."""
        return "pretrained" if self.held_out else "early" if self.raised_from is None else "late"

    def schedule(self, lr: float) -> Schedule:
        if self.raised_from is None or (raised_at := self.raised_at) is None:
            return warmup_cosine(self.steps, warmup=self.warmup)
        early, late = self.raised_from / lr, warmup_cosine(max(self.steps - raised_at, 1), warmup=0)

        def factor(step: int) -> float:
            if step < raised_at:
                return early * min(1, (step + 1) / self.warmup)
            return late(step - raised_at) * math.pow(
                early, max(1 - (step + 1 - raised_at) / self.raised_over, 0)
            )

        return factor

    def train(self, lr: float, seed: int, monitor: "stabilizer.EntropyCallback") -> TrainingResult:
        model, task = build_model(self.model, seed, reparam=self.reparam), self.task()
        options: dict[str, Any] = {"schedule": self.schedule(lr), "muon": self.muon, "monitor": monitor}
        run = train(model, task, lr=lr, steps=self.steps, seed=seed, **options)
        return replace(run, held_out_loss=self.held_out and held_out_loss(model, self.held_out()))


@torch.no_grad()
def held_out_loss(model: nn.Module, tokens: Tensor) -> float:
    """Return a language model's loss on ``tokens`` [sequences, length]."""
    tokens = tokens.to(next(model.parameters()).device)
    output = model.eval()(tokens[:, :-1])
    return float(F.cross_entropy(getattr(output, "logits", output).mT, tokens[:, 1:]))


def split_text(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the training tokens, and the held-out ones [n, 1024]: the first of every ten such chunks."""
    chunks = tokens.unfold(0, 10240, 10240).unflatten(1, (10, -1))
    return chunks[:, 1:].flatten(), chunks[:, 0]


def _text(length: int = 32, batch_size: int = 16) -> Task:
    return NextToken(python_manual(), length, batch_size)


def _prose() -> Task:
    return NextToken(python_manual(layout=False), 32, 16)


def _code() -> Task:
    return NextToken(library_source(), 32, 16)


def _gpt_with_frequencies() -> nn.Module:
    """It knows the bytes' frequencies from the start, so that even a good run never halves its loss."""
    counts = python_manual(layout=False).bincount(minlength=256)
    return GPT(Architecture(layers=3, width=32, heads=2), counts=counts)


def _digits() -> Task:
    return Classify(*digits())


def fine_tuning(name: str, seed: int, *, lora: bool = False) -> Family:
    return Family(
        model=partial(pretrained, name, lora=lora),
        task=lambda: NextToken(split_text(manual_tokens(name)[1])[0], 64, 2),
        held_out=lambda: split_text(manual_tokens(name)[1])[1].unfold(1, 65, 192).flatten(0, 1),
        rates=(3e-4, 1e-3, 3e-3, 1e-2, 3e-2) if lora else (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3),
        seeds=(seed,),
        steps=80,
        warmup=10,
        needs="peft" if lora else "transformers",
    )


_copy, _reverse = partial(Copy, length=16), partial(Reverse, length=16)
_toy = partial(gpt, vocab=32, length=16, layers=2)
_pre, _post = partial(Encoder, pre_norm=True), partial(Encoder, pre_norm=False)
_LOW, _HIGH = _doublings(0.002), _doublings(0.008)
_text_family = partial(Family, task=_text, seeds=(11, 12))
_llama = partial(_text_family, model=decoder, needs="transformers")
_LATE: dict[str, Any] = {"steps": 2000, "raised_from": 0.008, "raised_share": 0.8}
_LATE["rates"] = 0.008, 0.032, 0.064, 0.128, 0.512
_RAISED: dict[str, Any] = {"rates": (0.008, 0.016, 0.064, 0.128, 0.256), "raised_from": 0.008}
_hf = partial(Family, task=_text, seeds=(21, 22), needs="transformers")
_neox, _phi = partial(decoder, "gpt_neox"), partial(decoder, "phi")

TUNING = {
    "gpt": Family(model=gpt, task=_text),
    "gpt-wide": Family(
        model=partial(gpt, layers=4, width=64, heads=4, small_head=True),
        task=_text,
        rates=_doublings(0.008, 4),
        steps=600,
        warmup=50,
    ),
    "gpt-prose": Family(
        model=partial(gpt, width=96, heads=4, split_qkv=True),
        task=_prose,
        rates=_doublings(0.008, 3),
        seeds=(0, 1, 3),
        steps=500,
        warmup=50,
    ),
    "gpt-post": Family(model=partial(gpt, norm="post"), task=_text, rates=_LOW, warmup=80),
    "gpt-reparam": Family(model=gpt, task=_text, rates=_HIGH, seeds=(0,), reparam=True),
    "gpt-copy": Family(model=_toy, task=_copy),
    "gpt-raised": Family(model=gpt, task=_text, rates=_HIGH, raised_from=0.008),
    "gpt-long": Family(model=partial(gpt, layers=2), task=_text, seeds=(0,), steps=4000, warmup=400),
    "gpt-context": Family(model=partial(gpt, length=256), task=partial(_text, 256, 2), seeds=(0,)),
    "gpt-deep": Family(model=partial(gpt, layers=6, small_head=True), task=_text, seeds=(0,)),
    "vit": Family(model=vit, task=_digits, steps=300, needs="sklearn"),
    "vit-post": Family(model=partial(vit, norm="post"), task=_digits, rates=_LOW, steps=300, needs="sklearn"),
    "encoder-post": Family(model=_post, task=_text, rates=_LOW, seeds=(11, 12)),
    "bert": Family(model=bert, task=_text, rates=_doublings(0.004, 5), seeds=(11, 12), needs="transformers"),
    "gpt-muon": Family(model=gpt, task=_text, muon=True),
    "gpt-qk-norm": Family(model=partial(gpt, qk_norm=True), task=_text, rates=_HIGH),
    "vault-gemma": Family(model=partial(soft_capped, "vaultgemma"), task=_text, needs="transformers"),
    "granite-moe": Family(model=partial(experts, "granitemoe"), task=_text, seeds=(0,), needs="transformers"),
    "gpt-12-layers": Family(model=partial(gpt, layers=12), task=_text, seeds=(0,)),
    "gpt-late": Family(model=partial(gpt, layers=2), task=_text, seeds=(0,), **_LATE),
    "gpt-post-reparam": Family(model=partial(gpt, norm="post"), task=_text, rates=_HIGH, reparam=True),
    "gpt-counts": Family(model=_gpt_with_frequencies, task=_prose, seeds=(0,), warmup=5),
    "gpt-counts-muon": Family(model=_gpt_with_frequencies, task=_prose, seeds=(0,), warmup=5, muon=True),
    "gpt-counts-reparam": Family(
        model=_gpt_with_frequencies, task=_prose, rates=_HIGH, seeds=(0,), warmup=5, reparam=True
    ),
    "pythia-70m": fine_tuning("EleutherAI/pythia-70m", 0),
    "pythia-70m-no-warmup": replace(fine_tuning("EleutherAI/pythia-70m", 1), warmup=0),
    "pythia-14m": replace(fine_tuning("EleutherAI/pythia-14m", 0), seeds=(0, 1, 2)),
    "pythia-14m-lora": replace(fine_tuning("EleutherAI/pythia-14m", 0, lora=True), seeds=(0, 1)),
    "gpt-creeping": Family(model=gpt, task=_text, rates=_HIGH, seeds=(0,), raised_from=0.008, raised_over=60),
    "encoder": _text_family(model=_pre),
    "encoder-reparam": _text_family(model=_post, rates=_HIGH, seeds=(11,), reparam=True),
    "encoder-raised": _text_family(model=_pre, rates=_HIGH, raised_from=0.008),
    "gpt-reverse": _text_family(model=_toy, task=_reverse),
    "llama": _llama(),
    "llama-copy": _llama(model=partial(decoder, vocab=32, layers=2), task=_copy),
    "llama-raised": _llama(rates=_HIGH, raised_from=0.008),
    "llama-long": _llama(model=partial(decoder, layers=2), seeds=(11,), steps=4000, warmup=400),
    "gpt1": _text_family(model=gpt1, rates=_doublings(0.004, 5), needs="transformers"),
    "encoder-dropout": _text_family(model=partial(_post, layers=4, dropout=0.1), rates=_doublings(0.004, 5)),
    "gpt2": _text_family(model=gpt2, task=_prose, needs="transformers"),
    "llama-muon": _llama(muon=True),
    "qwen3": _llama(model=partial(decoder, "qwen3"), rates=_HIGH),
    "gemma2": _llama(model=partial(soft_capped, "gemma2"), rates=_HIGH),
    "mixtral": _llama(model=partial(experts, "mixtral"), seeds=(11,)),
    "llama-12-layers": _llama(model=partial(decoder, layers=12), seeds=(11,)),
    "llama-late": _llama(model=partial(decoder, layers=2), seeds=(11,), **_LATE),
    "distilgpt2": fine_tuning("distilbert/distilgpt2", 11),
    "neox": _hf(model=_neox),
    "phi": _hf(model=_phi, task=_prose),
    "olmo2": _hf(model=partial(decoder, "olmo2"), seeds=(21,)),
    "gemma3": _hf(model=partial(decoder, "gemma3_text", query_pre_attn_scalar=8, layers=2), seeds=(21,)),
    "gemma2-prose": _hf(model=partial(soft_capped, "gemma2"), task=_prose, seeds=(21,)),
    "opt-post": _hf(model=partial(opt, pre_norm=False), rates=_doublings(0.002, 5)),
    "opt-muon": _hf(model=partial(opt, pre_norm=True), rates=_HIGH[:5], seeds=(21,), muon=True),
    "neox-reparam": _hf(model=_neox, rates=_HIGH[1:], seeds=(21,), reparam=True),
    "vit-48": _hf(model=partial(vit, layers=4, width=48, heads=4), task=_digits, steps=300, needs="sklearn"),
    "neox-raised": _hf(model=_neox, **_RAISED),
    "phi-creeping": _hf(model=_phi, raised_over=60, **_RAISED),
    "neox-late": _hf(model=partial(_neox, layers=2), seeds=(21,), raised_over=100, **_LATE),
    "pythia-31m": replace(fine_tuning("EleutherAI/pythia-31m", 21), seeds=(21, 22)),
    "distilgpt2-lora": fine_tuning("distilbert/distilgpt2", 21, lora=True),
    "minilm": fine_tuning("sentence-transformers/all-MiniLM-L6-v2", 21),
}

# No threshold of the rule or of a remedy was chosen on these.
_new = partial(_hf, seeds=(31, 32))
_stablelm, _olmo = partial(decoder, "stablelm"), partial(decoder, "olmo")
_starcoder2 = partial(decoder, "starcoder2")
HELD_OUT = {
    "stablelm": _new(model=_stablelm),
    "gptj": _new(model=partial(decoder, "gptj", rotary_dim=4), task=_prose),
    "exaone4": _new(model=partial(decoder, "exaone4"), seeds=(31,)),
    "persimmon": _new(model=partial(decoder, "persimmon", layers=2), seeds=(31,)),
    "vault-gemma-code": _new(model=partial(soft_capped, "vaultgemma"), task=_code, seeds=(31,)),
    "electra": _new(model=partial(decoder, "electra", is_decoder=True, embedding_size=32), rates=_LOW[:5]),
    "starcoder2-muon": _new(model=_starcoder2, rates=_HIGH[:5], seeds=(31,), muon=True),
    "stablelm-reparam": _new(model=_stablelm, rates=_HIGH[1:], seeds=(31,), reparam=True),
    "qwen2-copy": _new(model=partial(decoder, "qwen2", vocab=32, layers=2), task=_copy, seeds=(31,)),
    "vit-64": _new(model=partial(vit, width=64, heads=4), task=_digits, steps=300, needs="sklearn"),
    "starcoder2-raised": _new(model=_starcoder2, **_RAISED),
    "olmo-creeping": _new(model=_olmo, raised_over=60, **_RAISED),
    "nemotron-late": _new(
        model=partial(decoder, "nemotron", layers=2), seeds=(31,), raised_over=100, **_LATE
    ),
    "pythia-70m-deduped": fine_tuning("EleutherAI/pythia-70m-deduped", 31),
    "e5-small": fine_tuning("intfloat/e5-small-v2", 31),
    "smollm2-lora": fine_tuning("HuggingFaceTB/SmolLM2-135M", 31, lora=True),
}

# For a GPU, and so only on request: 25 million parameters, on 8,192 bytes a step.
_LARGE = Family(
    model=partial(gpt, layers=8, width=512, heads=8, length=256, small_head=True),
    task=lambda: NextToken(library_source(), 256, 32),
    rates=_doublings(0.00025, 8),
    seeds=(11, 12),
    steps=600,
    warmup=60,
)
_TRIAL = replace(_LARGE, task=lambda: NextToken(library_source(), 256, 1), seeds=(11,), steps=6, warmup=2)
ON_REQUEST = {"gpt-512": _LARGE, "gpt-512-trial": replace(_TRIAL, rates=_LARGE.rates[::7])}
FAMILIES = TUNING | HELD_OUT | ON_REQUEST


def on_split_text(name: str, lr: float, *, batch_size: int = 16, layout: bool = True) -> Family:
    """Return a family with a tenth of its text held out, and with one learning rate."""

    def held_out() -> Tensor:
        return split_text(python_manual(layout=layout))[1].unfold(1, 33, 128).flatten(0, 1).long()

    return replace(
        FAMILIES[name],
        task=lambda: NextToken(split_text(python_manual(layout=layout))[0], 32, batch_size),
        held_out=held_out,
        rates=(lr,),
    )
