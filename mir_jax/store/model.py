"""A step directory: `model.json`, `weights/` and any `memory/`, which are all that mapping and the next step need."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path

from mir_jax.config import Settings
from mir_jax.data.inputs import InputSpec
from mir_jax.errors import DamagedFileError, InputError
from mir_jax.legend import Legend
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.layers import Params
from mir_jax.models.network import Network, count_parameters
from mir_jax.results import TrainingRecord
from mir_jax.runtime.atomic_write import write_atomically
from mir_jax.store import arrays
from mir_jax.store.migrations import migrate_memory, migrate_metadata
from mir_jax.validation import parse_record

FORMAT_VERSION = 5


@dataclass(frozen=True, kw_only=True)
class TrainedRegions:
    """Digests of the label regions that a model was trained on, so that `evaluate` can leave them out."""

    digests: tuple[str, ...] = ()
    is_complete: bool = False  # every step recorded its regions


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """The contents of `model.json`."""

    format: int = FORMAT_VERSION
    legend: Legend
    input_spec: InputSpec
    settings: Settings  # only what the next step inherits is stored; `crop` is also the window for mapping
    initial_crop: int  # the first step's crop, which can fix the shapes of the head's parameters
    stacked_head: str | None = None  # a second head, over the one that `settings` names
    stacked_step_count: int = 0  # how many of the last steps belong to `stacked_head`
    parameter_count: int = 0
    digest: str = ""  # of the weights
    memory_digest: str = ""  # of what the method carries to the next step, if anything
    trained_regions: TrainedRegions = TrainedRegions()
    training: TrainingRecord = dataclasses.field(default_factory=TrainingRecord)

    def create_network(self, compute_config: ComputeConfig) -> Network:
        """Create the model's network, to be computed as `compute_config` says."""
        return Network(
            self.settings.backbone,
            self.settings.head,
            self.legend.step_class_counts,
            self.initial_crop,
            len(self.input_spec.bands),
            compute_config,
            self.stacked_head,
            self.stacked_step_count,
        )


@dataclass(frozen=True)
class ModelState:
    """A model in memory."""

    metadata: ModelMetadata
    params: Params
    memory: Params = dataclasses.field(default_factory=dict)


def list_finished_steps(run_directory: Path) -> dict[int, Path]:
    """Return the step directories in `run_directory` by step number, in order."""
    paths = run_directory.iterdir() if run_directory.is_dir() else ()  # `glob` would hide a failure to list it
    return dict(sorted((int(match[1]), path) for path in paths if (match := re.fullmatch(r"step-(\d+)", path.name))))


def is_model(path: Path) -> bool:
    """Return whether `path` is a step directory or a run directory."""
    return (path / "model.json").is_file() or (path / "run.json").is_file() or bool(list_finished_steps(path))


def find_step_directory(path: str | Path) -> Path:
    """Return `path` if it is a step directory, or its last finished step if it is a run directory."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. A model is a run directory, or one of its step directories.")
    if (path / "model.json").is_file():
        return path
    if steps := list_finished_steps(path):
        return steps[max(steps)]
    if is_model(path):
        raise InputError(f"The run {path} has finished no step. Repeat its command to resume it.")
    raise InputError(f"{path} is not a model: it has no model.json and no step directory.")


def read_metadata(step_directory: Path) -> ModelMetadata:
    """Read the `model.json` in `step_directory`, of any supported format."""
    path = step_directory / "model.json"
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT_VERSION:
            raise InputError(
                f"{step_directory} has format {record['format']}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade mir-jax."
            )
        record = migrate_metadata(record)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{path} is missing or damaged. Copy the whole step directory again.") from error
    return parse_record(ModelMetadata, record, path)


def _read_verified_arrays(directory: Path, expected_digest: str) -> Params:
    tree = arrays.restore_arrays(directory)
    if arrays.compute_digest(tree) != expected_digest:
        raise DamagedFileError(f"{directory} is damaged, or is another model's. Copy the whole step directory again.")
    return tree


def read_model(path: str | Path, *, memory: bool = False) -> ModelState:
    """Read a model, and verify it against its digests.

    Args:
        path: A step directory or a run directory.
        memory: Whether to read `memory/` too, which only a further step needs.
    """
    step_directory = find_step_directory(path)
    metadata = read_metadata(step_directory)
    memory_arrays: Params = {}
    if memory and metadata.memory_digest:
        memory_arrays = _read_verified_arrays(step_directory / "memory", metadata.memory_digest)
        memory_arrays = migrate_memory(memory_arrays, metadata.format)
    return ModelState(metadata, _read_verified_arrays(step_directory / "weights", metadata.digest), memory_arrays)


def write_model(step_directory: Path, model: ModelState) -> None:
    """Write `model` to `step_directory`, which must be absent or empty. It appears complete or not at all."""
    metadata = dataclasses.replace(
        model.metadata,
        format=FORMAT_VERSION,
        parameter_count=count_parameters(model.metadata.create_network(ComputeConfig())),
        digest=arrays.compute_digest(model.params),
        memory_digest=arrays.compute_digest(model.memory) if model.memory else "",
    )
    with write_atomically(step_directory) as staging_directory:
        staging_directory.mkdir()
        arrays.save_arrays(staging_directory / "weights", model.params)
        if model.memory:
            arrays.save_arrays(staging_directory / "memory", model.memory)
        record = dataclasses.asdict(metadata) | {"settings": metadata.settings.get_inherited_options()}
        text = json.dumps(record, indent=1, ensure_ascii=False)
        (staging_directory / "model.json").write_text(text, encoding="utf-8")
