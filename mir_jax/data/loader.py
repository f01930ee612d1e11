"""Batches of augmented tiles, from Grain. Batch n is a function of the seed and n alone."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grain
import jax
import numpy as np
from rasterio.windows import Window

from mir_jax.data.augmentation import get_transforms
from mir_jax.data.tiles import Tile, Tiles
from mir_jax.legend import NO_DATA
from mir_jax.models.resize import create_resize_matrix
from mir_jax.scenario import select_support_candidates

# The range of the random scale of photographs.
MIN_ZOOM = 0.75
MAX_ZOOM = 1.5

Batch = dict[str, Any]  # stacked `image`, `labels` and `tile_index`; `supports` is a batch with a second axis


@dataclass(frozen=True)
class TileReader:
    """Reads one step's tiles, with their labels as the model's channels."""

    tiles: Tiles
    tile_indices: np.ndarray
    label_table: np.ndarray  # from the dataset's labels to the model's channels
    photographs: bool = False
    random_crop: bool = False  # a sample is a window near its tile; of a photograph, at a random scale too
    storage_dtype: np.dtype | None = None

    @functools.cached_property
    def _tile_mask(self) -> np.ndarray:
        return np.isin(np.arange(len(self.tiles.tile_origins)), self.tile_indices)

    @functools.cached_property
    def support_candidates(self) -> list[np.ndarray]:
        """For each of the model's classes that is labelled, the indices of the tiles that can be its supports."""
        label_counts = self.tiles.label_counts[self.tile_indices]
        channels = self.label_table[: label_counts.shape[1]]
        return [
            self.tile_indices[
                select_support_candidates(label_counts[:, channels == channel].sum(1), self.tiles.side, 1)
            ]
            for channel in np.unique(channels[channels > 0])
        ]

    def read(self, index: int, transform_index: int = 0, crop_params: np.ndarray | None = None) -> Batch:
        """Return one sample.

        Args:
            index: The tile's index.
            transform_index: Selects the flip and rotation.
            crop_params: The vertical shift, horizontal shift and scale of a random crop, each from 0 to 1.
        """
        if self.random_crop and crop_params is not None:
            tile = self._read_random_crop(index, crop_params)
        else:
            tile = self.tiles.source[int(index)]
        transforms = get_transforms(self.photographs)
        transform = transforms[transform_index % len(transforms)]
        return {
            "image": transform(tile["image"].astype(self.storage_dtype or tile["image"].dtype, copy=False)),
            "labels": transform(self.label_table.take(tile["labels"])),
            "tile_index": np.int32(index),
        }

    def _read_random_crop(self, index: int, crop_params: np.ndarray) -> Tile:
        crop = self.tiles.side
        scene_index, *origin = self.tiles.tile_origins[index]
        side = round(crop / (MIN_ZOOM * (MAX_ZOOM / MIN_ZOOM) ** crop_params[2])) if self.photographs else crop
        max_origin = np.maximum(self.tiles.scene_shapes[scene_index] - side, 0)
        top, left = np.clip(origin + crop * crop_params[:2] - side / 2, 0, max_origin).astype(int)
        tile = self.tiles.read_window(scene_index, Window(left, top, side, side), self._tile_mask)
        if side == crop:
            return tile
        weights = create_resize_matrix(side, crop, "smooth")
        nearest = ((np.arange(crop) + 0.5) * side / crop).astype(int)
        # Nodata is stored as zeros, which must not darken its neighbours.
        valid_fraction = weights @ (tile["labels"] != NO_DATA) @ weights.T
        image = weights @ tile["image"] @ weights.T / np.maximum(valid_fraction, 1e-6)
        return Tile(
            image=image.round() if self.storage_dtype == np.uint8 else image,
            labels=tile["labels"][nearest[:, None], nearest],
        )


def stack_samples(samples: Iterable[Batch]) -> Batch:
    """Stack each array of `samples` on a new first axis."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *samples)


def _draw_supports(
    reader: TileReader, query_indices: np.ndarray, support_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return tile indices (query, slot), cycling through the classes, from other scenes than the queries' if any."""
    scene_indices = reader.tiles.tile_origins[:, 0]
    pools = []
    for candidates in reader.support_candidates:
        from_other_scenes = candidates[~np.isin(scene_indices[candidates], scene_indices[query_indices])]
        pools.append(from_other_scenes if len(from_other_scenes) else candidates)
    query_count = len(query_indices)
    slot_count = query_count * math.ceil(support_count * len(pools) / query_count)
    return np.reshape([rng.choice(pools[slot % len(pools)]) for slot in range(slot_count)], (query_count, -1))


def iterate_batches(
    reader: TileReader,
    *,
    batch_size: int,
    seed: int,
    start: int,
    stop: int,
    support_count: int = 0,
    rows: slice = slice(None),
) -> Iterator[Batch]:
    """Yield batches of randomly transformed tiles, reshuffled in every epoch.

    Args:
        reader: The tiles.
        batch_size: Over all processes.
        seed: Decides the order and the transforms.
        start: The index of the first batch. No earlier sample is read.
        stop: The index after the last batch.
        support_count: How many further tiles of each class a batch has as its `supports`.
        rows: The part of each batch that this process reads.
    """

    def draw_sample(index: int, rng: np.random.Generator) -> tuple[int, int, np.ndarray]:
        return index, int(rng.integers(2, size=3) @ [4, 2, 1]), rng.random(3)

    def load_batch(draws: tuple[np.ndarray, ...], rng: np.random.Generator) -> Batch:
        batch = stack_samples(reader.read(*draw) for draw in list(zip(*draws, strict=True))[rows])
        if support_count:
            indices = _draw_supports(reader, draws[0], support_count, rng)
            support_draws = np.stack([indices, rng.integers(8, size=indices.shape)], axis=-1)[rows]
            batch["supports"] = stack_samples(
                stack_samples(reader.read(*draw) for draw in row) for row in support_draws
            )
        return batch

    samples = grain.MapDataset.source(reader.tile_indices.tolist()).seed(seed).shuffle().repeat()
    batches = samples.random_map(draw_sample)[: stop * batch_size].batch(batch_size).random_map(load_batch)[start:]
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)))
