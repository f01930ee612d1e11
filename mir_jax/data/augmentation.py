"""The eight flips and right-angle rotations of an array's last two axes."""

import itertools
from typing import NamedTuple

import numpy as np


class DihedralTransform(NamedTuple):
    """An optional transposition, followed by a step of 1 or -1 along each axis."""

    transpose: bool
    row_step: int
    column_step: int

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """Return a transformed view of `array`."""
        return (array.swapaxes(-1, -2) if self.transpose else array)[..., :: self.row_step, :: self.column_step]

    def apply_inverse(self, array: np.ndarray) -> np.ndarray:
        """Return a view of `array` under the inverse transform."""
        inverse = DihedralTransform(True, self.column_step, self.row_step) if self.transpose else self
        return inverse(array)


DIHEDRAL_TRANSFORMS = [DihedralTransform(*fields) for fields in itertools.product((False, True), (1, -1), (1, -1))]


def get_transforms(photographs: bool) -> list[DihedralTransform]:
    """Return all eight transforms or, for ground-level `photographs`, the identity and the horizontal flip."""
    return DIHEDRAL_TRANSFORMS[:2] if photographs else DIHEDRAL_TRANSFORMS
