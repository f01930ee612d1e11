"""The exported onnx_path, run by the manual's code in a process that cannot import this package or JAX."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mir_jax
from mir_jax import InputError
from tests.files import read_raster

onnxruntime = pytest.importorskip("onnxruntime")
TESTS_DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_exported_model_gives_same_map(version, tmp_path):
    """The stored models are SegTokens on Swin, a ridge head stacked on that, and EHNet and DeepLab-v3 on a ResNet."""
    model_directory = TESTS_DIRECTORY / f"stored/format-{version}/model"
    onnx_path = tmp_path / "model.onnx"
    mir_jax.export(model_directory, onnx_path)
    model = mir_jax.load(model_directory, precision="float32")
    image = read_raster(model_directory.parent / "image.png")[:, :150, :141]
    np.save(tmp_path / "in.npy", image)
    [code] = re.findall(r"```python\n(.*?)```", (TESTS_DIRECTORY.parent / "docs/export.md").read_text(), re.DOTALL)
    code = f"import sys; sys.modules.update(jax=None, mir_jax=None)\n{code}"
    code += "np.save('out', map_scene('model.onnx', np.load('in.npy')))"
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True, check=False)
    assert (process.returncode, "initializer" in process.stderr) == (0, False), process.stderr
    actual = np.load(tmp_path / "out.npy")
    assert len(np.unique(actual)) > 2
    assert (actual == model.predict(image)).mean() >= 0.999

    session = onnxruntime.InferenceSession(onnx_path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert [c["name"] for c in metadata["classes"]] == model.legend.names
    window = np.ma.masked_array(image[:, : metadata["window"], : metadata["window"]])
    window[:, :9] = np.ma.masked
    classes = session.run(["classes"], {"pixels": window.astype("f").filled(np.nan)[None]})[0][0]
    assert (classes == model.predict(window)).mean() >= 0.999


def test_export_replaces_only_earlier_export(tmp_path):
    (tmp_path / "foreign.onnx").write_bytes(b"another model")
    for name, message in (("foreign.onnx", "never overwritten"), ("model.pt", r"must be a \.onnx")):
        with pytest.raises(InputError, match=message):
            mir_jax.export(TESTS_DIRECTORY / "stored/format-1/model", tmp_path / name)
