"""Generated landscapes with exact labels, for the demo and the tests."""

from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import Affine, from_origin

LABEL_COLORS = {"field": "#d9c97c", "forest": "#1e7a34", "water": "#2b6fd6", "village": "#d1403a"}

# Indexed by label.
_MEAN_COLORS = np.array([[0, 0, 0], [156, 150, 96], [52, 92, 54], [58, 88, 124], [164, 132, 124]], np.float32)
_TEXTURE_AMPLITUDES = np.array([0, 6, 18, 3, 34], np.float32)
_PIXEL_SIZE = 2


def _generate_smooth_noise(rng: np.random.Generator, side: int, feature_size: float) -> np.ndarray:
    """Return a square of noise with unit variance and features about `feature_size` pixels across."""
    frequencies = np.hypot(*np.meshgrid(np.fft.rfftfreq(side), np.fft.fftfreq(side)))
    spectrum = np.fft.rfft2(rng.standard_normal((side, side))) * np.exp(-((frequencies * feature_size) ** 2))
    noise = np.fft.irfft2(spectrum, (side, side))
    return (noise - noise.mean()) / noise.std()


def generate_landscape(seed: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an 8-bit image (band, row, column), and its labels, counted from 1 in the order of `LABEL_COLORS`.

    Args:
        seed: The random seed.
        side: The height and width in pixels.
    """
    rng = np.random.default_rng(seed)
    class_scores = [_generate_smooth_noise(rng, side, min(150, side / 2)) + bias for bias in (0.5, 0.2, 0, -0.2)]
    labels = np.argmax(class_scores, axis=0) + 1
    texture = _TEXTURE_AMPLITUDES[labels] * _generate_smooth_noise(rng, side, 4)
    texture += 5 * _generate_smooth_noise(rng, side, 40)
    image = np.moveaxis(_MEAN_COLORS[labels], -1, 0) + texture + rng.normal(0, 4, (3, side, side))
    return image.clip(0, 255).astype(np.uint8), labels.astype(np.uint8)


def _write_geotiff(path: Path, pixels: np.ndarray, transform: Affine, palette: dict[int, tuple] | None = None) -> None:
    band_count, height, width = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, band_count, "EPSG:32633", transform, "uint8") as raster:
        raster.write(pixels)
        if palette:
            raster.write_colormap(1, palette)


def write_dataset(directory: Path, side: int, **scene_counts: int) -> Path:
    """Write georeferenced landscapes and their `dataset.toml`, and return its path.

    Args:
        directory: The output directory.
        side: The height and width of each scene in pixels.
        **scene_counts: The number of scenes in each split.
    """
    lines = ["complete = true", "", "[classes]", *(f'{name} = "{color}"' for name, color in LABEL_COLORS.items())]
    palette = {label: (*bytes.fromhex(color[1:]), 255) for label, color in enumerate(LABEL_COLORS.values(), 1)}
    extent = _PIXEL_SIZE * side
    for split_index, (split, scene_count) in enumerate(scene_counts.items()):
        (directory / split).mkdir(parents=True, exist_ok=True)
        lines += ["", f"[[{split}]]", f'images = "{split}/*_image.tif"', f'labels = "{split}/*_labels.tif"']
        for index in range(scene_count):
            image, labels = generate_landscape(1000 * split_index + index, side)
            transform = from_origin(
                500_000 + extent * index, 5_000_000 + extent * split_index, _PIXEL_SIZE, _PIXEL_SIZE
            )
            _write_geotiff(directory / split / f"{index}_image.tif", image, transform)
            _write_geotiff(directory / split / f"{index}_labels.tif", labels[None], transform, palette)
    path = directory / "dataset.toml"
    path.write_text("\n".join(lines) + "\n")
    return path
