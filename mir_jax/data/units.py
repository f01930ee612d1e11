"""Convert an image's stored values to the units that a model was trained in."""

from dataclasses import dataclass

import numpy as np

from mir_jax.data.band_statistics import find_unlike_bands


@dataclass(frozen=True)
class Units:
    """GDAL's scale and offset of each band: physical value = stored value * scale + offset."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def create_untagged(cls, band_count: int) -> Units:
        """Return the units of `band_count` bands without tags."""
        return cls((1.0,) * band_count, (0.0,) * band_count)

    def find_tagged_bands(self) -> np.ndarray:
        """Return whether each band has a scale or an offset. A scale of 0 is not a usable tag."""
        scales = np.array(self.scales)
        return ((scales != 1) | np.not_equal(self.offsets, 0)) & (scales != 0)


@dataclass(frozen=True)
class UnitConversion:
    """For each band: value in the model's units = stored value * gain + bias."""

    gains: tuple[float, ...]
    biases: tuple[float, ...]

    @property
    def is_identity(self) -> bool:
        return set(self.gains) == {1} and set(self.biases) == {0}

    def convert_percentiles(self, percentiles: np.ndarray) -> np.ndarray:
        """Convert `percentiles` of shape (percentile, band)."""
        return np.sort(percentiles * self.gains + self.biases, axis=0)

    def convert_pixels(self, pixels: np.ndarray, valid: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Convert the `valid` ones of `pixels` (band, row, column) to `dtype`, which is float32 or uint8."""
        values = np.where(valid, pixels, 0).astype(np.float32, copy=False)
        values *= np.array(self.gains, np.float32)[:, None, None]
        values += np.array(self.biases, np.float32)[:, None, None]
        return np.rint(values).clip(0, 255).astype(dtype) if dtype == np.uint8 else values

    def format_formula(self) -> str:
        """Format the conversion of the first band that it changes, for a message."""
        pairs = zip(self.gains, self.biases, strict=True)
        gain, bias = next((pair for pair in pairs if pair != (1, 0)), (1, 0))
        return f"value * {gain:g} {'-' if bias < 0 else '+'} {abs(bias):g}"


def list_conversions(source: Units, target: Units) -> list[UnitConversion]:
    """Return the distinct plausible conversions from `source` to `target`.

    A band that is tagged on both sides, or on neither, has one. If only one side is tagged, the values of the other
    may be the same stored values (listed first), those without the offset, or physical values times 1, 100 or 10,000.
    """
    is_source_tagged = source.find_tagged_bands()
    is_target_tagged = target.find_tagged_bands()
    tagged_scales = np.where(is_source_tagged, source.scales, np.where(is_target_tagged, target.scales, 1))
    tagged_offsets = np.where(is_source_tagged, source.offsets, target.offsets)
    conversions = []
    candidates: list[tuple[np.ndarray | float, np.ndarray | float]] = [
        (tagged_scales, tagged_offsets),
        (tagged_scales, 0),
        (1, 0),
        (1e-2, 0),
        (1e-4, 0),
    ]
    for scale, offset in candidates:
        target_scales = np.where(is_target_tagged, target.scales, scale)
        gains = np.where(is_source_tagged, source.scales, scale) / target_scales
        biases = np.where(is_source_tagged, source.offsets, offset) - np.where(is_target_tagged, target.offsets, offset)
        conversions.append(UnitConversion(_round_values(gains), _round_values(biases / target_scales)))
    return list(dict.fromkeys(conversions))


def _round_values(values: np.ndarray) -> tuple[float, ...]:
    """Round to 7 significant digits, so that a tag that was stored as float32 equals the same tag as float64."""
    return tuple(float(f"{value:.7g}") for value in values.tolist())


def rank_conversions(
    conversions: list[UnitConversion], actual: np.ndarray, reference: np.ndarray, *, is_8_bit: bool
) -> list[UnitConversion]:
    """Return the conversion under which a scene is most like the training data, then any that fit almost as well.

    Args:
        conversions: The candidates.
        actual: The percentiles of the scene's stored values, of shape (percentile, band).
        reference: Those of the training data, in the model's units.
        is_8_bit: Whether the model takes 8-bit values.
    """
    is_ambiguous = np.ptp([c.gains for c in conversions], axis=0) + np.ptp([c.biases for c in conversions], axis=0) > 0
    level = np.maximum(np.abs(reference[1:-1]).max(0), 1e-30)
    converted = {conversion: conversion.convert_percentiles(actual) for conversion in conversions}

    def measure_distance(first: np.ndarray, second: np.ndarray) -> float:
        """Compare the dark end and the median, in the closest bands: land cover and clouds change those least."""
        distances = (np.abs(first - second) / level)[[1, 2, 3]].mean(0)
        return float(np.quantile(distances[is_ambiguous], 0.25))

    plausible = [c for c in conversions if not find_unlike_bands(converted[c], reference, is_8_bit=is_8_bit)]
    distances = {conversion: measure_distance(converted[conversion], reference) for conversion in conversions}
    best = min(plausible or conversions, key=distances.__getitem__)
    rivals = [
        conversion
        for conversion in plausible
        if distances[conversion] < 1.5 * distances[best]
        and measure_distance(converted[conversion], converted[best]) > 0.02
    ]
    return [best, *rivals]
