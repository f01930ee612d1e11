"""`Segmenter`: fit, extend and apply a model on arrays in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from rasterio.windows import Window

from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.data.images import ArrayImage
from mir_jax.data.labels import Labels
from mir_jax.data.scenes import Dataset, Scene
from mir_jax.data.tiles import extract_tiles
from mir_jax.errors import InputError
from mir_jax.inference.model import Model
from mir_jax.legend import IGNORE, LabelScheme, check_class_names
from mir_jax.metrics import create_empty_scores
from mir_jax.runtime.context import configure_runtime
from mir_jax.store.model import ModelState, read_model, write_model
from mir_jax.training.job import plan_job
from mir_jax.training.settings import resolve_later_settings, resolve_settings
from mir_jax.training.step import fit_step

_DEFAULT_OPTIONS = {"method": "quick", "backbone": "swin-t"}  # unless `method` is given
_MAX_LABEL_VALUE = 2**16 - 1


@dataclass(frozen=True)
class _ArrayScene(Scene, Labels):
    pixels: np.ndarray  # (band, y, x)
    labels: np.ndarray  # (y, x): 0, IGNORE, or a class's index from 1

    @property
    def path(self) -> Path:
        return Path("image")

    def open_image(self, bands: Sequence[int] | None = None) -> Image:
        return ArrayImage(self.pixels, bands, detect_fill=True)

    def open_labels(self, image: Image, grid: Grid) -> Labels:
        return self

    def read(self, window: Window) -> np.ndarray:
        return self.labels[window.toslices()]

    def compute_fingerprint(self, digests: dict[Path, str]) -> str:
        raise TypeError("An array's tiles are not cached.")


def _move_bands_first(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `image` as (band, y, x). Its spatial axes are those that match `shape`, the labels'."""
    if image.dtype.kind in "biuf" and image.size and len(shape) == 2:
        if image.shape == shape:
            return image[None]
        if image.shape[:-1] == shape:
            return image.transpose(2, 0, 1)
        if image.shape[1:] == shape:
            return image
    raise InputError(
        f"The image is {image.dtype} of shape {image.shape}, and the labels have shape {shape}. "
        "Give numbers of shape (height, width, bands) and (height, width)."
    )


def _read_label_values(labels: np.ndarray) -> np.ndarray:
    """Return `labels` as integers, with -1 where they are masked, NaN or negative."""
    values = np.ma.getdata(labels)
    if values.dtype.kind in "biuf":
        values = np.where(~np.ma.getmaskarray(labels) & (values >= 0), values, np.int32(-1))
        if (values % 1 == 0).all() and values.max() <= _MAX_LABEL_VALUE:
            return values.astype(np.int32)
    raise InputError(f"The labels must be whole numbers up to {_MAX_LABEL_VALUE}. They are {values.dtype}.")


