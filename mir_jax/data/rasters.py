"""Open local rasters with GDAL: plain files, subdatasets and containers, and read their EXIF orientation."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader
from rasterio.transform import Affine

from mir_jax.data.augmentation import DihedralTransform
from mir_jax.data.grid import Grid
from mir_jax.errors import InputError

MAX_SIDE = 500_000

# GDAL's DRIVER:"file":variable, after the directory that it may have been joined to.
_SUBDATASET = re.compile(
    r'(?P<directory>.*?/)??(?P<driver>NETCDF|HDF5|ZARR|GPKG|SENTINEL2_\w+):(?P<file>"[^"]+"|[^":]+):(?P<variable>.+)',
    re.IGNORECASE,
)
_COORDINATE_VARIABLE = re.compile(r"[:/](lat|lon|latitude|longitude|\w+_(bnds|bounds))$", re.IGNORECASE)
_ORIENTATION_TAG = 274

# For each EXIF orientation, the transform from the stored pixels to the displayed ones.
ORIENTATIONS = {
    1: DihedralTransform(False, 1, 1),
    2: DihedralTransform(False, 1, -1),
    3: DihedralTransform(False, -1, -1),
    4: DihedralTransform(False, -1, 1),
    5: DihedralTransform(True, 1, 1),
    6: DihedralTransform(True, 1, -1),
    7: DihedralTransform(True, -1, -1),
    8: DihedralTransform(True, -1, 1),
}


@contextlib.contextmanager
def translate_read_errors(path: object) -> Iterator[None]:
    """Apply GDAL's read settings, and convert its errors to an InputError that names `path`."""
    # By default GDAL fills in what a damaged JPEG or PNG lacks, and caches up to 5% of all memory.
    options = {"GDAL_ERROR_ON_LIBJPEG_WARNING": True, "GDAL_PNG_WHOLE_IMAGE_OPTIM": False, "GDAL_CACHEMAX": 2**28}
    try:
        with rasterio.Env(**options):
            yield
    except rasterio.errors.RasterioError as error:
        cause = str(error.__cause__ or error).rstrip(".")
        raise InputError(f"Cannot read {path}; it is damaged, truncated or not a raster: {cause}.") from error


def is_subdataset(path: Path) -> bool:
    """Return whether `path` is in GDAL's subdataset syntax, such as `NETCDF:"scene.nc":red`."""
    return _SUBDATASET.fullmatch(str(path)) is not None


def get_local_path(path: Path) -> Path:
    """Return the file that holds the subdataset `path`, or `path` itself if it is not a subdataset."""
    match = _SUBDATASET.fullmatch(str(path))
    return Path(match["directory"] or "", match["file"].strip('"')) if match else path


def get_image_stem(path: Path) -> str:
    """Return the stem of `path`. A subdataset gives its file's stem and its variable, such as `scene_red`."""
    match = _SUBDATASET.fullmatch(str(path))
    return "_".join([get_local_path(path).stem, *re.findall(r"\w+", match["variable"])]) if match else path.stem


def _open_dataset(path: Path) -> DatasetReader:
    local_path = get_local_path(path)
    if not local_path.exists():
        raise InputError(f"{local_path} does not exist. Check the path.")
    name: str | Path = local_path.absolute()
    if match := _SUBDATASET.fullmatch(str(path)):
        driver = match["driver"].upper()
        # Path collapses the two slashes that start an HDF5 variable.
        variable = "//" + match["variable"].lstrip("/") if driver == "HDF5" else match["variable"]
        name = (
            f'{driver}:"{name}":{variable}' if driver in ("NETCDF", "HDF5", "ZARR") else f"{driver}:{name}:{variable}"
        )
    with (
        translate_read_errors(path),
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
    ):
        return rasterio.open(name)


