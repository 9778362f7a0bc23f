"""Wherever a model puts its heads, they are measured one by one, or the layer is declined."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import stabilizer
from tests.models import assert_matches, reference

pytestmark = pytest.mark.filterwarnings("error:stabilizer")
B, H, T, D = 2, 3, 10, 4  # all different


class Layer(nn.Module):
    """Hands ``attend`` q and k as [B, T, H, D]."""

    def __init__(self, attend):
        super().__init__()
        self.qk, self.attend = nn.Linear(8, 2 * H * D), attend

    def project(self, x):
        return (part.unflatten(-1, (H, D)) for part in self.qk(x).chunk(2, -1))

    def forward(self, x, *args):
        return self.attend(*self.project(x), *args)

    def expected(self, x, *args, **kwargs):
        return reference(*(part.transpose(1, 2) for part in self.project(x)), *args, **kwargs)


@pytest.fixture
def x():
    return 3 * torch.randn(B, T, 8)


def measured(model, *args, **kwargs):
    with stabilizer.measure(model) as layers:
        model(*args, **kwargs)
    return layers


def written_out(q, k):
    return (q @ k.mT / math.sqrt(D)).softmax(-1) @ k


def fused(q, k):
    return F.scaled_dot_product_attention(q, k, k)


LAYOUTS = {
    "sequences times heads": lambda x: x.transpose(1, 2).reshape(B * H, T, D),
    "heads times sequences": lambda x: x.permute(2, 0, 1, 3).reshape(B * H, T, D),
    "heads first": lambda x: x.permute(2, 0, 1, 3),
    "split and concatenated": lambda x: torch.cat(x.flatten(2).split(D, -1)),
    "unbound and stacked": lambda x: torch.stack(x.unbind(2), 1),
    "a spare axis": lambda x: x.transpose(1, 2).unsqueeze(2),
}


@pytest.mark.parametrize("attend", [written_out, fused])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_heads_are_found_and_tempered(layout, attend, x):
    layer, tau = Layer(lambda *qk: attend(*map(LAYOUTS[layout], qk))), torch.tensor([0.5, 1.0, 4.0])
    assert_matches(measured(layer, x)[""], layer.expected(x))
    with stabilizer.attention_temperature(layer, tau):
        stats = measured(layer, x)[""]
    assert_matches(stats, layer.expected(x, scale=1 / (tau.view(H, 1, 1) * math.sqrt(D))))


@pytest.mark.parametrize("attend", [written_out, fused])
@pytest.mark.parametrize("order", [(0, 1, 3, 2, 4), (0, 3, 1, 2, 4)])
def test_blocks_are_not_heads(order, attend, x):
    layer = Layer(lambda *qk: attend(*(part.unflatten(1, (2, 5)).permute(order) for part in qk)))
    assert_matches(measured(layer, x)[""], layer.expected(x.view(2 * B, 5, 8)))


def test_tokens_before_heads(x):
    def attend(q, k):
        weights = (torch.einsum("bthd,bshd->bths", q, k) / math.sqrt(D)).softmax(-1)
        return torch.einsum("bths,bshd->bthd", weights, k)

    layer = Layer(attend)
    assert_matches(measured(layer, x)[""], layer.expected(x))


def test_slices_of_folded_heads_are_declined(x):
    def attend(*qk):
        q, k = map(LAYOUTS["sequences times heads"], qk)
        return [written_out(q[i : i + 2], k[i : i + 2]) for i in range(0, B * H, 2)]

    with pytest.warns(match="unclear which axis holds its heads"):
        assert set(measured(Layer(attend), x).values()) == {stabilizer.LayerStats()}


def test_padded_generation_with_grouped_queries():
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.3, pad_token_id=0, eos_token_id=None, **sizes
    )
    model, ids, found = transformers.LlamaForCausalLM(config).eval(), torch.randint(1, 20, (2, 6)), []
    mask = (torch.arange(6) >= torch.tensor([[2], [0]])).long()
    for implementation in "eager", "sdpa":
        model.set_attn_implementation(implementation)
        with stabilizer.attention_temperature(model, [1.0, 3.0] * 4), stabilizer.measure(model) as layers:
            tokens = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=4, do_sample=False)
        found.append((tokens, layers["model.layers.0.self_attn"].entropy))
    assert found[0][1].shape == (8,)
    torch.testing.assert_close(found[1], found[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kernel", [False, True])
def test_unchosen_keys_are_not_padding(kernel, padded, x):
    def attend(q, k):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        scores = (q @ k.mT / math.sqrt(D)).masked_fill(~real[:, None, None], -math.inf)
        chosen.append((scores >= scores.topk(2).values[..., -1:]) & real[:, None, None])
        if kernel:
            return F.scaled_dot_product_attention(q, k, k, chosen[0])
        return scores.masked_fill(~chosen[0], -math.inf).softmax(-1) @ k

    real, chosen, layer = torch.arange(T) < torch.tensor([[T], [6 if padded else T]]), [], Layer(attend)
    stats = measured(layer, x)[""]
    assert (~chosen[0].any(2) & real[:, None]).any()
    assert_matches(stats, layer.expected(x, chosen[0], real=real))


def test_a_temperature_that_would_miss_part_of_the_scores_is_refused(x):
    def talking_heads(q, k):
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
        return (scores + F.conv2d(scores, torch.ones(H, H, 1, 1))).softmax(-1) @ k.transpose(1, 2)

    layer = Layer(talking_heads)
    with pytest.raises(ValueError, match="part of its scores"), stabilizer.attention_temperature(layer, 2.0):
        layer(x)


def over_edges(q, k):
    source, target = torch.randint(T, (2, 30))
    weights = (q[0, target] * k[0, source]).sum(-1).exp()
    return weights / torch.zeros(T, H).index_add_(0, target, weights)[target]


def over_an_adjacency_matrix(q, k):
    return F.leaky_relu(q[0, :, 0, :1] + k[0, :, 0, :1].T).softmax(-1) @ k[0, :, 0]


@pytest.mark.parametrize("attend", [over_edges, over_an_adjacency_matrix])
def test_graph_attention_is_declined(attend, x):
    with pytest.warns(match="cannot measure 'Layer'.*graph"):
        assert measured(Layer(attend), x) == {"": stabilizer.LayerStats()}


@pytest.mark.parametrize("attend", [written_out, fused])
def test_one_learned_query_for_every_token_is_not_many_heads(attend, x):
    query = torch.randn(1, D).expand(B, T, 1, D)  # as in attention over depth
    with pytest.warns(match="unclear which axis"):
        assert (
            measured(Layer(lambda q, k: attend(query, k.flatten(2).view(B, T, 1, -1)[..., :D])), x)[
                ""
            ].entropy
            is None
        )


def test_experts_that_share_the_head_axis_are_heads(x):
    def attend(q, k):
        seen.append([part.reshape(B, T // 2, 2 * H, D).transpose(1, 2) for part in (q, k)])
        return fused(*seen[0])

    seen = []
    assert_matches(measured(Layer(attend), x)[""], reference(*seen[0]))


def test_a_layer_whose_queries_see_no_key_says_so(x):
    layer = Layer(
        lambda q, k: F.scaled_dot_product_attention(
            q.transpose(1, 2), *[k.transpose(1, 2)] * 2, torch.zeros(T, T).bool()
        )
    )
    with pytest.warns(match="no query saw a key"):
        assert measured(layer, x)[""].entropy is None


def windows(x):
    """[B, H, 5 windows, 2 tokens, D]."""
    return x.transpose(1, 2).unflatten(2, (5, 2))


@pytest.mark.parametrize("attend", [written_out, fused])
def test_queries_pooled_within_windows_keep_their_heads(attend, x):
    model = Layer(lambda q, k: attend(windows(q).unsqueeze(4).amax(dim=3), windows(k)))
    q, k = (windows(part).transpose(1, 2).flatten(0, 1) for part in model.project(x))
    expected = torch.special.entr((q.amax(2, keepdim=True) @ k.mT / math.sqrt(D)).softmax(-1)).sum(-1)
    torch.testing.assert_close(measured(model, x)[""].entropy, expected.mean((0, 2)))


def test_windows_of_unknown_origin_are_not_taken_for_heads(x):
    model = Layer(lambda q, k: fused(*(torch.from_numpy(windows(part).detach().numpy()) for part in (q, k))))
    with pytest.warns(match="unclear which axis holds its heads"):
        assert measured(model, x)[""].entropy is None


def test_linear_attention_is_declined_in_a_class_of_any_name(x):
    model = Layer(lambda q, k: q.transpose(1, 2) @ (k.transpose(1, 2).softmax(2).mT @ k.transpose(1, 2)))
    with pytest.warns(match="Linear attention is not supported"):
        assert measured(model, x)[""].entropy is None


def test_weights_for_each_head_may_put_the_heads_first(x):
    class PerHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.qk = nn.Parameter(torch.randn(2, H, 8, D) / 4)

        def forward(self, x):
            q, k = (x @ weight[:, None] for weight in self.qk.unbind())
            self.weights = (q @ k.mT).softmax(-1)
            return self.weights @ k

    model = PerHead()
    entropy = measured(model, x)[""].entropy
    torch.testing.assert_close(entropy, torch.special.entr(model.weights).sum(-1).mean((1, 2)))
