"""Whole runs of `quick` on generated scenes."""

import shutil

import chex
import numpy as np
import pytest

import mir_jax
from mir_jax import InputError
from mir_jax.data.synthetic import generate_landscape
from mir_jax.methods import Quick
from mir_jax.store.model import read_model
from mir_jax.training import tile_pass
from tests.files import NANO, UTM, write_raster, write_toml

QUICK = {**NANO, "method": "quick"}
NAMES = ["field", "forest", "water", "village"]


def write_partial_dataset(directory, seeds, names, labelled_mask=None):
    """Write a dataset that lists only `names`. With `labelled_mask`, all else is ignored instead of background."""
    for seed in seeds:
        image, labels = generate_landscape(seed, 256)
        is_labelled = np.isin(labels, [NAMES.index(name) + 1 for name in names])
        if labelled_mask is not None:
            is_labelled &= labelled_mask
        write_raster(directory / f"{seed}_image.tif", image, **UTM)
        write_raster(directory / f"{seed}_labels.tif", np.uint8(labels * is_labelled), **UTM)
    classes = "\n".join(f"{name} = {NAMES.index(name) + 1}" for name in names)
    header = f"{'background' if labelled_mask is None else 'ignore'} = [0]\n[classes]\n{classes}"
    return write_toml(directory, header, "*_image.tif", "*_labels.tif")


def compute_iou(model, dataset):
    return mir_jax.evaluate(model, dataset, precision="float32")["iou"]


@pytest.fixture(scope="module")
def quick_run(shared, dataset):
    return shared("quick", lambda out: mir_jax.train(dataset, out, setting="2-1-1", **QUICK))


def test_tile_sampling_preserves_label_weights(tmp_path, monkeypatch):
    labels = np.zeros((1024, 1024), np.uint8)
    labels[:32, :256] = 1
    write_raster(tmp_path / "image.tif", np.tile(generate_landscape(7, 256)[0], (1, 4, 4)), **UTM)
    write_raster(tmp_path / "labels.tif", labels, **UTM)
    solved_samples = []
    solve = Quick.solve

    def record_and_solve(self, readout, gram, samples, new_count):
        solved_samples.extend(samples)
        return solve(self, readout, gram, samples, new_count)

    monkeypatch.setattr(Quick, "solve", record_and_solve)
    monkeypatch.setattr(tile_pass, "MIN_PASS_PIXELS", 1)
    dataset = write_toml(tmp_path, "background = [0]\n[classes]\na = 1")
    mir_jax.train(dataset, tmp_path / "run", validate="off", **QUICK)
    fractions = np.array([127, 1]) / 128
    assert len(solved_samples[0].rows) < 0.6 * 256 * 256
    actual = [np.square(samples.rows[:, 0]).sum() for samples in solved_samples]
    np.testing.assert_allclose(actual, fractions / (fractions + 0.05) ** 0.5, rtol=0.15)


def test_pixel_count_excludes_padding_and_nodata(tmp_path):
    image, labels = (x[..., :40, :50] for x in generate_landscape(7, 256))
    write_raster(tmp_path / "image.tif", np.uint8(image.clip(1) * (np.arange(50) < 45)), nodata=0, **UTM)
    write_raster(tmp_path / "labels.tif", np.uint8(np.arange(50) % 3 + 0 * labels), **UTM)
    dataset = write_toml(tmp_path, "ignore = [0]\n[classes]\na = 1\nb = 2")
    mir_jax.train(dataset, tmp_path / "run", validate="off", **QUICK)
    assert read_model(tmp_path / "run", memory=True).memory["max_pixel_count"] == 40 * 45


def test_any_class_order_matches_joint_fit(quick_run, dataset, tmp_path):
    mir_jax.train(dataset, tmp_path / "joint", **QUICK)
    mir_jax.train(dataset, tmp_path / "reversed", classes=NAMES[::-1], setting="2-2", **QUICK)
    runs = (tmp_path / "joint", quick_run, tmp_path / "reversed")
    joint_miou, *stepwise_mious = (np.mean([*compute_iou(run, dataset).values()]) for run in runs)
    assert joint_miou > 80
    np.testing.assert_allclose(stepwise_mious, joint_miou, atol=2)


def test_learn_equals_setting(quick_run, dataset, tmp_path):
    parent = shutil.copytree(quick_run / "step-2", tmp_path / "copy")
    mir_jax.learn(parent, dataset, tmp_path / "run", protocol="overlapped")
    expected = read_model(quick_run, memory=True)
    actual = read_model(tmp_path / "run", memory=True)
    chex.assert_trees_all_equal((actual.params, actual.memory), (expected.params, expected.memory))


def test_model_size_is_bounded(quick_run):
    first = read_model(quick_run / "step-1", memory=True)
    last = read_model(quick_run, memory=True)
    chex.assert_trees_all_equal_shapes(first.memory, last.memory)
    chex.assert_trees_all_equal(first.params["backbone"], last.params["backbone"])
    assert last.metadata.settings.head == "ridge"
    assert set(last.params) == {"backbone", "ridge"}


def test_unlabelled_old_classes_are_retained(quick_run, dataset, tmp_path):
    other_scenes = write_partial_dataset(tmp_path / "data", [21, 22, 23], NAMES[2:])
    mir_jax.learn(quick_run / "step-1", other_scenes, tmp_path / "run", validate="off")
    actual = compute_iou(tmp_path / "run", dataset)
    expected = compute_iou(quick_run, dataset)
    assert all(actual[name] > expected[name] - 6 for name in NAMES)


@pytest.mark.parametrize(("labelled_mask", "shots"), [(np.arange(256) < 100, None), (None, 2)])
def test_learns_from_few_labels(quick_run, dataset, tmp_path, labelled_mask, shots):
    villages = write_partial_dataset(tmp_path / "data", [7], ["village"], labelled_mask)
    result = mir_jax.learn(quick_run / "step-2", villages, tmp_path / "run", shots=shots)
    assert result["steps"][0]["scores"]["split"] == "none"
    iou = compute_iou(tmp_path / "run", dataset)
    assert iou["village"] > 55
    assert min(iou[name] for name in NAMES[:3]) > 75


def test_stacks_on_mir_model(run, dataset, tmp_path):
    mir_jax.learn(run / "step-1", dataset, tmp_path / "a", classes="water", method="quick")
    mir_jax.learn(tmp_path / "a", dataset, tmp_path / "b")
    before = compute_iou(run / "step-1", dataset)
    after = compute_iou(tmp_path / "b", dataset)
    assert all(after[name] > before[name] - 5 for name in NAMES[:2])
    assert min(after[name] for name in NAMES[2:]) > 60
    with pytest.raises(InputError, match="mir cannot train them"):
        mir_jax.learn(tmp_path / "a", dataset, tmp_path / "c", method="mir")


def test_learn_rejects_gradient_method(quick_run, dataset, tmp_path):
    with pytest.raises(InputError, match="mir does not work on the head ridge"):
        mir_jax.learn(quick_run / "step-1", dataset, tmp_path, method="mir")


def test_learn_rejects_missing_memory(quick_run, dataset, tmp_path):
    shutil.copytree(quick_run / "step-1", tmp_path / "copy", ignore=shutil.ignore_patterns("memory"))
    with pytest.raises(InputError, match="memory is missing"):
        mir_jax.learn(tmp_path / "copy", dataset, tmp_path / "run")
