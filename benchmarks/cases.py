"""The workloads that mir-jax and PyTorch are both timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# ImageNet's statistics, for pixel values from 0 to 255.
MEAN = np.float32([123.675, 116.28, 103.53])
STD = np.float32([58.395, 57.12, 57.375])


@dataclass(frozen=True)
class Case:
    """An update (if `training`) or a forward pass of a model that has `step_count` steps of one class each."""

    training: bool
    backbone: str
    crop: int
    step_count: int
    batch_size: int
    head: str = "segtoken"

    def generate_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """Return random uint8 images (batch, band, y, x), and labels that are background or the last class."""
        rng = np.random.default_rng(0)
        images = rng.integers(0, 256, (self.batch_size, 3, self.crop, self.crop), np.uint8)
        labels = rng.integers(0, 2, (self.batch_size, self.crop, self.crop), np.uint8) * np.uint8(self.step_count)
        return images, labels


class CompiledCase(NamedTuple):
    """What a runner's `compile_case` returns."""

    run: Callable[[], object]  # starts the case once, without waiting for the device
    compile_seconds: float
    flop_count: float = 0  # of the matrix products and convolutions, where they are counted


CASES = {
    **{f"update-s-{step_count}": Case(True, "swin-s", 512, step_count, 4) for step_count in (1, 2, 6)},
    **{f"update-t-{step_count}": Case(True, "swin-t", 256, step_count, 4) for step_count in (1, 2, 6)},
    **{f"infer-s-batch{batch_size}": Case(False, "swin-s", 512, 2, batch_size) for batch_size in (1, 8)},
    "infer-ehnet": Case(False, "resnet-50", 320, 20, 1, "ehnet"),
    "update-nano": Case(True, "swin-nano", 64, 2, 2),
    "infer-nano": Case(False, "swin-nano", 64, 2, 2),
}
