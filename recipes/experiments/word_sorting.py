"""A few-shot task for a language model: name a word's category, after demonstrations that may be wrong.

    bread: food
    hammer: animal
    otter:

The word lists are model-labelled. Each is halved, so that choosing and scoring share no word.
"""

import random
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stabilizer.errors import InputError

WORDS = {
    "animal": "dog horse tiger rabbit whale eagle frog monkey snake bear wolf sheep camel shark owl deer "
    "lion goat zebra turtle spider fox elephant squirrel donkey penguin lizard cow pig crow cat dolphin",
    "food": "bread cheese soup pizza butter pasta cake salad sausage rice cookie bacon sandwich yogurt pie "
    "steak cereal candy burger noodles pudding toast stew ham pancake chocolate biscuit taco curry jam "
    "omelette waffle",
    "place": "Paris airport Canada village Tokyo harbor Brazil library London beach Egypt museum Texas "
    "station Berlin market India castle Chicago island Spain hospital Moscow valley Kenya stadium Boston "
    "hotel Norway park Sydney school",
    "tool": "hammer wrench drill shovel knife chisel pliers axe screwdriver rake scissors ladder needle "
    "crowbar brush clamp ruler spade broom mallet razor tweezers hoe pickaxe scalpel trowel lathe sickle "
    "shears spanner stapler grinder",
}
LABELS = list(WORDS)
QUERIES = 16  # in each prompt


@dataclass(frozen=True)
class Prompt:
    demonstrations: list[tuple[str, int]]  # (word, the label shown)
    queries: list[tuple[str, int]]  # (word, its true label)


def sample_prompts(
    split: Literal["choose", "score"], count: int, *, shots: int, noise: float, seed: int
) -> list[Prompt]:
    """Sample ``count`` prompts, in which a share ``noise`` of the demonstrations has a wrong label.

    Noise levels differ only in the labels, and more noise spoils the same ones too.
    """
    half = slice(split == "score", None, 2)
    words = [(word, label) for label, text in enumerate(WORDS.values()) for word in text.split()[half]]
    generator, prompts = random.Random(f"{split} {seed}"), []
    for _ in range(count):
        drawn = generator.sample(words, shots + QUERIES)
        spoiled = generator.sample(range(shots), shots)[: round(noise * shots)]
        offsets = [generator.randrange(1, len(LABELS)) for _ in range(shots)]
        shown = [
            (word, (label + offsets[i] * (i in spoiled)) % len(LABELS))
            for i, (word, label) in enumerate(drawn[:shots])
        ]
        prompts.append(Prompt(shown, drawn[shots:]))
    return prompts


class Scorer:
    """Log-probabilities of the labels for each of a prompt's queries, each as if it were the only one."""

    def __init__(self, model: Any, tokenizer: Any, *, shots: int) -> None:
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.tokenizer, self.shots = tokenizer, shots
        cue = len(self._encode("dog:"))
        self._labels = [self._encode(f"dog: {label}")[cue:][:1] for label in LABELS]  # their first tokens
        if not all(self._labels) or len({label[0] for label in self._labels}) < len(LABELS):
            raise InputError(f"This model's tokenizer cannot tell {', '.join(LABELS)} apart. Pass another.")
        # Sharing the demonstrations takes a model that honours a mask and positions. ALiBi, sliding windows
        # and recurrent layers may not, and then each query is run on its own.
        (prompt,) = sample_prompts("choose", 1, shots=shots, noise=0, seed=0)
        alone = self._score_separately(Prompt(prompt.demonstrations, prompt.queries[-1:]))
        try:
            self.shared = torch.allclose(self._score_in_one_sequence(prompt)[-1:], alone, atol=1e-3)
        except (TypeError, ValueError, RuntimeError, IndexError):
            self.shared = False

    def __call__(self, prompt: Prompt) -> Tensor:
        """Return log-probabilities [queries, labels], normalised over the labels."""
        return self._score_in_one_sequence(prompt) if self.shared else self._score_separately(prompt)

    def sequence(self, prompt: Prompt) -> Tensor:
        """The tokens of the demonstrations, [1, tokens]."""
        return torch.tensor([self._split(prompt)[0]], device=self.model.device)

    def _score_separately(self, prompt: Prompt) -> Tensor:
        shared, endings = self._split(prompt)
        rows = [torch.tensor([shared + ending], device=self.model.device) for ending in endings]
        return self._over_labels(torch.cat([self._logits(row)[-1:] for row in rows]))

    def _score_in_one_sequence(self, prompt: Prompt) -> Tensor:
        """Score all queries at once. Each sees the demonstrations and itself, at the same positions."""
        shared, endings = self._split(prompt)
        tokens, owners, positions = list(shared), [0] * len(shared), list(range(len(shared)))
        lasts = []
        for number, ending in enumerate(endings, 1):
            tokens += ending
            owners += [number] * len(ending)
            positions += range(len(shared), len(shared) + len(ending))
            lasts.append(len(tokens) - 1)
        ids, owner, position, last = (
            torch.tensor(x, device=self.model.device) for x in (tokens, owners, positions, lasts)
        )
        visible = ((owner == 0) | (owner == owner[:, None])).tril()
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None]
        options = {"attention_mask": mask, "position_ids": position[None], "logits_to_keep": last}
        return self._over_labels(self._logits(ids[None], **options))

    def _split(self, prompt: Prompt) -> tuple[list[int], list[list[int]]]:
        """The tokens that all queries start with, and the rest of each. Texts are tokenised whole."""
        start = "".join(f"{word}: {LABELS[label]}\n" for word, label in prompt.demonstrations)
        rows = [self._encode(f"{start}{word}:") for word, _ in prompt.queries]
        limit = getattr(self.model.config, "max_position_embeddings", None)
        if limit and max(map(len, rows)) > limit:
            raise InputError(f"A prompt is longer than this model's {limit} tokens. Lower --shots.")
        shortest = min(map(len, rows)) - 1
        common = next((i for i in range(shortest) if len({row[i] for row in rows}) > 1), shortest)
        return rows[0][:common], [row[common:] for row in rows]

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text)["input_ids"])

    def _logits(self, ids: Tensor, **options: Any) -> Tensor:
        with torch.no_grad():
            return self.model(ids, use_cache=False, **options).logits[0]

    def _over_labels(self, logits: Tensor) -> Tensor:
        return logits[:, [label[0] for label in self._labels]].float().log_softmax(-1).cpu()
