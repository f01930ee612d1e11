"""`export`: write a model that runs without this package."""

from pathlib import Path

from mir_jax.inference.onnx_export import PRODUCER, convert_to_onnx
from mir_jax.inference.outputs import check_overwrite_allowed, write_output
from mir_jax.results import ExportResult
from mir_jax.runtime.context import configure_runtime
from mir_jax.store.model import read_model


@configure_runtime()
def export(model: str | Path, out: str | Path) -> ExportResult:
    """Write an ONNX file that maps one window of raw pixels. It needs the extra `onnx`.

    Args:
        model: A run directory or a step directory.
        out: The `.onnx` file to write.
    """
    check_overwrite_allowed(Path(out), (".onnx",), PRODUCER.encode(), "export")
    write_output(Path(out), convert_to_onnx(read_model(model)))
    return {"export": str(out)}
