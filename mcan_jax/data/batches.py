"""Samples and prefetches batches of examples. Each process reads only its own shard."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lesion_io.parallel import map_in_threads
from mcan_jax.data.dataset import Examples
from mcan_jax.runtime import processes


class EvaluationBatch(NamedTuple):
    ids: list[str]
    images: np.ndarray  # uint8 [batch, size, size, 3]
    masks: np.ndarray  # uint8 [batch, size, size], 0 or 1
    native_masks: list[bytes]


class TrainingBatch(NamedTuple):
    """The fields are NumPy arrays on the host, or JAX arrays on the devices."""

    pixels: Any  # uint8 [batch, size, size, 3]
    masks: Any  # uint8 [batch, size, size], from 0 for background to 255 for lesion
    levels: Any  # float32 [batch]: how tightly each mask is drawn


class EpochSampler:
    """Maps a step to its batch of example indices, as a pure function of `seed` and the step.

    Each epoch has its own order, and drops the remainder that does not fill its last batch.

    Args:
        source_sizes: The number of examples of each source. Their indices are consecutive.
        source_weights: How many times an epoch draws each example of each source. Empty means once. For a
            weight of 2.5, it draws every example twice, and a random half a third time.
        batch_size: For all processes together.
        seed: Seeds the order.
    """

    def __init__(
        self, source_sizes: Sequence[int], source_weights: Sequence[float] = (), *, batch_size: int, seed: int
    ) -> None:
        weights = source_weights or [1] * len(source_sizes)
        self._source_sizes, self._batch_size, self._seed = source_sizes, batch_size, seed
        self._draw_counts = [round(weight * size) for weight, size in zip(weights, source_sizes, strict=True)]
        self._get_epoch_order = functools.lru_cache(maxsize=1)(self._sample_epoch_order)
        self.draws_per_epoch = sum(self._draw_counts)
        self.steps_per_epoch = self.draws_per_epoch // batch_size

    def get_indices(self, step: int) -> list[int]:
        epoch, position = divmod(step, self.steps_per_epoch)
        return self._get_epoch_order(epoch)[position * self._batch_size :][: self._batch_size].tolist()

    def _sample_epoch_order(self, epoch: int) -> np.ndarray:
        rng, offset, indices = np.random.default_rng([self._seed, epoch]), 0, []
        for size, draw_count in zip(self._source_sizes, self._draw_counts, strict=True):
            repeat_count, remainder = divmod(draw_count, size or 1)
            indices.append(offset + np.tile(np.arange(size), repeat_count))
            if remainder:
                indices.append(offset + rng.choice(size, remainder, replace=False))
            offset += size
        return rng.permutation(np.concatenate(indices))


def iterate_training_batches(
    read_batch: Callable[[Sequence[int]], TrainingBatch], sampler: EpochSampler, *, steps: range
) -> Iterator[TrainingBatch]:
    """Yields this process's shard of the batch of each of `steps`."""
    shards = (processes.get_process_shard(sampler.get_indices(step)) for step in steps)
    return map_in_threads(read_batch, shards, thread_count=1)


def iterate_evaluation_batches(examples: Examples, *, batch_size: int) -> Iterator[EvaluationBatch]:
    """Yields this process's shard of `examples`, in order. The last batch may be smaller than `batch_size`."""

    def read_batch(indices: Sequence[int]) -> EvaluationBatch:
        return stack_examples([examples[index] for index in indices])

    shard = processes.get_process_shard(range(len(examples)))
    chunks = (shard[start : start + batch_size] for start in range(0, len(shard), batch_size))
    return map_in_threads(read_batch, chunks, thread_count=1)


def stack_examples(examples: Examples) -> EvaluationBatch:
    return EvaluationBatch(
        ids=[example["id"].decode() for example in examples],
        images=np.stack([example["image"] for example in examples]),
        masks=np.stack([example["mask"] for example in examples]),
        native_masks=[example["native_mask"] for example in examples],
    )
