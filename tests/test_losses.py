"""Every loss against its NumPy reference, with and without jit."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from hypothesis import given
from hypothesis import strategies as st

from mir_jax import losses
from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.methods import LossInputs, MiR, Step
from mir_jax.models.layers import Outputs
from tests import equations
from tests.equations import LABELS, STUDENT_LOGITS, TEACHER_LOGITS


def compute_unweighted_distillation(logits, teacher_logits, labels, labels_overrule=False):
    """Return MiR's distillation term in a step without confidence weighting."""
    step = Step(num_old=3, use_confidence_weighting=False, labels_overrule=labels_overrule)
    student = Outputs(logits=logits)
    teacher = Outputs(logits=teacher_logits)
    return MiR().losses(LossInputs(step=step, labels=labels, student=student, teacher=teacher))["kd"]


class TestLosses(chex.TestCase):
    def assert_result(self, function, expected, *arguments):
        actual = self.variant(function)(*map(jnp.asarray, arguments))
        chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)

    @chex.variants(with_jit=True, without_jit=True)
    def test_losses_match_worked_example(self):
        teacher_logits = np.float32([0.3, 1.2, -0.5]).reshape(1, -1, 1, 1)
        logits = np.float32([0.1, -0.2, 2.0, 0.7]).reshape(1, -1, 1, 1)
        cross_entropy = functools.partial(losses.cross_entropy, old_channel_count=3)
        self.assert_result(cross_entropy, 0.195757, logits, np.full((1, 1, 1), 0))
        self.assert_result(cross_entropy, 1.727164, logits, np.full((1, 1, 1), 3))
        self.assert_result(losses.unbiased_distillation, 3 * 0.677371, logits, teacher_logits)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(1, 3)
    def test_cross_entropy_matches_reference(self, old_channel_count):
        expected = equations.compute_reference_cross_entropy(STUDENT_LOGITS, LABELS, old_channel_count)
        function = functools.partial(losses.cross_entropy, old_channel_count=old_channel_count)
        self.assert_result(function, expected, STUDENT_LOGITS, LABELS)

    @chex.variants(with_jit=True, without_jit=True)
    def test_distillation_matches_reference(self):
        expected = equations.compute_reference_distillation(STUDENT_LOGITS, TEACHER_LOGITS)
        self.assert_result(losses.unbiased_distillation, expected, STUDENT_LOGITS, TEACHER_LOGITS)

    @chex.variants(with_jit=True, without_jit=True)
    def test_confidence_matches_reference(self):
        self.assert_result(
            losses.compute_teacher_confidence, equations.compute_reference_confidence(TEACHER_LOGITS), TEACHER_LOGITS
        )

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters((5, 9.0), (5, 0.5), (500, 0.5))
    def test_hard_pixel_mean_matches_reference(self, min_count, threshold):
        pixel_losses = np.float32(equations.compute_reference_cross_entropy(STUDENT_LOGITS, LABELS, 3))
        candidates = LABELS == 3
        expected = equations.compute_reference_hard_mean(pixel_losses[candidates], min_count, threshold)
        function = functools.partial(losses.compute_hard_pixel_mean, min_count=min_count, threshold=threshold)
        self.assert_result(function, expected, pixel_losses, candidates)

    @chex.variants(with_jit=True, without_jit=True)
    def test_confidence_weighting_can_be_disabled(self):
        expected = (
            10 * equations.compute_reference_distillation(STUDENT_LOGITS, TEACHER_LOGITS)[LABELS != NO_DATA].mean()
        )
        self.assert_result(compute_unweighted_distillation, expected, STUDENT_LOGITS, TEACHER_LOGITS, LABELS)

    @chex.variants(with_jit=True, without_jit=True)
    def test_labels_overrule_the_teacher(self):
        background_losses = equations.compute_reference_distillation(STUDENT_LOGITS, TEACHER_LOGITS)
        new_class_probability = equations.softmax(STUDENT_LOGITS)[:, 3:].sum(1)
        ignored_losses = (
            equations.compute_reference_lwf_distillation(STUDENT_LOGITS, TEACHER_LOGITS) + new_class_probability / 2
        )
        total = background_losses[LABELS == 0].sum() + ignored_losses[LABELS == IGNORE].sum()
        expected = 10 * total / (LABELS != NO_DATA).sum()
        function = functools.partial(compute_unweighted_distillation, labels_overrule=True)
        self.assert_result(function, expected, STUDENT_LOGITS, TEACHER_LOGITS, LABELS)


compute_hard_mean_and_gradient = jax.jit(
    jax.value_and_grad(functools.partial(losses.compute_hard_pixel_mean, threshold=2.5))
)


@given(
    st.lists(st.sampled_from([0, 1e-30, 0.5, 1, 2, 3, 80]), min_size=12, max_size=12),
    st.integers(0, 2**12 - 1),
    st.integers(0, 14),
)
def test_hard_pixel_mean_handles_ties(values, candidate_bits, min_count):
    pixel_losses = np.float32(values).reshape(1, 3, 4)
    candidates = (candidate_bits >> np.arange(12) & 1).astype(bool).reshape(1, 3, 4)
    mean, gradient = compute_hard_mean_and_gradient(pixel_losses, candidates, min_count)
    expected = equations.compute_reference_hard_mean(pixel_losses[candidates], min_count, 2.5)
    assert mean == pytest.approx(expected, rel=1e-5)
    assert not gradient[~candidates].any()
    selects_any = candidates.any() and (min_count > 0 or (pixel_losses[candidates] > 2.5).any())
    assert gradient.sum() == pytest.approx(float(selects_any))
