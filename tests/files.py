"""Write and read small files for tests."""

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio.transform import from_origin

from mir_jax.data.dataset import open_dataset
from mir_jax.store.model import find_step_directory, read_metadata

UTM = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_000_000, 2, 2)}
NANO = {"backbone": "swin-nano", "crop": 64, "batch_size": 4, "precision": "float32"}
TINY = {"backbone": "resnet-nano", "crop": 64, "precision": "float32"}  # compiles in a third of the time


def write_raster(path, array, palette=None, colorinterp=None, **profile):
    array = np.asarray(array)
    array = array[None] if array.ndim == 2 else array
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = array.shape
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=array.dtype, **profile) as raster:
        if colorinterp:
            raster.colorinterp = [rasterio.enums.ColorInterp[name] for name in colorinterp]
        raster.write(array)
        if palette:
            raster.write_colormap(1, palette)
    return path


def generate_noise(*shape, dtype=np.uint8, top=256):
    return np.random.default_rng(0).integers(1, top, shape).astype(dtype)


def write_polygons(path, shapes, crs="EPSG:32633", layer=None, **fields):
    columns = [
        np.array(values, object if any(value is None or isinstance(value, str) for value in values) else None)
        for values in fields.values()
    ]
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), columns, list(fields), geometry_type="Unknown", crs=crs, layer=layer
    )
    return path


def create_box(top, left, bottom, right):
    """Return a rectangle of pixels on the `UTM` grid."""
    return shapely.box(*(UTM["transform"] @ (left, bottom)), *(UTM["transform"] @ (right, top)))


def write_toml(directory, header, images="image.tif", labels="labels.tif", entry="", name="dataset.toml"):
    path = directory / name
    path.write_text(f'{header}\n[[train]]\nimages = {images!r}\nlabels = "{labels}"\n{entry}\n', encoding="utf-8")
    return path


def read_scene_labels(scene):
    with scene.open_image() as image:
        return scene.open_labels(image, image.grid).read(image.grid.get_row_window(0, image.grid.height))


def read_labels(path, scene=0):
    """Return the labels of one training scene of the dataset at `path`."""
    return read_scene_labels(open_dataset(path).get_split("train")[scene])


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read(1) if raster.count == 1 else raster.read()


def get_weights_digest(path):
    return read_metadata(find_step_directory(path)).digest


def compute_relative_error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()
