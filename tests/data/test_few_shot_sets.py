import json
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import draw_pattern, write_classes

from tg_epistemic.data import EpisodeSampler, read_few_shot
from tg_epistemic.data.episodes import sample_without_replacement
from tg_epistemic.data.images import read_image
from tg_epistemic.data.splits import sample_holdout_mask

CLASSES = {"train": ["n01443537", "n01484850"], "val": ["n01531178"], "test": ["n01530575"]}
LEMMAS = {
    "n01443537": "goldfish, Carassius auratus",
    "n01484850": "great white shark, white shark, man-eater, man-eating shark, Carcharodon carcharias",
    "n01531178": "goldfinch, Carduelis carduelis",
    "n01530575": "brambling, Fringilla montifringilla",
}


def write_layout(layout, root):
    root.mkdir()
    for split, names in CLASSES.items():
        images, labels = np.stack([draw_pattern(name, 0) for name in names]), list(range(len(names)))
        if layout == "directories":
            write_classes(root / split.replace("val", "Validation"), names, 1)
        elif layout == "csv":
            (root / "images").mkdir(exist_ok=True)
            for name, image in zip(names, images, strict=True):
                Image.fromarray(image).save(root / f"images/{name}.png")
            (root / f"{split}.csv").write_text("filename,label\n" + "".join(f"{n}.png,{n}\n" for n in names))
        elif layout == "pickle":
            content = {"data": images, "labels": labels, "catname2label": dict(zip(names, labels, strict=True))}
            part = split.replace("train", "train_phase_train")
            (root / f"miniImageNet_category_split_{part}.pickle").write_bytes(pickle.dumps(content, 2))
        elif layout == "npz":
            np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
            content = {"label_specific": np.array(labels), "label_specific_str": [LEMMAS[name] for name in names]}
            (root / f"{split}_labels.pkl").write_bytes(pickle.dumps(content))
        else:
            write_classes(root, names, 1)
    rows = "".join(f"{name};{split.upper()}\r\n" for split, names in CLASSES.items() for name in names)
    if layout.startswith("split"):
        (root / layout).write_text(
            json.dumps(CLASSES) if layout.endswith("json") else f"Class;Split\r\n{rows}", "utf-8-sig"
        )
    return root


@pytest.mark.parametrize("layout", ["directories", "csv", "pickle", "npz", "split.csv", "split.json"])
def test_every_layout_gives_the_same_images_and_ids(layout, tmp_path):
    splits = read_few_shot(write_layout(layout, tmp_path / "data"))
    assert {name: split.classes for name, split in splits.items()} == CLASSES
    for images, labels, classes in splits.values():
        for image, label in zip(images, labels, strict=True):
            assert (np.asarray(read_image(image)) == draw_pattern(classes[label], 0)).all()


def test_every_class_of_tiered_imagenet_gets_its_id(data, tmp_path):
    expected = {}
    for split in CLASSES:
        rows = [line.split("\t") for line in (data / f"lists/tiered-imagenet-{split}.tsv").read_text().splitlines()]
        np.savez(tmp_path / f"{split}_images.npz", images=np.zeros((len(rows), 2, 2, 3), np.uint8))
        labels = {"label_specific": np.arange(len(rows)), "label_specific_str": [row[1] for row in rows]}
        (tmp_path / f"{split}_labels.pkl").write_bytes(pickle.dumps(labels))
        expected[split] = sorted(row[0] for row in rows)
    assert {name: split.classes for name, split in read_few_shot(tmp_path).items()} == expected


def test_pickle_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    root = write_layout("pickle", tmp_path / "data")
    (root / "miniImageNet_category_split_val.pickle").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(ValueError, match="only arrays"):
        read_few_shot(root)
    assert not (tmp_path / "ran").exists()


def test_cifar_fs(tmp_path, monkeypatch):
    class Part:
        def __init__(self, root, train):
            self.classes, self.targets = ["apple", "baby", "otter"], [0, 1, 2, 0]
            self.data = np.stack([draw_pattern(self.classes[label], int(train)) for label in self.targets])

    monkeypatch.setattr("torchvision.datasets.CIFAR100", Part)
    (tmp_path / "cifar-100-python").mkdir()
    found = {name: (split.classes, len(split.images)) for name, split in read_few_shot(tmp_path).items()}
    assert found == {"train": (["apple"], 4), "val": (["otter"], 2), "test": (["baby"], 2)}


def test_class_in_two_splits_is_refused(tmp_path):
    write_classes(write_layout("directories", tmp_path / "data") / "test", CLASSES["val"], 1)
    with pytest.raises(ValueError, match="more than one split: 'n01531178'"):
        read_few_shot("data")


def test_mini_imagenet(data):
    sizes = [(len(split.classes), len(split.images)) for split in read_few_shot(data / "mini-imagenet").values()]
    assert sizes == [(64, 12_800), (16, 960), (20, 3000)]


@given(st.integers(2, 5), st.integers(0, 3), st.integers(0, 99))
def test_episodes_hold_different_images_of_their_classes(ways, shots, seed):
    labels = torch.cat([torch.arange(6).repeat(5), torch.randint(6, (20,))])
    drawn, no_shots = (
        EpisodeSampler(labels, list("abcdef"), ways, k, 2).sample(9, torch.Generator().manual_seed(seed))
        for k in (shots, 0)
    )
    images = torch.cat([drawn.support, drawn.query], 2)
    assert (labels[images] == drawn.classes[..., None]).all()
    assert torch.equal(drawn.query, no_shots.query)
    assert all(len(episode.unique()) == ways * (shots + 2) for episode in images)


def test_draws_are_uniform():
    _, counts = sample_without_replacement(torch.full((24_000,), 4), 3, None).unique(dim=0, return_counts=True)
    assert len(counts) == 24
    assert (counts - 1000).abs().max() < 130


def test_class_is_never_held_out_whole():
    labels = torch.tensor([0, 1, 1] + [2] * 10)
    assert labels[sample_holdout_mask(labels, 0.2, torch.Generator())].tolist() == [1, 2, 2]
