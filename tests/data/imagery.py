"""Generated multispectral scenes, and shortcuts for opening them as a model does."""

import functools

import numpy as np
import rasterio

from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.dataset import open_dataset
from mir_jax.data.images import RasterImage
from tests.files import UTM, write_raster

# Blue, green, red and near-infrared reflectance times 10,000.
WATER = (400, 500, 300, 200)
FOREST = (300, 600, 350, 3000)
SOIL = (1200, 1500, 1800, 2400)
CLOUD = (8000, 8000, 8000, 8500)


def generate_scene(covers=(WATER, FOREST, SOIL), seed=0, noise=50, side=60):
    """Return uint16 pixels with one horizontal stripe for each spectrum in `covers`."""
    means = np.array(covers).T[:, np.arange(side) * len(covers) // side, None]
    return np.random.default_rng(seed).normal(means, noise, (len(means), side, side)).clip(1).astype("u2")


def write_scene(path, pixels, scale=1, offset=0, names=None, **profile):
    write_raster(path, pixels, **UTM | profile)
    with rasterio.open(path, "r+") as raster:
        raster.scales = np.broadcast_to(scale, raster.count).tolist()
        raster.offsets = np.broadcast_to(offset, raster.count).tolist()
        if names:
            raster.descriptions = names
    return path


def create_dataset(directory, header="", **splits):
    """Open a dataset in which each split is a list of scenes, and each scene a path or a list of paths."""
    lines = [header, "[classes]", "a = 1"]
    for split, scenes in splits.items():
        for index, scene in enumerate(scenes):
            paths = scene if isinstance(scene, list) else [scene]
            with RasterImage(paths) as image:
                labels = write_raster(directory / f"{split}-{index}.png", np.ones(image.grid.shape, "u1"))
            lines += [f"[[{split}]]", f"images = {[str(path) for path in paths]}", f"labels = '{labels}'"]
    (directory / "dataset.toml").write_text("\n".join(lines))
    return open_dataset(directory / "dataset.toml")


def fit_input_spec(directory, *scenes):
    return resolve_input_spec(create_dataset(directory, train=scenes), None)


def open_scene(input_spec, scene, bands=None, input_check=True):
    opener = functools.partial(RasterImage, scene if isinstance(scene, list) else [scene])
    return input_spec.open(opener, bands, input_check=input_check)


def read_whole(image):
    return image.read(image.grid.get_row_window(0, image.grid.height))
