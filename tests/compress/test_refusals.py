import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache

from stabilizer.compress import kv_budget
from tests.compress.decoders import cache_argument, cache_of, decoder, generate, logits, prompt
from tests.models import nothing_attached


@pytest.mark.parametrize(
    ("tokens", "window", "error", "message"),
    [
        (32, 32, ValueError, "too small.*above 32"),
        (-1, 32, ValueError, "too small"),
        (0.25, 32, TypeError, "whole number"),
        (64, 1, ValueError, "two queries"),
    ],
)
def test_a_bad_budget(tokens, window, error, message):
    with pytest.raises(error, match=message), kv_budget(decoder(), tokens, window=window):
        pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "does not support Linear"),
        (lambda: decoder("bloom", "eager"), "does not support Bloom"),
        (lambda: decoder("gpt2", add_cross_attention=True), "EncoderDecoderCache"),
        (lambda: decoder("qwen2", use_sliding_window=True, max_window_layers=1), "sliding window"),
        (lambda: decoder(attention="flex_attention"), "set_attn_implementation"),
    ],
)
def test_an_unsupported_model(build, message):
    model = build()
    with pytest.raises(ValueError, match=message), kv_budget(model, 40):
        generate(model, prompt(8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "static"}, "cannot shrink a StaticCache.*DynamicCache"),
        ({"use_cache": False}, "use_cache=True"),
        ({"prompt_lookup_num_tokens": 3}, "cannot be rolled back.*prompt_lookup_num_tokens"),
    ],
)
def test_an_unsupported_way_to_generate_leaves_the_block_usable(options, message):
    model, ids = decoder(), prompt(20).repeat(1, 2)
    with kv_budget(model, 12, window=4):
        before = generate(model, ids)
        with pytest.raises(ValueError, match=message):
            generate(model, ids, **options)
        assert torch.equal(logits(generate(model, ids)), logits(before))


def test_an_offloaded_cache():
    model, cache = decoder(), DynamicCache()
    cache.offloading = True  # the constructor's flag needs a GPU
    with pytest.raises(ValueError, match="offloaded"), kv_budget(model, 40):
        model(prompt(8), **cache_argument(cache))


def test_a_mask_with_four_axes():
    model = decoder()
    with pytest.raises(ValueError, match=r"attention_mask of shape \(1, 8\)"), kv_budget(model, 40):
        model(prompt(8), attention_mask=torch.ones(1, 1, 8, 8).tril().bool())


def test_a_shrunk_cache_outside_the_block_is_refused_and_unharmed():
    model = decoder()
    with kv_budget(model, 12, window=4):
        cache = cache_of(model(prompt(40)))
    with pytest.raises(ValueError, match="Continue from it inside"):
        model(prompt(1), **cache_argument(cache))
    assert [layer.get_seq_length() for layer in cache.layers] == [40] * 3


def test_queries_that_are_not_finite_evict_nothing():
    model, cache = decoder(), DynamicCache()
    model.model.layers[1].self_attn.q_proj.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="layer 1 are not finite"), kv_budget(model, 12, window=4):
        model(prompt(40), **cache_argument(cache))
    assert [layer.keys.shape[2] for layer in cache.layers] == [40] * 3


def test_nested_blocks():
    model = decoder()
    with kv_budget(model, 40), pytest.raises(ValueError, match="already inside"), kv_budget(model, 50):
        pass


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_stays_attached_after_an_error(error):
    def fail(*_):
        raise error

    model, ids = decoder(), prompt(40)
    plain = model(ids).logits
    with (
        model.model.layers[1].register_forward_hook(fail),
        pytest.raises(error),
        kv_budget(model, 12, window=4),
    ):
        model(ids)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert nothing_attached()
    with kv_budget(model, 40):
        assert torch.equal(model(ids).logits, plain)


def test_without_transformers_the_monitor_works_and_compress_names_the_remedy():
    code = (
        "import sys; sys.modules['transformers'] = None\n"
        "from stabilizer import AttentionMonitor, measure\n"
        "import stabilizer.compress"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install transformers" in result.stderr.splitlines()[-1]
