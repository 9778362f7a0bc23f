"""Temperature, head patterns and compression give on a GPU what they do on a CPU."""

import copy

import pytest
import torch

import stabilizer
from stabilizer import compress, heads, temperature
from tests.compress.decoders import decoder, generate, logits, prompt

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:stabilizer")]


def entropies(model, ids):
    mask = torch.ones_like(ids)
    mask[0, :7] = 0
    with stabilizer.measure(model) as layers, stabilizer.attention_temperature(model, 2.0):
        model(ids, attention_mask=mask)
    return [stats.entropy for stats in layers.values()]


def best_temperature(model, ids):
    return torch.tensor(temperature.search(model, [ids], loss=lambda ids: model(ids, labels=ids).loss).tau)


def temperatures_for_entropy(model, ids):
    return list(map(torch.as_tensor, temperature.for_entropy(model, [ids], 0.7).values()))


def head_labels(model, ids):
    with heads.describe(model) as layers:
        model(ids)
    return [torch.tensor(list(map(len, layer.labels))) for layer in layers.values()]


def evicted_generation(model, ids):
    with compress.kv_budget(model, 16, window=4):
        return logits(generate(model, ids))


def layer_order(model, ids):
    return torch.tensor(compress.rank_layers(model, ids.tolist()).order)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "analyse",
    [entropies, best_temperature, temperatures_for_entropy, head_labels, evicted_generation, layer_order],
)
def test_it_equals_the_cpu(analyse, attention):
    model, ids = decoder("llama", attention), prompt(160)
    with torch.no_grad():
        found, expected = analyse(copy.deepcopy(model).cuda(), ids.cuda()), analyse(model, ids)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, check_device=False)
