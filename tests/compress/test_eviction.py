import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from transformers import DynamicCache

import stabilizer
from stabilizer.compress import kv_budget
from tests.compress.decoders import (
    FAMILIES,
    LAYERS,
    WINDOW,
    Masked,
    cache_argument,
    cache_of,
    decoder,
    generate,
    left_padded,
    logits,
    prompt,
)

BUDGET = 12
budget = partial(kv_budget, tokens=BUDGET, window=WINDOW)
assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)
attentions = pytest.mark.parametrize("attention", ["sdpa", "eager"])


def expected(model, ids, **options):
    reference = Masked(model)
    reference.evict(ids, BUDGET)
    return reference.generate(ids, **options)


@attentions
@pytest.mark.parametrize("family", FAMILIES)
def test_eviction_equals_masking_the_evicted_keys(family, attention):
    model, ids = decoder(family, attention), prompt(40)
    reference = Masked(model)
    kept = reference.evict(ids, BUDGET)
    with budget(model) as evictions:
        output = generate(model, ids)
    assert_close(logits(output), logits(reference.generate(ids)))
    assert (logits(output) - logits(generate(model, ids))).abs().max() > 0.1
    (eviction,) = evictions
    assert eviction.kept.tolist() == [kept] and len(set(kept)) > 1
    assert_close(eviction.q_similarity, torch.tensor([reference.similarity]))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
@pytest.mark.parametrize("tokens", [41, 33])
def test_a_budget_that_holds_the_prompt_leaves_generation_identical(family, tokens):
    model, batch = decoder(family), left_padded([prompt(40), prompt(9)])
    plain = generate(model, **batch, max_new_tokens=8)
    with stabilizer.compress.kv_budget(model, tokens) as evictions:
        output = generate(model, **batch, max_new_tokens=8)
    assert torch.equal(logits(output), logits(plain)) and not evictions


@pytest.mark.parametrize(("length", "evicted"), [(BUDGET + WINDOW, 0), (BUDGET + WINDOW + 1, 1)])
def test_eviction_starts_past_the_budget_plus_the_window(length, evicted):
    model = decoder()
    with budget(model) as evictions:
        model(prompt(length))
    assert len(evictions) == evicted


@torch.no_grad()
def test_the_memory_is_freed():
    model, whole = decoder(), []

    def note(module, args):
        whole.extend(
            weakref.ref(x.untyped_storage()) for layer in cache.layers for x in (layer.keys, layer.values)
        )

    model.model.norm.register_forward_pre_hook(note)
    cache = DynamicCache()
    gc.disable()  # freed at once, not at some later collection
    try:
        with budget(model) as evictions:
            model(prompt(48), **cache_argument(cache))
            assert len(whole) == 2 * LAYERS and not any(storage() is not None for storage in whole)
    finally:
        gc.enable()
    token = LAYERS * 2 * 2 * 8 * 4  # keys and values, two heads of eight floats
    assert (evictions[0].bytes_before, evictions[0].bytes_after) == (48 * token, BUDGET * token)
    assert cache.get_seq_length() == 48


@attentions
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
@pytest.mark.parametrize("lengths", [(40, 27, 14, 3, 1), (30, 30)])
def test_each_sequence_of_a_batch_generates_as_it_would_alone(family, attention, lengths):
    model, prompts = decoder(family, attention), [prompt(length) for length in lengths]
    with budget(model):
        together = logits(generate(model, **left_padded(prompts)))
    for row, ids in enumerate(prompts):
        alone = expected(model, ids) if ids.shape[1] > WINDOW + 1 else generate(model, ids)
        assert_close(together[row], logits(alone)[0])


@torch.no_grad()
def test_right_padding_is_neither_kept_nor_consulted():
    model, long, short, more = decoder(), prompt(40), prompt(25), prompt(1)
    ids = torch.cat([long, torch.nn.functional.pad(short, (0, 15))])
    mask = torch.nn.functional.pad(ids > 0, (0, 1), value=True)
    with budget(model):
        cache = cache_of(model(ids, attention_mask=mask[:, :-1]))
        positions = torch.tensor([[40], [25]])
        output = model(
            more.expand(2, 1), attention_mask=mask, position_ids=positions, **cache_argument(cache)
        )
    reference = Masked(model)
    reference.evict(short, BUDGET)
    assert_close(output.logits[1, -1], reference.model(torch.cat([short, more], 1)).logits[0, -1])


@attentions
def test_beam_search_in_a_padded_batch(attention):
    model, prompts = decoder(attention=attention), [prompt(40), prompt(22)]
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True}
    with budget(model):
        output = generate(model, **left_padded(prompts), **options)
    for row, ids in enumerate(prompts):
        alone, beams = expected(model, ids, **options), slice(3 * row, 3 * row + 3)
        assert torch.equal(output.sequences[beams, -4:], alone.sequences[:, -4:])
        assert_close(output.sequences_scores[beams], alone.sequences_scores)


