import inspect
import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest

import mir_jax
from mir_jax.cli import main
from mir_jax.cli.parser import build_parser
from mir_jax.training import step
from tests.files import generate_noise, read_raster, write_raster, write_toml

NANO = "--backbone swin-nano --crop 64"


@pytest.fixture
def run_mir(capsys):
    def run_command(command, *paths):
        status = main([*command.split(), *map(str, paths)])
        return status, *capsys.readouterr()

    return run_command


def test_help_imports_nothing_heavy():
    code = "import sys, mir_jax.cli; mir_jax.cli.build_parser(); print({'jax', 'numpy', 'rasterio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_flags_match_function_parameters():
    [commands] = (action.choices for action in build_parser()._actions if action.dest == "command")
    for name, parser in commands.items():
        parameters = set(inspect.signature(getattr(mir_jax, name)).parameters)
        if "options" in parameters:
            parameters |= set(mir_jax.config.Settings.__annotations__)
        assert {action.dest for action in parser._actions} - parameters <= {
            "help",
            "json",
            *inspect.signature(mir_jax.join).parameters,
        }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere", "nowhere does not exist"),
        ("train lost.toml", "gone.png, which goes with image.png, does not exist"),
        (f"train good.toml {NANO} --classes a,bb", "Unknown class 'bb'. Did you mean 'b'?"),
        (f"train good.toml {NANO} --setting 3-2", "learns 5 classes, but there are 2"),
        (f"train good.toml {NANO} --setting all", "Unknown setting 'all'"),
        (f"train unlisted.toml {NANO}", "'#0000ff' (32 px)"),
        (f"train unlisted_val.toml {NANO}", "'#fcff00' (1 px)"),
        (f"train empty.toml {NANO}", "'c' has no training pixels"),
        (f"train alone.toml {NANO}", "nothing to tell it from"),
        ("train good.toml", "Cannot download the weights "),
        ("train good.toml --weights my.safetensors", "my.safetensors do not exist"),
        ("train good.toml --weights image.png", "not a safetensors file"),
        ("train good.toml --config none.toml", "Cannot read none.toml"),
        (f"train good.toml {NANO} --method missnet --head segtoken", "does not work on the head segtoken"),
        (f"train good.toml {NANO} --accumulate 3", "must divide --batch-size"),
        (f"train good.toml {NANO} --method ehnet --setting 1-1 --shots 5", "more than the 1 examples that hold 'b'"),
        (f"train good.toml {NANO} --examples other.png", "matches no training image"),
        (f"train good.toml {NANO} --processes 2", "Give --coordinator HOST:PORT"),
        ("learn nowhere good.toml", "nowhere does not exist"),
        ("learn . good.toml", "is not a model"),
    ],
)
def test_bad_input_fails_before_compilation(run_mir, tmp_path, monkeypatch, command, message):
    def fail_download(*_, **__):
        raise ConnectionError("No route to host")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    monkeypatch.setattr(step, "initialize_missing_params", None)
    mask = np.zeros((3, 8, 8), "u1")
    mask[0, :4] = 255
    mask[2, 4:] = 255
    write_raster(tmp_path / "image.png", generate_noise(3, 8, 8))
    write_raster(tmp_path / "mask.png", mask)
    mask[:, 0, 0] = 252, 255, 0
    write_raster(tmp_path / "stray.png", mask)
    one_class = '[classes]\na = "#ff0000"\n'
    two_classes = one_class + 'b = "#0000ff"\n'
    headers = {
        "good": two_classes,
        "unlisted": one_class,
        "empty": f'{two_classes}c = "#010101"',
        "alone": f'ignore = "#0000ff"\n{one_class}',
    }
    for name, header in headers.items():
        write_toml(tmp_path, header, "image.png", "mask.png", name=f"{name}.toml")
    write_toml(tmp_path, two_classes, "image.png", "gone.png", name="lost.toml")
    write_toml(
        tmp_path,
        two_classes,
        "image.png",
        "mask.png",
        '[[val]]\nimages = "image.png"\nlabels = "stray.png"',
        "unlisted_val.toml",
    )
    status, stdout, stderr = run_mir(f"{command} --out run")
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbone swin-t", "cannot change"),
        ("--classes forest", "already has"),
        ("--method ewc", "needs the memory that it stores in every earlier step"),
        ("--method ehnet", "Train a first step with --method ehnet"),
    ],
)
def test_learn_rejects_incompatible_options(run_mir, run, dataset, tmp_path, flags, message):
    status, _, stderr = run_mir(f"learn {flags} --out", tmp_path, run / "step-1", dataset)
    assert status == 2
    assert message in stderr


def test_learn_rejects_output_inside_model(run_mir, run, dataset):
    for out in (run, run / "step-1/more"):
        assert "never changed" in run_mir("learn --out", out, run / "step-1", dataset)[2]


def test_evaluate_needs_only_scored_split(run_mir, run, dataset, tmp_path):
    shutil.rmtree(shutil.copytree(dataset, tmp_path / "data") / "train")
    assert "131,072 pixels scored" in run_mir("evaluate --precision float32", run, tmp_path / "data")[1]


def test_inspect_evaluate_and_predict(run_mir, run, dataset, tmp_path):
    model = json.loads(run_mir("inspect --json", run)[1])
    assert model["classes"][2] == {"id": 3, "name": "water", "value": 3, "color": "#2b6fd6", "step": 2}
    assert (model["background"], model["nodata"]) == (0, 255)
    assert f"{model['parameters']:,} parameters" in run_mir("inspect", run)[1]

    scores = json.loads(run_mir("evaluate --json --precision float32", run / "step-1", dataset)[1])
    truth = np.stack([read_raster(dataset / f"test/{i}_labels.tif") for i in (0, 1)])
    assert scores["pixels"] == (truth <= 2).sum()
    assert scores["miou"]["old"] is None

    status, stdout, _ = run_mir(
        "predict --precision float32 --out", tmp_path, run / "step-1", *dataset.glob("test/*_image.tif")
    )
    assert (status, "hectares" in stdout) == (0, True)
    maps = np.stack([read_raster(tmp_path / f"{i}_image.tif") for i in (0, 1)])[truth <= 2] == 2
    forest = truth[truth <= 2] == 2
    assert scores["iou"]["forest"] == pytest.approx(100 * (maps & forest).sum() / (maps | forest).sum())


@pytest.mark.slow
def test_demo_retains_old_classes(run_mir, tmp_path):
    status, stdout, _ = run_mir("demo --json --out", tmp_path)
    first, second = (step["scores"]["miou"] for step in json.loads(stdout)["steps"])
    assert status == 0
    assert second["old"] > first["all"] - 10 > 75
    assert second["new"] > 75
    assert all(read_raster(tmp_path / f"step-{step}.png").std() > 30 for step in (1, 2))
    assert (tmp_path / "report.html").read_text().count("<th>Step ") == 2
    assert not {"tensorflow"} & set(sys.modules)
