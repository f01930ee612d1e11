"""Fault injection for tests of failed writes."""

import contextlib
import errno
import itertools
import os
import resource
from unittest import mock


def read_tree(directory):
    """Return the bytes of every file under `directory`, and None for every subdirectory, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None for path in directory.rglob("*")
    }


@contextlib.contextmanager
def fail_call(function_name, call_index):
    """Make call number `call_index` of `os.<function_name>` raise EIO. Yield the list of injected errors."""
    function = getattr(os, function_name)
    counter = itertools.count()
    injected = []

    def call_or_fail(*arguments, **options):
        if next(counter) == call_index:
            injected.append(OSError(errno.EIO, os.strerror(errno.EIO)))
            raise injected[0]
        return function(*arguments, **options)

    with mock.patch.object(os, function_name, call_or_fail):
        yield injected


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make the kernel cut short every write past `byte_count` bytes of a file. Python ignores SIGXFSZ."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
