"""The mean log-sum-exp of the output logits."""

import pytest
import torch
import transformers

from stabilizer.recipes.benchmarks.detection.models import decoder
from tests.models import Tiny, batches
from tests.signals.test_routers import TOKENS, signals

pytestmark = pytest.mark.filterwarnings("error:stabilizer")


def log_z(model, run):
    return signals(model, run).get("output_log_z", {}).get("*")


def test_a_model_that_returns_only_its_loss_over_several_batches():
    net, logits = Tiny(), []
    net.head.register_forward_hook(lambda *call: logits.append(call[-1]))
    found = log_z(net, lambda: [net(batch) for batch in batches(2)])
    assert found == pytest.approx(torch.cat(logits).logsumexp(-1).mean().item())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_is_taken_after_a_soft_cap(is_compiled):
    model = decoder("gemma2", layers=1, final_logit_softcapping=0.05, attn_logit_softcapping=None)
    expected = model(TOKENS).logits.logsumexp(-1).mean().item()
    model = torch.compile(model, backend="eager") if is_compiled else model
    assert log_z(model, lambda: model(TOKENS)) == pytest.approx(expected)


def test_many_logits_are_sampled(monkeypatch):
    monkeypatch.setattr("stabilizer.signals.log_z._MAX_LOGITS", 256 * 16)
    model = decoder(layers=1)
    expected = model(TOKENS).logits.flatten(0, 1)[::5].logsumexp(-1).mean().item()
    assert log_z(model, lambda: model(TOKENS)) == pytest.approx(expected)


def test_a_head_of_several_layers_is_read_from_the_models_logits():
    config = transformers.RobertaConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=256
    )
    model = transformers.RobertaForSequenceClassification(config).eval()
    assert log_z(model, lambda: model(TOKENS)) == pytest.approx(
        model(TOKENS).logits.logsumexp(-1).mean().item()
    )


def test_a_model_without_an_output_layer_has_none():
    model = decoder(layers=1).model
    assert log_z(model, lambda: model(TOKENS)) is None
