"""`inspect`: describe a dataset or a model."""

import dataclasses
import json
from pathlib import Path

from mir_jax.data.description import describe_dataset
from mir_jax.errors import InputError
from mir_jax.results import DatasetDescription, ModelDescription
from mir_jax.store.model import ModelMetadata, find_step_directory, is_model, read_metadata


def inspect(path: str | Path, *, sheet: str | Path | None = None) -> DatasetDescription | ModelDescription:
    """Describe a model, or a dataset with all its problems.

    Args:
        path: A dataset, a run directory or a step directory.
        sheet: A PNG file in which to draw a dataset's images beside their labels.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a dataset.toml, its directory, or a run or step directory.")
    if is_model(path):
        if sheet:
            raise InputError(f"--sheet draws a dataset, but {path} is a model.")
        return _describe_model(read_metadata(find_step_directory(path)))
    description = describe_dataset(path)
    if sheet:
        from mir_jax.reporting.figures import draw_contact_sheet

        draw_contact_sheet(path, Path(sheet))
    return description


def _describe_model(metadata: ModelMetadata) -> ModelDescription:
    legend = metadata.legend
    inputs = json.loads(json.dumps(dataclasses.asdict(metadata.input_spec)))  # Tuples become lists, as in --json.
    inputs["available"] = inputs.pop("source_band_count")
    return ModelDescription(
        kind="model",
        classes=list(dataclasses.asdict(legend)["classes"]),
        background=legend.background,
        nodata=legend.nodata,
        complete=not legend.predicts_background,
        parameters=metadata.parameter_count,
        format=metadata.format,
        inputs=inputs,
        settings=metadata.settings.get_inherited_options(),
        training=metadata.training,
    )
