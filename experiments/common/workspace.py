"""Train and score models, reusing whatever an earlier row or command has finished."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mir_jax
from experiments.common.measures import Steps
from mir_jax.config import Settings
from mir_jax.methods import METHODS

Options = dict[str, Any]  # keyword arguments of `mir_jax.train`: any subset of the fields of `Settings`

# Run names are persistent: if one changes, its finished run trains again. So these fields are always hashed, and
# any other field of `Settings` only when it differs from its default.
_ALWAYS_HASHED_FIELDS = {
    "backbone",
    "batch_size",
    "confidence_weighting",
    "crop",
    "cropping",
    "epochs",
    "examples",
    "head",
    "holdout",
    "iterations",
    "learning_rate",
    "method",
    "method_options",
    "precision",
    "protocol",
    "recipe",
    "seed",
    "shots",
    "weight_decay",
    "weights",
}
_HEAD_NAMES_IN_RUN_NAMES = {"ridge": "segtoken"}


def _compute_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def format_run_name(settings: Settings, *identifiers: object) -> str:
    """Return the directory name `METHOD-HEAD-seedN-HASH` of a run.

    Args:
        settings: The run's settings. Those that may change when a run resumes are not hashed.
        identifiers: JSON values that also distinguish the run, such as its classes.
    """
    defaults = Settings().get_resume_key()
    key = {
        name: value
        for name, value in settings.get_resume_key().items()
        if name in _ALWAYS_HASHED_FIELDS or value != defaults[name]
    }
    key["head"] = _HEAD_NAMES_IN_RUN_NAMES.get(settings.head, settings.head)
    return f"{settings.method}-{key['head']}-seed{settings.seed}-{_compute_hash([key, *identifiers])}"


def _get_first_step_settings(settings: Settings) -> Settings:
    """Replace the method by the simplest that trains the same first step, so that methods share that run."""
    method = mir_jax.create_method(settings).get_first_step_method()
    method_name = next(name for name, method_class in METHODS.items() if method_class is type(method))
    method_options = dataclasses.asdict(method)
    return dataclasses.replace(settings, method=method_name, method_options=method_options, confidence_weighting="auto")


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A dataset, and the directory of its runs.

    Attributes:
        dataset_path: A `dataset.toml` or a prepared dataset.
        output_directory: Holds one directory for each run.
        split: The split to score on.
        scene_stride: Only every n-th scene of `split` is scored.
    """

    dataset_path: Path
    output_directory: Path
    split: str
    scene_stride: int = 1

    @functools.cached_property
    def _dataset(self) -> mir_jax.Dataset:
        return mir_jax.open_dataset(self.dataset_path)

    @functools.cached_property
    def _scored_dataset(self) -> mir_jax.Dataset:
        scenes = self._dataset.get_split(self.split)[:: self.scene_stride]
        return dataclasses.replace(self._dataset, splits={self.split: scenes})

    @functools.cached_property
    def _scored_dataset_hash(self) -> str:
        dataset = self._scored_dataset
        digests: dict[Path, str] = {}
        fingerprints = [scene.compute_fingerprint(digests) for scene in dataset.get_split(self.split)]
        return _compute_hash([repr(dataset.scheme), dataset.bands, fingerprints])

    def get_class_names(self) -> Sequence[str]:
        return list(self._dataset.scheme.classes)

    def train_models(self, steps: Steps, options: Options, later_options: Options) -> list[Path]:
        """Train the first step in one run and the later steps in another, and return each step's directory.

        Args:
            steps: The class names that each step adds.
            options: The options of every step.
            later_options: Overrides for the steps after the first.
        """
        settings = mir_jax.resolve_settings({}, None, options)
        if settings.validate == "auto" and not settings.holdout and "val" not in self._dataset.splits:
            settings = dataclasses.replace(settings, validate="off")  # No table uses cross-validated scores.
        first_settings = _get_first_step_settings(settings)
        first_run = self.output_directory / format_run_name(first_settings, steps[0])
        result = mir_jax.train(self.dataset_path, first_run, classes=steps[0], **dataclasses.asdict(first_settings))
        first_model = Path(result["model"])
        if len(steps) == 1:
            return [first_model]

        later_settings = mir_jax.resolve_settings(dataclasses.asdict(settings), None, later_options)
        protocol = later_settings.protocol or "overlapped"
        later_settings = dataclasses.replace(later_settings, weights=None, protocol=protocol)
        later_run = self.output_directory / format_run_name(later_settings, steps, first_run.name)
        mir_jax.learn(
            first_model,
            self.dataset_path,
            later_run,
            classes=[name for names in steps[1:] for name in names],
            setting="-".join(str(len(names)) for names in steps[1:]),
            **dataclasses.asdict(later_settings),
        )
        return [first_model, *(later_run / f"step-{number}" for number in range(2, len(steps) + 1))]

    def score_model(self, step_directory: Path) -> dict[str, float | None]:
        """Return each class's IoU. Scores are cached beside `step_directory`, keyed by the scored data."""
        file = step_directory.with_name(f"scores-{step_directory.name}-{self.split}-{self._scored_dataset_hash}.json")
        if not file.exists():
            # A benchmark's scenes are all scored, however much they differ from its training scenes.
            scores = mir_jax.evaluate(step_directory, self._scored_dataset, split=self.split, input_check=False)
            partial_file = file.with_suffix(".partial")
            partial_file.write_text(json.dumps(scores))
            partial_file.replace(file)
        return json.loads(file.read_text())["iou"]
