import copy

import pytest
import torch
import transformers

from stabilizer.compress import kv_budget, prune_layers, rank_layers
from stabilizer.compress.pruning import ranking
from tests.compress.decoders import FAMILIES, decoder, generate, logits, mean_cosine, prompt

# Each family's list of blocks, and where its queries are before RoPE, as [tokens, heads, size].
ANATOMY = {
    "gpt2": ("transformer.h", "attn.c_attn", lambda x: x[0, :, :32].view(-1, 4, 8)),
    "llama": ("model.layers", "self_attn.q_proj", lambda x: x[0].view(-1, 4, 8)),
    "qwen2": ("model.layers", "self_attn.q_proj", lambda x: x[0].view(-1, 4, 8)),
    "qwen3": ("model.layers", "self_attn.q_norm", lambda x: x[0]),
    "gpt_neox": ("gpt_neox.layers", "attention.query_key_value", lambda x: x[0].view(-1, 4, 24)[..., :8]),
}


def test_worked_example():
    ranked = ranking(torch.tensor([0.5, 0.1, 0.12, 0.3]), torch.tensor([0.7, 0.6, 0.9, 0.8]), beta=0.3)
    assert ranked.score.tolist() == pytest.approx([1.2, 0.3, 0.05, 0.6], abs=1e-6)
    assert ranked.order == [2, 1, 3, 0]


def test_constant_lists_become_zeros_and_ties_go_to_the_lower_layer():
    ranked = ranking(torch.full((40,), 0.2), torch.full((40,), 0.7), beta=0.25)
    assert ranked.score.tolist() == [0.25] * 40 and ranked.order == list(range(40))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_statistics_match_hooks_on_the_projections(family, attention):
    model, texts = decoder(family, attention), [prompt(20)[0], prompt(7)[0]]
    ranked = rank_layers(model, [text.tolist() for text in texts])
    path, projection, heads = ANATOMY[family]
    influence, similarity = [[], [], []], [[], [], []]
    for block, changes, cosines in zip(model.get_submodule(path), influence, similarity, strict=True):
        block.register_forward_hook(
            lambda _, x, y, to=changes: to.extend((1 - torch.cosine_similarity(x[0], y, dim=-1))[0].tolist())
        )
        block.get_submodule(projection).register_forward_hook(
            lambda _, x, y, to=cosines: to.append(mean_cosine(heads(y).transpose(0, 1)))
        )
    for text in texts:
        model(text[None])
    torch.testing.assert_close(ranked.block_influence.float(), torch.tensor(influence).mean(1))
    torch.testing.assert_close(ranked.q_similarity.float(), torch.tensor(similarity).mean(1))
    assert ranked.order == torch.tensor(influence).mean(1).argsort().tolist()
    assert ranked.score.aminmax() == (0, 1)  # nothing is added to the influence by default


def test_a_long_text_is_read_in_overlapping_windows():
    model, text = decoder(), prompt(1300)[0]
    windows = [text[:1024], text[256:1280], text[512:]]
    assert torch.equal(rank_layers(model, text).q_similarity, rank_layers(model, windows).q_similarity)


def test_a_block_that_does_nothing_goes_first():
    model, ids = decoder("gpt2").train(), prompt(20)
    for projection in (model.transformer.h[1].attn.c_proj, model.transformer.h[1].mlp.c_proj):
        projection.weight.data.zero_()
    order = rank_layers(model, ids).order
    assert order[0] == 1 and all(module.training for module in model.modules())
    before = model.eval()(ids).logits
    assert torch.equal(prune_layers(model, order[:1])(ids).logits, before)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    ],
)
def test_a_pruned_model_generates_saves_and_reloads(family, options, tmp_path):
    model, ids = decoder(family, num_hidden_layers=4, **options), prompt(12)
    skipping = copy.deepcopy(model)
    for index in (0, 2):
        skipping.get_submodule(ANATOMY[family][0])[index].register_forward_hook(lambda _, x, y: x[0])
    expected = logits(generate(skipping, ids))

    assert prune_layers(model, [2, 0]) is model
    model.save_pretrained(tmp_path)
    reloaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and reloaded.config.num_hidden_layers == 2
    torch.testing.assert_close(logits(generate(model, ids)), expected)
    torch.testing.assert_close(logits(generate(reloaded, ids)), expected)


def test_a_pruned_model_takes_a_kv_budget():
    model = prune_layers(decoder(), [0])
    with kv_budget(model, 12, window=4) as evictions:
        generate(model, prompt(40))
    assert evictions[0].kept.shape == (1, 2) and evictions[0].kept.sum() == 24


def test_another_model_with_the_same_config_keeps_its_layers():
    model, ids = decoder(), prompt(8)
    other = type(model)(model.config).eval()
    before = other(ids).logits
    prune_layers(model, [0])
    assert torch.equal(other(ids).logits, before)


def test_layers_built_from_their_number_can_only_go_from_the_end():
    model, ids = decoder("gpt2", scale_attn_by_inverse_layer_idx=True), prompt(8)
    before = model(ids).logits
    with pytest.raises(ValueError, match=r"as layer 1, layer 2 would reload with another 'attn\.scaling'"):
        prune_layers(model, [1])
    assert torch.equal(model(ids).logits, before) and model.config.n_layer == 3
    assert prune_layers(model, [2]).config.n_layer == 2


@pytest.mark.parametrize(
    ("layers", "error", "message"),
    [
        ([0, 3], ValueError, "from 0 to 2"),
        ([-1], ValueError, "from 0 to 2"),
        ([1, 1], ValueError, "distinct"),
        ([0, 1, 2], ValueError, "Leave at least one"),
        (2, TypeError, "list of layer numbers"),
    ],
)
def test_bad_layers_change_nothing(layers, error, message):
    model = decoder()
    with pytest.raises(error, match=message):
        prune_layers(model, layers)
    assert len(model.model.layers) == model.config.num_hidden_layers == 3


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([], "no text"),
        (["some words"], "not a sequence.*input_ids"),
        ({"input_ids": [[1, 2]]}, "not a sequence"),
        ([[1, 2], [5]], "Text 1 is not a sequence of two or more"),
        ([[1, 64]], "outside the vocabulary"),
    ],
)
def test_bad_texts(texts, message):
    with pytest.raises(ValueError, match=message):
        rank_layers(decoder(), texts)
