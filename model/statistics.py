"""Weighted AUC, and bootstrap intervals and permutation tests whose sampling unit is a group, such as a patient."""

from collections.abc import Iterator, Sequence

import numpy as np

from dermprep.model.data.samples import Sample
from dermprep.model.data.stores import StoreCollection

RESAMPLE_COUNT = 2000
PERMUTATION_COUNT = 9999
INTERVAL_PERCENTILES = (2.5, 97.5)
_MAX_BATCH_ELEMENT_COUNT = 4_000_000  # bounds the memory of one batch of resamples


def get_group_ids(samples: Sequence[Sample]) -> np.ndarray:
    """Return an integer group id for each of `samples`. Images of one patient or lesion, and duplicates, share one."""
    stores = StoreCollection(list(dict.fromkeys(sample.store for sample in samples)))
    group_ids = {
        sample: group_id for group_id, group in enumerate(stores.partition_into_groups(samples)) for sample in group
    }
    return np.array([group_ids[sample] for sample in samples])


def generate_bootstrap_weights(group_ids: np.ndarray, resample_count: int = RESAMPLE_COUNT) -> Iterator[np.ndarray]:
    """Resample groups with replacement, and yield batches of (resamples, images) counts of each image's draws.

    References
    ----------
    Field and Welsh (2007), "Bootstrapping clustered data", J. R. Stat. Soc. B 69(3).
    """
    unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
    group_count = len(unique_ids)
    rng = np.random.default_rng(0)
    for batch_size in _compute_batch_sizes(resample_count, len(group_ids)):
        resamples = rng.integers(group_count, size=(batch_size, group_count))
        yield np.array([np.bincount(row, minlength=group_count) for row in resamples], float)[:, group_indices]


def compute_mean_intervals(values: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return the (columns, 2) bounds of the 95% percentile bootstrap intervals of the column means of `values`.

    `values` has shape (images, columns). The bounds are NaN if there are fewer than two groups.
    """
    if len(np.unique(group_ids)) < 2:
        return np.full((values.shape[1], 2), np.nan)
    means = [weights @ values / weights.sum(axis=1, keepdims=True) for weights in generate_bootstrap_weights(group_ids)]
    return np.percentile(np.concatenate(means), INTERVAL_PERCENTILES, axis=0).T


def run_permutation_test(differences: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the two-sided p-value of the mean of paired `differences`, by flipping the sign of each group's sum.

    References
    ----------
    Phipson and Smyth (2010), "Permutation p-values should never be zero", Stat. Appl. Genet. Mol. Biol. 9(1).
    """
    # SciPy's `permutation_test` takes 0.55 s to import. It then takes 0.7 s for 600 groups, where this takes 0.06 s,
    # and `compare` runs eight tests.
    group_sums = np.bincount(np.unique(group_ids, return_inverse=True)[1], differences)
    rng = np.random.default_rng(0)
    extreme_count = 0
    for batch_size in _compute_batch_sizes(PERMUTATION_COUNT, len(group_sums)):
        totals = rng.choice([-1.0, 1.0], (batch_size, len(group_sums))) @ group_sums
        extreme_count += int((np.abs(totals) >= abs(group_sums.sum()) - 1e-12).sum())
    return (extreme_count + 1) / (PERMUTATION_COUNT + 1)


def compute_auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the area under the ROC curve, for each row of the (..., images) sample `weights`. A tie counts half."""
    # For the 1000 resamples of an interval this takes 8 ms, and scikit-learn's `roc_auc_score` 2.7 s.
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    weights = np.ones(len(scores)) if weights is None else weights
    positives, negatives = (
        np.add.reduceat((weights * mask)[..., order], starts, axis=-1) for mask in (is_positive, ~is_positive)
    )
    concordant_pairs = (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1)
    return concordant_pairs / (positives.sum(axis=-1) * negatives.sum(axis=-1))


def _compute_batch_sizes(row_count: int, column_count: int) -> list[int]:
    batch_size = max(_MAX_BATCH_ELEMENT_COUNT // column_count, 1)
    return [min(batch_size, row_count - start) for start in range(0, row_count, batch_size)]
