"""Image directories and lists, splits, episodes and the feature cache."""

from tg_epistemic.data.directories import read_class_folders
from tg_epistemic.data.domains import read_domains
from tg_epistemic.data.duplicates import find_duplicate_groups
from tg_epistemic.data.encoding import Encoders
from tg_epistemic.data.episodes import EpisodeSampler
from tg_epistemic.data.feature_sets import FeatureSet
from tg_epistemic.data.features import extract_features
from tg_epistemic.data.few_shot_sets import read_few_shot
from tg_epistemic.data.graphs import LabelledGraph, read_graph
from tg_epistemic.data.images import ImageSet
from tg_epistemic.data.lists import read_list
from tg_epistemic.data.splits import sample_folds, sample_holdout_mask

__all__ = [
    "Encoders",
    "EpisodeSampler",
    "FeatureSet",
    "ImageSet",
    "LabelledGraph",
    "extract_features",
    "find_duplicate_groups",
    "read_class_folders",
    "read_domains",
    "read_few_shot",
    "read_graph",
    "read_list",
    "sample_folds",
    "sample_holdout_mask",
]