class Segmenter:
    """A model that learns from arrays, with the interface of a scikit-learn estimator. It writes no file until `save`.

    Each label value is a class, and maps have the same values. Pixels that are negative, NaN, masked or 255 are
    unlabelled. So are those of 0, unless the labels hold a negative value or 255: then 0 is background.
    """

    def __init__(
        self,
        *,
        classes: Mapping[str, int] | None = None,
        background: Sequence[int] | None = None,
        ignore: Sequence[int] | None = None,
        input_check: bool = True,
        **options: Any,
    ) -> None:
        """Check the options. Nothing is loaded yet.

        Args:
            classes: Names for label values, such as `{"water": 1}`. Another value n is named `class_n`. A named
                value is a class, even if it is 0 or 255.
            background: The label values that mean "none of the classes". Without any, every pixel gets a class.
            ignore: The label values that mean "unlabelled", in place of 0 and 255.
            input_check: Whether to refuse values that are unlike the training imagery's.
            **options: The fields of `mir_jax.config.Settings`. Without `method`, they default to `quick` on `swin-t`.
        """
        self._name_by_value = {value: name for name, value in (classes or {}).items()}
        self._background = background
        self._ignore = ignore
        self._input_check = input_check
        self._options = options
        self._state: ModelState | None = None
        self._model: Model | None = None
        self._settings = resolve_settings({}, None, options if "method" in options else _DEFAULT_OPTIONS | options)
        if self._settings.holdout:
            raise InputError("A Segmenter scores nothing, so it takes no holdout. Use mir_jax.train for that.")

    @classmethod
    @configure_runtime()
    def load(cls, path: str | Path, **options: Any) -> Self:
        """Open the stored model `path`, to apply or extend it. `options` are as for the constructor."""
        state = read_model(path, memory=True)
        segmenter = cls(**options)
        segmenter._settings = resolve_later_settings(state, path, None, segmenter._options)
        segmenter._set_state(state)
        return segmenter

    @property
    def classes_(self) -> np.ndarray:
        """The label value of each column of `predict_proba`. Background comes first, if the model predicts it."""
        legend = self._get_model().legend
        return np.array(legend.values if legend.predicts_background else legend.values[1:])

    def fit(self, image: np.ndarray, labels: np.ndarray) -> Self:
        """Learn the classes in `labels`, replacing whatever was learned before.

        Args:
            image: (height, width, bands), (bands, height, width) or (height, width). NaN and masked pixels are nodata.
            labels: (height, width), of whole numbers.
        """
        return self._fit_step(None, image, labels)

    def partial_fit(self, image: np.ndarray, labels: np.ndarray) -> Self:
        """Add the new classes in `labels` without the earlier data. On an unfitted segmenter, this is `fit`.

        Args:
            image: As for `fit`, with the same bands.
            labels: As for `fit`. They must hold a new class, and may also hold known ones.
        """
        return self._fit_step(self._state, image, labels)

    def predict(self, image: np.ndarray) -> np.ndarray:
        """Return the label value of each pixel of `image`, (height, width). Nodata is 255, unless a class has that."""
        return self._get_model().predict(image, input_check=self._input_check)

    def predict_proba(self, image: np.ndarray) -> np.ndarray:
        """Return the probabilities of `image`, (height, width, len(classes_)). Nodata is NaN."""
        return self._get_model().probabilities(image, input_check=self._input_check)[..., -len(self.classes_) :]

    def save(self, directory: str | Path) -> None:
        """Write the model to `directory`, which must be new or empty. Every command accepts it as MODEL."""
        directory = Path(directory)
        self._get_model()
        assert self._state
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(f"{directory} exists and is not empty, and is never overwritten. Choose another.")
        write_model(directory, self._state)

    def _get_model(self) -> Model:
        if self._model is None:
            raise InputError("This Segmenter has learned nothing yet. Call fit first.")
        return self._model

    def _set_state(self, state: ModelState) -> None:
        self._model = Model(state, self._settings.precision)
        self._state = state

    def _create_dataset(self, parent: ModelState | None, image: np.ndarray, labels: np.ndarray) -> Dataset:
        pixels = _move_bands_first(np.asanyarray(image), np.shape(labels))
        values = _read_label_values(labels)
        name_by_value = dict(self._name_by_value)
        if parent:
            name_by_value |= {map_class.value: map_class.name for map_class in parent.metadata.legend.classes}
        present_values = set(np.unique(values).tolist())
        ignore = {0, IGNORE} - name_by_value.keys() if self._ignore is None else set(self._ignore)
        background = set(self._background or ())
        has_other_marker = IGNORE in present_values & ignore or bool((np.ma.filled(labels, 0) < 0).any())
        if self._background is None and self._ignore is None and has_other_marker:
            background = {0} & ignore & present_values
        class_values = sorted(present_values - {-1} - ignore - background)
        if not class_values:
            raise InputError(f"The labels hold no class, only the values {sorted(present_values)}. See `ignore`.")
        classes = {name_by_value.get(value, f"class_{value}"): (value,) for value in class_values}
        check_class_names(classes)

        table = np.full(_MAX_LABEL_VALUE + 2, IGNORE, np.uint8)  # the last entry is for -1
        table[list(background)] = 0
        table[class_values] = range(1, len(class_values) + 1)
        scheme = LabelScheme(classes=classes, background=tuple(background), complete=not parent and not background)
        return Dataset(
            path=Path("labels"), scheme=scheme, bands=None, splits={"train": [_ArrayScene(pixels, table[values])]}
        )

    @configure_runtime()
    def _fit_step(self, parent: ModelState | None, image: np.ndarray, labels: np.ndarray) -> Self:
        dataset = self._create_dataset(parent, image, labels)
        known_names = parent.metadata.legend.names if parent else []
        names = [name for name in dataset.scheme.classes if name not in known_names]
        if not names:
            raise InputError("The labels hold no new class. To relearn the known ones, call fit with all their labels.")
        job = plan_job(parent, dataset, [names], self._settings, extract_tiles, input_check=self._input_check)
        state = fit_step(job.plans[0], job.initial_model)
        state.metadata.training["scores"] = create_empty_scores(
            state.metadata.legend, "Run `mir evaluate` to score it."
        )
        self._set_state(state)
        return self
