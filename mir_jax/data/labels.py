"""The interface of a scene's labels, and the error for labels that a dataset does not list."""

from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path

import numpy as np
from rasterio.crs import CRS
from rasterio.windows import Window

from mir_jax.data.grid import format_bounds, transform_points
from mir_jax.errors import InputError

_MAX_SHOWN_LABELS = 8


class Labels(ABC):
    """A scene's labels, on one grid of its image."""

    @abstractmethod
    def read(self, window: Window) -> np.ndarray:
        """Return the uint8 label of each pixel of `window`: 0 for background, the class's index from 1, or IGNORE."""

    def read_polygon_indices(self, window: Window) -> np.ndarray | None:
        """Return the int32 index of the polygon that labels each pixel of `window`, or -1 where none does.

        Each part of a MultiPolygon has its own index, which is the same on every image that the file labels.
        Labels that are not polygons return None.
        """
        return None


class FileLabels(Labels):
    """Labels from a file, whose georeference may put them beside the image."""

    @abstractmethod
    def overlaps_image(self) -> bool:
        """Return whether the file's extent overlaps the image. A file with no extent does."""

    @abstractmethod
    def format_extent(self) -> str:
        """Return the file's extent, for an error message."""


def format_label_extent(bounds: tuple[float, ...] | None, crs: CRS | None, image_crs: CRS | None) -> str:
    """Format `bounds`, which are in `crs`, for an error message: in `image_crs` if they can be transformed."""
    if bounds is None:
        return "nothing"
    if crs and image_crs and crs != image_crs:
        west, south, east, north = bounds
        corners = transform_points(crs, image_crs, np.array([west, east] * 2), np.repeat([south, north], 2))
        if np.isfinite(corners).all():
            return format_bounds((*corners.min(axis=1), *corners.max(axis=1)), image_crs)
    return format_bounds(bounds, crs or image_crs)


def make_unlisted_labels_error(path: Path, counts: Counter, unit: str, hint: str = "") -> InputError:
    """Create the error for labels that `dataset.toml` does not list.

    Args:
        path: The label file.
        counts: The count of each unlisted label.
        unit: What was counted: "px" or "polygons".
        hint: Text to append to the message.
    """
    listing = ", ".join(f"{code!r} ({count:,} {unit})" for code, count in counts.most_common(_MAX_SHOWN_LABELS))
    if len(counts) > _MAX_SHOWN_LABELS:
        listing += f" and {len(counts) - _MAX_SHOWN_LABELS:,} more"
    return InputError(
        f"{path} holds labels that dataset.toml does not list: {listing}. "
        f"Add each to [classes], `background` or `ignore`.{hint}"
    )
