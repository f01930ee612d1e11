"""Generate the files that `benchmarks.commands` times: `python -m benchmarks.command_inputs TASK DIRECTORY`.

This runs in a child process, because a process inherits its parent's peak memory.
"""

import sys
import time
from pathlib import Path

import numpy as np
import rasterio

import mir_jax
from benchmarks.cases import MEAN, STD
from benchmarks.commands import LARGE_SIDES, SCENE_SIDES
from mir_jax.config import Settings
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.loader import TileReader, iterate_batches
from mir_jax.data.synthetic import write_dataset
from mir_jax.data.tile_store import load_training_tiles
from mir_jax.legend import Legend
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.network import initialize_missing_params
from mir_jax.store.model import ModelMetadata, ModelState, write_model

SOURCE_SIDE = 1024


def write_repeated_raster(source_file: Path, output_file: Path, side: int, **profile: object) -> None:
    """Repeat `source_file` to fill a square of `side` pixels. `profile` overrides its creation options."""
    with rasterio.open(source_file) as source:
        strip = np.tile(source.read(), side // SOURCE_SIDE + 1)[..., :side]
        palette = source.colormap(1) if source.count == 1 else None
        profile = {**source.profile, "width": side, "height": side, **profile}
    with rasterio.open(output_file, "w", **profile) as output:
        if palette:
            output.write_colormap(1, palette)
        for top in range(0, side, SOURCE_SIDE):
            output.write(strip[:, : side - top], window=((top, min(side, top + SOURCE_SIDE)), (0, side)))


def write_inputs(directory: Path) -> None:
    """Write the dataset `data`, a scene for each of `SCENE_SIDES`, and `model`, an untrained two-step Swin-S."""
    dataset = mir_jax.open_dataset(write_dataset(directory / "data", SOURCE_SIDE, train=8, val=1))
    for side in SCENE_SIDES:
        write_repeated_raster(directory / "data/val/0_image.tif", directory / f"{side}.tif", side)
    scheme = dataset.scheme
    metadata = ModelMetadata(
        legend=Legend.create_empty(scheme).add_classes(["field"], scheme).add_classes(["forest"], scheme),
        input_spec=resolve_input_spec(dataset, None).with_normalization(MEAN, STD),
        settings=Settings().get_inherited_options(),
        initial_crop=512,
    )
    params = initialize_missing_params(metadata.create_network(ComputeConfig()), {}, 0)
    write_model(directory / "model", ModelState(metadata, params))


def write_large_datasets(directory: Path) -> None:
    """Write `data/SIDE.toml` for each of `LARGE_SIDES`. Its one training scene repeats a scene of `data`."""
    data_directory = directory / "data"
    text = (data_directory / "dataset.toml").read_text()
    profile = {"tiled": True, "blockxsize": 256, "blockysize": 256, "compress": "zstd"}
    for side in LARGE_SIDES:
        (data_directory / str(side)).mkdir()
        (data_directory / f"{side}.toml").write_text(text.replace('"train/', f'"{side}/'))
        for file in data_directory.glob("train/0_*.tif"):
            write_repeated_raster(file, data_directory / str(side) / file.name, side, **profile)


def print_loader_rate(directory: Path) -> None:
    """Print how many tiles of 512 px the loader yields for each second of CPU time."""
    dataset = mir_jax.open_dataset(directory / "data")
    tiles = load_training_tiles(dataset, resolve_input_spec(dataset, None), 512, 512)
    reader = TileReader(tiles, np.arange(32), np.arange(256, dtype=np.uint8))
    reader.read(0)
    start = time.process_time()
    tile_count = sum(len(batch["image"]) for batch in iterate_batches(reader, batch_size=4, seed=0, start=0, stop=200))
    print(round(tile_count / (time.process_time() - start)))


TASKS = {"inputs": write_inputs, "large": write_large_datasets, "loader": print_loader_rate}

if __name__ == "__main__":
    TASKS[sys.argv[1]](Path(sys.argv[2]))
