"""A clip changes the logits of the heads above the limit, and nothing else that their weights serve."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.qk_clip.clipping import clip_once, max_logits

X = torch.randn(2, 7, 8, generator=torch.Generator().manual_seed(0))
LIMIT = 5.0
STORE = {}


def attend(q, k, v, written_out):
    return (q @ k.mT / 2).softmax(-1) @ v if written_out else F.scaled_dot_product_attention(q, k, v)


class Layer(nn.Module):
    """``give`` says how it hands on its own keys or queries. It attends with any that it is given."""

    def __init__(self, written_out):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.written_out = written_out

    def project(self, x):
        return [one(x).unflatten(-1, (2, 4)).transpose(1, 2) for one in (self.q, self.k, self.v)]

    def forward(self, x, context, *, give=None, keys=None, queries=None):
        q, k, v = self.project(x)
        q, k = q if queries is None else queries, k if keys is None else keys
        output = attend(q, k, {"keys as values": k, "queries as values": q}.get(give, v), self.written_out)
        if give == "an attribute":
            self.keys = k.detach()
        elif give == "an argument":
            context.keys = k
        elif give == "a global":
            STORE["keys"] = k
        elif give == "a log":
            self.peak = (q @ k.mT).max().detach()
        return output, {"the result": k, "queries": q}.get(give)


class Pair(nn.Module):
    """The first layer is above the limit, and the second below it. Both read the same input."""

    def __init__(self, way, written_out=False):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.first, self.second = way, Layer(written_out), Layer(written_out)
        self.first.q.weight.data *= 30
        self.second.k.weight.data *= 0.01
        if way == "a tied weight":
            self.second.k.weight = self.first.k.weight
        elif way == "a shared module":
            self.second.k = self.first.k
        elif way == "a shared query module":
            self.second.q = self.first.q

    def forward(self, x):
        context = SimpleNamespace(keys=None)
        first, given = self.first(x, context, give=self.way)
        keys = {"the result": given, "an argument": context.keys, "a global": STORE.pop("keys", None)}
        keys["an attribute"] = vars(self.first).pop("keys", None)
        queries = given if self.way == "queries" else None
        return first, self.second(x, context, keys=keys.get(self.way), queries=queries)[0]


WAYS = ["the result", "an attribute", "an argument", "a global", "a tied weight", "a shared module"]


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("way", [*WAYS, "keys as values", "a log"])
def test_keys_that_serve_more_are_left_alone(way, written_out):
    model, outputs = Pair(way, written_out), []
    plain, before, keys = model(X), max_logits(model, partial(model, X)), model.first.k.weight.clone()
    assert before["first"].min() > 2 * LIMIT and before["second"].max() < LIMIT
    _, said = clip_once(model, lambda: outputs.append(model(X)), LIMIT)
    torch.testing.assert_close(outputs[0], plain, atol=0, rtol=0)  # the probes have left no trace
    assert max_logits(model, partial(model, X))["first"].tolist() == pytest.approx([LIMIT] * 2, rel=1e-5)
    assert torch.equal(model(X)[1], plain[1]) and torch.equal(model.first.k.weight, keys) and not said


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("way", ["queries", "queries as values", "a shared query module"])
def test_a_layer_whose_queries_serve_more_is_declined(way, written_out):
    model = Pair(way, written_out)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="cannot clip 'first': the weights of its queries also serve"):
        clip_once(model, partial(model, X), LIMIT, include="first")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_two_attentions_of_one_module_that_share_their_keys():
    class Twice(Layer):
        def forward(self, x):
            first, k, second = self.project(x)
            values = x.unflatten(-1, (2, 4)).transpose(1, 2)
            return attend(30 * first, k, values, False) + attend(second, k, values, False)

    torch.manual_seed(0)
    run = partial(model := Twice(False), X)
    before = max_logits(model, run)
    clip_once(model, run, LIMIT)
    after = max_logits(model, run)
    assert after[""].tolist() == pytest.approx([LIMIT] * 2, rel=1e-5)
    assert before["/2"].max() < LIMIT and torch.equal(after["/2"], before["/2"])
