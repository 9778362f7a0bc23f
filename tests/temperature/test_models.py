"""The temperature on the whole table of models, against the same model with its queries divided."""

import re
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn

import stabilizer
from stabilizer.temperature import attention_temperature
from tests.capture.zoo import ZOO
from tests.models import nothing_attached

pytestmark = pytest.mark.filterwarnings("error:stabilizer", "error:tau", "ignore:.*nested.tensor")

QUERY = re.compile(r"(^|\.)(q|q_proj|query)\.(weight|bias)$|q_proj_weight$")
PACKED = re.compile(r"(c_attn|qkv)\.(weight|bias)$|in_proj_(weight|bias)$")


@contextmanager
def queries_divided(model, tau, within=""):
    """Divide the rows of every query projection, one value per head."""
    saved = {name: p.detach().clone() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if name.startswith(within) and (QUERY.search(name) or PACKED.search(name)):
            rows = parameter.data.t() if "c_attn" in name else parameter.data  # GPT-2 stores the transpose
            rows = rows.chunk(3)[0] if PACKED.search(name) else rows
            rows.movedim(0, -1).div_(tau.repeat_interleave(len(rows) // len(tau)))
    yield
    for name, parameter in model.named_parameters():
        parameter.data.copy_(saved[name])


def step(case):
    """The output, and the gradient of every parameter but the query projections, which differ by design."""
    torch.manual_seed(1)
    case.model.zero_grad()
    output = case.run()
    if output.requires_grad:
        (output * torch.randn_like(output)).nan_to_num().sum().backward()
    others = [
        p for name, p in case.model.named_parameters() if not QUERY.search(name) and not PACKED.search(name)
    ]
    return output, [p.grad for p in others]


@pytest.mark.parametrize("name", ZOO)
def test_temperature_equals_dividing_the_queries(name):
    # The table has masks of every kind, T5's and Swin's position biases, sinks and Gemma's soft cap.
    case = ZOO[name]()
    for parameter in case.model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)  # or a query bias of zero would go untested
    with stabilizer.measure(case.model) as layers:
        plain = step(case)
    tau = torch.tensor([0.5, 3.0, 1.7, 0.8])[: len(next(iter(layers.values())).entropy)]
    with queries_divided(case.model, tau), stabilizer.measure(case.model) as expected_stats:
        expected = step(case)

    for order in (1, -1):
        with ExitStack() as stack:
            blocks = [attention_temperature(case.model, tau), stabilizer.measure(case.model)][::order]
            _, stats = [stack.enter_context(block) for block in blocks][::order]
            tempered = step(case)
        torch.testing.assert_close(tempered, expected, atol=2e-4, rtol=1e-3)
        assert list(stats) == list(expected_stats)
        for layer in stats:
            torch.testing.assert_close(vars(stats[layer]), vars(expected_stats[layer]), atol=2e-4, rtol=1e-3)

    assert not torch.allclose(tempered[0], plain[0], atol=1e-3)
    assert nothing_attached()
    torch.testing.assert_close(step(case), plain, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["llama/sdpa", "gpt2/eager", "t5/eager", "transformer/train"])
def test_a_layer_named_by_measure_is_the_only_one_changed(name):
    case = ZOO[name]()
    with stabilizer.measure(case.model) as layers:
        case.run()
    layer = list(layers)[-1]
    with attention_temperature(case.model, {layer: 0.4}):
        tempered = case.run()
    with queries_divided(case.model, torch.tensor([0.4]), within=layer):
        torch.testing.assert_close(tempered, case.run(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("how", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_generate(kind, how):
    transformers = pytest.importorskip("transformers")
    config = ZOO[f"{kind}/{how}"]().model.config
    config.decoder_start_token_id, config.pad_token_id, config.eos_token_id = 0, 0, None
    family = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = family.from_config(config, attn_implementation=how).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    ids = torch.randint(1, 50, (2, 6))
    mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long()

    def logits():
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, attention_mask=mask, do_sample=False, **options).logits)

    with attention_temperature(model, 0.3):
        tempered = logits()
    with queries_divided(model, torch.tensor([0.3])):
        torch.testing.assert_close(tempered, logits(), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(tempered, logits(), atol=1e-3)
