"""The names of `predict`'s outputs, and the check that they replace nothing but earlier, unedited outputs."""

import contextlib
import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import rasterio

from mir_jax.data.images import RasterImage
from mir_jax.data.patterns import SOURCE_TAG
from mir_jax.data.rasters import get_image_stem, get_local_path, open_raster
from mir_jax.errors import InputError
from mir_jax.inference.digests import is_sidecar_unedited
from mir_jax.inference.outputs import is_occupied, is_unedited_output, make_overwrite_error

# Files that GDAL or SQLite would apply to the new output if they stayed.
RASTER_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")
POLYGON_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_MAP_SUFFIXES = (".tif", ".tiff", ".png")
_POLYGON_SUFFIXES = (".gpkg", ".geojson")


@dataclass(frozen=True)
class MapJob:
    """The files of one scene, and the rasters to write for it."""

    image_paths: list[Path]
    map_path: Path
    probabilities_path: Path | None

    @property
    def raster_paths(self) -> list[Path]:
        return [path for path in (self.map_path, self.probabilities_path) if path]

    @property
    def source_tag(self) -> str:
        """A hash of the path from the map to its image. It identifies the image and discloses no path."""
        image_path = get_local_path(self.image_paths[0]).resolve()
        return hashlib.sha256(os.fsencode(os.path.relpath(image_path, self.map_path.parent.resolve()))).hexdigest()[:16]


def plan_map_jobs(scenes: Sequence[list[Path]], out: Path, *, probabilities: bool) -> list[MapJob]:
    """Name the outputs of each scene.

    Args:
        scenes: The image files of each scene.
        out: A `.tif`, `.tiff` or `.png` for a single scene, or a directory.
        probabilities: Whether to name a probabilities raster too.
    """
    map_paths = _choose_map_paths([scene[0] for scene in scenes], out)
    jobs = [
        MapJob(scene, path, path.with_name(f"{path.stem}.probabilities.tif") if probabilities else None)
        for scene, path in zip(scenes, map_paths, strict=True)
    ]
    for path, count in Counter(path for job in jobs for path in job.raster_paths).items():
        if count > 1:
            raise InputError(f"Two outputs would be named {path}. Rename one of the images.")
    return jobs


def _choose_map_paths(images: list[Path], out: Path) -> list[Path]:
    suffix = "" if out.is_dir() else out.suffix.lower()
    if suffix in _MAP_SUFFIXES:
        if len(images) > 1:
            raise InputError(
                f"{out} is one file, but there are {len(images)} images. Give --out a directory, or add --stack."
            )
        return [out]
    if out.is_file() or suffix in (".jpg", ".jpeg", ".shp", ".vrt", *_POLYGON_SUFFIXES):
        raise InputError(f"--out must be a .tif, a .png or a directory, not {out}.")
    stems = [get_image_stem(image) for image in images]
    parents = [get_local_path(image).parent.resolve() for image in images]
    root = os.path.commonpath(parents)
    candidates = [
        stems,
        ["_".join((*parent.relative_to(root).parts, stem)) for parent, stem in zip(parents, stems, strict=True)],
        [f"{number}_{stem}" for number, stem in enumerate(stems, 1)],
    ]
    names = next(names for names in candidates if len({name.casefold() for name in names}) == len(names))
    return [out / f"{name}.tif" for name in names]


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_inputs_preserved(jobs: Sequence[MapJob], polygons_path: Path | None) -> None:
    """Raise `InputError` if an output of `jobs`, or `polygons_path`, is a file that one of the images reads."""
    output_paths = [*(path for job in jobs for path in job.raster_paths), polygons_path]
    existing_outputs = {_get_file_id(path): path for path in output_paths if path and path.exists()}
    for job in jobs if existing_outputs else ():
        with RasterImage(job.image_paths, [1]) as image:
            input_paths = [*map(get_local_path, job.image_paths), *image.files]
        for input_path in filter(Path.exists, input_paths):
            if output_path := existing_outputs.get(_get_file_id(input_path)):
                raise InputError(f"{output_path} is an input, and is never overwritten. Choose another name.")


def check_outputs_replaceable(jobs: Sequence[MapJob], out: Path, polygons_path: Path | None) -> None:
    """Raise `InputError` unless every existing output, with its sidecars, is mir-jax's and unedited.

    Args:
        jobs: The rasters to write.
        out: The user's `--out`. A raster that the user did not name must also be from the same image.
        polygons_path: The polygon file to write, if any.
    """
    for job in jobs:
        for path in job.raster_paths:
            _check_raster_replaceable(path, None if job.map_path == out else job.source_tag)
    if polygons_path:
        _check_polygons_replaceable(polygons_path)


def _check_raster_replaceable(path: Path, required_source_tag: str | None) -> None:
    source_tag = None
    band_descriptions = None
    if is_unedited_output(path):
        with contextlib.suppress(InputError), rasterio.Env(GDAL_PAM_ENABLED=False), open_raster(path) as raster:
            source_tag = raster.tags().get(SOURCE_TAG)
            band_descriptions = raster.descriptions
    protected = [path] if is_occupied(path) and not source_tag else []
    for sidecar in filter(is_occupied, (Path(f"{path}{suffix}") for suffix in RASTER_SIDECAR_SUFFIXES)):
        if sidecar.suffix != ".xml" or not is_sidecar_unedited(sidecar, band_descriptions):
            protected.append(sidecar)
    if protected:
        raise make_overwrite_error(protected, "map")
    if source_tag and required_source_tag not in (None, source_tag):
        raise InputError(
            f"{path} is the map of another image of that name, and is never overwritten. "
            "Move or delete it, or choose another --out."
        )


def _check_polygons_replaceable(path: Path) -> None:
    if path.suffix.lower() not in _POLYGON_SUFFIXES:
        raise InputError(f"--polygons must be a .gpkg or a .geojson, not {path}.")
    for journal in filter(is_occupied, (Path(f"{path}-wal"), Path(f"{path}-journal"))):
        raise InputError(
            f"{journal} holds another program's changes, so {path} is never overwritten. "
            "Close it in that program, or choose another name."
        )
    if is_occupied(path) and not is_unedited_output(path):
        raise make_overwrite_error([path], "polygon file")
