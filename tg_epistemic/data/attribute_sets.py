"""The standard zero-shot files of Xian et al. (2018), in which AwA2, CUB, SUN and aPY are distributed."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tg_epistemic.data.feature_sets import FeatureSet
from tg_epistemic.knowledge import KnowledgeGraph
from tg_epistemic.utils.messages import format_items
from tg_epistemic.utils.storage import PathLike

FEATURES_FILE, SPLITS_FILE = "res101.mat", "att_splits.mat"
_SPLIT_KEYS = ("trainval_loc", "test_seen_loc", "test_unseen_loc")


class AttributeSplits(NamedTuple):
    """Each set lists only its own classes, and has all classes' attributes as its knowledge."""

    trainval: FeatureSet
    test_seen: FeatureSet
    test_unseen: FeatureSet


def has_attribute_splits(root: PathLike) -> bool:
    """Returns whether `root` has either of the two files."""
    return any(Path(root, name).is_file() for name in (FEATURES_FILE, SPLITS_FILE))


def read_attribute_splits(root: PathLike) -> AttributeSplits:
    """Reads `res101.mat` and `att_splits.mat`, whose labels and image lists count from 1."""
    features = _read_matlab(Path(root, FEATURES_FILE), ("features", "labels"))
    splits = _read_matlab(Path(root, SPLITS_FILE), ("att", "allclasses_names", *_SPLIT_KEYS))
    classes = [str(np.ravel(name)[0]).strip() for name in splits["allclasses_names"].ravel()]
    knowledge = KnowledgeGraph.from_embeddings(torch.from_numpy(splits["att"].T.astype(np.float32)), classes)
    labels = features["labels"].astype(np.int64).ravel() - 1
    all_samples = FeatureSet(features["features"].T, torch.from_numpy(labels), classes, knowledge=knowledge)
    rows = [torch.from_numpy(splits[name].astype(np.int64).ravel() - 1) for name in _SPLIT_KEYS]
    if (all_rows := torch.cat(rows)).min() < 0 or all_rows.max() >= len(all_samples):
        raise ValueError(f"{SPLITS_FILE} lists images that {FEATURES_FILE} in {root} lacks. Are they of one data set?")
    trainval, test_seen, test_unseen = map(all_samples.subset, rows)
    seen, unseen = trainval.get_present_classes(), test_unseen.get_present_classes()
    if shared := sorted(set(seen) & set(unseen)) or sorted(set(test_seen.get_present_classes()) - set(seen)):
        raise ValueError(
            f"The files in {root} do not belong together: {format_items(shared)} are both seen and unseen."
        )
    return AttributeSplits(trainval.with_classes(seen), test_seen.with_classes(seen), test_unseen.with_classes(unseen))


def _read_matlab(path: Path, names: tuple[str, ...]) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}. It needs both {FEATURES_FILE} and {SPLITS_FILE}.")
    try:
        content = loadmat(path, variable_names=names)
    except (MatReadError, NotImplementedError, OSError, ValueError, IndexError) as error:
        raise ValueError(f"Could not read {path} as a MATLAB file of version 7 or older: {error}") from error
    if missing := [name for name in names if name not in content]:
        raise ValueError(f"{path} lacks the arrays {format_items(missing)}.")
    return content
