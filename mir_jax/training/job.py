"""Check a request to train, and plan all its steps. Both the commands and `Segmenter` start here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mir_jax.config import Settings
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.holdout import choose_held_out_regions
from mir_jax.data.inputs import InputSpec
from mir_jax.data.regions import Region, list_regions, select_regions
from mir_jax.data.scenes import Dataset
from mir_jax.data.tiles import Tiles
from mir_jax.errors import InputError
from mir_jax.legend import Legend
from mir_jax.models.registry import BACKBONES
from mir_jax.store.model import ModelMetadata, ModelState, TrainedRegions
from mir_jax.store.pretrained import load_pretrained_params
from mir_jax.training.step_plan import StepPlan, plan_steps

TileLoader = Callable[[Dataset, InputSpec, int, int], Tiles]  # also takes the crop and the stride
_MAX_REGION_PIXELS = 2**26  # in labelled tiles; the regions of a larger training set are not listed
_MAX_REGION_DIGESTS = 20_000  # in one model


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Steps that are ready to run."""

    dataset: Dataset  # with any held-out labels as its `val` split
    initial_model: ModelState  # the parent model, or pretrained weights with no class
    plans: list[StepPlan]
    regions: list[Region] | None  # of the training split, unless there is a `val` split or they are too many

    @property
    def tiles(self) -> Tiles:
        """The training split's tiles."""
        return self.plans[0].tiles

    @property
    def settings(self) -> Settings:
        """The settings of all steps."""
        return self.plans[0].settings


def _hold_out(dataset: Dataset, settings: Settings) -> tuple[Dataset, list[Region]]:
    """Return `dataset` with a `val` split taken from its training split, and the regions that remain for training."""
    if "val" in dataset.splits:
        raise InputError(f"{dataset.path} has a [[val]] split already, so leave out --holdout.")
    regions = list_regions(dataset)
    is_held_out = choose_held_out_regions(dataset, regions, settings.holdout, settings.seed)
    training_regions = [region for region, is_held in zip(regions, is_held_out, strict=True) if not is_held]
    return select_regions(dataset, regions, train=~is_held_out, val=is_held_out), training_regions


def _record_regions(previous: TrainedRegions, regions: Sequence[Region] | None) -> TrainedRegions:
    digests = sorted({*previous.digests, *(region.digest for region in regions or ())})
    if regions is None or len(digests) > _MAX_REGION_DIGESTS:
        return replace(previous, is_complete=False)
    return replace(previous, digests=tuple(digests))


def plan_job(
    parent: ModelState | None,
    dataset: Dataset,
    step_classes: Sequence[Sequence[str]],
    settings: Settings,
    load_tiles: TileLoader,
    *,
    input_check: bool = True,
) -> TrainingJob:
    """Check the data, load any pretrained weights, cut the tiles and plan the steps. Nothing is compiled.

    Args:
        parent: The model to add classes to, with its memory, or None to start a new one.
        dataset: The training data.
        step_classes: The class names of each step.
        settings: The settings of all steps.
        load_tiles: Cuts the training split, in memory or through the cache.
        input_check: Whether to refuse imagery that is unlike the training data.
    """
    input_spec = resolve_input_spec(dataset, parent.metadata.input_spec if parent else None, input_check=input_check)
    if parent:
        params = parent.params
    else:
        params = load_pretrained_params(settings.backbone, settings.weights, len(input_spec.bands))
    regions = trained_regions = None
    if settings.holdout:
        dataset, trained_regions = _hold_out(dataset, settings)
    tiles = load_tiles(dataset, input_spec, settings.crop, settings.tile_stride)
    dataset.scheme.check_completeness(tiles.label_counts.sum(0))
    if "val" not in dataset.splits and len(tiles.label_counts) * settings.crop**2 <= _MAX_REGION_PIXELS:
        regions = trained_regions = list_regions(dataset)

    if parent:
        metadata = replace(parent.metadata, input_spec=input_spec)
    else:
        encoder = BACKBONES[settings.backbone]
        metadata = ModelMetadata(
            legend=Legend.create_empty(dataset.scheme),
            input_spec=input_spec.with_normalization(tiles.mean, tiles.std, (encoder.pixel_mean, encoder.pixel_std)),
            settings=settings,
            initial_crop=settings.crop,
            trained_regions=TrainedRegions(is_complete=True),
        )
    metadata = replace(metadata, trained_regions=_record_regions(metadata.trained_regions, trained_regions))
    return TrainingJob(
        dataset=dataset,
        initial_model=ModelState(metadata, params, parent.memory if parent else {}),
        plans=list(plan_steps(metadata, step_classes, dataset, tiles, settings)),
        regions=regions,
    )