def _list_variables(raster: DatasetReader) -> list[str]:
    """Return the names of the subdatasets of `raster`, except coordinate variables."""
    names = [name for key, name in raster.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
    return [name for name in names if not _COORDINATE_VARIABLE.search(name)]


def _make_container_error(path: Path, variables: list[str], cause: str) -> InputError:
    listing = ", ".join(variables[:8]) + (f" and {len(variables) - 8} more" if len(variables) > 8 else "")
    return InputError(f"{path} {cause}. Name the subdatasets to read instead of the file: {listing}")


def _check_raster(path: Path, raster: DatasetReader) -> DatasetReader:
    if not raster.count and _list_variables(raster):
        raise _make_container_error(path, _list_variables(raster), "is a container of subdatasets")
    if not raster.count or "complex" in raster.dtypes[0]:
        raise InputError(f"{path} has no bands of real numbers. Export the bands that you need as a GeoTIFF.")
    if max(raster.shape) > MAX_SIDE:
        raise InputError(f"{path} is {raster.width} x {raster.height} px; the limit is {MAX_SIDE:,} a side. Split it.")
    return raster


def open_raster(path: Path) -> DatasetReader:
    """Open the local file or subdataset `path`, which must have bands of real numbers."""
    return _check_raster(path, _open_dataset(path))


def open_variables(path: Path) -> list[tuple[Path, DatasetReader]]:
    """Open `path` as one raster or, if it is a NetCDF or HDF container, as one raster for each variable.

    Returns:
        The path and the open raster of each.
    """
    raster = _open_dataset(path)
    variables = [] if raster.count else _list_variables(raster)
    if not variables:
        return [(path, _check_raster(path, raster))]
    raster.close()
    rasters = [open_raster(Path(variable)) for variable in variables]
    if not all(get_grid(other).matches(get_grid(rasters[0])) for other in rasters):
        raise _make_container_error(path, variables, "holds subdatasets on different grids")
    return list(zip(map(Path, variables), rasters, strict=True))


def get_grid(raster: DatasetReader) -> Grid:
    """Return the grid of the stored pixels of `raster`."""
    return Grid(raster.height, raster.width, raster.crs, raster.transform)


def get_palette(raster: DatasetReader) -> np.ndarray | None:
    """Return the RGBA colour of each index, of shape (count, 4), or None if `raster` has no colour table."""
    if raster.colorinterp[0] != ColorInterp.palette:
        return None
    return np.array([color for _, color in sorted(raster.colormap(1).items())], np.uint8)


def has_georeference(raster: DatasetReader) -> bool:
    """Return whether `raster` has a geotransform, control points or RPCs."""
    return not raster.transform.is_identity or bool(raster.gcps[0]) or raster.rpcs is not None


def read_orientation(raster: DatasetReader) -> int:
    """Return the EXIF orientation of `raster`, from 1 to 8.

    A georeference describes the stored pixels, so a georeferenced raster gives 1, as it does in a GIS.
    """
    if raster.driver not in ("JPEG", "PNG", "WEBP", "GTiff") or raster.count > 4 or has_georeference(raster):
        return 1
    import PIL.Image  # GDAL exposes the tag only for JPEG. Most imagery never needs this import.

    with (
        contextlib.suppress(OSError, PIL.Image.DecompressionBombError),  # Not a photograph.
        warnings.catch_warnings(action="ignore"),
        PIL.Image.open(raster.name) as picture,
    ):
        # The PNG subclass's getexif would decode all the pixels.
        orientation = PIL.Image.Image.getexif(picture).get(_ORIENTATION_TAG)
        return orientation if orientation in ORIENTATIONS else 1
    return 1


def get_orientation_transform(orientation: int, stored_height: int, stored_width: int) -> Affine:
    """Return the transform from stored to displayed pixel coordinates.

    Args:
        orientation: The EXIF orientation, from 1 to 8.
        stored_height: The raster's height before the orientation is applied.
        stored_width: Its width.
    """
    transpose, row_step, column_step = ORIENTATIONS[orientation]
    height, width = (stored_width, stored_height) if transpose else (stored_height, stored_width)
    flip = Affine(column_step, 0, width * (column_step < 0), 0, row_step, height * (row_step < 0))
    return flip @ Affine.permutation() if transpose else flip
