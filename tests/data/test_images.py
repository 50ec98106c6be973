import os
import struct
import subprocess
import sys
import unicodedata
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import create_pooling_backbone, draw_pattern, write_classes, write_domains
from torch.testing import assert_close

from tg_epistemic.backbones import load_backbone
from tg_epistemic.data import extract_features, features, pixels, read_class_folders, read_domains
from tg_epistemic.data.images import read_image


def test_metadata_files_are_skipped_and_unusual_names_are_kept(tmp_path):
    root = write_classes(tmp_path / "data", ["big cat", unicodedata.normalize("NFD", "café")], per_class=1)
    write_classes(root, ["__MACOSX", ".ipynb_checkpoints", "big cat/.ipynb_checkpoints"], per_class=1)
    for clutter in (".DS_Store", "big cat/._0.png", "big cat/notes.txt"):
        (root / clutter).write_text("no image")
    (root / "big cat/0.png").rename(root / "big cat/0.PNG")
    images = read_class_folders(root)
    assert images.classes == ["big cat", "café"]
    assert images.labels.tolist() == [0, 1]
    (root / "empty").mkdir()
    with pytest.raises(ValueError, match="no images: 'empty'"):
        read_class_folders(root)


@pytest.mark.parametrize(
    ("mode", "stored", "suffix", "colour"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "tif", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (1, 2, 3, 255), "png", (1, 2, 3)),
    ],
)
def test_colour_modes(mode, stored, suffix, colour):
    Image.new(mode, (4, 4), stored).save(f"a.{suffix}")
    assert read_image(f"a.{suffix}").getpixel((0, 0)) == colour


@pytest.mark.parametrize(
    ("dtype", "white"), [("int32", 255), ("uint16", 255), ("uint16", 4095), ("float32", 1), ("float32", 255)]
)
def test_16_bit_images_are_scaled_by_their_used_range(dtype, white):
    Image.fromarray((np.array([[0, 0.2, 1]]) * white).astype(dtype)).save("a.tif")
    assert np.asarray(read_image("a.tif"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("value", [-1, 1.5, 1e6, np.nan])
def test_unknown_value_range_is_refused(value):
    Image.fromarray(np.array([[0, value]], np.float32)).save("a.tif")
    with pytest.raises(ValueError, match="no common scale"):
        read_image("a.tif")


def test_colour_with_12_of_16_bits_is_refused_and_not_black():
    def write(value):
        chunks = {
            b"IHDR": struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
            b"IDAT": zlib.compress(struct.pack(">BHHH", 0, value, value, value)),
            b"IEND": b"",
        }
        parts = (struct.pack(">I", len(v)) + k + v + struct.pack(">I", zlib.crc32(k + v)) for k, v in chunks.items())
        Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
        return "a.png"

    assert read_image(write(100 * 257)).getpixel((0, 0)) == (100, 100, 100)
    with pytest.raises(ValueError, match="12 of its 16 bits"):
        read_image(write(4095))


def test_exif_rotation_and_truncation(tmp_path):
    upright, exif = draw_pattern("cat", 0), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=exif)
    assert (np.asarray(read_image("turned.png")) == upright).all()
    Image.fromarray(upright).resize((200, 200)).save("cut.jpg")
    os.truncate("cut.jpg", os.path.getsize("cut.jpg") // 2)
    with pytest.raises(OSError, match=r"cut\.jpg.*truncated"):
        extract_features(create_pooling_backbone(), ["turned.png", "cut.jpg"])


@pytest.mark.parametrize("line", ["{path} {label}\n", '"{path}",{label}\r\n\r\n', "{path}\t{name}\n"])
def test_lists_and_directories_give_the_same_domains(line, tmp_path):
    root = write_domains(tmp_path / "data", ["big cat", "dog"], 2)
    expected = read_domains(root)
    for domain, images in expected.items():
        rows = [(os.path.relpath(p, root), y) for p, y in zip(images.paths, images.labels.tolist(), strict=True)]
        # The two lists number the classes differently.
        lines = [line.format(path=p, label=y ^ (domain == "day"), name=images.classes[y]) for p, y in rows]
        (root / f"{domain}.txt").write_bytes("".join(["\ufeffpath label\n", *lines]).encode())
    for found, images in zip(read_domains(root).values(), expected.values(), strict=True):
        assert (found.paths, found.classes, found.labels.tolist()) == (
            images.paths,
            images.classes,
            images.labels.tolist(),
        )


def test_cache_key_covers_files_size_weights_and_precision(tmp_path, monkeypatch):
    paths = read_class_folders(write_classes(tmp_path / "data", per_class=1)).paths
    read = []
    original = features.read_pixels
    monkeypatch.setattr(features, "read_pixels", lambda some, *rest: read.extend(some) or original(some, *rest))

    def newly_read(backbone, precision="float32"):
        read.clear()
        cached, count = extract_features(backbone, paths, precision), len(read)
        assert_close(cached, extract_features(backbone, paths, precision, cache=False))
        return count

    backbone = load_backbone("conv4", 16)
    assert [newly_read(backbone), newly_read(backbone), newly_read(backbone, "bfloat16")] == [4, 0, 4]
    before = os.stat(paths[0])
    Image.fromarray(draw_pattern("other", 0)).save(paths[0])
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert newly_read(backbone) == 1
    assert newly_read(load_backbone("conv4", 20)) == newly_read(load_backbone("conv4", 16, seed=1)) == 4
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        os.truncate(file, 20)
    assert newly_read(backbone) == 4


def test_runs_can_share_a_cache(tmp_path):
    paths, backbone = read_class_folders(write_classes(tmp_path / "data")).paths, create_pooling_backbone()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda first: extract_features(backbone, paths[first:], "float32"), range(8)))
    for first, rows in enumerate(found):
        assert_close(rows, extract_features(backbone, paths[first:], "float32", cache=False))


def test_two_processes_with_no_shared_disk_each_read_half_the_images():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    tests = Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)])}
    done = subprocess.run(
        [*launch, tests / "data/two_readers.py"], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.stdout.count("equal") == 2, done.stderr


def test_training_images_are_decoded_once(tmp_path):
    paths = read_class_folders(write_classes(tmp_path / "data", per_class=1)).paths
    store = pixels.DecodedImageDataset(paths, create_pooling_backbone().preprocessing)
    store.decode()
    os.remove(paths[0])
    assert (store[torch.tensor([0])][0].permute(1, 2, 0).numpy() == draw_pattern("ant", 0)).all()


def test_shifts_and_flips_do_not_interpolate():
    images = torch.randint(50, (8, 3, 16, 16), dtype=torch.uint8) * 5
    moved = pixels.augment_images(images)
    assert (moved % 5 == 0).all()
    assert not torch.equal(moved, images)
