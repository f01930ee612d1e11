"""`predict`: write class maps of image files."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

from mir_jax.config import Precision
from mir_jax.data.images import RasterImage
from mir_jax.errors import InputError
from mir_jax.inference.georeference import Georeference
from mir_jax.inference.map_paths import (
    POLYGON_SIDECAR_SUFFIXES,
    MapJob,
    check_inputs_preserved,
    check_outputs_replaceable,
    plan_map_jobs,
)
from mir_jax.inference.map_writer import write_map
from mir_jax.inference.model import Model
from mir_jax.inference.sliding_window import SlidingWindowPredictor, Strip
from mir_jax.legend import Legend, create_value_table
from mir_jax.results import MapResult
from mir_jax.runtime import processes
from mir_jax.runtime.atomic_write import OutputTransaction, open_transaction
from mir_jax.runtime.console import log, track_progress
from mir_jax.runtime.context import configure_runtime


@configure_runtime()
def predict(
    model: str | Path | Model,
    images: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    bands: Sequence[int] | None = None,
    stack: bool = False,
    probabilities: bool = False,
    polygons: str | Path | None = None,
    min_area: float = 0,
    overlap: float | None = None,
    tta: bool = False,
    resample: bool = True,
    nodata: float | None = None,
    input_check: bool = True,
    precision: Precision = "auto",
) -> list[MapResult]:
    """Write a class map of each image. No output is published until all of them are written and verified.

    Args:
        model: A run directory, a step directory, or the result of `load`.
        images: One raster, or several.
        out: A `.tif` or `.png` for one image, or a directory.
        bands: The bands to give the model, counted from 1.
        stack: Whether the images are the bands of one scene.
        probabilities: Whether to write `NAME.probabilities.tif` too.
        polygons: A `.gpkg` or `.geojson` for the polygons of all the maps.
        min_area: Smaller polygons are omitted. In square metres, or in pixels if their ground size is unknown.
        overlap: Of the windows: a fraction if below 1, else pixels.
        tta: Whether to average over flips and rotations.
        resample: Whether to resample each image to the model's ground resolution.
        nodata: The fill value of images that declare none.
        input_check: Whether to refuse imagery that is unlike the training data.
        precision: Of the computation, if `model` is a path.

    Returns:
        For each scene, its output paths, and the pixels and, if their ground size is known, hectares of each class.
    """
    if not min_area >= 0:
        raise InputError(f"--min-area must be 0 or more, not {min_area}.")
    polygons_path = Path(polygons) if polygons else None
    jobs = plan_map_jobs(_group_scenes(images, stack), Path(out), probabilities=probabilities)
    check_replaceable = functools.partial(check_outputs_replaceable, jobs, Path(out), polygons_path)
    processes.run_on_primary_process(lambda: check_inputs_preserved(jobs, polygons_path))
    processes.run_on_primary_process(check_replaceable)

    loaded = model if isinstance(model, Model) else Model(model, precision)
    legend = loaded.legend
    input_spec = loaded.windows.input_spec
    predictor = SlidingWindowPredictor(loaded.windows, overlap=overlap, tta=tta, probabilities=probabilities)
    if jobs[0].map_path.suffix.lower() == ".png" and create_value_table(legend).itemsize > 1:
        raise InputError(
            f"This model has map values over 255, which a PNG palette cannot hold. Write a .tif, not {out}."
        )

    def open_scene(job: MapJob, *, input_check: bool = False) -> RasterImage:
        opener = functools.partial(RasterImage, job.image_paths, nodata=nodata)
        return cast(RasterImage, input_spec.open(opener, bands, resample=resample, input_check=input_check))

    georeferences: dict[str, Georeference] = {}
    for job in jobs:
        with open_scene(job, input_check=input_check) as image:
            georeferences[image.name] = Georeference(image.native_grid, *image.gcps, image.rpcs)
            if image.grid is not image.native_grid:
                log(f"Resampling {image.name} from {image.resolution:.3g} m to {image.grid.resolution:.3g} m a pixel.")
    local_jobs = processes.get_process_shard(list(zip(jobs, georeferences.values(), strict=True)))
    pixel_count = sum(math.prod(georeference.grid.shape) for _, georeference in local_jobs)

    def map_scene(job: MapJob, georeference: Georeference) -> tuple[MapResult, str]:
        with open_scene(job) as image, contextlib.closing(predictor.iterate_strips(image)) as strips:
            staged = write_map(transaction, job, _report_progress(strips, advance), georeference, legend)
        result: MapResult = {
            "image": image.name,
            "map": str(job.map_path),
            "probabilities": str(job.probabilities_path) if job.probabilities_path else None,
            "pixels": staged.pixel_counts,
            "hectares": staged.hectares,
        }
        return result, str(staged.staging_path)

    with open_transaction() as transaction:
        if polygons_path:
            trace_maps = _prepare_polygons(transaction, polygons_path, georeferences, legend, min_area)
        with track_progress("Mapping", pixel_count) as advance:
            shards = processes.run_and_gather(lambda: [map_scene(*local_job) for local_job in local_jobs])
        outcomes = {result["map"]: (result, staging_path) for shard in shards for result, staging_path in shard}
        results, staging_paths = zip(*(outcomes[str(job.map_path)] for job in jobs), strict=True)
        if polygons_path:
            processes.run_on_primary_process(lambda: trace_maps(staging_paths))
        if len(shards) > 1:  # No process may publish before every process has synced.
            processes.run_and_gather(transaction.sync)
        processes.run_on_primary_process(check_replaceable)  # An output may have been edited during the mapping.
        processes.run_and_gather(transaction.publish)
    return list(results)


def _group_scenes(images: str | Path | Sequence[str | Path], stack: bool) -> list[list[Path]]:
    paths = [Path(image) for image in ([images] if isinstance(images, str | Path) else images)]
    if not paths:
        raise InputError("There are no images to map.")
    return [paths] if stack else [[path] for path in {path.absolute(): path for path in paths}.values()]


def _report_progress(strips: Iterator[Strip], advance: Callable[[int], None]) -> Iterator[Strip]:
    for strip in strips:
        yield strip
        advance(strip.channels.size)


def _prepare_polygons(
    transaction: OutputTransaction, path: Path, georeferences: dict[str, Georeference], legend: Legend, min_area: float
) -> Callable[[Sequence[str]], None]:
    """Refuse polygons that cannot be written to `path`, and return the function that traces the staged maps."""
    # pyogrio and shapely are slow to import.
    from mir_jax.inference.polygon_coordinates import choose_polygon_crs
    from mir_jax.inference.polygon_writer import PolygonSource, write_polygons

    crs = choose_polygon_crs(path, georeferences)
    processes.run_on_primary_process(lambda: str(transaction.get_scratch_directory(path)))

    def trace_maps(map_paths: Sequence[str]) -> None:
        sources = [
            PolygonSource(Path(map_path), image_name, georeference)
            for map_path, (image_name, georeference) in zip(map_paths, georeferences.items(), strict=True)
        ]
        with transaction.translate_errors(path):
            write_polygons(transaction.stage(path, POLYGON_SIDECAR_SUFFIXES), sources, crs, legend, min_area)

    return trace_maps
