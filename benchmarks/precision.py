"""Compare bfloat16 with float32 on this device: the logits and gradients of a newly initialized network."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.cases import CASES, MEAN, STD, Case
from mir_jax.models.compute import create_compute_config
from mir_jax.models.layers import Params
from mir_jax.models.network import Network, compute_logits, initialize_missing_params, normalize_images
from mir_jax.runtime import sharding


def compute_logits_and_gradient(case: Case, precision: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits of `case` at `precision`, and the flattened gradient of their mean square."""
    compute_config = create_compute_config(precision, rematerialise=True)  # Its rolled scans compile fastest.
    network = Network(case.backbone, case.head, (1,) * case.step_count, case.crop, 3, compute_config)

    def compute_loss(params: Params, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = normalize_images(images, jnp.ones_like(images[:, 0], bool), MEAN, STD)
        logits = compute_logits(network, params, inputs)
        return jnp.square(logits).mean(), logits

    images, _ = case.generate_batch()
    compute_gradient = sharding.jit(jax.grad(compute_loss, has_aux=True), training=True)
    with jax.default_matmul_precision("highest" if precision == "float32" else None):  # no TF32 in the gradient
        gradient, logits = compute_gradient(initialize_missing_params(network, {}, 0), images)
    return np.asarray(logits, np.float64), np.asarray(ravel_pytree(gradient)[0], np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("case", choices=[name for name, case in CASES.items() if case.training])
    case = CASES[parser.parse_args().case]
    float32_results = compute_logits_and_gradient(case, "float32")
    bfloat16_results = compute_logits_and_gradient(case, "bfloat16")
    for name, expected, actual in zip(("Logits", "Gradient"), float32_results, bfloat16_results, strict=True):
        error = np.linalg.norm(expected - actual) / np.linalg.norm(expected)
        print(f"{name}: relative error {error:.2%} on {sharding.DeviceMesh(1)}")


if __name__ == "__main__":
    main()
