"""Map a scene in PyTorch, from file to file: `python -m benchmarks.torch_scene IMAGE OUT FORM`."""

import itertools
import math
import sys

import numpy as np
import rasterio
import torch

from benchmarks.cases import CASES
from benchmarks.torch_runner import DEVICE, create_network, normalize_images, optimize_function
from mir_jax.runtime.allocator import retain_freed_memory

# The windows of `mir predict`.
WINDOW_SIDE = 512
WINDOW_OVERLAP = 64
BATCH_SIZE = 1 if DEVICE == "cpu" else 7  # It divides the 196 windows of a 6,000 px scene.


def compute_window_origins(length: int) -> np.ndarray:
    """Return evenly spaced origins of windows that cover `length` pixels."""
    window_count = math.ceil((length - WINDOW_SIDE) / (WINDOW_SIDE - WINDOW_OVERLAP)) + 1
    return np.linspace(0, length - WINDOW_SIDE, window_count, dtype=int)


@torch.inference_mode()
def main(image_path: str, output_path: str, form: str) -> None:
    """Keep the whole scene and its logits on the device, which is fastest when they fit."""
    case = CASES["infer-s-batch1"]
    network = create_network(case, case.step_count, form).eval()
    forward = optimize_function(lambda images: network(normalize_images(images)), form)
    with rasterio.open(image_path) as source:
        pixels = torch.from_numpy(source.read()).to(DEVICE)
        georeference = {"crs": source.crs, "transform": source.transform}
    _, height, width = pixels.shape
    origins = itertools.product(compute_window_origins(height), compute_window_origins(width))
    windows = [np.s_[:, top : top + WINDOW_SIDE, left : left + WINDOW_SIDE] for top, left in origins]
    ramp = torch.bartlett_window(WINDOW_SIDE + 2, periodic=False, device=DEVICE)[1:-1]
    blend_weights = ramp[:, None] * ramp
    logit_sums = torch.zeros(case.step_count + 1, height, width, device=DEVICE)
    for batch in itertools.batched(windows, BATCH_SIZE, strict=False):
        batch_logits = forward(torch.stack([pixels[window] for window in batch]))
        for window, logits in zip(batch, batch_logits, strict=True):
            logit_sums[window].addcmul_(logits, blend_weights)
    options = {"dtype": "uint8", "compress": "deflate", "resampling": "nearest", "num_threads": "all_cpus"}
    with rasterio.open(output_path, "w", "COG", width, height, 1, **georeference, **options) as output:
        output.write(logit_sums.max(0).indices.byte().cpu().numpy(), 1)


if __name__ == "__main__":
    with retain_freed_memory():
        main(*sys.argv[1:])
