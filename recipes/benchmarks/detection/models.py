"""The benchmark's models, small enough to train hundreds of times, and their data."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...data.tokens import python_manual
from ...model import GPT, LINEAR_STD, Architecture, ViT

_SMALL: dict[str, Any] = {"layers": 3, "width": 32, "heads": 2}
_BYTES = {"vocab_size": 256, "use_cache": False, "bos_token_id": None, "eos_token_id": None}


def gpt(*, vocab: int = 256, length: int = 32, small_head: bool = False, **changes: Any) -> nn.Module:
    model = GPT(Architecture(**_SMALL | changes), vocab=vocab, length=length)
    if small_head:  # as in GPT-2
        nn.init.normal_(model.head.weight, std=LINEAR_STD)
    return model


def vit(**changes: Any) -> nn.Module:
    return ViT(Architecture(**_SMALL | changes), channels=1, side=8, patch=2, classes=10)


class Encoder(nn.Module):
    """A causal language model on ``nn.TransformerEncoder``, with torch's own initialisation."""

    def __init__(
        self, *, pre_norm: bool, vocab: int = 256, length: int = 32, layers: int = 3, dropout: float = 0.0
    ) -> None:
        super().__init__()
        width = 32
        self.embed, self.positions = nn.Embedding(vocab, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(
            width, 2, 4 * width, dropout, batch_first=True, norm_first=pre_norm
        )
        norm = nn.LayerNorm(width) if pre_norm else None
        self.encoder = nn.TransformerEncoder(layer, layers, norm, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, tokens] -> logits [batch, tokens, vocab]."""
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.embed(tokens) + self.positions.weight[:length]
        return self.head(self.encoder(x, mask, is_causal=True))


def decoder(kind: str = "llama", *, vocab: int = 256, layers: int = 3, **changes: Any) -> nn.Module:
    """Llama or a relative: rotary positions, RMSNorm, a gated MLP and grouped keys, at width 32."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "vocab_size": vocab, "num_hidden_layers": layers}
    config = AutoConfig.for_model(kind, **_BYTES | sizes | changes, pad_token_id=None)
    model: nn.Module = AutoModelForCausalLM.from_config(config)
    return model


def soft_capped(kind: str) -> nn.Module:
    """Logits capped at 50, which only transformers' eager attention does."""
    return decoder(kind, query_pre_attn_scalar=8, attn_logit_softcapping=50.0, attn_implementation="eager")


def experts(kind: str) -> nn.Module:
    return decoder(kind, num_local_experts=4, num_experts_per_tok=2, intermediate_size=48)


def opt(*, pre_norm: bool) -> nn.Module:
    """With learned positions, ReLU and dropout."""
    return decoder("opt", ffn_dim=128, word_embed_proj_dim=32, do_layer_norm_before=pre_norm)


def bert() -> nn.Module:
    """Post-LN, with dropout, as a causal language model of four layers at width 32."""
    from transformers import BertConfig, BertLMHeadModel

    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 4}
    return BertLMHeadModel(BertConfig.from_dict({**sizes, **_BYTES, "is_decoder": True}))


def gpt1() -> nn.Module:
    """Post-LN, with dropout and hand-written attention, three layers at width 32."""
    from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel

    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 3, "n_positions": 32}
    return OpenAIGPTLMHeadModel(OpenAIGPTConfig.from_dict({**sizes, **_BYTES}))


def gpt2() -> nn.Module:
    """With dropout and a tied head, two layers at width 64."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config.from_dict({"n_embd": 64, "n_head": 4, "n_layer": 2, **_BYTES}))


@cache
def manual_tokens(name: str) -> tuple[Tensor, Tensor]:
    """A pretrained model's tokens that occur in the Python manual, and the manual as indices into them."""
    from transformers import AutoTokenizer

    text = bytes(python_manual().tolist()).decode()
    ids = AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    return torch.tensor(ids).unique(return_inverse=True)


def pretrained(name: str, *, lora: bool = False) -> nn.Module:
    """A pretrained model, less the vocabulary that the manual never uses: that is most of a step's cost.

    A BERT gets a causal mask and a new head.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(name, use_cache=False)
    config.is_decoder = True
    model: Any = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
    used, _ = manual_tokens(name)
    for weight in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        weight.data = weight.data[used]
    if lora:
        from peft import LoraConfig, get_peft_model

        settings = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out="gpt2" in name)
        model = get_peft_model(model, settings)
    return model
