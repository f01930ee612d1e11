"""The rules for every output: what it may replace, how it is written, and how a failed write is reported."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mir_jax.errors import InputError
from mir_jax.inference.digests import has_valid_digest, store_digest
from mir_jax.runtime.atomic_write import write_atomically

_HEADER_SIZE = 512
_PROBE_SIZE = 2**20
_NOT_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Replace each character of `text` that XML or UTF-8 cannot hold with its Python escape sequence."""
    return _NOT_XML_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_occupied(path: Path) -> bool:
    """Return whether anything other than an empty file is at `path`."""
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)


def is_unedited_output(path: Path) -> bool:
    """Return whether `path` is a file that mir-jax wrote and that nobody has edited."""
    return path.is_file() and has_valid_digest(path)


def make_overwrite_error(paths: Sequence[Path], kind: str) -> InputError:
    """Return the error for existing `paths` that are not provably an unedited output of this `kind`."""
    return InputError(
        f"{' with '.join(map(str, paths))} is not one of mir-jax's unedited {kind}s, and is never overwritten. It is "
        "another program's, was edited, or is from a release that stored no digest. "
        "Move or delete it, or choose another name."
    )


def check_overwrite_allowed(path: Path, suffixes: tuple[str, ...], signature: bytes, kind: str) -> None:
    """Raise `InputError` unless a single-file output may be written to `path`.

    Args:
        path: The destination.
        suffixes: The allowed suffixes, in lower case.
        signature: Bytes that every output of this kind has near its start.
        kind: The output's name in messages, such as "report".
    """
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"The {kind} must be a {suffixes[0]} file, not {path}.")
    if not is_occupied(path):
        return
    if is_unedited_output(path):
        with path.open("rb") as file:
            if signature in file.read(_HEADER_SIZE):
                return
    raise make_overwrite_error([path], kind)


def write_output(path: Path, data: bytes) -> None:
    """Write `data` and its digest to `path` atomically. Call `check_overwrite_allowed` before computing `data`."""
    with write_atomically(path) as staging_path:
        staging_path.write_bytes(data)
        if staging_path.read_bytes() != data:
            raise OSError("it does not read back as written")
        store_digest(staging_path)
        if is_occupied(path) and not is_unedited_output(path):  # It was edited while `data` was computed.
            raise make_overwrite_error([path], "output")


@contextlib.contextmanager
def translate_library_errors(directory: Path, error_types: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn a library's write failure into an `OSError` with its cause.

    GDAL and SQLite discard `errno`, so the cause is found by appending to the largest file that they wrote.

    Args:
        directory: The staging directory that is being written to. Its files are unusable after a failure.
        error_types: The library's exceptions.
    """
    error_types = (OSError, *error_types)
    try:
        yield
    except error_types as error:
        if isinstance(error, OSError) and error.errno:
            raise
        files = [path for path in directory.rglob("*") if path.is_file()]
        with max(files, key=lambda path: path.stat().st_size, default=directory / "probe").open("ab") as file:
            file.write(bytes(_PROBE_SIZE))
        raise OSError(f"{str(error.__cause__ or error).rstrip('.')}; the disk is probably full") from error
