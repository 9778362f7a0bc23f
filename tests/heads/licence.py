"""The text behind the reference values for SmolLM2-135M."""

from importlib.metadata import distribution

import torch


def apache_ids(tokenizer):
    """The first 512 tokens [1, 512] of the Apache License 2.0, as transformers' own package carries it."""
    file = next(file for file in distribution("transformers").files if file.name == "LICENSE")
    text = " ".join(file.read_text().split())
    ids = tokenizer(text[text.index("Apache License") :], add_special_tokens=False).input_ids[:512]
    assert (ids[:3], sum(ids)) == ([23807, 4390, 6966], 2412191)
    return torch.tensor([ids])
