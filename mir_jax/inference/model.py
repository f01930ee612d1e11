"""A trained model on the devices, which maps arrays."""

from pathlib import Path
from typing import get_args

import numpy as np

from mir_jax.config import Precision
from mir_jax.errors import make_unknown_name_error
from mir_jax.inference.sliding_window import SlidingWindowPredictor, Strip
from mir_jax.inference.windows import WindowModel
from mir_jax.legend import create_value_table
from mir_jax.runtime.context import configure_runtime
from mir_jax.store.model import ModelState, read_model


class Model:
    """A trained model. `legend` holds its classes, and `params` its weights."""

    def __init__(self, source: str | Path | ModelState, precision: Precision) -> None:
        """Put the model `source`, a directory or a state in memory, on the devices, to compute in `precision`."""
        if precision not in get_args(Precision):
            raise make_unknown_name_error("precision", precision, get_args(Precision))
        state = source if isinstance(source, ModelState) else read_model(source)
        self.windows = WindowModel(state, precision)
        self.metadata = state.metadata
        self.legend = state.metadata.legend
        self.params = state.params

    def predict(
        self, image: np.ndarray, *, overlap: float | None = None, tta: bool = False, input_check: bool = True
    ) -> np.ndarray:
        """Return the class map (height, width), with the values that a map file has.

        Args:
            image: Pixels (height, width, bands) in the units of the training imagery. Bands may come first where
                that is unambiguous. NaN and masked pixels become `legend.nodata`.
            overlap: Of adjacent windows: a fraction if below 1, else pixels.
            tta: Whether to average over flips and rotations.
            input_check: Whether to refuse values that are unlike the training imagery's.
        """
        strips = self._map_array(image, SlidingWindowPredictor(self.windows, overlap=overlap, tta=tta), input_check)
        return create_value_table(self.legend).take(np.concatenate([strip.channels for strip in strips]))

    def probabilities(
        self, image: np.ndarray, *, overlap: float | None = None, tta: bool = False, input_check: bool = True
    ) -> np.ndarray:
        """Return (height, width, channel): background, then the classes. The parameters are those of `predict`."""
        predictor = SlidingWindowPredictor(self.windows, overlap=overlap, tta=tta, probabilities=True)
        strips = self._map_array(image, predictor, input_check)
        return np.moveaxis(np.concatenate([strip.probabilities for strip in strips], axis=1), 0, -1)  # type: ignore[misc]

    @configure_runtime()
    def _map_array(self, array: np.ndarray, predictor: SlidingWindowPredictor, input_check: bool) -> list[Strip]:
        return list(predictor.iterate_strips(self.windows.input_spec.open_array(array, input_check=input_check)))
