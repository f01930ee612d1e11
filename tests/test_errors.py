"""Messages for failures of the operating system."""

import errno
import os

import pytest

from mir_jax.errors import InputError, describe_error, translate_descriptor_errors, translate_write_errors


def test_os_error_names_file_and_cause(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        (tmp_path / "absent").read_text()
    assert describe_error(raised.value) == f"{tmp_path / 'absent'}: No such file or directory."


@pytest.mark.parametrize(
    ("code", "fix"),
    [(errno.ENOSPC, "Free some space"), (errno.EROFS, "writable file system"), (errno.EMFILE, "ulimit -n")],
)
def test_write_error_is_found_in_library_message(code, fix):
    with (
        pytest.raises(InputError, match=f"Cannot write out: {os.strerror(code)}.*{fix}"),
        translate_write_errors("out"),
    ):
        raise ValueError(f"UNKNOWN: Error writing local file [OS error {code}: {os.strerror(code)}]")


def test_unrelated_exception_is_not_translated():
    with pytest.raises(KeyError), translate_descriptor_errors(), translate_write_errors("out"):
        raise KeyError("name")


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EMFILE, os.strerror(errno.EMFILE), "shard-7"),
        RuntimeError("open() failed: Too many open files; shard-7"),
    ],
)
def test_descriptor_limit_is_explained_once(error):
    with (
        pytest.raises(InputError, match="shard-7") as raised,
        translate_descriptor_errors(),
        translate_descriptor_errors(),
    ):
        raise error
    assert str(raised.value).count("ulimit -n") == 1


def test_descriptor_limit_overrides_wrong_diagnosis():
    with pytest.raises(InputError, match=r"^Too many open files.*scene\.tif"), translate_descriptor_errors():
        raise InputError("scene.tif is not a raster.") from OSError(errno.EMFILE, os.strerror(errno.EMFILE))
