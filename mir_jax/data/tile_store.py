"""Tiles on disk, as a TFDS dataset of ArrayRecord files, and their per-user cache, which is keyed by content."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import shutil
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource

from mir_jax.data.inputs import InputSpec
from mir_jax.data.scenes import Dataset
from mir_jax.data.tiles import Tile, TileExtractor, Tiles
from mir_jax.runtime import caches
from mir_jax.runtime.atomic_write import write_atomically
from mir_jax.runtime.console import track_progress

_CACHE_VERSION = 4  # raise it when the same files would give other tiles or another index
_SHARD_BYTES = 2**27  # TFDS holds a whole shard in memory while writing it
_MAX_OPEN_SHARDS = 32  # of one split; macOS allows a process 256 file descriptors

ShardFactory = Callable[[], Iterator[tuple[int, Tile]]]


class _ShardedSource(Sequence[Tile]):
    """The tiles of a TFDS split. TFDS's own data source keeps every shard open once it has read from it."""

    def __init__(self, info: Any, split: str) -> None:
        self._features = info.features
        shards = info.splits[split].file_instructions
        self._offsets = [0, *itertools.accumulate(shard.examples_in_shard for shard in shards)]
        # An evicted shard is closed when the last thread that reads it drops its reference.
        self._open_shard = functools.lru_cache(_MAX_OPEN_SHARDS)(lambda index: ArrayRecordDataSource([shards[index]]))

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: Any) -> Any:
        shard_index = bisect.bisect_right(self._offsets, index) - 1
        record = self._open_shard(shard_index)[index - self._offsets[shard_index]]
        return self._features.deserialize_example_np(record)


class _LocalDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Do nothing. TFDS would query Google's storage for every new dataset."""


class _TileBuilder(tfds.core.dataset_builder.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A shard-based builder, because the generator-based one imports TensorFlow once a split passes 1 GB."""

    name = "mir_tiles"
    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self, shards: Mapping[str, list[ShardFactory]], image_shape: tuple[int, ...], dtype: np.dtype, directory: Path
    ) -> None:
        self._shards = shards
        self._image_shape = image_shape
        self._dtype = dtype
        super().__init__(data_dir=str(directory), file_format="array_record")

    def _info(self) -> Any:
        create_tensor = functools.partial(tfds.features.Tensor, encoding="bytes")  # ArrayRecord compresses already
        features = {
            "image": create_tensor(shape=self._image_shape, dtype=self._dtype),
            "labels": create_tensor(shape=self._image_shape[1:], dtype=np.uint8),
        }
        return _LocalDatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _shard_iterators_per_split(self, dl_manager: Any) -> Mapping[str, list[ShardFactory]]:
        return self._shards


def _split_into_shards(extractor: TileExtractor, advance: Callable[[], None]) -> list[ShardFactory]:
    def iterate_shard(windows: Sequence) -> Iterator[tuple[int, Tile]]:
        return enumerate(extractor.iterate_tiles(windows, advance))

    tile_bytes = extractor.crop**2 * (extractor.band_count * extractor.dtype.itemsize + 1)
    shard_windows = itertools.batched(extractor.windows, max(1, _SHARD_BYTES // tile_bytes), strict=False)
    return [functools.partial(iterate_shard, windows) for windows in shard_windows]


def write_tiles(directory: Path, extractors: Mapping[str, TileExtractor]) -> None:
    """Write a TFDS dataset, with an index for each split.

    Args:
        directory: Must not exist. Its parent must, and is used for intermediate files.
        extractors: One for each split, with the same bands and crop.
    """
    dtype = np.result_type(*(extractor.dtype for extractor in extractors.values()))
    for extractor in extractors.values():
        extractor.dtype = dtype
    image_shape = (extractor.band_count, extractor.crop, extractor.crop)
    with track_progress("Cutting tiles", sum(len(extractor.windows) for extractor in extractors.values())) as advance:
        shards = {split: _split_into_shards(extractor, advance) for split, extractor in extractors.items()}
        builder = _TileBuilder(shards, image_shape, dtype, directory.with_name(f"{directory.name}.tfds"))
        with contextlib.redirect_stdout(None):  # TFDS prints its own progress there
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    shutil.move(builder.data_dir, directory)
    for split, extractor in extractors.items():
        np.savez(directory / f"{split}.npz", allow_pickle=False, **extractor.create_index())


def read_tiles(directory: Path, split: str) -> Tiles:
    """Open the tiles of `split` in a `directory` that `write_tiles` wrote."""
    info = tfds.builder_from_directory(directory).info
    image_feature = info.features["image"]
    with np.load(directory / f"{split}.npz") as index:
        return Tiles(
            _ShardedSource(info, split), dict(index), image_feature.shape[-1], np.dtype(image_feature.np_dtype)
        )


def get_cache_entry(dataset: Dataset, input_spec: InputSpec, crop: int, stride: int) -> Path:
    """Return the directory that caches the training tiles. The parameters are those of `TileExtractor`."""
    file_digests: dict[Path, str] = {}
    fingerprints = [scene.compute_fingerprint(file_digests) for scene in dataset.get_split("train")]
    key = (_CACHE_VERSION, fingerprints, dataset.scheme, dataset.bands, input_spec.get_cache_key(), crop, stride)
    return caches.get_cache_directory("tiles") / hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def load_training_tiles(dataset: Dataset, input_spec: InputSpec, crop: int, stride: int) -> Tiles:
    """Open the cached training tiles, cutting them first if necessary. The parameters are those of `TileExtractor`."""
    directory = get_cache_entry(dataset, input_spec, crop, stride)
    entry_lock = caches.lock_cache_entry(directory)
    with filelock.FileLock(f"{directory}.lock"):
        if not directory.exists():
            extractor = TileExtractor(dataset, "train", input_spec, crop, stride)
            with write_atomically(directory) as staging_directory:
                write_tiles(staging_directory, {"train": extractor})
    directory.touch()
    tiles = read_tiles(directory, "train")
    weakref.finalize(tiles, entry_lock.close)
    return tiles
