"""One pass of a frozen network over a step's tiles: of all of them, or of sampled tiles and pixels."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from mir_jax.data.loader import Batch, TileReader, iterate_batches, stack_samples
from mir_jax.features.extraction import BatchedForward
from mir_jax.features.sampling import compute_sampling_probabilities, sample_pixels
from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.methods.base import FeatureBatch
from mir_jax.runtime import processes, sharding
from mir_jax.runtime.console import log, track_progress
from mir_jax.runtime.prefetch import prefetch_map
from mir_jax.training.step_plan import StepPlan

_PIXELS_PER_SAMPLE = 256
_MIN_SAMPLES_PER_TILE = 256
MIN_PASS_PIXELS = 40 * 256**2  # fewer are read several times, flipped and rotated, for more samples
_MAX_REPEATS = 8


def _run_pass(
    plan: StepPlan, forward: BatchedForward, batches: Iterable[Batch], batch_count: int, argument_key: str
) -> Iterator[tuple[Batch, Any]]:
    """Yield each batch with the result of `forward`, which also receives the batch's entry `argument_key`."""

    def apply(batch: Batch) -> tuple[Batch, Any]:
        return batch, forward(batch["image"], batch["labels"] != NO_DATA, batch[argument_key])

    with track_progress(plan.title, batch_count) as advance:
        for result in prefetch_map(apply, batches, sharding.get_concurrent_call_count()):
            yield result
            advance()


def map_tiles(plan: StepPlan, forward: BatchedForward, max_tile_count: int | None) -> Any:
    """Stack the results of `forward(images, valid, labels)` over a step's tiles. The processes share the work.

    Args:
        plan: The step.
        forward: Returns a tree of arrays with a row for each tile.
        max_tile_count: If given, evenly spaced tiles are read, and at most this many.
    """
    reader = TileReader(plan.tiles, plan.tile_indices, plan.label_table)
    spacing = math.ceil(len(plan.tile_indices) / (max_tile_count or len(plan.tile_indices)))
    tile_indices = plan.tile_indices[::spacing]
    padded_indices = np.resize(tile_indices, len(tile_indices) + -len(tile_indices) % jax.process_count())
    local_indices = processes.get_process_shard(padded_indices.tolist())
    groups = np.array_split(local_indices, math.ceil(len(local_indices) / forward.batch_size))
    batches = (stack_samples(map(reader.read, group)) for group in groups)
    results = [result for _, result in _run_pass(plan, forward, batches, len(groups), "labels")]
    gathered = processes.gather_arrays(jax.tree.map(lambda *parts: np.concatenate(parts), *results))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[: len(tile_indices)], gathered)


def count_labels(plan: StepPlan, tile_indices: np.ndarray | slice) -> np.ndarray:
    """Return the pixel count of each of the 256 labels, as channels of `plan`, in the tiles `tile_indices`."""
    counts = np.bincount(plan.label_channels, plan.tiles.label_counts[tile_indices].sum(0), minlength=256)
    counts[IGNORE] = plan.tiles.ignored_counts[tile_indices].sum()
    return counts


def sample_features(plan: StepPlan, forward: BatchedForward, label_weights: np.ndarray) -> Iterator[FeatureBatch]:
    """Yield the features of sampled pixels of sampled tiles.

    Args:
        plan: The step.
        forward: `forward(images, valid, coordinates)` returns (batch, sample, feature).
        label_weights: The expected total weight of the samples of each of the 256 labels.
    """
    label_counts = plan.tiles.label_counts
    tile_area = plan.settings.crop**2
    is_new_label = (plan.label_channels >= plan.step.num_old) & (plan.label_channels < NO_DATA)
    probabilities = np.zeros(len(label_counts), np.float32)
    probabilities[plan.tile_indices] = compute_sampling_probabilities(label_counts[plan.tile_indices] > 0, is_new_label)
    tile_rng = np.random.default_rng([plan.settings.seed, plan.number, 2])
    tile_indices = np.flatnonzero(tile_rng.random(len(probabilities)) < probabilities)
    repeat_count = min(_MAX_REPEATS, math.ceil(MIN_PASS_PIXELS / tile_area / len(tile_indices)))
    pixel_weights = label_weights / np.maximum(repeat_count * count_labels(plan, plan.tile_indices), 1)
    samples_per_tile = max(_MIN_SAMPLES_PER_TILE, tile_area // _PIXELS_PER_SAMPLE)
    view_count = repeat_count * len(tile_indices)
    batch_count = math.ceil(view_count / forward.batch_size)
    log(f"{plan}, in one pass over {len(tile_indices)}, on {forward.mesh}.")

    rng = np.random.default_rng([plan.settings.seed, plan.number])
    reader = TileReader(plan.tiles, tile_indices, plan.label_table, plan.metadata.input_spec.photographs)
    batches = iterate_batches(
        reader, batch_size=forward.batch_size, seed=int(rng.integers(2**31)), start=0, stop=batch_count
    )

    def add_pixel_samples(batch: Batch) -> Batch:
        draws = [sample_pixels(labels, pixel_weights, samples_per_tile, rng) for labels in batch["labels"]]
        coordinates, labels, weights = map(np.stack, zip(*draws, strict=True))
        weights = weights / probabilities[batch["tile_index"], None]
        return batch | {"coordinates": coordinates.astype(np.int32), "sample_labels": labels, "sample_weights": weights}

    results = _run_pass(plan, forward, map(add_pixel_samples, batches), batch_count, "coordinates")
    for batch_index, (batch, features) in enumerate(results):
        row_count = view_count - batch_index * forward.batch_size  # the last batch may run into another epoch
        arrays = (features, batch["sample_labels"], batch["sample_weights"])
        yield FeatureBatch(*(array[:row_count].reshape(-1, *array.shape[2:]) for array in arrays))
