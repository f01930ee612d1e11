"""Every script, end to end. Flags reduce most rows to one small run, which the scripts share."""

import csv
import functools

import numpy as np
import pytest

import mir_jax
from experiments import dealt_scenes, dubai
from experiments.common.command import run_experiment
from experiments.common.workspace import Workspace
from mir_jax.data.synthetic import generate_landscape
from tests.experiments.scripts import EXPERIMENTS
from tests.files import TINY, get_weights_digest, write_raster, write_toml

CLASS_NAMES = ["=a", *"bcdef"]  # six, as in DeepGlobe
SMALL_FLAGS = "--backbone resnet-nano --crop 64 --precision float32 --iterations 2 --recipe paper --cropping sequential"
PREFERRED_ROW_KEYS = ("ehnet-paper", "category-updated", "eaus-all", "4", "mir")  # These share the most runs.


@pytest.fixture(scope="module")
def directory(shared):
    def write_dataset(directory):
        image, labels = generate_landscape(0, 192)
        write_raster(directory / "image.tif", image)
        write_raster(directory / "labels.tif", (labels + 2 * (np.arange(192) > 96)).astype(np.uint8))
        classes = "".join(f'"{name}" = {value}\n' for value, name in enumerate(CLASS_NAMES, 1))
        write_toml(directory, f"[classes]\n{classes}", entry='[[test]]\nimages = "image.tif"\nlabels = "labels.tif"')

    return shared("six", write_dataset)


def read_table(file):
    with file.open(encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def run_script(experiment, directory, flags):
    """Run part of a table, and return its rows by label."""
    run_experiment(experiment, [str(directory), str(directory / "out"), *SMALL_FLAGS.split(), *flags.split()])
    return {row["Method"]: row for row in read_table(directory / "out" / f"{experiment.name}-part.csv")}


@pytest.mark.parametrize("few_shot", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_script_reports_evaluated_scores(directory, shallow, monkeypatch, few_shot):
    assert len(EXPERIMENTS) == 25
    last_models = []
    train_models = Workspace.train_models

    def record_last_model(*arguments):
        models = train_models(*arguments)
        last_models.append(models[-1])
        return models

    monkeypatch.setattr(Workspace, "train_models", record_last_model)
    evaluate_model = functools.cache(lambda model: mir_jax.evaluate(model, directory))
    for experiment in EXPERIMENTS.values():
        if bool(experiment.few_shot_setting) != few_shot:
            continue
        keys = [row.key for row in experiment.rows if row.options is not None]
        key = next((key for key in PREFERRED_ROW_KEYS if key in keys), keys[0])
        flags = "--shots 1" if few_shot else f"--head {shallow()}"
        [row] = run_script(experiment, directory, f"--setting 3-3 --seeds 0 --methods {key} {flags}").values()

        scores = evaluate_model(last_models[-1])
        assert list(scores["iou"]) == CLASS_NAMES
        assert scores["miou"]["old"] != scores["miou"]["new"]
        actual = [row[name] for name in ("Old", "Base", "Base 1", "New", "New 1") if name in row]
        assert actual == [f"{scores['miou'][name]:.1f}" for name in ("old", "new")]
        stem = directory / "out" / f"{experiment.name}-part"
        assert f"| {actual[1]} |" in stem.with_suffix(".md").read_text(encoding="utf-8")
        assert f"& {actual[1]} " in stem.with_suffix(".tex").read_text(encoding="utf-8")
        assert not (directory / "out" / f"{experiment.name}.md").exists()


@pytest.mark.slow
def test_shared_first_step_equals_direct_run(directory, shallow):
    flags = f"--setting 3-3 --head {shallow()} --methods finetune mib joint --seeds 1 2"
    assert "±" in run_script(dubai.EXPERIMENT, directory, flags)["MiB"]["'=a IoU"]
    # For each seed, finetune has the shared first step, its second step and joint training. MiB has a second step.
    assert [len(list(directory.glob(f"out/{name}-*-seed1-*"))) for name in ("finetune", "mib")] == [3, 1]
    options = {**TINY, "head": shallow(), "recipe": "paper"}
    mir_jax.train(directory, directory / "direct", setting="3-3", method="mib", iterations=2, seed=1, **options)
    assert get_weights_digest(directory / "direct") == get_weights_digest(*directory.glob("out/mib-*-seed1-*"))


@pytest.mark.slow
def test_dealt_scenes_trains_on_disjoint_scenes(dataset, tmp_path, monkeypatch, unoptimised):
    step_scenes = []
    learn = mir_jax.learn

    def record_scenes(model, step_dataset, *arguments, **options):
        step_scenes.append([scene.path.name for scene in step_dataset.get_split("train")])
        return learn(model, step_dataset, *arguments, **options)

    monkeypatch.setattr(mir_jax, "learn", record_scenes)
    flags = ["--method=quick", "--backbone=resnet-nano", "--crop=64", "--precision=float32", "--split=val"]
    dealt_scenes.main([str(dataset / "dataset.toml"), str(tmp_path), *flags])
    assert step_scenes == [[f"{index}_image.tif"] for index in (1, 2, 3)]
    expected = mir_jax.evaluate(tmp_path / "4", dataset, split="val")["miou"]["all"]
    assert expected > 50
    assert read_table(tmp_path / "dealt-scenes.csv")[-1]["mIoU"] == f"{expected:.1f}"
