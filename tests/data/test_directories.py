import os
import shutil
from pathlib import Path

import pytest
from samples import create_pooling_backbone, write_classes, write_domains

from tg_epistemic.data import extract_features, read_class_folders, read_list
from tg_epistemic.data.directories import find_images, read_splits

PETS = ["cat", "dog"]


@pytest.fixture
def root():
    return write_classes(Path("data"), PETS, 2)


def test_splits_are_used_as_splits():
    write_classes(Path("data/Train"), PETS, 3)
    write_classes(Path("data/validation"), ["Dog"], 2)
    write_classes(Path("data"), ["test"], 1)  # Unlabelled, as in a competition.
    splits = read_splits("data")
    assert {name: (part.classes, part.labels.tolist()) for name, part in splits.items()} == {
        "train": (PETS, [0, 0, 0, 1, 1, 1]),
        "val": (PETS, [1, 1]),
    }
    with pytest.raises(ValueError, match=r"splits .* such as data.Train"):
        read_class_folders("data")
    write_classes(Path("data/validation"), ["fox"], 1)
    with pytest.raises(ValueError, match="lacks: 'fox'"):
        read_splits("data")


def test_train_is_accepted_as_a_class_name():
    assert read_splits(write_classes(Path("data"), ["car", "train"], 1))["train"].classes == ["car", "train"]


@pytest.mark.parametrize("inner", ["", "images"])
def test_domains_are_not_classes(inner):
    for domain in ("day", "dusk"):
        write_classes(Path("data", domain, inner), PETS, 1)
    with pytest.raises(ValueError, match=r"such as data.day"):
        read_splits("data")


def test_parent_of_the_data_directory_is_refused():
    write_classes(Path("data/archive"), PETS, 1)
    with pytest.raises(ValueError, match=r"such as data.archive"):
        read_splits("data")


def test_class_subdirectories_are_read():
    write_classes(Path("data/cat"), ["indoors", "outdoors"], 1)
    write_classes(Path("data/dog"), ["images"], 1)
    assert read_class_folders("data").labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("place", ["images/fox", "images"])
def test_images_directory_beside_classes_loses_no_image(place, root):
    write_classes(root, [place], 1)
    with pytest.raises(ValueError, match="both in 'images' and in 'cat', 'dog'"):
        read_class_folders(root)


@pytest.mark.parametrize("link", ["fox", "cat/more", "cat/9.png"])
def test_broken_link_is_an_error(link, root):
    os.symlink("/no/such/place", root / link)
    with pytest.raises(FileNotFoundError, match="links are broken"):
        read_class_folders(root)


def test_outputs_and_thumbnails_are_not_data(root):
    expected = list(find_images(root))
    for directory, mark in {"model": "model.json", "runs/first": "results.jsonl", "cat/@eaDir/0.png": "x"}.items():
        write_classes(root, [directory], 1)
        (root / directory / mark).write_text("{}")
    images = read_class_folders(root, allow_empty=True)
    assert images.classes == PETS
    assert images.paths == expected == list(find_images(root))


def test_images_outside_class_directories_are_refused(root):
    shutil.copy(root / "cat/0.png", root / "stray.png")
    with pytest.raises(ValueError, match=r"no class directory: 'stray\.png'"):
        read_class_folders(root)


def test_raw_file_is_an_error_unless_its_jpeg_is_beside_it(root):
    shutil.copy(root / "cat/0.png", root / "cat/0.NEF")
    assert len(read_class_folders(root)) == 4
    os.rename(root / "cat/0.NEF", root / "cat/7.NEF")
    with pytest.raises(OSError, match=r"7\.NEF.*Convert it"):
        extract_features(create_pooling_backbone(), read_class_folders(root).paths)


def test_only_an_empty_directory_is_a_class_without_images(root):
    (root / "cow").mkdir()
    images = read_class_folders(root, allow_empty=True)
    assert images.classes == ["cat", "cow", "dog"]
    assert images.labels.tolist() == [0, 0, 2, 2]
    (root / "cow/notes.txt").touch()
    with pytest.raises(ValueError, match="no images: 'cow'"):
        read_class_folders(root, allow_empty=True)


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\n{0},cat,train\n{1},dog,train\n",
        "Split\tClass name\tFile name\nval\tcat\t{0}\nval\tdog\t{1}\n",
        "picture;animal\n{0};cat\n{1};dog\n",
        "# 2 images, by hand\n{0} cat\n{1}\tdog\n",
    ],
)
def test_lists_with_other_columns(text):
    write_domains(Path("."), PETS, 1)
    Path("list.csv").write_text(text.format("day/cat/0.png", "day/dog/0.png"))
    images = read_list("list.csv")
    assert images.classes == PETS
    assert [Path(path).parent.name for path in images.paths] == PETS


@pytest.mark.parametrize("line", ["a.png,cat,train", "a.png cat train", "a.png 3 1", "a.png\tcat\ttrain"])
def test_further_columns_need_a_header(line):
    Path("list.txt").write_text(line)
    with pytest.raises(ValueError, match="header"):
        read_list("list.txt")
