"""Match the file patterns of `dataset.toml`, without sidecars or mir-jax's own outputs."""

import contextlib
import glob
import os
import re
import unicodedata
from pathlib import Path

from mir_jax.data.rasters import get_local_path, is_subdataset, open_raster
from mir_jax.errors import InputError

VECTOR_SUFFIXES = {".gpkg", ".geojson", ".json", ".shp", ".fgb", ".kml", ".kmz", ".gdb", ".zip"}
_SIDECAR_ENDINGS = (
    *(".xml", ".aux", ".ovr", ".rrd", ".msk", ".hdr", ".stx", ".sta", ".enp", ".clr"),  # metadata and overviews
    *(".tfw", ".tifw", ".tiffw", ".jgw", ".jpgw", ".pgw", ".pngw", ".j2w", ".bpw", ".wld", ".prj", ".points"),
    *(".rpb", ".imd", ".txt", ".md", ".toml", ".csv"),  # vendors' metadata and notes
    *(".dbf", ".shx", ".cpg", ".sbn", ".sbx", ".qix", ".qpj"),  # parts of a shapefile or an attribute table
    *(".qml", ".qmd", ".qgz", ".qgs", ".sld", ".lyr", ".lyrx", ".lock", "-wal", "-shm", "-journal"),
    *("thumbs.db", "desktop.ini"),
)
_OUTPUT_SUFFIXES = {".tif", ".tiff", ".png"}
SOURCE_TAG = "MIR_JAX_SOURCE"  # on every map and probability raster
PICTURE_SOFTWARE = "mir-jax picture"  # the Software text of a PNG figure
_HEADER_BYTE_COUNT = 2**14


def is_vector_file(path: str | Path) -> bool:
    """Return whether the suffix of `path` is that of a vector format."""
    return Path(path).suffix.lower() in VECTOR_SUFFIXES


def list_vector_files(path: Path) -> list[Path]:
    """Return the files of the vector dataset `path`. A GeoPackage that is open in QGIS keeps its edits in a log."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file() and file.suffix != ".lock")
    suffixes = (".dbf", ".DBF", ".prj", ".PRJ", ".cpg", ".CPG") if path.suffix.lower() == ".shp" else ()
    return [file for file in (path, *map(path.with_suffix, suffixes), Path(f"{path}-wal")) if file.is_file()]


def match_pattern(directory: Path, pattern: str) -> dict[tuple[str, ...], Path]:
    """Find the files that match `pattern`, except sidecars that it does not name by their ending.

    Args:
        directory: The directory that a relative pattern starts from.
        pattern: A path in which only `*` is special, or a subdataset of such a path.

    Returns:
        Each file by the text that each `*` matched, in sorted order.
    """
    pattern = pattern.replace("\\", "/")
    if is_subdataset(Path(pattern)):
        head, _, variable = re.split(r'("[^"]+"|(?<=:)[^":]+(?=:))', pattern, maxsplit=1)
        files = match_pattern(directory, str(get_local_path(Path(pattern))))
        driver = head.rsplit("/", 1)[-1]
        return {key: Path(f'{driver}"{file.absolute()}"{variable}') for key, file in files.items()}
    literals = os.path.normpath(os.path.expanduser(pattern)).split("*")  # noqa: PTH111
    expression = re.compile("([^/]*)".join(re.escape(unicodedata.normalize("NFC", part)) for part in literals))
    skipped_endings = () if literals[-1].lower().endswith(_SIDECAR_ENDINGS) or len(literals) == 1 else _SIDECAR_ENDINGS
    wildcard = "*".join(map(glob.escape, literals))
    matches = {}
    # macOS decomposes accents in file names, and text editors do not.
    for spelling in dict.fromkeys(unicodedata.normalize(form, wildcard) for form in ("NFD", "NFC")):
        for name in glob.glob(spelling, root_dir=directory):  # noqa: PTH207
            match = expression.fullmatch(unicodedata.normalize("NFC", name))
            if match and not name.lower().endswith(skipped_endings):
                matches[match.groups()] = directory / name
    return dict(sorted(matches.items()))


def is_own_output(path: Path) -> bool:
    """Return whether `path` is a map, a probability raster or a picture that mir-jax wrote.

    Only the start of the file is read, unless it has a `.aux.xml`, where GDAL may keep the tag.
    """
    if path.suffix.lower() not in _OUTPUT_SUFFIXES:
        return False
    with contextlib.suppress(OSError, InputError):  # Opening the file as an image reports these.
        with path.open("rb", buffering=0) as file:
            header = file.read(_HEADER_BYTE_COUNT)
        if SOURCE_TAG.encode() in header or PICTURE_SOFTWARE.encode() in header:
            return True
        if os.path.exists(f"{path}.aux.xml"):  # noqa: PTH110
            with open_raster(path) as raster:
                return SOURCE_TAG in raster.tags()
    return False
