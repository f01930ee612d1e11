"""`train`: learn a new model."""

from pathlib import Path
from typing import Any

from mir_jax.data.dataset import DatasetSource, open_dataset
from mir_jax.results import TrainResult
from mir_jax.runner import ClassSelection, run_steps
from mir_jax.runtime.context import configure_runtime
from mir_jax.training.settings import resolve_settings


@configure_runtime()
def train(
    dataset: DatasetSource,
    out: str | Path,
    *,
    classes: ClassSelection = None,
    setting: str | None = None,
    config: str | Path | None = None,
    input_check: bool = True,
    **options: Any,
) -> TrainResult:
    """Learn classes in one step, or in the steps of a setting. Repeating the call resumes the run.

    Args:
        dataset: A `dataset.toml`, its directory, a prepared TFDS directory, or what `open_dataset` returned.
        out: The run directory.
        classes: The classes to learn, in order. The default is all.
        setting: How many classes each step adds, such as "3-2" or "1-1s".
        config: A TOML file of `options`.
        input_check: Whether to refuse `val` and `test` imagery that is unlike the training imagery.
        **options: The fields of `mir_jax.config.Settings`. They take precedence over `config`.

    Returns:
        The last step's directory as `model`, and each step's classes and scores as `steps`.
    """
    settings = resolve_settings({}, config, options)
    return run_steps(
        None,
        open_dataset(dataset),
        Path(out),
        classes=classes,
        setting=setting,
        settings=settings,
        input_check=input_check,
    )
