"""Tiny decoders, and eviction done the slow way: no cache at all, with the evicted keys masked."""

import copy
import itertools

import torch
import transformers

from stabilizer.compress.eviction import layer_budgets

VOCAB, LAYERS, WINDOW = 64, 3, 4
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_head": 4},
    "llama": {**_SIZES, "num_key_value_heads": 2},
    "qwen2": {**_SIZES, "num_key_value_heads": 1},
    "qwen3": {**_SIZES, "num_key_value_heads": 2, "head_dim": 8},  # a norm between projection and RoPE
    "gpt_neox": _SIZES,  # a fused projection and partial RoPE
}


def decoder(family="llama", attention="sdpa", **options):
    settings = {
        "vocab_size": VOCAB,
        "num_hidden_layers": LAYERS,
        "initializer_range": 0.25,  # large, so that it matters which keys stay
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(family, **settings | FAMILIES.get(family, _SIZES) | options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def prompt(length):
    return torch.randint(1, VOCAB, (1, length))


def left_padded(prompts):
    ids = torch.nn.utils.rnn.pad_sequence([p[0] for p in prompts], batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def generate(model, ids=None, **options):
    settings = {
        "max_new_tokens": 4,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    if ids is not None:
        settings |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return model.generate(**settings | options)


def logits(output):
    """[sequences, new tokens, vocabulary]."""
    return torch.stack(output.logits, 1)


def cache_argument(cache):
    """The keyword was renamed between transformers 5.17 and 5.27."""
    fields = transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    return {"cache" if "cache" in fields else "past_key_values": cache}


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def mean_cosine(vectors):
    """Over all distinct pairs of [heads, tokens, size], and then over heads."""
    unit = vectors / vectors.norm(dim=-1, keepdim=True)
    return (unit @ unit.mT)[:, ~torch.eye(vectors.shape[1], dtype=torch.bool)].mean().item()


class Masked:
    """A copy of a model for one unpadded sequence, whose attention hides what ``evict`` has chosen."""

    def __init__(self, model):
        self.model = copy.deepcopy(model)
        self.gone = []  # (from this query on, [layer][KV head] -> set of hidden keys)
        self.seen = {}
        transformers.AttentionInterface.register(
            "masked", lambda module, *a, **k: module.masked(module, *a, **k)
        )
        self.model.config._attn_implementation = "masked"
        for module in self.model.modules():
            module.masked = self._attend

    def _attend(self, module, query, key, value, mask, scaling, **_):
        kv_heads, length = key.shape[1:3]
        visible = torch.ones(kv_heads, length, length).tril().bool()
        for start, layers in self.gone:
            for head, hidden in enumerate(layers[module.layer_idx]):
                visible[head, start:, sorted(hidden)] = False
        groups = query.shape[1] // kv_heads
        key, value, visible = (x.repeat_interleave(groups, -3) for x in (key, value, visible))
        weights = (scaling * query @ key.mT).masked_fill(~visible, -torch.inf).softmax(-1)
        self.seen[module.layer_idx] = query[0], weights[0].unflatten(0, (kv_heads, groups))
        return (weights @ value).transpose(1, 2).contiguous(), None

    @torch.no_grad()
    def evict(self, ids, tokens, window=WINDOW):
        """Evict after ``ids``, and return how many tokens each layer keeps."""
        self.model(ids, use_cache=False)
        length, layers = ids.shape[1], range(len(self.seen))
        earlier = self.gone[-1][1] if self.gone else [[set()] * len(self.seen[i][1]) for i in layers]
        older = [
            [[k for k in range(length - window) if k not in gone] for gone in layer] for layer in earlier
        ]
        budgets = [len(layer[0]) for layer in older]
        self.similarity = [mean_cosine(self.seen[i][0][:, -window:]) for i in layers]
        if sum(budgets) / len(budgets) + window > tokens + window:
            budgets = layer_budgets(self.similarity, tokens - window, budgets)
        hidden = [[set(gone) for gone in layer] for layer in earlier]
        for layer, head in itertools.product(layers, range(len(older[0]))):
            keys = older[layer][head]
            paid = self.seen[layer][1][head][:, -window:, keys]
            score = (paid.mean(1) + 200 * paid.var(1)).mean(0).tolist()
            smooth = {
                key: sum(
                    x * (0.9 if j < i else 0.5) ** abs(i - j) for j, x in enumerate(score) if -48 < j - i < 3
                )
                for i, key in enumerate(keys)
            }
            hidden[layer][head] |= set(sorted(keys, key=smooth.get, reverse=True)[budgets[layer] :])
        self.gone.append((length, hidden))
        return [budget + window for budget in budgets]

    def generate(self, ids, **options):
        return generate(self.model, ids, use_cache=False, **options)
