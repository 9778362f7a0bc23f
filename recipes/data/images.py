"""Labelled images for a ViT: scikit-learn's digits, IDX files, CIFAR-10's binary files or class folders."""

import gzip
import math
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from stabilizer.errors import InputError

SIDE = 32  # images in class folders are cropped and scaled to this
MAX_FILES = 200_000
_JPEG = (".jfif", ".jpe", ".jpeg", ".jpg")
SUFFIXES = {*_JPEG, ".avif", ".bmp", ".gif", ".heic", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
FORMATS = "Fashion-MNIST's IDX files, CIFAR-10's .bin files, or one subfolder of images per class"


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8 [images, channels, side, side]
    labels: Tensor  # int64 [images]

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])


class Classify:
    """Predict each image's class. Pixels stay in uint8, and are standardised a batch at a time."""

    def __init__(
        self, train: Images, held_out: Images, *, batch_size: int = 32, label_smoothing: float = 0.0
    ) -> None:
        self.label_smoothing = label_smoothing
        self.train, self.held_out, self.batch_size = train, held_out, batch_size
        _, self.channels, self.side, _ = train.pixels.shape
        self.classes = int(max(train.labels.max(), held_out.labels.max())) + 1
        spread = train.pixels[:: math.ceil(len(train.pixels) / 2000)].float()
        self._mean, self._std = spread.mean().item(), max(spread.std().item(), 1.0)

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        pixels, labels = self.train.pixels.to(generator.device), self.train.labels.to(generator.device)
        while True:
            rows = torch.randint(len(labels), (self.batch_size,), generator=generator, device=labels.device)
            yield (pixels[rows] - self._mean) / self._std, labels[rows]

    @torch.no_grad()
    def accuracy(self, model: nn.Module, device: torch.device) -> float:
        """The share of held-out images that the model gets right."""
        correct = 0
        for pixels, labels in zip(
            self.held_out.pixels.split(256), self.held_out.labels.split(256), strict=True
        ):
            logits = model((pixels.to(device) - self._mean) / self._std).cpu()
            correct += int(((logits.argmax(-1) == labels) & logits.isfinite().all(-1)).sum())
        return correct / len(self.held_out.labels)


def digits() -> tuple[Images, Images]:
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels, as (training, held-out)."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InputError(
            "The default images come with scikit-learn: pip install scikit-learn, or pass --data."
        ) from error
    data = load_digits()
    return _split(
        Images(torch.tensor(data.images[:, None]).to(torch.uint8), torch.tensor(data.target).long())
    )


def read_images(folder: Path, skip: Callable[[Path], object] = lambda _: None) -> tuple[Images, Images]:
    """Read (training, held-out) images. Held out are the test files, or else a fixed fifth of each class.

    For class folders, ``skip`` is called with each file that is left out, unless it is hidden.
    """
    try:
        names = _visible(folder)
        if any(path.name.startswith("train-images") and path.is_file() for path in names):
            train = _idx(folder, "train")
            return (train, _idx(folder, "t10k")) if any(folder.glob("t10k-*")) else _split(train)
        if batches := [path for path in names if path.match("data_batch_*.bin")]:
            test = folder / "test_batch.bin"
            return (_cifar(batches), _cifar([test])) if test.exists() else _split(_cifar(batches))
        return _class_folders(folder, skip)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or folder}: {error.strerror}. --data takes a folder with {FORMATS}."
        ) from error


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _split(images: Images) -> tuple[Images, Images]:
    held = torch.zeros(len(images.labels), dtype=torch.bool)
    order = torch.randperm(len(held), generator=torch.Generator().manual_seed(0))
    for label in images.labels.unique():
        held[order[images.labels[order] == label][1::5]] = True
    if not held.any():
        raise InputError("No class has a second image to hold out. Give --data at least two images a class.")
    return images[~held], images[held]


def _idx(folder: Path, part: str) -> Images:
    pixels, labels = _idx_array(folder, f"{part}-images", 3), _idx_array(folder, f"{part}-labels", 1)
    if len(pixels) != len(labels) or pixels.shape[1] != pixels.shape[2]:
        raise InputError(
            f"The {part} files in {folder} hold {len(pixels):,} images of "
            f"{pixels.shape[1]}×{pixels.shape[2]} and {len(labels):,} labels. "
            "--data needs square images and one label for each."
        )
    return Images(pixels[:, None], labels.long())


def _idx_array(folder: Path, stem: str, dimensions: int) -> Tensor:
    found = [p for end in ("", ".gz") for p in sorted(folder.glob(f"{stem}?idx?-ubyte{end}")) if p.is_file()]
    if not found:
        raise InputError(f"{folder} has no {stem}-idx{dimensions}-ubyte or .gz of it. Add that file.")
    path = found[0]
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", raw)
        if magic != 0x800 + dimensions:
            raise ValueError
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=4 * (dimensions + 1)).view(shape)
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is cut short or is not an IDX file of bytes. Fetch it again.") from error


def _cifar(paths: list[Path]) -> Images:
    record = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes
    tables = []
    for path in paths:
        raw = torch.from_numpy(np.fromfile(path, np.uint8))
        if not len(raw) or len(raw) % record or raw[::record].max() > 9:
            raise InputError(f"{path} is cut short or is not a CIFAR-10 binary file. Fetch it again.")
        tables.append(raw.view(-1, record))
    table = torch.cat(tables)
    return Images(table[:, 1:].reshape(-1, 3, 32, 32), table[:, 0].long())


def _class_folders(folder: Path, skip: Callable[[Path], object]) -> tuple[Images, Images]:
    classes = {}
    for path in _visible(folder):
        if not path.is_dir():
            skip(path)  # it has no class
        elif files := _files(path, skip):
            classes[path.name] = files
    if "train" in map(str.lower, classes) and {"test", "val", "valid", "validation"} & {
        *map(str.lower, classes)
    }:
        raise InputError(
            f"The subfolders of {folder} are splits, not classes. Pass its train subfolder to --data."
        )
    if len(classes) < 2:
        raise InputError(
            f"{folder} has {len(classes)} subfolder(s) with images, and two classes are the least. "
            f"--data takes a folder with {FORMATS}."
        )
    paths = [path for files in classes.values() for path in files]
    if len(paths) > MAX_FILES:
        raise InputError(f"{folder} has {len(paths):,} images. Pass --data at most {MAX_FILES:,}.")
    labels = torch.tensor([label for label, files in enumerate(classes.values()) for _ in files])
    return _split(Images(torch.stack([_decode(path) for path in paths]), labels))


def _files(folder: Path, skip: Callable[[Path], object]) -> list[Path]:
    found = []
    for path in _visible(folder):
        if path.is_dir():
            found += _files(path, skip)
        elif path.suffix.lower() in SUFFIXES:
            found.append(path)
        else:
            skip(path)
    return found


def _decode(path: Path) -> Tensor:
    """uint8 [3, SIDE, SIDE]: the upright centre square, with any transparency over white."""
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * SIDE, 2 * SIDE))  # JPEGs decode many times faster at a reduced size
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = ImageOps.fit(image.convert("RGBA"), (SIDE, SIDE))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}. Remove it, or save it as JPEG or PNG.") from error
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(flat)).permute(2, 0, 1)
