"""Per-band quantiles of imagery, and the test of whether a scene resembles the training data.

A change of land cover changes the mixture of values. Clouds or a new class extend one end of a band's range, and a
tile of one class narrows it. A change of offset or units moves both ends of the range in one direction, and does so
in every band that it applies to. The rules here detect the second kind of change and allow the first.
"""

from dataclasses import dataclass, replace

import numpy as np
from rasterio.windows import Window

from mir_jax.data.grid import Grid
from mir_jax.data.resampling import WindowReader

PERCENTILES = (0, 1, 5, 50, 95, 99, 100)

_NORMAL_SCORES = (-3, -2.33, -1.64, 0, 1.64, 2.33, 3)  # At `PERCENTILES`, with finite ends.
_MAX_SAMPLE_SIZE = 2**14
_WHOLE_READ_VALUE_COUNT = 2**23
_PATCH_SIDE = 32
_PATCHES_PER_AXIS = 10
_MIN_PATCH_COUNT = 16


@dataclass(frozen=True)
class BandStatistics:
    """The distribution of each band of some imagery."""

    percentiles: tuple[tuple[float, ...], ...]  # For each band, the values at `PERCENTILES`.
    is_estimated: bool = False  # Whether they were derived from a mean and a standard deviation.

    @classmethod
    def from_array(cls, percentiles: np.ndarray) -> BandStatistics:
        """Create the record from `percentiles` of shape (percentile, band), rounded to 7 significant digits."""
        return cls(tuple(tuple(float(f"{value:.7g}") for value in band) for band in percentiles.T.tolist()))

    @classmethod
    def from_sample(cls, sample: np.ndarray) -> BandStatistics:
        """Compute the statistics of `sample`, of shape (band, count) with `count > 0`."""
        indices = np.rint(np.array(PERCENTILES) / 100 * (sample.shape[1] - 1)).astype(int)
        return cls.from_array(np.sort(sample.astype(np.float32), axis=1)[:, indices].T)

    @classmethod
    def from_moments(cls, mean: np.ndarray, std: np.ndarray) -> BandStatistics:
        """Return the statistics of normal distributions with each band's `mean` and `std`."""
        return replace(cls.from_array(mean + np.outer(_NORMAL_SCORES, std)), is_estimated=True)

    def measure_comparable(self, sample: np.ndarray) -> BandStatistics:
        """Compute the statistics of `sample` (band, count) by the method that gave these ones."""
        if not self.is_estimated:
            return self.from_sample(sample)
        values = sample.astype(np.float64)
        return self.from_moments(values.mean(1), values.std(1))

    def to_array(self) -> np.ndarray:
        """Return the values, of shape (percentile, band)."""
        return np.array(self.percentiles).T

    def merge(self, other: BandStatistics) -> BandStatistics:
        """Return statistics whose ranges cover these and those of `other`."""
        both = np.stack([self.to_array(), other.to_array()])
        return self.from_array(np.concatenate([both.min(0)[:3], both.mean(0)[3:4], both.max(0)[4:]]))

    def format_range(self, band_index: int) -> str:
        """Format the band at `band_index` as its 1st to 99th percentile, or its mean and standard deviation."""
        _, low, _, median, _, high, _ = self.percentiles[band_index]
        if self.is_estimated and low < high:
            return f"{median:.5g} +/- {(high - median) / _NORMAL_SCORES[-2]:.4g}"
        return f"{low:.5g} to {high:.5g}" if low < high else f"constant at {low:.5g}"


