"""Write a class map and its probabilities, with the image's georeference and the classes' names and colours."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mir_jax.data.patterns import SOURCE_TAG
from mir_jax.inference.digests import store_digest, write_sidecar
from mir_jax.inference.georeference import Georeference, PixelAreas
from mir_jax.inference.map_paths import RASTER_SIDECAR_SUFFIXES, MapJob
from mir_jax.inference.outputs import escape_control_characters
from mir_jax.inference.raster_writer import RasterProfile, RasterWriter, downsample_average, downsample_nearest
from mir_jax.inference.sliding_window import Strip
from mir_jax.legend import Legend, create_value_table
from mir_jax.runtime.atomic_write import OutputTransaction
from mir_jax.runtime.prefetch import prefetch_map

# The name, GDALRATFieldType and GDALRATFieldUsage of each column of the raster attribute table.
_ATTRIBUTE_COLUMNS = [("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8)]


@dataclass(frozen=True)
class StagedMap:
    """A verified map that is not yet published, with the totals of each class by name."""

    staging_path: Path
    pixel_counts: dict[str, int]
    hectares: dict[str, float] | None  # None if the pixels' ground size is unknown.


def write_map(
    transaction: OutputTransaction, job: MapJob, strips: Iterable[Strip], georeference: Georeference, legend: Legend
) -> StagedMap:
    """Write and verify the rasters of one scene.

    Args:
        transaction: Stages the files. The caller publishes them.
        job: The destinations.
        strips: The map from top to bottom, with probabilities if `job` has a path for them.
        georeference: That of the image.
        legend: The model's classes.
    """
    value_table = create_value_table(legend)
    first_band = 0 if legend.predicts_background else 1
    channel_names = [escape_control_characters(name) for name in ("background", *legend.names)]
    names = dict(zip(legend.values, channel_names, strict=True))
    profiles = _create_profiles(job, georeference, legend, names, channel_names[first_band:])
    pixel_areas = PixelAreas(georeference)
    staging_paths = {path: transaction.stage(path, RASTER_SIDECAR_SUFFIXES) for path in profiles}
    writers: dict[Path, RasterWriter] = {}

    def write_strip(strip: Strip) -> tuple[np.ndarray, np.ndarray]:
        with transaction.translate_errors(job.map_path):
            writers[job.map_path].append_rows(value_table.take(strip.channels)[None])
        if job.probabilities_path and strip.probabilities is not None:
            with transaction.translate_errors(job.probabilities_path):
                writers[job.probabilities_path].append_rows(strip.probabilities[first_band:])
        strip_counts = np.bincount(strip.channels.ravel(), minlength=256)
        return strip_counts, pixel_areas.sum_by_value(strip.channels, strip.window.row_off)

    pixel_counts = np.zeros(256, np.int64)
    areas = np.zeros(256)
    with contextlib.ExitStack() as stack:
        for path, profile in profiles.items():
            with transaction.translate_errors(path):
                writers[path] = RasterWriter(staging_paths[path], transaction.get_scratch_directory(path), profile)
            stack.callback(writers[path].close)
        # Closing the generator joins its thread, which must not write while the files are being closed.
        for strip_counts, strip_areas in stack.enter_context(contextlib.closing(prefetch_map(write_strip, strips))):
            pixel_counts += strip_counts
            areas += strip_areas
        for path, writer in writers.items():
            with transaction.translate_errors(path):
                writer.finish()
                _add_sidecar(staging_paths[path], profiles[path], names if path == job.map_path else {})
                store_digest(staging_paths[path])
    return StagedMap(
        staging_paths[job.map_path],
        _sum_by_class(pixel_counts, legend),
        _sum_by_class(areas / 1e4, legend) if pixel_areas.is_metric else None,
    )


def _sum_by_class(channel_totals: np.ndarray, legend: Legend) -> dict:
    class_totals = np.zeros(max(legend.channel_class_ids) + 1, channel_totals.dtype)
    np.add.at(class_totals, legend.channel_class_ids, channel_totals[1 : len(legend.values)])
    return {map_class.name: class_totals[map_class.id].item() for map_class in legend.classes}


def _create_profiles(
    job: MapJob, georeference: Georeference, legend: Legend, names: dict[int, str], band_names: list[str]
) -> dict[Path, RasterProfile]:
    colors = {map_class.value: (*bytes.fromhex(map_class.color[1:]), 255) for map_class in legend.classes}
    source_tags = {SOURCE_TAG: job.source_tag}
    map_profile = RasterProfile(
        shape=(1, *georeference.grid.shape),
        dtype=create_value_table(legend).dtype,
        nodata=legend.nodata,
        georeference=georeference.get_raster_options(),
        tags=source_tags | {f"CLASS_{value}": name for value, name in names.items()},
        downsample=downsample_nearest,
        colors=colors | {legend.background: (0, 0, 0, 255), legend.nodata: (0, 0, 0, 0)},
    )
    if not job.probabilities_path:
        return {job.map_path: map_profile}
    probabilities_profile = replace(
        map_profile,
        shape=(len(band_names), *georeference.grid.shape),
        dtype=np.dtype(np.float32),
        nodata=np.nan,
        tags=source_tags,
        downsample=downsample_average,
        colors={},
        band_descriptions=tuple(band_names),
    )
    return {job.map_path: map_profile, job.probabilities_path: probabilities_profile}


def _add_sidecar(raster_path: Path, profile: RasterProfile, names: dict[int, str]) -> None:
    """Write the `.aux.xml`: the class `names`, and whatever georeference GDAL could not store in the raster."""
    path = Path(f"{raster_path}.aux.xml")
    if not names and not path.exists():
        return
    try:
        root = ElementTree.parse(path).getroot() if path.exists() else ElementTree.Element("PAMDataset")
    except ElementTree.ParseError as error:
        raise OSError("its .aux.xml is truncated; the disk is probably full") from error
    if names:
        band = root.find("PAMRasterBand")
        _add_class_names(
            ElementTree.SubElement(root, "PAMRasterBand", band="1") if band is None else band, profile, names
        )
    if raster_path.suffix.lower() == ".png":  # GDAL copies a PNG's tags here whenever it adds statistics.
        metadata = ElementTree.SubElement(root, "Metadata")
        for key, text in profile.tags.items():
            ElementTree.SubElement(metadata, "MDI", key=key).text = text
    write_sidecar(path, root)


def _add_class_names(band: ElementTree.Element, profile: RasterProfile, names: dict[int, str]) -> None:
    """Add category names, and an attribute table, without which QGIS lists every unused value."""
    categories = ElementTree.SubElement(band, "CategoryNames")
    for value in range(max(names) + 1):
        ElementTree.SubElement(categories, "Category").text = names.get(value, "")
    table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, column in enumerate(_ATTRIBUTE_COLUMNS):
        definition = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        for tag, text in zip(("Name", "Type", "Usage"), column, strict=True):
            ElementTree.SubElement(definition, tag).text = str(text)
    for index, (value, name) in enumerate(names.items()):
        row = ElementTree.SubElement(table, "Row", index=str(index))
        for cell in (value, name, *profile.colors[value][:3]):
            ElementTree.SubElement(row, "F").text = str(cell)
