"""Label rasters (index, palette, RGB or float, on any grid), read on an image's grid."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.transform import Affine
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.data.labels import FileLabels, format_label_extent, make_unlisted_labels_error
from mir_jax.data.projection import Georeference, check_transformation, compute_footprints
from mir_jax.data.rasters import (
    get_grid,
    get_orientation_transform,
    get_palette,
    open_raster,
    read_orientation,
    translate_read_errors,
)
from mir_jax.errors import InputError
from mir_jax.legend import IGNORE, Code, LabelScheme, is_color, normalize_label_code

_UNLISTED = 253
_TRANSPARENT = 1 << 24  # added to a packed colour
_GREY_FACTOR = 0x010101  # from a grey level to its packed colour


def _pack_colors(rgb: np.ndarray) -> np.ndarray:
    return rgb[0].astype(np.uint32) << 16 | rgb[1].astype(np.uint32) << 8 | rgb[2]


class RasterLabels(FileLabels):
    """A label raster. A value's label depends on the scheme and the file's header, never on other pixels.

    Args:
        path: The raster.
        scheme: The meaning of its values or colours.
        image: The image that it labels.
        grid: The image's native or resampled grid, on which labels are read.
    """

    def __init__(self, path: Path, scheme: LabelScheme, image: Image, grid: Grid) -> None:
        self.path = path
        self.scheme = scheme
        self.grid = grid
        self.label_indices = scheme.get_label_indices()
        self.source = open_raster(path)
        self.has_alpha = self.source.colorinterp[-1] == ColorInterp.alpha
        self.band_count = self.source.count - self.has_alpha
        if self.band_count != 1 and (self.band_count != 3 or self.source.dtypes[0] != "uint8"):
            raise InputError(
                f"{path} has {self.band_count} bands of {self.source.dtypes[0]}, but labels are one band of values "
                "or 8-bit RGB colours. Check that `labels` does not name an image."
            )
        self.palette = self._get_listed_palette()
        self._overlaps_image = True
        source_grid = get_grid(self.source)
        image_grid = image.native_grid
        if source_grid.is_georeferenced and image_grid.is_georeferenced and not source_grid.matches(image_grid):
            source_grid = self._align_by_georeference(source_grid, image_grid)
        else:
            source_grid = self._align_by_pixels(source_grid, image)
        self.warped = None if source_grid == grid else self._open_warped(source_grid)

    def _align_by_georeference(self, source_grid: Grid, image_grid: Grid) -> Grid:
        """Return the raster's grid, moved by 360 degrees if that puts it on an image in the same CRS."""
        crs = source_grid.crs if image_grid.crs else None
        check_transformation(self.path, crs, image_grid.crs)
        footprints = compute_footprints(Georeference(image_grid, image_grid.crs), crs)
        x_offsets = [footprint.x_offset for footprint in footprints if footprint.overlaps(source_grid.get_bounds())]
        self._overlaps_image = bool(x_offsets)
        if x_offsets and crs == image_grid.crs:
            return Grid(*source_grid.shape, crs, Affine.translation(-x_offsets[0], 0) @ source_grid.transform)
        return source_grid

    def _align_by_pixels(self, source_grid: Grid, image: Image) -> Grid:
        """Return the grid that puts the raster's displayed pixels on the image's, which must be as many."""
        image_grid = image.native_grid
        orientation = read_orientation(self.source)
        if orientation == 1 and source_grid.shape != image_grid.shape:
            orientation = image.orientation  # The labels may have been drawn on the image's stored pixels.
        transform = get_orientation_transform(orientation, *source_grid.shape)
        displayed_shape = source_grid.shape[::-1] if transform.b else source_grid.shape
        if displayed_shape != image_grid.shape:
            raise InputError(
                f"{self.path} is {source_grid.width} x {source_grid.height} px but {image.name} is "
                f"{image_grid.width} x {image_grid.height}, and they are not both georeferenced. Give them one size."
            )
        return Grid(*source_grid.shape, image_grid.crs, image_grid.transform @ transform)

    def _open_warped(self, source_grid: Grid) -> WarpedVRT:
        crs = source_grid.crs or self.grid.crs or "EPSG:3857"  # If neither has a CRS, any one serves for both.
        return WarpedVRT(
            self.source,
            src_crs=crs,
            src_transform=source_grid.transform,
            src_nodata=None,
            nodata=None,
            crs=self.grid.crs or crs,
            transform=self.grid.transform,
            width=self.grid.width,
            height=self.grid.height,
            add_alpha=not self.has_alpha,
            tolerance=0.01,
        )

    def overlaps_image(self) -> bool:
        return self._overlaps_image

    def format_extent(self) -> str:
        source_grid = get_grid(self.source)
        return format_label_extent(source_grid.get_bounds(), source_grid.crs, self.grid.crs)

    def _get_listed_palette(self) -> np.ndarray | None:
        """Return the packed colour of each index if the scheme lists the palette's colours, not its indices.

        An image editor saves a grey mask with a palette by renumbering it, so listed greys count as colours.
        """
        palette = get_palette(self.source)
        if palette is None:
            return None
        labels = {self.label_indices.get(int(red)) if red == green == blue else None for red, green, blue, _ in palette}
        lists_greys = None not in labels and not labels <= {0, IGNORE}
        lists_colors = any(is_color(code) for codes in self.scheme.classes.values() for code in codes)
        if not (lists_greys or lists_colors):
            return None
        return _pack_colors(palette.T) | np.where(palette[:, 3], 0, _TRANSPARENT)

    def _list_codes(self, value: float) -> tuple[list[Code], bool]:
        """Return the codes under which a stored `value` may be listed, and whether the file declares it nodata."""
        is_nodata = value == self.source.nodata or math.isnan(value)
        if self.band_count == 1 and (self.palette is None or value >= len(self.palette)):
            codes = [normalize_label_code(value)]
            if self.source.dtypes[0] == "uint8":
                is_one_bit = self.source.tags(1, "IMAGE_STRUCTURE").get("NBITS") == "1"
                codes.append(f"#{int(value) * (255 if is_one_bit else 1) * _GREY_FACTOR:06x}")
            return codes, is_nodata
        is_transparent, color = divmod(int(value if self.palette is None else self.palette[int(value)]), _TRANSPARENT)
        codes = [f"#{color:06x}"]
        if color % _GREY_FACTOR == 0:
            codes.append(color & 255)
        if self.band_count == 3:
            return codes, bool(is_transparent) or codes[-1] == self.source.nodata
        return [*codes, int(value)], is_nodata or bool(is_transparent)

    def _get_label(self, value: float) -> int:
        codes, is_nodata = self._list_codes(value)
        for code in codes:
            if code in self.label_indices:
                return self.label_indices[code]
        if is_nodata:
            return IGNORE
        color = next(filter(is_color, codes), None)
        listed_colors = [str(code) for code in self.label_indices if is_color(code)]
        if not (self.scheme.snap_colors and color and listed_colors):
            return _UNLISTED
        rgb = bytes.fromhex(str(color)[1:])
        return self.label_indices[min(listed_colors, key=lambda listed: math.dist(rgb, bytes.fromhex(listed[1:])))]

    def _decode_window(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored values in `window`, with colours packed, and their labels."""
        raster = self.warped or self.source
        with translate_read_errors(self.path):
            bands = raster.read(window=window)
            is_covered = bands[-1] > 0 if self.warped or (self.has_alpha and self.band_count == 1) else None
            if not self.warped and raster.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                is_covered = raster.read_masks(1, window=window) > 0
        values = _pack_colors(bands) if self.band_count == 3 else bands[0]
        if self.band_count == 3 and self.has_alpha:
            values[bands[3] == 0] += _TRANSPARENT
        # Labels come in runs, so only the first value of each run is looked up.
        flat_values = values.ravel()
        run_starts = np.flatnonzero(np.concatenate([[True], flat_values[1:] != flat_values[:-1]]))
        distinct_values, value_indices = np.unique(flat_values[run_starts], return_inverse=True)
        table = np.array([self._get_label(value) for value in distinct_values.tolist()], np.uint8)
        labels = np.repeat(table[value_indices], np.diff(run_starts, append=len(flat_values))).reshape(values.shape)
        if is_covered is not None:
            labels[~is_covered] = IGNORE
        return values, labels

    def read(self, window: Window) -> np.ndarray:
        labels = self._decode_window(window)[1]
        if (labels == _UNLISTED).any():
            hint = " If compression or smoothing made them, `snap_colors = true` takes the nearest listed colour."
            has_colors = any(map(is_color, self.label_indices))
            raise make_unlisted_labels_error(self.path, self.count_unlisted(), "px", hint if has_colors else "")
        return labels

    def count_unlisted(self) -> Counter:
        """Return the pixel count of each value or colour that the scheme does not list."""
        counts: Counter = Counter()
        for strip in self.grid.iterate_strips():
            values, labels = self._decode_window(strip)
            distinct_values, pixel_counts = np.unique(values[labels == _UNLISTED], return_counts=True)
            for value, pixel_count in zip(distinct_values.tolist(), pixel_counts.tolist(), strict=True):
                counts[self._list_codes(value)[0][0]] += pixel_count
        return counts
