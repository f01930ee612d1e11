"""`demo`: the whole workflow on generated scenes, with no download."""

from pathlib import Path

from mir_jax.api.evaluate import evaluate
from mir_jax.api.learn import learn
from mir_jax.api.load import load
from mir_jax.api.predict import predict
from mir_jax.api.report import report
from mir_jax.api.train import train
from mir_jax.data.synthetic import write_dataset
from mir_jax.errors import InputError
from mir_jax.results import TrainResult


def demo(out: str | Path = "mir-demo") -> TrainResult:
    """Learn field and forest, add water and village from labels of those alone, map each step, and write a report.

    Args:
        out: A new or empty directory, or that of an earlier demo.
    """
    out = Path(out)
    marker = out / ".mir-demo"
    if out.exists() and not marker.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an earlier demo. Give --out a new or empty directory.")
    out.mkdir(parents=True, exist_ok=True)
    marker.touch()
    dataset = write_dataset(out / "data", 512, train=4, val=1, test=1)
    first = train(dataset, out / "base", classes=["field", "forest"], backbone="swin-nano", crop=128, iterations=150)
    second = learn(first["model"], dataset, out / "extended", classes=["water", "village"], protocol="overlapped")
    steps = []
    for run in (first, second):
        [step] = run["steps"]
        model = load(run["model"])
        step["map"] = predict(model, out / "data/test/0_image.tif", out / f"step-{step['step']}-map.tif")[0]["map"]
        step["picture"] = str(out / f"step-{step['step']}.png")
        step["scores"] = evaluate(model, dataset, picture=step["picture"])
        steps.append(step)
    report_path = report(out / "extended", out / "report.html")["report"]
    return TrainResult(model=second["model"], steps=steps, report=report_path)
