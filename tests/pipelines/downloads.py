"""Helpers that generate benchmark downloads and read prepared datasets."""

import io
import zipfile

import numpy as np
import pytest

from mir_jax.data.dataset import open_dataset


def create_stripes(label_count, height=24, width=56):
    """Return vertical stripes of the labels 0 to `label_count - 1`."""
    return np.broadcast_to(np.arange(width) * label_count // width, (height, width)).astype(np.uint8)


def create_zip(files):
    """Return the bytes of an archive of `files`, which maps names to bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def run_builder(builder, *arguments):
    builder.main(list(map(str, arguments)))


def capture_error(capsys, builder, *arguments):
    """Assert that `builder` exits with status 2, and return its standard error."""
    with pytest.raises(SystemExit, match="2"):
        run_builder(builder, *arguments)
    return capsys.readouterr().err


def read_scene_labels(directory, split, file_name=None):
    """Return the labels of the scene named `file_name`, or of the first scene."""
    scenes = open_dataset(directory).get_split(split)
    scene = next(scene for scene in scenes if file_name in (None, scene.path.name))
    return scene.open_labels(None, scene.grid).read(scene.grid.get_row_window(0, scene.grid.height))


def list_scene_names(directory):
    return {split: [scene.path.name for scene in scenes] for split, scenes in open_dataset(directory).splits.items()}


def count_scenes(directory):
    return {split: len(names) for split, names in list_scene_names(directory).items()}
