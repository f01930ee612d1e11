"""The images and labels of a benchmark, read exactly as they are stored."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from mir_jax import InputError
from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.data.labels import Labels
from mir_jax.data.rasters import get_palette, open_raster, translate_read_errors
from mir_jax.data.scenes import Scene
from mir_jax.legend import IGNORE, LabelScheme


def read_rgb(file: Path, *, allow_greyscale: bool = True) -> np.ndarray:
    """Return the (3, height, width) pixels of an RGB, RGBA or palette `file`, or if allowed a greyscale one."""
    with open_raster(file) as raster, translate_read_errors(file):
        palette = get_palette(raster)
        pixels = raster.read([index for index in raster.indexes if raster.colorinterp[index - 1] != ColorInterp.alpha])
    if palette is not None:
        return palette.T[:3].take(pixels[0], axis=1, mode="clip")
    if len(pixels) != 3 and not (allow_greyscale and len(pixels) == 1):
        raise InputError(f"{file.name} has {len(pixels)} bands, but should be RGB. Download it again.")
    return np.broadcast_to(pixels, (3, *pixels.shape[1:]))


def read_color_mask(file: Path, colors: Sequence[str]) -> np.ndarray:
    """Read a colour mask as labels, after thresholding each channel at 128.

    Args:
        file: The mask.
        colors: The `#rrggbb` colour of each label. Any other colour becomes `IGNORE`.
    """

    def pack_bits(rgb: np.ndarray) -> np.ndarray:
        return (rgb[0] >> 7) << 2 | (rgb[1] >> 7) << 1 | rgb[2] >> 7

    label_table = np.full(8, IGNORE, np.uint8)
    for label, color in enumerate(colors):
        label_table[pack_bits(np.frombuffer(bytes.fromhex(color[1:]), np.uint8))] = label
    return label_table[pack_bits(read_rgb(file, allow_greyscale=False))]


def create_color_scheme(class_colors: Mapping[str, str]) -> LabelScheme:
    """Return a scheme whose classes have the map values 1, 2, ... and the `#rrggbb` colours of `class_colors`."""
    classes = {name: (value, color) for value, (name, color) in enumerate(class_colors.items(), 1)}
    return LabelScheme(classes=classes, background=(0,))


class _StoredImage(Image):
    """An image on its stored pixel grid, to which a benchmark's labels refer.

    Georeference, EXIF orientation and nodata tags are ignored. The pixels are decoded at the first read.
    """

    def __init__(self, file: Path, bands: Sequence[int] | None) -> None:
        self.file = file
        self.name = str(file)
        with open_raster(file) as raster:
            self.native_grid = Grid(*raster.shape)
            self.dtype = np.dtype(raster.dtypes[0])
        self.grid = self.native_grid
        self._select_bands(bands, [False] * 3)

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        return read_rgb(self.file)

    def read_native(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        pixels = self._pixels[np.subtract(self.bands, 1), *window.toslices()]
        return pixels, np.ones(pixels.shape[1:], bool)

    def close(self) -> None:
        vars(self).pop("_pixels", None)


@dataclass(frozen=True)
class _ArrayLabels(Labels):
    labels: np.ndarray

    def read(self, window: Window) -> np.ndarray:
        return self.labels[window.toslices()]


@dataclass(frozen=True)
class BenchmarkScene(Scene):
    """One image of a benchmark.

    Attributes:
        file: An RGB or greyscale image.
        read_labels: Returns the uint8 labels of the whole image.
        label_shape: The height and width of the labels, if they are rasterized from annotations in memory.
            Otherwise they are read from a file, which `check_readable` must decode.
    """

    file: Path
    read_labels: Callable[[], np.ndarray]
    label_shape: tuple[int, int] | None = None

    @property
    def path(self) -> Path:
        return self.file

    def open_image(self, bands: Sequence[int] | None = None) -> Image:
        return _StoredImage(self.file, bands)

    def open_labels(self, image: Image, grid: Grid) -> Labels:
        labels = self.read_labels()
        self._check_shapes(grid.shape, labels.shape)
        return _ArrayLabels(labels)

    def compute_fingerprint(self, digests: dict[Path, str]) -> str:
        raise TypeError("A BenchmarkScene has no fingerprint. Train on the prepared dataset directory.")

    def check_readable(self) -> None:
        """Decode the scene's files, and raise an `InputError` if one is damaged or their sizes differ."""
        self._check_shapes(read_rgb(self.file).shape[1:], self.label_shape or self.read_labels().shape)

    def _check_shapes(self, image_shape: tuple[int, ...], label_shape: tuple[int, ...]) -> None:
        if image_shape != label_shape:
            raise InputError(
                f"{self.file.name} has shape {image_shape}, but its labels have {label_shape}. Download both again."
            )
