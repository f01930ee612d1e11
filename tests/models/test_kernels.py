"""The optimized and the reference form of each kernel, with their gradients, against an independent definition."""

from contextlib import nullcontext

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mir_jax.models.kernels import disable_cpu_kernels
from mir_jax.models.kernels.attention import apply_window_attention, create_window_layout
from mir_jax.models.kernels.dense import apply_dense
from mir_jax.models.kernels.gelu import apply_gelu, compute_gelu_derivative, compute_gelu_value
from mir_jax.models.kernels.grouped_convolution import ChannelLayout, convolve_grouped
from mir_jax.models.kernels.normalization import apply_layer_norm
from mir_jax.models.kernels.primitives import materialize, sum_columns
from mir_jax.runtime import sharding


def draw_normal(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def compute_value_and_gradients(function, arguments, jit):
    def evaluate(*arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, pull_back(draw_normal(value.shape)[0].astype(value.dtype))

    return [np.float32(leaf) for leaf in jax.tree.leaves(jit(evaluate)(*arguments))]


def assert_both_forms_match(kernel, definition, arguments, tolerance=2e-5):
    expected_arrays = compute_value_and_gradients(definition, arguments, jax.jit)
    for select_form in (nullcontext, disable_cpu_kernels):
        with select_form():
            actual_arrays = compute_value_and_gradients(kernel, arguments, sharding.jit)
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            chex.assert_trees_all_close(actual, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def test_switch_retraces_only_its_kernel():
    function = jax.jit(materialize)

    def has_barrier():
        return "optimization_barrier" in str(function.trace(np.ones(2)).jaxpr)

    assert has_barrier() == sharding.is_cpu_backend()
    with disable_cpu_kernels("winograd"):
        assert has_barrier() == sharding.is_cpu_backend()
        with disable_cpu_kernels("barriers"):
            assert not has_barrier()
    with disable_cpu_kernels():
        assert not has_barrier()


@pytest.mark.parametrize("row_count", [96, 3072])
def test_dense_matches_definition(row_count):
    assert_both_forms_match(apply_dense, lambda x, w, b: x @ w + b, draw_normal((row_count, 5), (5, 7), 7))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("bfloat16", 2**-8)])
def test_gelu_matches_jax(dtype, tolerance):
    x = jnp.linspace(-6, 6, 4096).reshape(64, 64).astype(dtype)
    assert_both_forms_match(apply_gelu, lambda x: jax.nn.gelu(jnp.float32(x), False).astype(dtype), [x], tolerance)


def test_bfloat16_gelu_is_accurate_for_large_inputs():
    z = jnp.concatenate([jnp.linspace(-8, 8, 4001), jnp.float32([-100, -30, 30, 100])])
    expected = jax.vmap(jax.value_and_grad(lambda z: jax.nn.gelu(z, False)))(z)
    dtype = jnp.dtype("bfloat16")
    actual = (compute_gelu_value(z, dtype), compute_gelu_derivative(z, dtype))
    chex.assert_trees_all_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("activate", [False, True])
def test_layer_norm_ignores_padding_channels(activate):
    def apply_kernel(*arguments):
        padded = [jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 3)]) for x in arguments]
        return apply_layer_norm(*padded, 1e-5, 13, activate)

    def apply_definition(x, scale, bias):
        z = (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + bias
        return jnp.pad(jax.nn.gelu(z, False) if activate else z, ((0, 0), (0, 3)))

    assert_both_forms_match(apply_kernel, apply_definition, draw_normal((60, 13), 13, 13))


@given(st.integers(1, 600))
def test_column_sums_for_any_row_count(row_count):
    x = np.arange(row_count * 3, dtype=np.float32).reshape(row_count, 3)
    with jax.disable_jit():
        chex.assert_trees_all_equal(np.asarray(sum_columns(jnp.asarray(x))), x.sum(0))


@pytest.mark.parametrize("group_size", [1, 4])
def test_grouped_convolution_matches_xla(group_size):
    layout = ChannelLayout(19, group_size, (5, 3))

    def apply_kernel(x, kernel, bias):
        y = layout.convolve_groups(layout.arrange_channels(x), kernel, bias)
        return y @ layout.arrange_channels(jnp.eye(layout.width)).T

    def apply_definition(x, kernel, bias):
        return convolve_grouped(x.reshape(2, 5, 3, -1), kernel).reshape(x.shape) + bias

    arguments = draw_normal((30, layout.width), (3, 3, group_size, layout.width), layout.width)
    assert_both_forms_match(apply_kernel, apply_definition, arguments)


@pytest.mark.parametrize("shift", [0, 3])
def test_window_attention_matches_masked_attention(shift):
    height = 9
    width = 12
    head_count = 2
    y, x = np.divmod(np.arange(14 * 14), 14)
    rolled_y = (y - shift) % 14
    rolled_x = (x - shift) % 14
    same_window = (rolled_y[:, None] // 7 == rolled_y // 7) & (rolled_x[:, None] // 7 == rolled_x // 7)
    same_region = (abs(y[:, None] - y) < 7) & (abs(x[:, None] - x) < 7)
    offsets = np.where(same_window, (rolled_y[:, None] - rolled_y + 6) * 13 + rolled_x[:, None] - rolled_x + 6, 0)

    def pad_tokens(rows):
        padded = jnp.pad(rows.reshape(2, height, width, -1), ((0, 0), (0, 5), (0, 2), (0, 0)))
        return padded.reshape(2, 196, head_count, -1)

    def apply_definition(query, key, value, table):
        scores = jnp.einsum("bqhd,bkhd->bhqk", pad_tokens(query), pad_tokens(key)) + table.T[:, offsets]
        weights = jax.nn.softmax(scores, where=same_window & same_region)
        output = jnp.einsum("bhqk,bkhd->bqhd", weights, pad_tokens(value))
        return output.reshape(2, 14, 14, -1)[:, :height, :width].reshape(-1, 16)

    def apply_kernel(*arguments):
        return apply_window_attention(*arguments, create_window_layout(height, width, shift))

    arguments = draw_normal(*[(2 * height * width, 16)] * 3, (169, head_count))
    assert_both_forms_match(apply_kernel, apply_definition, arguments)
