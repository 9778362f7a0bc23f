"""Token tasks for a GPT: next byte of a text, copy and reversal."""

import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stabilizer.errors import InputError

IGNORED = -100  # the target that cross-entropy skips
MAX_CHARACTERS = 100_000_000


def encode(text: str) -> Tensor:
    """The UTF-8 bytes of a non-empty text, as uint8 [bytes]."""
    return torch.frombuffer(bytearray(text, "utf-8", "surrogateescape"), dtype=torch.uint8)


def python_manual(*, layout: bool = True) -> Tensor:
    """About 0.5 MB of English that every standard library holds. It differs between Python versions.

    ``layout=False`` drops table rules and indentation. Windows that hold nothing else are outliers, and
    when a small batch meets them decides whether a run near its limit collapses.
    """
    from pydoc_data.topics import topics

    text = "\n".join(topics.values())
    return encode(text if layout else " ".join(re.sub(r"[-=*+|~^]{3,}|\|", " ", text).split()))


def library_source() -> Tensor:
    """About 10 MB of Python: the standard library's own modules, without its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [root, *(path for path in root.iterdir() if (path / "__init__.py").is_file())]
    files = sorted(file for folder in folders if folder.name != "test" for file in folder.glob("*.py"))
    return torch.frombuffer(bytearray().join(file.read_bytes() for file in files), dtype=torch.uint8)


def read_text(path: Path, *, at_least: int, option: str = "--data") -> Tensor:
    """Read a text file's first ``MAX_CHARACTERS`` characters as bytes, less BOM and carriage returns."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_CHARACTERS)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {option} takes a text file.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    if not text.strip():
        raise InputError(f"{path} is empty. {option} takes a text file of at least {at_least:,} bytes.")
    tokens = encode(text)
    if len(tokens) < at_least:
        raise InputError(
            f"{path} is too short: it has {len(tokens):,} bytes and at least {at_least:,} are needed. "
            f"Pass a longer text to {option}."
        )
    return tokens


@dataclass(frozen=True)
class NextToken:
    """Predict the next token in random windows of ``tokens``, a 1-D tensor of any integer type."""

    tokens: Tensor
    length: int = 32
    batch_size: int = 16

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        windows = self.tokens.to(generator.device).unfold(0, self.length + 1, 1)  # a view, not a copy
        while True:
            rows = torch.randint(len(windows), (self.batch_size,), generator=generator, device=windows.device)
            batch = windows[rows].long()
            yield batch[:, :-1], batch[:, 1:]


@dataclass(frozen=True, kw_only=True)
class _RandomTokens:
    vocab: int = 32
    length: int = 32
    batch_size: int = 16

    def _draw(self, generator: torch.Generator) -> Tensor:
        shape = (self.batch_size, self.length)
        return torch.randint(self.vocab, shape, generator=generator, device=generator.device)


@dataclass(frozen=True, kw_only=True)
class Copy(_RandomTokens):
    """Repeat the token ``back`` places earlier. Solving it takes a head with entropy near zero."""

    back: int = 3

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            inputs = self._draw(generator)
            targets = inputs.roll(self.back, 1)
            targets[:, : self.back] = IGNORED
            yield inputs, targets


@dataclass(frozen=True, kw_only=True)
class Reverse(_RandomTokens):
    """Over the second half of the sequence, give the first half backwards."""

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            inputs = self._draw(generator)
            targets = inputs.flip(1)
            targets[:, : self.length // 2] = IGNORED
            yield inputs, targets
