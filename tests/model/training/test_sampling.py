from itertools import product

import pytest
import torch

from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.sampling import BatchSampler, EvenBatchSampler

SHAPES = list(product(range(1, 14), range(1, 5), range(1, 5)))  # sample count, batch size and process count


def create_shards(sample_count, batch_size, process_count, sampler_type=BatchSampler, **options):
    options |= {"sample_count": sample_count, "batch_size": batch_size, "shuffle": True}
    samplers = (sampler_type(group=ProcessGroup(rank, process_count), **options) for rank in range(process_count))
    return [[batch.tolist() for batch in sampler.create_batches()] for sampler in samplers]


def list_indices(shards):
    return sorted(index for shard in shards for batch in shard for index in batch)


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_equal_batch_counts(drop_last):
    for shape in SHAPES:
        assert len(set(map(len, create_shards(*shape, drop_last=drop_last)))) == 1, shape


def test_ranks_get_every_sample_in_nonempty_batches():
    for shape in SHAPES:
        shards = create_shards(*shape)
        assert set(list_indices(shards)) == set(range(shape[0])), shape
        assert all(0 < len(batch) <= shape[1] for shard in shards for batch in shard), shape


def test_no_sample_is_repeated_if_batches_can_be_split():
    for sample_count, batch_size, process_count in SHAPES:
        if batch_size > 1 and sample_count >= process_count:
            assert list_indices(create_shards(sample_count, batch_size, process_count)) == list(range(sample_count))


def test_drop_last_leaves_only_full_batches():
    assert [list(map(len, shard)) for shard in create_shards(11, 2, 2, drop_last=True)] == [[2, 2]] * 2


def test_even_batches_have_two_samples_for_each_rank():
    for shape in SHAPES:
        assert all(len(batch) >= 2 for shard in create_shards(*shape, EvenBatchSampler) for batch in shard), shape


def test_weights_set_sampling_probabilities():
    weights = torch.tensor([9.0] * 100 + [1.0] * 900)
    indices = list_indices(create_shards(1000, 50, 1, weights=weights))
    assert sum(index < 100 for index in indices) == pytest.approx(500, abs=50)
