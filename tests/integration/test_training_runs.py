"""`train` and `learn`, end to end on generated scenes."""

import contextlib
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import chex
import filelock
import numpy as np
import pytest
from tensorboardX.event_file_writer import EventsWriter

import mir_jax
from mir_jax import InputError
from mir_jax.data.synthetic import generate_landscape
from mir_jax.store.model import read_model
from mir_jax.training import gradient_step
from tests.files import NANO, TINY, UTM, get_weights_digest, read_raster, write_raster, write_toml

FORMAT_4_RUNS = Path(__file__).parents[1] / "stored" / "interrupted-format-4"


@pytest.fixture
def short_options(shallow):
    return {**TINY, "head": shallow(), "iterations": 6}


def read_records(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def read_losses(run_directory):
    return [record["loss"] for record in read_records(run_directory) if "loss" in record]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextlib.contextmanager
def interrupt_after(iteration):
    """Send SIGINT when the loss of `iteration` is logged, and expect the block to raise KeyboardInterrupt."""
    write_event = EventsWriter.write_event

    def write_and_interrupt(writer, event):
        write_event(writer, event)
        if event.step == iteration and [value.tag for value in event.summary.value] == ["loss"]:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(EventsWriter, "write_event", write_and_interrupt), pytest.raises(KeyboardInterrupt):
        yield


def test_mir_retains_classes_that_finetune_forgets(run, dataset, tmp_path):
    mir_jax.learn(run / "step-1", dataset, tmp_path, method="finetune", protocol="overlapped")
    mir_scores = mir_jax.evaluate(run, dataset, precision="float32")["miou"]
    finetune_scores = mir_jax.evaluate(tmp_path, dataset, precision="float32")["miou"]
    assert mir_scores["old"] > 65
    assert mir_scores["new"] > 65
    assert finetune_scores["new"] > 25
    assert finetune_scores["old"] < mir_scores["old"] - 30


def test_separate_steps_equal_one_setting(dataset, tmp_path, short_options):
    mir_jax.train(dataset, tmp_path / "all", setting="2-1-1", **short_options)
    mir_jax.train(dataset, tmp_path / "1", classes="field, forest", **short_options)
    moved_model = shutil.move(tmp_path / "1/step-1", tmp_path / "my model")
    shutil.rmtree(tmp_path / "1")
    original_files = read_files(moved_model)
    options = {"protocol": "overlapped", "confidence_weighting": "off"}
    mir_jax.learn(moved_model, dataset, tmp_path / "2", classes="water", **options)
    mir_jax.learn(tmp_path / "2", dataset, tmp_path / "3", protocol="overlapped")
    assert get_weights_digest(tmp_path / "3") == get_weights_digest(tmp_path / "all")
    assert read_files(moved_model) == original_files


def test_run_logs_every_iteration(run):
    records = read_records(run)
    logged_iterations = [(record["step"], record["iteration"]) for record in records if "loss" in record]
    assert logged_iterations == [(step, iteration) for step in (1, 2) for iteration in range(1, 151)]
    last_update = records[-2]
    assert last_update["loss"] == pytest.approx(last_update["ce"] + last_update["hard"] + last_update["kd"])
    assert b"val/miou_all" in b"".join(read_files(run / "tensorboard/step-2").values())


def test_logged_scores_match_reloaded_model(run, model, dataset):
    assert read_records(run)[-1]["scores"] == mir_jax.evaluate(model, dataset, split="val")


def test_step_directory_holds_no_paths(run):
    assert not any(str(run.parent).encode() in data for data in read_files(run / "step-2").values())


def test_resume_is_exact_despite_damaged_checkpoint(dataset, tmp_path, monkeypatch, capsys, short_options):
    options = {"classes": "field,forest", **short_options}
    reference_run = tmp_path / "uninterrupted"
    resumed_run = tmp_path / "resumed"
    mir_jax.train(dataset, reference_run, **options)
    for iteration in (2, 4):
        with interrupt_after(iteration):
            mir_jax.train(dataset, resumed_run, **options)
    largest_path, data = max(read_files(resumed_run / "checkpoints/1-4").items(), key=lambda item: len(item[1]))
    largest_path.write_bytes(data[::-1])
    capsys.readouterr()
    mir_jax.train(dataset, resumed_run, **options)
    assert "Resuming after iteration 2" in capsys.readouterr().err
    assert get_weights_digest(resumed_run) == get_weights_digest(reference_run)
    assert read_records(resumed_run) == read_records(reference_run)
    assert data[::-1] in read_files(resumed_run / "damaged-checkpoints").values()

    monkeypatch.setattr(gradient_step, "create_update", None)  # A finished run trains nothing.
    assert mir_jax.train(dataset, resumed_run, **options)["model"].endswith("step-1")


def test_interrupted_format_4_run_resumes(tmp_path, capsys, short_options):
    """Commit 8037929 wrote both runs with these options, and SIGINT stopped one after iteration 3."""
    options = {**short_options, "method": "pi", "batch_size": 2, "seed": 3, "classes": "field,forest"}
    reference_run = FORMAT_4_RUNS / "uninterrupted"
    resumed_run = shutil.copytree(FORMAT_4_RUNS / "interrupted", tmp_path / "run")
    mir_jax.train(FORMAT_4_RUNS / "data/dataset.toml", resumed_run, **options)
    assert "Resuming after iteration 3" in capsys.readouterr().err
    np.testing.assert_allclose(read_losses(resumed_run), read_losses(reference_run), rtol=1e-4)
    actual = read_model(resumed_run, memory=True)
    expected = read_model(reference_run, memory=True)
    chex.assert_trees_all_close(actual.params, expected.params, atol=1e-5, rtol=1e-4)
    chex.assert_trees_all_close(actual.memory, expected.memory, atol=1e-3, rtol=1e-2)


def test_conflicting_run_is_rejected(run, dataset, tmp_path):
    options = {"setting": "2-2", "iterations": 150, **NANO}
    run_directory = shutil.copytree(run, tmp_path / "run")
    data_directory = shutil.copytree(dataset, tmp_path / "data")
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        mir_jax.train(data_directory, run_directory, seed=1, **options)
    with filelock.FileLock(run_directory / ".lock"), pytest.raises(InputError, match="Another process"):
        mir_jax.train(data_directory, run_directory, **options)
    with pytest.raises(InputError, match="not a run directory"):
        mir_jax.train(data_directory, data_directory, **options)
    image_path = data_directory / "train/0_image.tif"
    write_raster(image_path, read_raster(image_path) ^ 1, **UTM)
    with pytest.raises(InputError, match="the training data has changed"):
        mir_jax.train(data_directory, run_directory, **options)
    assert get_weights_digest(run_directory) == get_weights_digest(run)


def test_diverged_run_leaves_directory_empty(dataset, tmp_path, short_options):
    with pytest.raises(InputError, match="diverged"):
        mir_jax.train(dataset, tmp_path, classes="field,forest", learning_rate=1e37, **short_options)
    assert list(tmp_path.glob("[!.]*")) == []


def test_unpredicted_class_is_reported(dataset, tmp_path, capsys, short_options):
    labels = np.where(read_raster(dataset / "train/0_labels.tif") == 1, 1, 0).astype(np.uint8)
    labels[40, 50] = 9
    write_raster(tmp_path / "labels.tif", labels, **UTM)
    header = "background = [0]\n[classes]\nfield = 1\nrare = 9"
    dataset_path = write_toml(tmp_path, header, str(dataset / "train/0_image.tif"))
    result = mir_jax.train(dataset_path, tmp_path / "run", method="finetune", **short_options | {"iterations": 40})
    assert result["steps"][0]["never_predicted"] == ["rare"]
    assert "never predicts 'rare'" in capsys.readouterr().err


@pytest.mark.slow
def test_unpredicted_few_shot_class_is_reported(run, dataset, tmp_path, capsys):
    labels = read_raster(dataset / "train/0_labels.tif")
    write_raster(tmp_path / "labels.tif", np.where(labels == 1, 9, 0).astype(np.uint8), **UTM)
    dataset_path = write_toml(tmp_path, "background = [0]\n[classes]\nnovel = 9", str(dataset / "train/0_image.tif"))
    result = mir_jax.learn(run / "step-1", dataset_path, tmp_path / "run", protocol="overlapped", iterations=1, shots=2)
    assert result["steps"][0]["never_predicted"] == ["novel"]
    assert len(result["steps"][0]["shots"]) == 2
    assert "never predicts 'novel'" in capsys.readouterr().err


@pytest.mark.slow
def test_sparse_labels_split_an_old_class(dataset, tmp_path):
    original_text = (dataset / "dataset.toml").read_text()
    entries = original_text[original_text.index("[[train]]") :].replace(' = "', f' = "{dataset}/')
    merged_classes = 'field = ["#d9c97c", "#d1403a"]\nforest = ["#1e7a34", "#2b6fd6"]'  # With village, and with water.
    (tmp_path / "merged.toml").write_text(f"complete = true\n[classes]\n{merged_classes}\n{entries}")
    mir_jax.train(tmp_path / "merged.toml", tmp_path / "old", iterations=150, **NANO)
    image, labels = generate_landscape(7, 256)
    left_village_mask = (labels == 4) & (np.arange(256) < 128)
    write_raster(tmp_path / "image.tif", image, **UTM)
    write_raster(tmp_path / "labels.tif", left_village_mask.astype(np.uint8), **UTM)
    mir_jax.learn(tmp_path / "old", write_toml(tmp_path, "ignore = [0]\n[classes]\nvillage = 1"), tmp_path / "new")
    iou = mir_jax.evaluate(tmp_path / "new", dataset, precision="float32")["iou"]
    assert iou["village"] > 50
    assert iou["field"] > 70
