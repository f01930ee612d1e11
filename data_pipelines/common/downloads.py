"""Find a benchmark's files in its download, whether they are archived, unpacked or behind symbolic links."""

import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from mir_jax import InputError

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.gz)$", re.IGNORECASE)
_MAX_LISTED_NAMES = 40


class Requirement(NamedTuple):
    """File names that a builder needs from one part of a download."""

    names: Iterable[str]
    available: Mapping[str, Path]  # the candidate files, by name
    source: str  # the archive or directory that supplies them, for the error message


@dataclass
class Download:
    """The files of a download that match a builder's pattern.

    A file's logical path runs through symbolic links and archives as through directories, for example
    `download/Potsdam.zip/2_Ortho_RGB.zip/top_potsdam_2_10_RGB.tif`.
    """

    root: Path
    files: dict[str, Path] = field(default_factory=dict)  # the readable file for each logical path
    broken_links: list[Path] = field(default_factory=list)

    def index_by_name(self, pattern: str = "") -> dict[str, Path]:
        """Return the files whose logical path matches the regular expression `pattern`, keyed by file name."""
        return {file.name: file for logical_path, file in self.files.items() if re.search(pattern, logical_path)}

    def check_complete(self, *requirements: Requirement) -> None:
        """Raise an `InputError` that lists every file of `requirements` that is missing."""
        lines = []
        for requirement in requirements:
            missing_names = [name for name in requirement.names if name not in requirement.available]
            if missing_names:
                lines.append(f"From {requirement.source}: {_format_names(missing_names)}.")
        if not lines:
            return
        if self.broken_links:
            lines.append(f"These symbolic links have no target: {_format_names(list(map(str, self.broken_links)))}.")
        heading = f"The download in {self.root} is incomplete. Add these files, zipped or unpacked."
        raise InputError("\n".join([heading, *lines]))


def scan_download(root: Path, pattern: str, scratch_directory: Path) -> Download:
    """Find the files of a download, and extract those that are in archives.

    Args:
        root: A directory of archives or unpacked files, or one archive. Symbolic links are followed.
        pattern: A regular expression that selects files by their logical path.
        scratch_directory: Receives the extracted files, and must outlive the result.

    Raises:
        InputError: If `root` does not exist or an archive is damaged.
    """
    if not root.exists():
        raise InputError(f"{root} does not exist. Give the directory that holds the download.")
    download = Download(root)
    selector = re.compile(pattern)
    for file in list(_walk_files(root)):
        if not file.exists():
            download.broken_links.append(file)
            continue
        logical_path = (PurePosixPath(root.absolute().name) / file.relative_to(root)).as_posix()
        if file.is_symlink() and _is_archive(file.resolve().name) and not _is_archive(file.name):
            logical_path += f"/{file.resolve().name}"
        download.files.update(_select_files(logical_path, file, selector, scratch_directory))
    return download


def _format_names(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    unlisted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {unlisted_count:,} more" if unlisted_count > 0 else text


def _is_archive(name: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(name))


def _is_apple_double(name: str) -> bool:
    """Return whether `name` is one of the `._NAME` metadata files that macOS adds to archives and disks."""
    return PurePosixPath(name).name.startswith("._")


def _walk_files(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under `path` in sorted order. A symbolic link to one of `ancestors` is a cycle, and skipped."""
    if not path.is_dir():
        if not _is_apple_double(path.name):
            yield path
        return
    target = path.resolve()
    if target in ancestors:
        return
    ancestors |= {target}
    for child in sorted(path.glob("*")):  # unlike iterdir, glob skips unreadable directories such as lost+found
        yield from _walk_files(child, ancestors)


def _select_files(
    logical_path: str, file: Path, selector: re.Pattern[str], scratch_directory: Path
) -> Iterator[tuple[str, Path]]:
    """Yield the logical path and location of `file` if it is selected, or of its selected members, recursively."""
    if selector.search(logical_path):
        yield logical_path, file
        return
    if not _is_archive(logical_path):
        return
    output_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    directory_indices: dict[PurePosixPath, int] = {}
    try:
        for member_name, stream in _open_members(logical_path, file, selector):
            # Member directories are replaced by indices, so that no member name can escape `output_directory`.
            member = PurePosixPath(member_name)
            directory_index = directory_indices.setdefault(member.parent, len(directory_indices))
            extracted_file = output_directory / str(directory_index) / member.name
            extracted_file.parent.mkdir(exist_ok=True)
            with extracted_file.open("wb") as output:
                shutil.copyfileobj(stream, output)
            yield from _select_files(f"{logical_path}/{member_name}", extracted_file, selector, scratch_directory)
            if _is_archive(member_name):
                extracted_file.unlink()
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise InputError(f"{logical_path} is damaged or truncated ({error}). Download it again.") from error


def _open_members(logical_path: str, archive: Path, selector: re.Pattern[str]) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and stream of each member of `archive` that is selected or is itself an archive."""

    def is_needed(name: str) -> bool:
        return not _is_apple_double(name) and (_is_archive(name) or bool(selector.search(f"{logical_path}/{name}")))

    if logical_path.lower().endswith(".zip"):
        with zipfile.ZipFile(archive) as zip_file:
            for name in filter(is_needed, zip_file.namelist()):
                yield name, zip_file.open(name)
        return
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            stream = tar_file.extractfile(member) if member.isfile() and is_needed(member.name) else None
            if stream:
                yield member.name, stream
