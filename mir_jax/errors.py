"""The exceptions that end a command with exit status 2, and the messages for failures of the operating system."""

import contextlib
import difflib
import errno
import os
from collections.abc import Iterable, Iterator

_FREE_SPACE_FIX = "Free some space, and repeat the command."
_DESCRIPTOR_FIX = "Raise the limit on open files, for example with `ulimit -n 4096`, and repeat the command."
_PERMISSION_FIX = "Check its permissions, or choose another path."
_FIX_BY_ERRNO = {
    errno.ENOSPC: _FREE_SPACE_FIX,
    errno.EDQUOT: _FREE_SPACE_FIX,
    errno.EFBIG: _FREE_SPACE_FIX,
    errno.ENFILE: "Close other programs, and repeat the command.",
    errno.EMFILE: _DESCRIPTOR_FIX,
    errno.EACCES: _PERMISSION_FIX,
    errno.EPERM: _PERMISSION_FIX,
    errno.EROFS: "Choose a path on a writable file system.",
    errno.EIO: "Check the disk or the network mount, and repeat the command.",
    errno.ESTALE: "Check the network mount, and repeat the command.",
    errno.ENOMEM: "Free some memory, and repeat the command.",
}


class InputError(Exception):
    """The input or environment is unusable. The message names the file or value, the cause and the fix."""


class DamagedFileError(InputError):
    """A stored file is readable, but its contents are incomplete or corrupt. Reading it again cannot succeed."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Create the error for an invalid name, suggesting the most similar valid one.

    Args:
        kind: What the name identifies, such as "backbone".
        name: The invalid name.
        known: The valid names.
    """
    choices = list(known)
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return InputError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices)}.")


def find_system_errno(error: BaseException) -> int | None:
    """Return the errno of the resource, permission or device failure that caused `error`, or None.

    GDAL, TensorStore and ArrayRecord report it only in the text of their own exceptions, so the text is searched.

    Args:
        error: The exception. Its chain of `__cause__` is searched too.
    """
    if isinstance(error, OSError) and error.errno in _FIX_BY_ERRNO:
        return error.errno
    for code in _FIX_BY_ERRNO:
        if os.strerror(code) in str(error):
            return code
    return find_system_errno(error.__cause__) if error.__cause__ else None


def describe_errno(code: int) -> str:
    """Return the cause that the errno `code` stands for, and its fix if one is known."""
    return f"{os.strerror(code)}. {_FIX_BY_ERRNO.get(code, '')}".rstrip()


def describe_error(error: InputError | OSError) -> str:
    """Return the message to show for `error`. That of an OSError names the file, the cause and any known fix."""
    if not isinstance(error, OSError) or not error.errno or error.errno < 0:
        return str(error)
    paths = " -> ".join(str(path) for path in (error.filename, error.filename2) if path is not None)
    return f"{paths}: {describe_errno(error.errno)}" if paths else describe_errno(error.errno)


@contextlib.contextmanager
def translate_write_errors(path: object) -> Iterator[None]:
    """Turn a failure of the operating system in the block, such as a full disk, into an `InputError`.

    Args:
        path: The file or directory that the block writes, for the message.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        code = find_system_errno(error)
        if code is None:
            raise
        raise InputError(f"Cannot write {path}: {describe_errno(code)}") from error


@contextlib.contextmanager
def translate_descriptor_errors() -> Iterator[None]:
    """Report exhausted file descriptors as such, even where the block blamed the file that it could not open."""
    try:
        yield
    except Exception as error:
        if find_system_errno(error) != errno.EMFILE or _DESCRIPTOR_FIX in str(error):
            raise
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise InputError(describe_error(error)) from error
        raise InputError(f"{describe_errno(errno.EMFILE)} It caused this error: {error}") from error