def sample_valid_pixels(read: WindowReader, grid: Grid, band_count: int) -> np.ndarray:
    """Return a deterministic sample of an image's valid pixels, of shape (band, count).

    A large image is sampled in a grid of patches. It is read whole only if too few of those hold data.

    Args:
        read: Reads a window of the image.
        grid: The image's grid.
        band_count: The number of bands that `read` returns.
    """
    if grid.height * grid.width * band_count > _WHOLE_READ_VALUE_COUNT:
        height, width = (min(_PATCH_SIDE, size) for size in grid.shape)
        positions = (np.arange(_PATCHES_PER_AXIS) + 0.5) / _PATCHES_PER_AXIS
        tops = (positions * (grid.height - height)).astype(int).tolist()
        lefts = (positions * (grid.width - width)).astype(int).tolist()
        patches = [_sample_window(read, Window(left, top, width, height)) for top in tops for left in lefts]
        if sum(patch.size > 0 for patch in patches) >= _MIN_PATCH_COUNT:
            return subsample_pixels(np.concatenate(patches, axis=1), _MAX_SAMPLE_SIZE)
    strips = list(grid.iterate_strips(_WHOLE_READ_VALUE_COUNT // band_count))
    strip_sample_size = max(256, 4 * _MAX_SAMPLE_SIZE // len(strips))
    samples = [_sample_window(read, strip, min(strip_sample_size, _MAX_SAMPLE_SIZE)) for strip in strips]
    return subsample_pixels(np.concatenate(samples, axis=1), _MAX_SAMPLE_SIZE)


def _sample_window(read: WindowReader, window: Window, max_count: int = _MAX_SAMPLE_SIZE) -> np.ndarray:
    pixels, valid = read(window)
    rows, columns = np.divmod(subsample_pixels(np.flatnonzero(valid), max_count), window.width)
    return pixels[:, rows, columns]


def subsample_pixels(sample: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` items along the last axis of `sample`, drawn with a fixed seed."""
    count = sample.shape[-1]
    return sample if count <= max_count else sample[..., np.random.default_rng(0).integers(count, size=max_count)]


def is_picture(band_count: int, is_8_bit: bool) -> bool:
    """Return whether `band_count` and `is_8_bit` mean grey or RGB, which is stretched for display to any range."""
    return is_8_bit and band_count <= 3


def find_unlike_bands(actual: np.ndarray, reference: np.ndarray, *, is_8_bit: bool) -> list[int]:
    """Return the indices of the bands in which a scene is unlike the training data, most different first.

    Args:
        actual: The scene's values at `PERCENTILES`, of shape (percentile, band).
        reference: Those of the training data.
        is_8_bit: Whether the values are 8-bit, and so probably stretched for display.
    """
    minimum, low, _, median, _, high, maximum = reference
    is_constant = minimum == maximum
    # A uniform training area says little about a band's spread, so assume at least a third of its level.
    width = np.maximum(high - low, np.maximum(np.abs(low), np.abs(high)) / 3)
    # A band that is almost dark, such as a cirrus band, varies between dates by many times its own level.
    width = np.maximum(width, np.minimum(30 * width, np.median(np.abs(median)) / 10))
    width = np.where(width > 0, width, np.where(is_constant, 1, maximum - minimum))

    has_changed = is_constant & ~np.isclose(actual[1:-1], median, rtol=1e-4, atol=0).all(0)
    is_unlike = has_changed.copy()
    is_varying = low < high
    if is_varying.any() and not is_picture(len(low), is_8_bit):
        is_unlike |= _find_out_of_range_bands(actual, reference, width) & ~is_constant
        is_unlike[is_varying] |= _find_shifted_bands(actual[:, is_varying], reference[:, is_varying], is_8_bit)
    difference = np.where(has_changed, np.inf, np.abs(actual[3] - median) / width)
    return [int(index) for index in np.argsort(-difference, kind="stable") if is_unlike[index]]


def _find_out_of_range_bands(actual: np.ndarray, reference: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Return which bands are so far from their training range that no other band's evidence is needed."""
    _, low, _, _, _, high, _ = reference
    _, actual_low, _, _, _, actual_high, _ = actual
    gap = np.maximum(actual[1:-1] - high, low - actual[1:-1]).min(0) / width
    # Water can be 100 times darker than land, but not 1,000 times. A band such as height can be 0 throughout.
    magnitude = np.maximum(np.abs(actual_low), np.abs(actual_high))
    has_vanished = (1000 * magnitude < np.maximum(np.abs(low), np.abs(high))) & ((gap > 0) | (magnitude > 0))
    # If every other band has its training range, the land cover is the same and cannot explain even a small gap.
    is_same = np.maximum(np.abs(actual_low - low), np.abs(actual_high - high)) <= (high - low) / 4
    is_isolated = len(low) >= 3 and is_same.sum() == len(low) - 1
    return (gap > (0.5 if is_isolated else 3)) | has_vanished


def _find_shifted_bands(actual: np.ndarray, reference: np.ndarray, is_8_bit: bool) -> np.ndarray:
    """Return which bands take part in a change of offset or scale that over three quarters of all bands share."""
    _, low, inner_low, median, inner_high, high, _ = reference
    _, actual_low, actual_inner_low, actual_median, actual_inner_high, actual_high, _ = actual
    band_count = len(low)
    # Without infrared bands, or after a stretch, land cover alone moves all bands together.
    is_weak_evidence = band_count < 4 or is_8_bit
    level = min(np.median(np.abs(median)), np.median(np.abs(actual_median)))
    spread = np.median(inner_high - inner_low)
    min_offset = max(level * (0.75 if is_weak_evidence else 0.3), spread / 4)
    # Water is darker than land in all bands too, but it is uniform, whereas an offset preserves the spread.
    keeps_spread = np.median((actual_inner_high - actual_inner_low) / np.maximum(inner_high - inner_low, 1e-30)) > 0.5
    min_gain, min_loss = (3, 6) if is_weak_evidence else (1.75, 3)
    hypotheses = [
        np.minimum(actual_low - low, actual_high - inner_high) > min_offset,
        (np.minimum(low - actual_low, high - actual_inner_high) > min_offset) & keeps_spread,
        (inner_high > 0) & (actual_low > min_gain * low) & (actual_high > min_gain * inner_high),
        (actual_inner_high > 0) & (np.maximum(low, 0) > min_loss * actual_low) & (high > min_loss * actual_inner_high),
    ]
    # A smaller change is evident if it is the same at every percentile, which a change of land cover is not.
    if band_count >= 3 and not is_8_bit:
        hypotheses.append(_find_uniform_shifts(actual[1:-1] - reference[1:-1], max(level / 20, spread / 8)))
    is_positive = (np.minimum(actual, reference)[1:-1] > 0).all(1)
    if is_positive[2:].all() and (high > 2 * low).mean() >= 0.5 and not is_8_bit:
        log_ratios = np.log(actual[1:-1][is_positive] / reference[1:-1][is_positive])
        hypotheses.append(_find_uniform_shifts(log_ratios, np.log(1.75)))
    return np.any([is_shifted & (is_shifted.sum() > 0.75 * band_count) for is_shifted in hypotheses], axis=0)


def _find_uniform_shifts(shifts: np.ndarray, min_shift: float) -> np.ndarray:
    """Return the bands of `shifts` (percentile, band) that are within 20% of a common shift of over `min_shift`."""
    common_shift = np.median(shifts)
    return (np.abs(shifts - common_shift) < 0.2 * abs(common_shift)).all(0) & (abs(common_shift) > min_shift)
