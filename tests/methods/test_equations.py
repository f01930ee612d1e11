"""Every method's loss terms against a NumPy reference."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.methods import METHODS, LossInputs, Method, MiR, Step, missnet
from mir_jax.models.heads.classifier import concatenate_classifiers
from mir_jax.models.layers import Outputs
from tests import equations
from tests.equations import LABELS, STUDENT_LOGITS, TEACHER_LOGITS, softmax

LOSS_METHOD_NAMES = [name for name, method_class in METHODS.items() if issubclass(method_class, Method)]
RNG = np.random.default_rng(1)


def draw_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def create_outputs(logits):
    stages = [draw_normal(2, 4, 4, 3), draw_normal(2, 4, 4, 5)]
    maps = [np.maximum(stage, 0) for stage in stages]
    coarse = draw_normal(2, logits.shape[1], 4, 4)
    return Outputs(logits=logits, coarse=coarse, stages=stages, maps=maps, features=draw_normal(2, 4, 4, 6))


STUDENT_OUTPUTS = create_outputs(STUDENT_LOGITS)
TEACHER_OUTPUTS = create_outputs(TEACHER_LOGITS)
IMPRINTED_OUTPUTS = create_outputs(draw_normal(*STUDENT_LOGITS.shape))
HEAD_PARAMS = {
    "output1": {"weights": draw_normal(6, 3), "bias": draw_normal(3)},
    "output2": {"weights": draw_normal(6, 2), "bias": draw_normal(2)},
}
METHOD_STATE = {
    "thresholds": np.float32([0.5, 0.7, 0.3]),
    "means": draw_normal(3, 6),
    "covariances": np.float32([np.cov(draw_normal(6, 20)) / 20 for _ in range(3)]),
    "vectors": draw_normal(3, 1, 6),
}
KEY = jax.random.key(0)


def compute_terms(method, student=STUDENT_OUTPUTS, labels=LABELS, transform=lambda outputs: outputs):
    """Call `method.losses`, after applying `transform` to the outputs of the student and the teacher."""

    def convert_outputs(outputs):
        return outputs and Outputs(**jax.tree.map(jnp.asarray, vars(transform(outputs))))

    teacher = {"previous": TEACHER_OUTPUTS, "started": IMPRINTED_OUTPUTS, None: None}[method.teacher]
    inputs = LossInputs(
        step=Step(num_old=3),
        labels=jnp.asarray(labels),
        student=convert_outputs(student),
        teacher=convert_outputs(teacher),
        params=jax.tree.map(jnp.asarray, {"head": HEAD_PARAMS}),
        method_state=jax.tree.map(jnp.asarray, METHOD_STATE),
        key=KEY,
    )
    return method.losses(inputs)


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.float64(logits)))


def compute_reference_binary_loss(logits, targets):
    return -(targets * np.log(sigmoid(logits)) + (1 - targets) * np.log(1 - sigmoid(logits))).sum(1)


def compute_reference_pod(student_map, teacher_map):
    def embed_map(feature_map):
        regions = [
            region
            for grid_size in (1, 2, 4)
            for rows in np.split(feature_map**2, grid_size, 1)
            for region in np.split(rows, grid_size, 2)
        ]
        means = [region.mean(axis).reshape(len(feature_map), -1) for region in regions for axis in (1, 2)]
        return np.concatenate(means, axis=1)

    return np.linalg.norm(embed_map(student_map) - embed_map(teacher_map), axis=1).mean()


def compute_reference_plop_terms():
    probabilities = softmax(TEACHER_LOGITS)
    pseudo_labels = probabilities.argmax(1)
    entropy = -(probabilities * np.log(probabilities)).sum(1) / np.log(3)
    is_accepted = (LABELS == 0) & (entropy < METHOD_STATE["thresholds"][pseudo_labels])
    labels = np.where(is_accepted, pseudo_labels, np.where(LABELS == 0, IGNORE, LABELS))
    accepted_fractions = is_accepted.sum((1, 2)) / (LABELS == 0).sum((1, 2))
    pixel_losses = accepted_fractions[:, None, None] * equations.compute_reference_cross_entropy(
        STUDENT_LOGITS, labels, 1
    )

    student_maps = [*STUDENT_OUTPUTS.stages, STUDENT_OUTPUTS.features]
    teacher_maps = [*TEACHER_OUTPUTS.stages, TEACHER_OUTPUTS.features]
    distances = [0.01 * compute_reference_pod(*pair) for pair in zip(student_maps, teacher_maps, strict=True)]
    logits = np.moveaxis(STUDENT_OUTPUTS.coarse, 1, -1)
    folded_logits = np.concatenate([logits[..., [0, 3, 4]].sum(-1, keepdims=True), logits[..., 1:3]], axis=-1)
    distances.append(0.0005 * compute_reference_pod(folded_logits, np.moveaxis(TEACHER_OUTPUTS.coarse, 1, -1)))
    return {"ce": pixel_losses[LABELS < NO_DATA].mean(), "pod": np.sqrt(5 / 2) * np.mean(distances)}


def compute_reference_csr(channels):
    weights = np.concatenate([params["weights"] for params in HEAD_PARAMS.values()], axis=-1).T
    biases = np.concatenate([params["bias"] for params in HEAD_PARAMS.values()])
    losses = []
    for channel in channels:
        mean = METHOD_STATE["means"][channel]
        covariance = METHOD_STATE["covariances"][channel]
        logits = [
            weight @ mean + bias + 1.25 * (weight - weights[channel]) @ covariance @ (weight - weights[channel])
            for weight, bias in zip(weights, biases, strict=True)
        ]
        losses.append(-np.log(softmax(np.array([logits]) / 0.1)[0, channel]))
    return np.mean(losses)


def compute_reference_lsd():
    vectors = np.repeat(METHOD_STATE["vectors"][:, 0], 128, axis=0)

    def compute_distribution(outputs):
        features = outputs.features.reshape(-1, 6)
        return softmax(features / np.linalg.norm(features, axis=1, keepdims=True) @ vectors.T / 0.1)

    targets = compute_distribution(TEACHER_OUTPUTS)
    return (targets * np.log(targets / compute_distribution(STUDENT_OUTPUTS))).sum(1).mean()


def compute_reference_terms(method_name):
    labelled = LABELS < NO_DATA
    valid = LABELS != NO_DATA
    plain_loss = equations.compute_reference_cross_entropy(STUDENT_LOGITS, LABELS, 1)[labelled].mean()
    unbiased_losses = equations.compute_reference_cross_entropy(STUDENT_LOGITS, LABELS, 3)
    unbiased_loss = unbiased_losses[labelled].mean()
    hard_loss = equations.compute_reference_hard_mean(unbiased_losses[labelled & (LABELS >= 3)], valid.sum() // 8, 0.5)
    distillation_losses = equations.compute_reference_distillation(STUDENT_LOGITS, TEACHER_LOGITS)
    lwf_loss = equations.compute_reference_lwf_distillation(STUDENT_LOGITS, TEACHER_LOGITS)[valid].mean()
    lwf_terms = {"ce": plain_loss, "kd": 100 * lwf_loss / 3}
    pifs_loss = equations.compute_reference_lwf_distillation(STUDENT_LOGITS, IMPRINTED_OUTPUTS.logits)[valid].mean()
    one_hot_labels = LABELS[:, None] == np.arange(5)[:, None, None]
    sampled_channels = jax.random.randint(jax.random.split(KEY)[0], (2,), 0, 3).tolist()
    plop_terms = compute_reference_plop_terms()
    return {
        **{name: {"ce": plain_loss} for name in ("finetune", "ewc", "pi", "rw")},
        "lwf": lwf_terms,
        "ilt": lwf_terms | {"features": 100 * np.square(STUDENT_OUTPUTS.maps[-1] - TEACHER_OUTPUTS.maps[-1]).mean()},
        "lwf-mc": {
            "ce": compute_reference_binary_loss(STUDENT_LOGITS, one_hot_labels)[labelled].mean(),
            "kd": 10 * compute_reference_binary_loss(STUDENT_LOGITS[:, :3], sigmoid(TEACHER_LOGITS))[valid].mean(),
        },
        "mib": {"ce": unbiased_loss, "kd": 10 * distillation_losses[valid].mean() / 3},
        "mir": {
            "ce": 0.5 * unbiased_loss,
            "hard": 0.5 * hard_loss,
            "kd": 10 * (equations.compute_reference_confidence(TEACHER_LOGITS) * distillation_losses)[valid].mean(),
        },
        "plop": plop_terms,
        "missnet": {
            **plop_terms,
            "csr": 0.25 * compute_reference_csr(sampled_channels),
            "lsd": 0.01 * compute_reference_lsd(),
        },
        "imprint": {"ce": unbiased_loss},
        "pifs": {"ce": unbiased_loss, "kd": 10 * pifs_loss / 5},
    }[method_name]


@pytest.mark.parametrize("name", LOSS_METHOD_NAMES)
def test_loss_terms_match_reference(name):
    actual = jax.jit(lambda: compute_terms(METHODS[name]()))()
    chex.assert_trees_all_close(actual, compute_reference_terms(name), rtol=1e-4)


@pytest.mark.parametrize("name", LOSS_METHOD_NAMES)
def test_padding_preserves_pixel_losses(name):
    def pad_columns(array, fill_value):
        return np.concatenate([array, np.full_like(array, fill_value)], axis=-1)

    def pad_logits(outputs):
        return replace(outputs, logits=pad_columns(outputs.logits, 7))

    labels = pad_columns(LABELS, NO_DATA)
    actual = jax.jit(lambda: compute_terms(METHODS[name](), labels=labels, transform=pad_logits))()
    expected = compute_reference_terms(name)
    for term in actual.keys() & {"ce", "hard", "kd"}:
        assert actual[term] == pytest.approx(expected[term], rel=1e-4)


@pytest.mark.parametrize("name", LOSS_METHOD_NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_constant_labels_give_finite_gradients(name, dtype):
    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(fields, labels):
        return sum(compute_terms(METHODS[name](), Outputs(**fields), labels).values())

    # The feature maps equal the teacher's, as in a step's first iteration, so every distance is 0.
    feature_maps = {field: getattr(TEACHER_OUTPUTS, field) for field in ("maps", "stages", "features")}
    fields = jax.tree.map(lambda array: array.astype(dtype), feature_maps)
    fields |= {"logits": 50 * STUDENT_LOGITS, "coarse": STUDENT_OUTPUTS.coarse}
    for label in (IGNORE, NO_DATA, 0, 4):
        chex.assert_tree_all_finite(compute_loss_and_gradient(fields, np.full_like(LABELS, label)))


def test_mir_without_mining_equals_cross_entropy():
    terms = compute_terms(MiR(hard_pixels=False))
    assert terms["ce"] + terms["hard"] == pytest.approx(compute_reference_terms("mib")["ce"], rel=1e-5)


def test_pifs_drops_large_distillation_term():
    assert compute_terms(METHODS["pifs"](distill_weight=1000))["kd"] == 0


def test_csr_indexes_statistics_by_channel():
    channels = [2, 0, 1, 2]
    actual = missnet.compute_statistics_loss(*concatenate_classifiers(HEAD_PARAMS), METHOD_STATE, jnp.array(channels))
    assert actual == pytest.approx(compute_reference_csr(channels), rel=1e-4)
