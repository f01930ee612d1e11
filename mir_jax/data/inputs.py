"""What a model expects of an image: its bands, units, value ranges and ground resolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mir_jax.data.band_names import format_band_names, match_bands
from mir_jax.data.band_statistics import BandStatistics, find_unlike_bands, is_picture, sample_valid_pixels
from mir_jax.data.image_base import Image
from mir_jax.data.images import ArrayImage
from mir_jax.data.units import Units, list_conversions, rank_conversions
from mir_jax.errors import InputError
from mir_jax.runtime.console import log

IMAGENET_STATISTICS = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
SAME_RESOLUTION_RATIO = 1.25
MAX_ENLARGEMENT = 16

_RGB = ["red", "green", "blue"]

type Opener = Callable[[Sequence[int] | None], Image]  # Opens a scene with the given bands.


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """A model's input. The first step fixes it, and later steps only add to `statistics`."""

    bands: tuple[int, ...]  # Counted from 1.
    source_band_count: int  # The number of bands that `bands` were selected from.
    dtype: str
    resolution: float | None  # In metres.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    photographs: bool = False  # Whether the images were taken from the ground.
    band_names: tuple[str, ...] = ()  # Empty if unknown.
    scales: tuple[float, ...] = ()  # The training files' tags. Empty if unknown.
    offsets: tuple[float, ...] = ()
    square_pixels: bool = False  # Whether the training pixels are known to have been square on the ground.
    statistics: tuple[BandStatistics, ...] = ()  # One for each kind of training imagery. Empty if unknown.

    @classmethod
    def from_images(cls, images: Sequence[Image]) -> InputSpec:
        """Create a spec without statistics from the headers of the training `images`.

        It has the bands and dtype of the first, the units of the first that has tags, and the median resolution.
        """
        first = images[0]
        resolutions = sorted(image.resolution for image in images if image.resolution)
        similar = [image for image in images if image.bands == first.bands and image.dtype == first.dtype]
        units = next((image.units for image in similar if image.units.find_tagged_bands().any()), first.units)
        return cls(
            bands=first.bands,
            source_band_count=first.source_band_count,
            dtype=first.dtype.name,
            resolution=float(f"{resolutions[len(resolutions) // 2]:.4g}") if resolutions else None,
            band_names=next((image.band_names for image in similar if any(image.band_names)), ()),
            scales=units.scales,
            offsets=units.offsets,
            square_pixels=True,
        )

    def with_normalization(
        self,
        mean: np.ndarray,
        std: np.ndarray,
        rgb_statistics: tuple[Sequence[float], Sequence[float]] = IMAGENET_STATISTICS,
    ) -> InputSpec:
        """Return the spec with its normalization.

        Args:
            mean: The mean of each band of the training tiles.
            std: Their standard deviation. A constant band is given 1.
            rgb_statistics: The encoder's mean and standard deviation on a 0 to 255 scale. 8-bit RGB takes these.
        """
        if self.is_8_bit and len(self.bands) == 3:
            return replace(self, mean=tuple(rgb_statistics[0]), std=tuple(rgb_statistics[1]))
        return replace(self, mean=tuple(mean.tolist()), std=tuple(np.where(std > 0, std, 1.0).tolist()))

    @property
    def is_8_bit(self) -> bool:
        return self.dtype == "uint8"

    @property
    def storage_dtype(self) -> np.dtype:
        """The dtype in which pixels are sent to the device."""
        return np.dtype(np.uint8 if self.is_8_bit else np.float32)

    @property
    def units(self) -> Units:
        """The units that the network's input is in."""
        return Units(self.scales, self.offsets) if self.scales else Units.create_untagged(len(self.bands))

    @property
    def is_picture(self) -> bool:
        """Whether the input is 8-bit grey or RGB, whose values have no fixed range."""
        return is_picture(len(self.bands), self.is_8_bit)

    def get_reference_statistics(self) -> tuple[BandStatistics, ...]:
        """Return `statistics`, or an estimate from `mean` and `std` if the model has none."""
        if self.statistics or not self.mean or self.is_picture:
            return self.statistics
        std = np.where(np.equal(self.std, 1), 0, self.std)  # `with_statistics` gives a constant band 1.
        return (BandStatistics.from_moments(np.array(self.mean), std),)

    def get_cache_key(self) -> str:
        """Return a string that changes whenever `open` could give other pixels for the same scene."""
        layout = (self.bands, self.source_band_count, self.band_names, self.resolution, self.square_pixels)
        return repr((layout, self.dtype, self.scales, self.offsets, self.get_reference_statistics()[:1]))

    def open(
        self, opener: Opener, bands: Sequence[int] | None = None, *, resample: bool = True, input_check: bool = False
    ) -> Image:
        """Open an image with the model's bands, in its units and at its resolution.

        Args:
            opener: Opens the scene.
            bands: The bands to read. By default they are found by name, or else by the model's band numbers.
            resample: Whether to resample to square pixels of the model's ground resolution.
            input_check: Whether to refuse values unlike the training data, and to log how the image is interpreted.

        Raises:
            InputError: If the image does not suit the model.
        """
        image = opener(bands) if bands else self._open_model_bands(opener)
        try:
            if len(image.bands) != len(self.bands):
                raise self._make_band_count_error(image)
            self._convert_units(image, input_check)
            if input_check and not bands:
                self._check_color_order(image)
            if input_check:
                self._log_interpretation(image, bands)
                self._check_values(image)
            if resample:
                self._resample(image)
        except InputError:
            image.close()
            raise
        return image

    def open_array(self, array: np.ndarray, *, input_check: bool = False) -> Image:
        """Open an array as an image for the model.

        Args:
            array: Pixels of shape (height, width, band), or with the bands first where that is unambiguous. It has
                either as many bands as the training files, or only the model's bands, in order.
            input_check: As in `open`.
        """
        pixels = np.asanyarray(array)
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        band_counts = {self.source_band_count, len(self.bands)}
        if pixels.ndim != 3 or not pixels.size or not band_counts & {pixels.shape[0], pixels.shape[2]}:
            raise InputError(
                f"The array has shape {np.shape(array)}, but the model takes (height, width, {self.source_band_count})."
            )
        pixels = pixels.transpose(2, 0, 1) if pixels.shape[2] in band_counts else pixels
        has_source_bands = len(pixels) >= max(self.source_band_count, *self.bands)
        image = ArrayImage(pixels, self.bands if has_source_bands else None, detect_fill=True)
        return self.open(lambda _: image, image.bands, input_check=input_check)

    def _open_model_bands(self, opener: Opener) -> Image:
        """Open the model's bands, which may be in another order and may include one that the file tags as alpha."""
        image = opener(None)
        total_band_count = len(image.source_band_names) or image.source_band_count
        has_source_bands = image.source_band_count <= self.source_band_count <= total_band_count
        bands = self.bands if has_source_bands else ()
        if self.band_names and image.source_band_names and (has_source_bands or len(image.bands) == len(self.bands)):
            bands = match_bands(self.band_names, bands, image.source_band_names, image.name)
        if bands == image.bands:
            return image
        with image:
            if not bands or max(bands) > total_band_count:
                raise self._make_band_count_error(image)
            reopened = opener(bands)
            if has_source_bands and reopened.source_band_count != self.source_band_count:
                reopened.close()
                raise self._make_band_count_error(image)
        return reopened

    def _make_band_count_error(self, image: Image) -> InputError:
        is_subset = self.source_band_count != len(self.bands)
        selection = f" (bands {list(self.bands)} of {self.source_band_count})" if is_subset else ""
        names = f" The model's bands are {format_band_names(self.band_names)}." if self.band_names else ""
        return InputError(
            f"{image.name} gives {len(image.bands)} bands but the model takes {len(self.bands)}{selection}. "
            f"Select them with --bands {','.join(map(str, self.bands))} (`bands` in a dataset.toml), "
            f"or join files with --stack.{names}"
        )

    def _convert_units(self, image: Image, input_check: bool) -> None:
        is_convertible = (image.units.find_tagged_bands() & self.units.find_tagged_bands()).all()
        if (image.dtype == np.uint8) != self.is_8_bit and not is_convertible:
            raise InputError(
                f"{image.name} holds {image.dtype} values but the model takes {self.dtype}. "
                "Give imagery with the processing and value range that the model was trained on."
            )
        conversions = list_conversions(image.units, self.units)
        references = self.get_reference_statistics()
        sample = sample_image(image) if len(conversions) > 1 and references else np.empty(0)
        if sample.size:
            actual = references[0].measure_comparable(sample).to_array()
            ranked = rank_conversions(conversions, actual, references[0].to_array(), is_8_bit=self.is_8_bit)
            # A model with unknown units was trained on stored values, whatever its training files' tags were.
            conversions = conversions[:1] if not self.scales and conversions[0] in ranked else ranked
            if input_check and len(conversions) > 1:
                formulas = " or ".join(conversion.format_formula() for conversion in conversions)
                raise InputError(
                    f"Only one of {image.name} and the model's training imagery has scale and offset tags, and the "
                    f"values do not show whether the model's units are {formulas}. Save the image with the tags and "
                    "units of the training imagery, or accept the first formula with --no-input-check."
                )
        if not conversions[0].is_identity or (image.dtype == np.uint8) != self.is_8_bit:
            image.conversion = conversions[0]
            image.dtype = self.storage_dtype

    def _check_color_order(self, image: Image) -> None:
        """Refuse colours that are not in RGB order if the model, which probably takes RGB, has no band names."""
        if self.band_names or not self.is_8_bit or self.bands != (1, 2, 3):
            return
        colors = [name.casefold() for name in image.band_names]
        if sorted(colors) == sorted(_RGB) and colors != _RGB:
            raise InputError(
                f"{image.name} has the bands {format_band_names(colors)}, and the model does not record its band "
                f"order. Add --bands {','.join(str(colors.index(color) + 1) for color in _RGB)} if it was trained on "
                "RGB, or --bands 1,2,3 if on files like this one (`bands` in a dataset.toml)."
            )

    def _log_interpretation(self, image: Image, requested_bands: Sequence[int] | None) -> None:
        if not requested_bands and image.bands != self.bands:
            log(f"Reading bands {list(image.bands)} of {image.name}, whose names match the model's bands.")
        if image.conversion:
            log(f"Converting {image.name} to the model's units: {image.conversion.format_formula()}.")
        if image.fill_value is not None:
            log(f"{image.name} has a border of {image.fill_value:g}, read as nodata. If it is data, set nodata to nan.")

    def _check_values(self, image: Image) -> None:
        """Refuse `image` unless it resembles one of the reference statistics."""
        references = self.get_reference_statistics()
        if not references:
            return
        sample = sample_image(image)
        if not sample.size:
            return
        comparisons = []
        for reference in references:
            actual = reference.measure_comparable(sample)
            indices = find_unlike_bands(actual.to_array(), reference.to_array(), is_8_bit=self.is_8_bit)
            if not indices:
                return
            comparisons.append((indices, actual, reference))
        indices, actual, reference = min(comparisons, key=lambda comparison: len(comparison[0]))
        worst = indices[0]
        name = image.band_names[worst] or (self.band_names[worst] if self.band_names else "")
        others = ", ".join(str(image.bands[index]) for index in sorted(indices[1:])[:12])
        raise InputError(
            f"{image.name} is unlike the model's training imagery. It differs most in band {image.bands[worst]}"
            f"{f' ({name})' if name else ''}, which is {actual.format_range(worst)} but was "
            f"{reference.format_range(worst)} in training{f'; other bands that differ: {others}' if others else ''}. "
            "Give imagery with the same processing and units, or tag its scale and offset. "
            "To use it as it is, add --no-input-check."
        )

    def _resample(self, image: Image) -> None:
        if not image.resolution:
            return
        resolution = self.resolution or image.resolution
        height, width = image.native_grid.pixel_size or (image.resolution, image.resolution)
        has_same_area = _is_same_size(image.resolution, resolution)
        # A model that may have been trained on non-square pixels reads pixels of its own area as they are.
        if has_same_area and (_is_same_size(height, width) or not self.square_pixels):
            return
        if max(height, width) > MAX_ENLARGEMENT * resolution:
            raise InputError(
                f"{image.name} has {max(height, width):.3g} m pixels, over {MAX_ENLARGEMENT} times the model's "
                f"{resolution:.3g} m. Use finer imagery, or --no-resample if its georeference is wrong."
            )
        if _is_same_size(height, width):
            image.resample(image.resolution / resolution)
        else:
            image.resample(height / resolution, width / resolution)


def _is_same_size(first: float, second: float) -> bool:
    return max(first, second) <= SAME_RESOLUTION_RATIO * min(first, second)


def sample_image(image: Image) -> np.ndarray:
    """Return a deterministic sample (band, count) of the valid pixels of `image`, before any resampling."""
    return sample_valid_pixels(image.get_native_view().read, image.native_grid, len(image.bands))
