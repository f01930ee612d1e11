"""Table 6, against counts from formulas."""

import math

import jax
import jax.numpy as jnp

from benchmarks.network_cost import NetworkCost, count_matmul_flops, measure_network_cost
from experiments import table6


def test_flop_count_matches_formula():
    def run_program(image, kernel, matrices):
        features = jax.lax.conv_general_dilated(
            image, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return jax.lax.scan(lambda carry, matrix: (carry @ matrix, None), features, matrices)

    program = jax.make_jaxpr(run_program)(jnp.ones((1, 8, 8, 3)), jnp.ones((3, 3, 3, 5)), jnp.ones((7, 5, 5)))
    assert count_matmul_flops(program.jaxpr) == 2 * 16 * (3 * 3 * 3 * 5 + 7 * 5 * 5)


def test_unbounded_loop_has_no_flop_count():
    def run_program(matrix):
        return jax.lax.while_loop(lambda carry: carry.sum() < 9, lambda carry: carry @ matrix, matrix)

    assert math.isnan(count_matmul_flops(jax.make_jaxpr(run_program)(jnp.ones((2, 2))).jaxpr))


def test_each_step_costs_one_classifier(shallow):
    """A linear classifier has 32 weights and a bias, and runs on 16 x 16 cells."""
    first, last = (measure_network_cost("resnet-nano", shallow(), step_count, 64) for step_count in (1, 6))
    assert last.parameter_count - first.parameter_count == 5 * (32 + 1)
    assert last.mac_count - first.mac_count == 5 * 32 * 16**2
    assert min(first.seconds, last.seconds) > 0


def test_table_6_shows_measured_costs(tmp_path, capsys, monkeypatch):
    costs = {("resnet-101", "deeplabv3", 6, 512): NetworkCost(12_340_000, 5.67e9, 0.25)}
    monkeypatch.setattr(table6, "measure_network_cost", lambda *arguments: costs[arguments])
    table6.main([str(tmp_path), "--heads", "deeplabv3"])
    assert "| resnet-101 | 12.3 | 5.7 | 0.250 | 57.9 | 67.7 | 0.079 |" in capsys.readouterr().out