@torch.no_grad()
def test_beam_search_from_a_shrunk_cache_needs_a_copy_for_each_beam():
    model, ids = decoder(), prompt(43)
    with budget(model):
        cache = cache_of(model(ids[:, :40]))
        with pytest.raises(ValueError, match="batch_repeat_interleave"):
            generate(model, ids, num_beams=2, **cache_argument(cache))
        cache.batch_repeat_interleave(2)
        output = generate(model, ids, num_beams=2, **cache_argument(cache))
    reference = Masked(model)
    reference.evict(ids[:, :40], BUDGET)
    assert_close(logits(output), logits(reference.generate(ids, num_beams=2)))


def test_a_second_prompt_gets_its_own_eviction():
    model, first, second = decoder(), prompt(40), prompt(30)
    with budget(model) as evictions:
        generate(model, first)
        output = generate(model, second)
    assert_close(logits(output), logits(expected(model, second)))
    assert len(evictions) == 2


@attentions
def test_a_padded_conversation_goes_on_from_the_shrunk_cache(attention):
    model = decoder(attention=attention)
    openings, replies = [prompt(40), prompt(20)], [prompt(9), prompt(15)]
    first, second = left_padded(openings), left_padded(replies)
    with budget(model):
        earlier = generate(model, **first)
    ids = torch.cat([earlier.sequences, second["input_ids"]], 1)
    mask = torch.cat([first["attention_mask"], torch.ones(2, 4).long(), second["attention_mask"]], 1)
    with budget(model) as evictions:
        output = generate(model, input_ids=ids, attention_mask=mask, **cache_argument(cache_of(earlier)))
    for row, opening in enumerate(openings):
        reference, whole = Masked(model), ids[row, mask[row] > 0][None]
        reference.evict(opening, BUDGET)
        assert evictions[0].kept[row].tolist() == reference.evict(whole, BUDGET)
        assert_close(logits(output)[row], logits(reference.generate(whole))[0])


def test_chunked_prefill_evicts_after_each_chunk():
    model, ids = decoder(), prompt(62)
    with budget(model) as evictions:
        output = generate(model, ids, prefill_chunk_size=20)
    reference = Masked(model)
    for end in (20, 40, 60):  # the last two tokens fit within the budget plus the window
        reference.evict(ids[:, :end], BUDGET)
    assert_close(logits(output), logits(reference.generate(ids)))
    assert max(e.bytes_before for e in evictions) == evictions[0].bytes_after * (BUDGET + 20) // BUDGET


@torch.no_grad()
def test_a_prefix_cached_outside_the_block_is_shrunk_with_the_rest():
    model, ids = decoder(), prompt(40)
    cache = cache_of(model(ids[:, :30]))
    with budget(model):
        output = generate(model, ids, **cache_argument(cache))
    assert_close(logits(output), logits(expected(model, ids)))


@torch.no_grad()
def test_a_shrunk_cache_can_be_cropped_repeated_and_reset():
    model, ids, more = decoder(), torch.cat([prompt(40), prompt(40)]), torch.cat([prompt(3), prompt(3)])
    with budget(model):
        cache = cache_of(model(ids))
        first = model(more, **cache_argument(cache)).logits
        cache.crop(-3)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0]))
        assert_close(model(more.flip(0), **cache_argument(cache)).logits, first.flip(0))
    cache.reset()
    assert torch.equal(model(ids, **cache_argument(cache)).logits, model(ids).logits)


def test_embeddings_as_the_prompt():
    model, ids = decoder(), prompt(40)
    with budget(model):
        output = generate(model, inputs_embeds=model.get_input_embeddings()(ids))
    assert_close(logits(output), logits(expected(model, ids)))


def test_under_lora_and_beside_measure():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(decoder(), config).eval(), prompt(40)
    with stabilizer.measure(model) as layers, budget(model):
        output = generate(model, ids)
    assert_close(logits(output), logits(expected(model.merge_and_unload(), ids)))
    assert len(layers) == LAYERS


def test_threads_share_a_block():
    model, prompts = decoder(), [prompt(length) for length in (40, 25, 33, 29)]
    with budget(model), ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(partial(generate, model), prompts))
    for output, ids in zip(outputs, prompts, strict=True):
        assert_close(logits(output), logits(expected(model, ids)))


@attentions
def test_bfloat16_keeps_its_dtype_and_its_budget(attention):
    model = decoder(attention=attention).bfloat16()
    with torch.inference_mode(), budget(model) as evictions:
        output = generate(model, **left_padded([prompt(40), prompt(20)]))
    assert logits(output).isfinite().all() and cache_of(output).layers[0].keys.dtype == torch.bfloat16
    assert evictions[0].kept.sum(1).tolist() == [BUDGET * LAYERS] * 2
