"""Images of unseen classes: class directories, or Animals with Attributes 2."""

import re
from pathlib import Path

from tg_epistemic.data.class_splits import read_lines
from tg_epistemic.data.directories import read_class_folders
from tg_epistemic.data.images import ImageSet
from tg_epistemic.knowledge import wordnet
from tg_epistemic.utils.storage import PathLike

# The proposed split of Xian et al. 2018. The data set's own testclasses.txt has classes of ImageNet-1k.
AWA2_TEST_CLASSES = ("sheep", "dolphin", "bat", "seal", "blue+whale", "rat", "horse", "walrus", "giraffe", "bobcat")
_MAMMAL_WNID = "n01861778"


def is_awa2(root: PathLike) -> bool:
    """Returns whether `root` has AwA2's layout."""
    return Path(root, "JPEGImages").is_dir()


def read_unseen(root: PathLike, classes: PathLike | None = None) -> ImageSet:
    """Lists the images of the classes in the file `classes`; by default of all, or of AwA2's ten test classes."""
    only = None if classes is None else [re.sub(r"^\d+\s+", "", line) for line in read_lines(classes)]
    if is_awa2(root):
        return read_class_folders(Path(root, "JPEGImages"), only or AWA2_TEST_CLASSES)
    return read_class_folders(root, only)


def find_mammal_id(name: str) -> str:
    """Returns the WordNet id of an AwA2 class: the first sense of its name that is a mammal."""

    def is_mammal(wnid: str) -> bool:
        return wnid == _MAMMAL_WNID or any(map(is_mammal, wordnet.get_hypernyms(wnid)))

    return next(filter(is_mammal, wordnet.find_senses(name).values()), None) or wordnet.resolve_id(name)
