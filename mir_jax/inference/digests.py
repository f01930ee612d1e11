"""Content digests, stored in each output, that prove that mir-jax wrote it and that nobody has edited it since.

Most formats end with a trailer that holds the SHA-256 of the preceding bytes. A GIS rewrites a GeoPackage or an
`.aux.xml` when it merely opens one, so their digests cover the content and omit whatever is derived from it.
"""

import contextlib
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from xml.etree import ElementTree

_KEY = "mir_jax_sha256"
_DIGEST_LENGTH = 64
_CHUNK_SIZE = 2**20
_DERIVED_TABLE_PREFIXES = ("sqlite_", "rtree_", "gpkg_ogr_contents", "gpkg_extensions")


def _create_png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def _create_protobuf_field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2, len(data)]) + data  # Valid for number < 16 and len(data) < 128.


def _create_png_trailer(digest: str) -> bytes:
    return _create_png_chunk(b"tEXt", f"{_KEY}\0{digest}".encode()) + _PNG_END


def _create_onnx_trailer(digest: str) -> bytes:
    """Return one more entry of `ModelProto.metadata_props`. Its value is JSON, like the others."""
    entry = _create_protobuf_field(1, _KEY.encode()) + _create_protobuf_field(2, f'"{digest}"'.encode())
    return _create_protobuf_field(14, entry)


_PNG_END = _create_png_chunk(b"IEND", b"")
# By suffix: the ending that a complete file has, and the function that gives the trailer to replace it with.
_TRAILERS: dict[str, tuple[bytes, Callable[[str], bytes]]] = {
    ".png": (_PNG_END, _create_png_trailer),
    ".onnx": (b"", _create_onnx_trailer),
    ".geojson": (b"}\n", lambda digest: f',\n"{_KEY}": "{digest}"}}\n'.encode()),
    **dict.fromkeys((".tif", ".tiff"), (b"", lambda digest: f"\n{_KEY}={digest}\n".encode())),
    **dict.fromkeys((".html", ".htm"), (b"", lambda digest: f"\n<!-- {_KEY}={digest} -->\n".encode())),
}


def _hash_prefix(path: Path, byte_count: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, byte_count, _CHUNK_SIZE):
            digest.update(file.read(min(_CHUNK_SIZE, byte_count - offset)))
    return digest.hexdigest()


def _read_ending(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - byte_count))
        return file.read()


def store_digest(path: Path) -> None:
    """Store the digest of the complete file `path` in it. Its suffix gives its format.

    Raises:
        OSError: If the file is truncated or cannot be written.
    """
    if path.suffix.lower() == ".gpkg":
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE gpkg_contents SET description = ?", [_describe_geopackage(database)])
        return
    ending, create_trailer = _TRAILERS[path.suffix.lower()]
    if _read_ending(path, len(ending)) != ending:
        raise OSError("the file is truncated")
    body_size = path.stat().st_size - len(ending)
    trailer = create_trailer(_hash_prefix(path, body_size))
    with path.open("r+b") as file:
        file.seek(-len(ending), os.SEEK_END)
        file.write(trailer)


def has_valid_digest(path: Path) -> bool:
    """Return whether the file `path` holds the digest of its present content."""
    if path.suffix.lower() == ".gpkg":
        return _has_valid_geopackage_digest(path)
    _, create_trailer = _TRAILERS[path.suffix.lower()]
    trailer_size = len(create_trailer("0" * _DIGEST_LENGTH))
    trailer = _read_ending(path, trailer_size)
    if _KEY.encode() not in trailer:  # Spares reading a large file that is not an output.
        return False
    return trailer == create_trailer(_hash_prefix(path, path.stat().st_size - trailer_size))


def _describe_geopackage(database: sqlite3.Connection) -> str:
    """Return the layer description that holds the digest of every table's and view's definition and rows."""
    digest = hashlib.sha256()
    tables = database.execute("SELECT name, type, sql FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name")
    for name, kind, definition in tables.fetchall():
        if name.startswith(_DERIVED_TABLE_PREFIXES):
            continue
        digest.update(definition.encode())
        if kind == "view":
            continue
        # The other columns of gpkg_contents are this digest, a timestamp and the cached extent.
        columns = "table_name, data_type, identifier, srs_id" if name == "gpkg_contents" else "*"
        for row in database.execute(f'SELECT {columns} FROM "{name.replace('"', '""')}"'):
            for value in row:
                digest.update(value if isinstance(value, bytes) else ascii(value).encode() + b",")
    return f"{_KEY}={digest.hexdigest()}"


def _has_valid_geopackage_digest(path: Path) -> bool:
    uri = f"{path.absolute().as_uri()}?immutable=1"  # Takes no lock, and creates no -wal or -shm file.
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            descriptions = [str(text) for (text,) in database.execute("SELECT description FROM gpkg_contents")]
            if len(descriptions) != 1 or not descriptions[0].startswith(_KEY):
                return False
            return descriptions[0] == _describe_geopackage(database)
    except sqlite3.Error:
        return False


def _canonicalize_sidecar(element: ElementTree.Element, band_descriptions: Collection[str] | None) -> list:
    """Return the content of an `.aux.xml` element, or `[]` if it holds only what GDAL derives from the raster."""
    text = (element.text or "").strip()
    is_derived = (
        element.tag == "Histograms"
        or element.get("key", "").startswith("STATISTICS_")
        or element.get("domain") in ("IMAGE_STRUCTURE", _KEY)
        or (element.tag == "Description" and (band_descriptions is None or text in band_descriptions))
    )
    if is_derived:
        return []
    children = [content for child in element if (content := _canonicalize_sidecar(child, band_descriptions))]
    if not children and element.tag in ("PAMDataset", "PAMRasterBand", "Metadata"):
        return []
    attributes = sorted((name, value) for name, value in element.items() if not name.endswith("AsString"))
    # The sort is stable, so siblings of one kind, such as categories, keep their order.
    return [element.tag, attributes, text, sorted(children, key=lambda child: child[:2])]


def _hash_sidecar(content: list) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()


def write_sidecar(path: Path, root: ElementTree.Element) -> None:
    """Add its digest to the `PAMDataset` element `root`, and write it to the `.aux.xml` file `path`."""
    digest = _hash_sidecar(_canonicalize_sidecar(root, None))
    metadata = ElementTree.SubElement(root, "Metadata", domain=_KEY)
    ElementTree.SubElement(metadata, "MDI", key="digest").text = digest
    path.write_bytes(ElementTree.tostring(root, encoding="utf-8"))


def is_sidecar_unedited(path: Path, band_descriptions: Collection[str] | None) -> bool:
    """Return whether an `.aux.xml` file holds only statistics and what `write_sidecar` wrote.

    Args:
        path: The file.
        band_descriptions: Those in the raster, which GDAL copies along with statistics. None if the raster is gone.
    """
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError:
        return False
    content = _canonicalize_sidecar(root, band_descriptions)
    return not content or root.findtext(f"Metadata[@domain='{_KEY}']/MDI") == _hash_sidecar(content)
