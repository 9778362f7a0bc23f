import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from stabilizer.diagnosis.checkpoints.loading import load_model, load_tokenizer
from stabilizer.heads import LayerHeads, Rope, describe
from stabilizer.heads.rope import find_rope
from tests.diagnosis.checkpoints import llama
from tests.heads.licence import apache_ids
from tests.heads.synthetic import Head

IDS = torch.randint(64, (1, 48), generator=torch.Generator().manual_seed(0))
FIRST = "model.layers.0.self_attn"


def run(model, ids=IDS, *, options=None, **inputs):
    with torch.no_grad(), describe(model, **options or {}) as layers:
        model(ids, **inputs)
    return layers


def tiny(kind, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=64, num_hidden_layers=2, pad_token_id=0, **sizes | options
    )
    return transformers.AutoModel.from_config(config).eval()


def test_similarities_and_channels_match_the_projections_before_rope():
    model, seen = llama(), {}
    attention = model.model.layers[0].self_attn
    for name in ("q_proj", "k_proj"):
        getattr(attention, name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out}))
    heads = run(model)[FIRST]
    q, k = seen["q_proj"].view(48, 4, 8), seen["k_proj"].view(48, 2, 8)[:, [0, 0, 1, 1]]
    torch.testing.assert_close(heads.adjacent_similarity, F.cosine_similarity(q[1:], q[:-1], -1).mean(0))
    torch.testing.assert_close(heads.key_similarity, F.cosine_similarity(k[1:], k[:-1], -1).mean(0))
    weights = math.prod(x.view(48, 4, 2, 4).norm(dim=2).mean(0) for x in (q, k))
    assert heads.dominant_channel.tolist() == weights.argmax(1).tolist()
    torch.testing.assert_close(heads.channel_weight, weights.amax(1) / weights.sum(1))
    torch.testing.assert_close(heads.period, 2 * math.pi * 10_000 ** (heads.dominant_channel / 4))


def test_maps_are_the_models_own_and_eager_attention_gets_the_same_labels():
    model = llama(initializer_range=0.3)
    fused = run(model)[FIRST]
    model.set_attn_implementation("eager")
    eager = run(model)[FIRST]
    expected = model(IDS, output_attentions=True).attentions[0][0]
    torch.testing.assert_close(fused.maps, expected)
    torch.testing.assert_close(eager.maps, expected)
    assert eager.labels == fused.labels


@pytest.mark.parametrize("pad", [(5, 0), (0, 5)])
def test_padding_changes_nothing(pad):
    model = llama(initializer_range=0.3)
    ids = torch.cat([torch.ones(1, 53, dtype=torch.long), F.pad(IDS, pad)])
    mask = torch.cat([torch.ones(1, 53), F.pad(torch.ones(1, 48), pad)])
    padded = vars(run(model, ids, options={"sequence": 1}, attention_mask=mask)[FIRST])
    plain = vars(run(model)[FIRST])
    assert all(padded.pop(field) == plain.pop(field) for field in ("labels", "spacing", "stripe_key"))
    torch.testing.assert_close(padded, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("qwen2", {}, [(8, False)] * 2),
        ("gpt_neox", {}, [(2, False)] * 2),  # a quarter of each head
        ("cohere", {}, [(8, True)] * 2),
        ("smollm3", {"no_rope_layers": [0, 1]}, [(8, False)]),
        ("bert", {}, []),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_layers_rope_is_found(kind, options, expected, dtype):
    ropes = find_rope(tiny(kind, **options).to(dtype))
    assert [(len(rope.frequencies), rope.interleaved) for rope in ropes.values()] == expected


def test_layers_with_different_bases_are_told_apart():
    model = tiny("gemma3_text", head_dim=16, layer_types=["sliding_attention", "full_attention"])
    bases = [float(rope.frequencies[4]) ** -2 for rope in find_rope(model).values()]
    assert bases == pytest.approx([1e4, 1e6], rel=1e-4)


def test_training_is_left_as_it_was():
    model = llama(attention_dropout=0.3).train()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    with describe(model) as layers:
        model(IDS, labels=IDS).loss.backward()
    torch.manual_seed(1)
    twin(IDS, labels=IDS).loss.backward()
    assert layers[FIRST].dominant_channel is not None
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )


def test_what_cannot_be_labelled_is_none():
    model, head = llama(), Head()
    assert run(model, IDS[:, :31])[FIRST].labels is None
    assert run(model, IDS[:, :1])[FIRST] == LayerHeads()
    with describe(head) as layers:
        head(torch.randn(1, 2, 40, 8), torch.randn(1, 2, 50, 8))
    assert layers[""].labels is None and layers[""].adjacent_similarity is not None
    model.model.layers[0].self_attn.q_proj.weight.data[:8] = math.nan
    assert run(model)[FIRST].labels == (None, *["unpredictable"] * 3)


def test_mistakes_are_reported():
    with pytest.warns(UserWarning, match="beyond the batch of 1"):
        assert run(llama(), options={"sequence": 1})[FIRST] == LayerHeads()
    with pytest.warns(UserWarning, match="rotates 64 coordinates, and the heads have 8"):
        run(llama(), options={"rope": Rope.from_base(10_000, 64)})
    with pytest.warns(UserWarning, match="no attention"):
        run(torch.nn.Embedding(64, 4))
    with pytest.raises(TypeError, match="from_base"):
        run(llama(), options={"rope": 10_000})


@pytest.mark.download
def test_smollm2_has_the_reference_channels_and_similarities():
    name = "HuggingFaceTB/SmolLM2-135M"
    layers = list(run(load_model(name), apache_ids(load_tokenizer(name))).values())
    assert layers[0].dominant_channel.tolist() == [22, 22, 22, 23, 22, 23, 23, 23, 18]
    assert min(layer.period.min() for layer in layers) > 4000
    assert not any("periodic" in layer.labels for layer in layers)
    for field, first, mean in [("window_similarity", 0.612, 0.719), ("adjacent_similarity", 0.728, 0.838)]:
        values = torch.stack([getattr(layer, field).mean() for layer in layers])
        assert [values[0], values.mean()] == pytest.approx([first, mean], abs=0.002)
