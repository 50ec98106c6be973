import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import sample_clusters

from tg_epistemic.data import EpisodeSampler, find_duplicate_groups, sample_folds, sample_holdout_mask
from tg_epistemic.data.duplicates import count_duplicates
from tg_epistemic.utils.seeding import create_generator


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(("copies", "noise"), [(2, 0), (50, 0), (2, 0.05), (5, 0.05)])
@pytest.mark.parametrize("each", [2, 10, 60])
def test_copies_share_the_group_of_their_original(each, copies, noise, scale):
    x, y = sample_clusters(3, 64, each)
    repeated = x.repeat(copies, 1)
    groups = find_duplicate_groups(scale * (repeated + noise * torch.randn_like(repeated)), y.repeat(copies))
    assert groups.tolist() == list(range(len(x))) * copies
    assert count_duplicates(groups) == (copies - 1) * len(x)


def test_near_duplicates_are_found_in_a_large_class():
    x = torch.randn(1200, 300)
    assert find_duplicate_groups(torch.cat([x, x[:3] + 0.1 * torch.randn(3, 300)])).tolist() == [*range(1200), 0, 1, 2]


@pytest.mark.parametrize("channels", [1, 2, 4, 64])
def test_independent_samples_rarely_match(channels):
    groups = find_duplicate_groups(*sample_clusters(2, channels, 1000, noise=1e-2))
    assert count_duplicates(groups) < 0.05 * 2000
    assert groups.bincount().max() <= 4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16])
def test_equal_samples_match_across_labels_in_any_dtype(dtype):
    images = torch.randint(2, (3, 3, 8, 8)).to(dtype)[[0, 1, 0, 2]]
    assert find_duplicate_groups(images, torch.tensor([0, 0, 1, 1])).tolist() == [0, 1, 0, 3]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-4, 8)), max_size=30), st.integers(0, 9))
def test_splits_keep_groups_whole_and_every_class_trainable(samples, seed):
    y, groups = torch.tensor(samples, dtype=torch.long).view(-1, 2).T
    folds = sample_folds(y, 3, create_generator(seed), groups)
    for mask in [sample_holdout_mask(y, 0.9, create_generator(seed), groups), *(folds == fold for fold in range(3))]:
        assert set(groups[mask].tolist()).isdisjoint(groups[~mask].tolist())
        assert set(y[~mask].tolist()) == set(y.tolist())


def test_splits_are_stratified_over_the_groups_in_the_features():
    x, y = sample_clusters(3, 64, 10)
    x, y = x.repeat(2, 1), y.repeat(2)
    mask = sample_holdout_mask(y, 0.2, create_generator(0), x)
    assert mask[:30].equal(mask[30:])
    assert y[mask].bincount().tolist() == [4, 4, 4]
    folds = sample_folds(y, 5, create_generator(0), x)
    assert (5 * y + folds).bincount().tolist() == [4] * 15


def test_episodes_draw_one_sample_of_each_group():
    x, y = sample_clusters(3, 64, 4)
    sampler = EpisodeSampler(y.repeat(2), "abc", ways=3, shots=1, queries=3, groups=x.repeat(2, 1))
    episodes = sampler.sample(5, create_generator(0))
    assert torch.cat([episodes.support, episodes.query], 2).flatten(1).sort().values.tolist() == [list(range(12))] * 5


def test_splits_ignore_the_default_device():
    x, y = sample_clusters()

    def sample_indices():
        episodes = EpisodeSampler(y, "abcdef", 2, 1, 1, x).sample(2, create_generator(0))
        return sample_folds(y, 5, create_generator(0), x).tolist(), episodes.query.tolist()

    expected = sample_indices()
    with torch.device("meta"):
        assert sample_indices() == expected


def test_near_duplicates_are_found_in_small_classes_with_outliers():
    """The copies are at 0.3 times the usual distance, and two of each class's ten samples are far from the others."""
    y = torch.arange(4).repeat(10)
    x = torch.randn(40, 128)
    x[:8] *= 3
    groups = find_duplicate_groups(torch.cat([x, x + 0.42 * torch.randn_like(x)]), y.repeat(2))
    assert groups.tolist() == list(range(40)) * 2
