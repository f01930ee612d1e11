"""Run each registered method through two steps, an all-ignored batch and a resume."""

import shutil

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import mir_jax
from mir_jax.legend import IGNORE
from mir_jax.methods import METHODS, GradientMethod, LossInputs, Method, Step
from mir_jax.models.layers import Outputs
from mir_jax.store.model import read_model
from mir_jax.store.run import Run
from mir_jax.training import gradient_step
from mir_jax.training.metric_writer import read_metric_records
from tests.equations import LABELS, STUDENT_LOGITS
from tests.files import TINY, get_weights_digest


@pytest.mark.parametrize("name", METHODS)
def test_method_trains_and_resumes(name, dataset, tmp_path, monkeypatch, shallow):
    iterate_batches = gradient_step.iterate_batches
    method_class = METHODS[name]

    def ignore_second_batch(*arguments, start, **options):
        for index, batch in enumerate(iterate_batches(*arguments, start=start, **options), start):
            yield batch | {"labels": np.full_like(batch["labels"], IGNORE)} if index == 1 else batch

    monkeypatch.setattr(gradient_step, "iterate_batches", ignore_second_batch)
    monkeypatch.setattr(Run, "drop_checkpoints", lambda *_: None)
    options = {"method": name, "setting": "2-2", "shots": 3, "iterations": 3, "checkpoint_seconds": 0, **TINY}
    if issubclass(method_class, Method):
        options["head"] = shallow("linear" if "linear" in method_class.supported_head_kinds else "cosine")
    mir_jax.train(dataset, tmp_path, **options)
    expected = read_model(tmp_path, memory=True)
    losses = [record["loss"] for record in read_metric_records(tmp_path) if "loss" in record]
    chex.assert_tree_all_finite((expected.params, expected.memory, losses))
    assert set(method_class.required_memory_keys) <= expected.memory.keys()
    assert len(expected.metadata.training["scores"]["iou"]) == 4
    assert expected.metadata.training["scores"]["split"] == "val"  # like the first step's, although it used shots

    # Go back to just before the last update, which for some methods is in the first step.
    is_in_first_step = issubclass(method_class, GradientMethod) and not (tmp_path / "checkpoints/2-3").exists()
    step = 1 if is_in_first_step else 2
    for directory in (f"checkpoints/{step}-3", f"step-{step}", "step-2"):
        shutil.rmtree(tmp_path / directory, ignore_errors=True)
    mir_jax.train(dataset, tmp_path, **options)
    assert get_weights_digest(tmp_path) == expected.metadata.digest
    chex.assert_trees_all_equal(read_model(tmp_path, memory=True).memory, expected.memory)


@pytest.mark.parametrize("name", ["lwf", "ilt", "mib", "plop", "pifs", "mir"])
def test_first_step_method_has_same_loss(name):
    method = METHODS[name](**{"mir": {"hard_pixels": False}, "mib": {"ce_weight": 2}}.get(name, {}))
    inputs = LossInputs(
        step=Step(num_old=1),
        labels=jnp.asarray(LABELS),
        student=Outputs(logits=jnp.asarray(STUDENT_LOGITS)),
        teacher=None,
    )
    assert sum(method.get_first_step_method().losses(inputs).values()) == sum(method.losses(inputs).values())
