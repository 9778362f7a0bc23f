import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from stabilizer.errors import InputError
from stabilizer.recipes.data.images import digits, read_images
from tests.cli.command import run, summary_in


def write_idx(folder, part, count, *, zipped):
    pixels, labels = np.random.default_rng(count).integers(256, size=(count, 28, 28)), np.arange(count) % 3
    for name, array in [("images-idx3", pixels), ("labels-idx1", labels)]:
        raw = (
            struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype("B").tobytes()
        )
        (folder / f"{part}-{name}-ubyte{'.gz' * zipped}").write_bytes(gzip.compress(raw) if zipped else raw)
    return pixels.tolist(), labels.tolist()


@pytest.fixture
def photos(tmp_path):
    root = tmp_path / "photos"
    for name, grey in [("dark cats", 40), ("pâle", 200)]:
        folder = root / name
        (folder / "more").mkdir(parents=True)
        Image.new("RGB", (90, 40), (grey,) * 3).save(folder / ("a.JPG" if grey < 99 else "a.jfif"))
        Image.new("L", (10, 17), grey).save(folder / "b.png")
        Image.new("RGBA", (64, 64), (grey, grey, grey, 255)).save(folder / "more" / "c.PNG")
        Image.fromarray(np.full((9, 9), grey * 257, np.uint16)).save(folder / "d.tif")
        for stray in ("Thumbs.db", "notes.txt", "._a.JPG"):
            (folder / stray).write_text("not an image")
    (root / "README.md").write_text("photos")
    (root / "empty").mkdir()
    return root


def test_the_digits_are_split_without_overlap():
    train, held = digits()
    assert len(train.labels) + len(held.labels) == 1797 and 350 <= len(held.labels) <= 370
    assert len(torch.cat([train.pixels, held.pixels]).unique(dim=0)) == 1797


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files(tmp_path, zipped):
    expected = [
        write_idx(tmp_path, part, count, zipped=zipped) for part, count in [("train", 9), ("t10k", 4)]
    ]
    assert [(x.pixels[:, 0].tolist(), x.labels.tolist()) for x in read_images(tmp_path)] == expected


def test_cifar_files(tmp_path):
    for name, label in [("data_batch_1", 3), ("data_batch_2", 4), ("test_batch", 9)]:
        (tmp_path / f"{name}.bin").write_bytes(bytes([label] + [10] * 1024 + [20] * 1024 + [30] * 1024))
    train, held = read_images(tmp_path)
    assert (train.labels.tolist(), held.labels.tolist()) == ([3, 4], [9])
    assert train.pixels[0, :, 5, 7].tolist() == [10, 20, 30]


def test_an_ordinary_folder_of_photos(photos):
    train, held = read_images(photos)
    assert (train.labels.tolist(), held.labels.tolist()) == ([0, 0, 0, 1, 1, 1], [0, 1])
    for part in (train, held):
        assert (part.pixels.int() - (40 + 160 * part.labels).view(-1, 1, 1, 1)).abs().max() <= 1


def test_the_recipe_learns_from_a_folder(photos, tmp_path, capsys):
    run("collapse", "vit", "--data", photos, "--steps", 8, "--lr", 0.002, "--out", tmp_path / "out")
    assert summary_in(tmp_path / "out")["runs"]["baseline"]["accuracy"] == 1
    printed = capsys.readouterr().out
    assert "6 images to train on, 2 held out, 2 classes" in printed
    skipped = ["README.md", *(f"{c}/{n}" for c in ("dark cats", "pâle") for n in ("Thumbs.db", "notes.txt"))]
    assert summary_in(tmp_path / "out")["skipped"] == skipped and all(name in printed for name in skipped)


def test_a_broken_file_is_named(photos, tmp_path):
    (photos / "pâle" / "broken.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        read_images(photos)
    write_idx(tmp_path, "train", 9, zipped=True)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(InputError, match="cut short"):
        read_images(tmp_path)


@pytest.mark.parametrize("name", ["absent", "README.md", "empty", "pâle"])
def test_what_holds_no_classes_is_refused(photos, name):
    with pytest.raises(InputError, match="one subfolder of images per class"):
        read_images(photos / name)
