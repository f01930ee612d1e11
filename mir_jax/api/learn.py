"""`learn`: add classes to a stored model."""

from pathlib import Path
from typing import Any

from mir_jax.data.dataset import DatasetSource, open_dataset
from mir_jax.errors import InputError
from mir_jax.results import TrainResult
from mir_jax.runner import ClassSelection, run_steps
from mir_jax.runtime.context import configure_runtime
from mir_jax.store.model import find_step_directory, read_model
from mir_jax.training.settings import resolve_later_settings


@configure_runtime()
def learn(
    model: str | Path,
    dataset: DatasetSource,
    out: str | Path,
    *,
    classes: ClassSelection = None,
    setting: str | None = None,
    config: str | Path | None = None,
    input_check: bool = True,
    **options: Any,
) -> TrainResult:
    """Add classes to a model without any of its earlier data. The result is like that of `train`.

    Args:
        model: A step directory, or a run directory for its last finished step. It is not changed.
        dataset: A `dataset.toml`, its directory, a prepared TFDS directory, or what `open_dataset` returned.
        out: The new run directory.
        classes: The classes to add, in order. The default is those that the model lacks.
        setting: How many classes each step adds, such as "1-1s".
        config: A TOML file of `options`.
        input_check: Whether to refuse imagery that is unlike the model's training imagery.
        **options: The fields of `mir_jax.config.Settings`. Those that are not given are the model's.
    """
    step_directory = find_step_directory(model)
    run_directory = Path(out).resolve()
    if run_directory.is_relative_to(Path(model).resolve()) or run_directory == step_directory.resolve().parent:
        raise InputError(f"--out {out} would write into the model's directory, which is never changed. Choose another.")
    parent = read_model(step_directory, memory=True)
    settings = resolve_later_settings(parent, model, config, options)
    return run_steps(
        parent,
        open_dataset(dataset),
        Path(out),
        classes=classes,
        setting=setting,
        settings=settings,
        input_check=input_check,
        parent_directory=step_directory,
    )
