"""Hooks on a decoder's forward passes: key scores from each prompt, and a mask for each shrunk layer.

A prompt runs under capture, and the cache is shrunk only when the pass has ended, since a layer's budget
depends on all the others. The layers then differ in length, so a hook before each attention replaces the
model's one mask.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache

from ..capture import intercept
from ..records import AttentionCall
from .cache import evicted_layer, other_layers, require_dynamic
from .key_scores import KeyScores, score_keys
from .stack import DecoderStack, arguments_by_name, find_stack

OnPrompt = Callable[[DynamicCache, list[list[KeyScores]]], None]  # scores by layer, then by sequence
Keywords = dict[str, Any]

_watched: WeakSet[nn.Module] = WeakSet()


@contextmanager
def watch_prompts(model: nn.Module, on_prompt: OnPrompt, *, window: int, longer_than: int) -> Iterator[None]:
    """Call ``on_prompt`` after each pass of several tokens that takes the sequence past ``longer_than``."""
    stack = find_stack(model)
    _require_evictable(stack)
    if stack.decoder in _watched:
        raise ValueError("This model is already inside a kv_budget block. Leave that one first.")
    hooks = _Hooks(stack, on_prompt, window, longer_than)
    with ExitStack() as attached:
        _watched.add(stack.decoder)
        attached.callback(_watched.discard, stack.decoder)
        attached.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code misses late hooks
        attached.callback(hooks.exits.close)  # KeyboardInterrupt skips the hook that would close it
        attached.enter_context(stack.decoder.register_forward_pre_hook(hooks.begin, with_kwargs=True))
        attached.enter_context(stack.decoder.register_forward_hook(hooks.end, always_call=True))
        for index, attention in enumerate(stack.attentions):
            hook = partial(hooks.before_attention, index)
            attached.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _require_evictable(stack: DecoderStack) -> None:
    name, config = type(stack.decoder).__name__, stack.decoder.config
    if not stack.decoder.is_backend_compatible():
        # Such models may add a bias (ALiBi) or a window by a key's place in the cache, which eviction moves.
        raise ValueError(
            f"kv_budget does not support {name}, whose attention bypasses transformers' attention interface. "
            "It takes models that use it, such as GPT-2, Llama and Qwen2."
        )
    if others := other_layers(DynamicCache(config=config)):
        raise ValueError(
            f"kv_budget does not support this {name}, whose cache has {' and '.join(others)}. "
            "It needs full attention in every layer, with no sliding window."
        )
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(
            f"kv_budget cannot give each layer its own mask under {config._attn_implementation!r}. "
            'Call model.set_attn_implementation("sdpa") first.'
        )


@dataclass
class _ForwardPass:
    real: Tensor  # [B, tokens so far]: False at padding
    is_prompt: bool
    cache: Any = None  # the decoder may make its own, so it is known only at the first attention
    scored: dict[str, list[KeyScores]] = field(default_factory=dict)
    misses: dict[str, str] = field(default_factory=dict)


class _Hooks:
    """The hooks of one `watch_prompts` block."""

    def __init__(self, stack: DecoderStack, on_prompt: OnPrompt, window: int, longer_than: int) -> None:
        self.stack, self.on_prompt, self.window, self.longer_than = stack, on_prompt, window, longer_than
        self.exits = ExitStack()  # of the pass now running
        self.turn = threading.RLock()  # threads that share the model take turns, a pass each
        self.now: _ForwardPass | None = None

    def begin(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> None:
        self.turn.acquire()
        self.exits.close()
        self.exits.callback(self.turn.release)
        self.exits.callback(setattr, self, "now", None)
        arguments = arguments_by_name(decoder, args, kwargs)
        cache, tokens = _cache_in(arguments), arguments.get("input_ids")
        if cache is not None:
            require_dynamic(cache)
        if tokens is None and (tokens := arguments.get("inputs_embeds")) is None:
            return  # the model has its own error for this
        sequences, queries = tokens.shape[:2]
        length = queries + (0 if cache is None else cache.get_seq_length())
        real = _real_tokens(arguments.get("attention_mask"), (sequences, length), tokens.device)
        self.now = _ForwardPass(real, is_prompt=queries > 1 and length > self.longer_than)
        if self.now.is_prompt:  # only then: capture would slow every decoding step
            numbered = nn.ModuleList(self.stack.attentions)
            self.exits.enter_context(
                intercept(numbered, observe=self.observe, miss=self.now.misses.__setitem__)
            )

    def before_attention(
        self, index: int, attention: nn.Module, args: tuple[Any, ...], kwargs: Keywords
    ) -> tuple[tuple[()], Keywords] | None:
        if self.now is None:
            raise ValueError(
                "kv_budget missed the start of this pass. Call model(...), not its forward method."
            )
        arguments = arguments_by_name(attention, args, kwargs)
        if index == 0:
            self.now.cache = _cache_in(arguments)
            require_dynamic(self.now.cache)
        layer = evicted_layer(self.now.cache, index)
        if layer is None:
            return None
        return (), arguments | {"attention_mask": layer.mask(arguments.get("attention_mask"), self.now.real)}

    def observe(self, name: str, call: AttentionCall) -> None:
        assert self.now is not None
        if not name.isdigit():
            raise ValueError("the layer does not run exactly one attention of its own")
        keys, layer = self.now.cache.layers[int(name)].keys, evicted_layer(self.now.cache, int(name))
        real = self.now.real.to(keys.device) if layer is None else layer.real_slots(self.now.real)
        self.now.scored[name] = score_keys(call, real, kv_heads=keys.shape[1], window=self.window)

    def end(self, decoder: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        now = self.now
        self.exits.close()
        if output is None or now is None or not now.is_prompt:  # no output: the pass raised
            return
        names = [str(index) for index in range(len(self.stack.attentions))]
        problems = now.misses | {
            name: "it did not run" for name in names if name not in now.scored | now.misses
        }
        for name, reason in problems.items():
            raise ValueError(
                f"kv_budget cannot read the attention of layer {name} in {type(decoder).__name__}: {reason}. "
                "Nothing was evicted. Run this model without kv_budget."
            )
        self.on_prompt(now.cache, [now.scored[name] for name in names])


def _cache_in(arguments: Keywords) -> Any:
    """Find the cache by type, since its argument's name differs between models and versions."""
    return next((value for value in arguments.values() if isinstance(value, Cache)), None)


def _real_tokens(mask: Any, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return booleans [B, tokens so far] from an ``attention_mask``: False at padding."""
    if mask is None:
        return torch.ones((), dtype=torch.bool, device=device).expand(shape)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        got = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"kv_budget needs an attention_mask of shape {shape}, got {got}. Pass the tokenizer's mask, with "
            "a column for every token so far, evicted or not."
        )
    return mask.bool()
