import base64
import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import mir_jax
from mir_jax import InputError

STORED = Path(__file__).parents[1] / "stored"
MARKUP_NAMES = ["<b>=x", "=$\\y_{$"]


@pytest.fixture(scope="module")
def page(shared, run, dataset):
    """The report of `run` and of a run that was learned from its first step, with names that look like markup."""

    def create_report(directory):
        dataset_path = shutil.copytree(dataset, directory / "data") / "dataset.toml"
        text = dataset_path.read_text()
        for old_name, new_name in zip(("water", "village"), MARKUP_NAMES, strict=True):
            text = text.replace(f"{old_name} =", f"'{new_name}' =")
        dataset_path.write_text(text)
        mir_jax.learn(run / "step-1", dataset_path, directory / "_<i>$x^$", protocol="overlapped", iterations=4)
        mir_jax.report([directory / "_<i>$x^$", run], directory / "report.html")

    return shared("report", create_report) / "report.html"


def read_csv_rows(page):
    data = base64.b64decode(re.search(r'href="data:text/csv;base64,([^"]*)"', page.read_text())[1])
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))


def test_report_is_complete_and_self_contained(page, run):
    text = page.read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert str(run.parent) not in text
    assert text.count("<th>Step 1</th><th>Step 2</th><th>Forgotten</th>") == 2
    assert text.count('alt="Each loss term') == text.count("True \\ mapped") == 2
    assert text.count("<figcaption>Interaction 4") == 4
    assert text.count("<figcaption>Truth") == 1
    first, last = (mir_jax.inspect(run / f"step-{step}")["training"]["scores"]["iou"]["field"] for step in (1, 2))
    assert f"field</th><td>{first:.1f}</td><td>{last:.1f}</td><td>{first - last:z.1f}</td>" in text


def test_class_names_stay_text_in_chromium(page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium on the PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert not re.search("<[bi]>", re.sub('"[^"]*"', "", dom))
    assert all(f"{html.escape(name)}</th>" in dom for name in MARKUP_NAMES)


def test_class_names_stay_text_in_csv(page):
    assert {MARKUP_NAMES[0], f"'{MARKUP_NAMES[1]}"} < {row["class"] for row in read_csv_rows(page)}


def test_training_scores_are_never_shown(tmp_path):
    """This stored model recorded scores on its training pixels."""
    mir_jax.report(STORED / "format-2/model", tmp_path / "page.html")
    assert {(row["split"], row["iou"]) for row in read_csv_rows(tmp_path / "page.html")} == {("none", "")}
    text = (tmp_path / "page.html").read_text()
    assert "<td>not scored</td>" in text
    assert not re.search(r"<td[^>]*>\d+\.\d</td>", text.partition("<h2>Settings")[0])
    assert "Confusion" not in text


def test_each_class_has_one_color(tmp_path):
    """These stored models give the class `field` different colours."""
    mir_jax.report([STORED / "format-1/model", STORED / "format-2/model"], tmp_path / "page.html")
    assert set(re.findall(r'(#\w{6})"></span>field', (tmp_path / "page.html").read_text())) == {"#d9c97c"}


@pytest.mark.parametrize("split", ["none", "cross-validation"])
def test_skipped_val_split_is_scored(run, tmp_path, split):
    copy = shutil.copytree(run, tmp_path / "run")
    request = json.loads((run / "run.json").read_text())
    request["paths"]["dataset"] = str(run / request["paths"]["dataset"])
    (copy / "run.json").write_text(json.dumps(request))
    metadata = json.loads((run / "step-2/model.json").read_text())
    expected = metadata["training"]["scores"]["iou"]
    metadata["training"]["scores"] |= {"split": split, "iou": dict.fromkeys(expected)}
    (copy / "step-2/model.json").write_text(json.dumps(metadata))
    mir_jax.report(copy / "step-2", tmp_path / "page.html")
    rows = read_csv_rows(tmp_path / "page.html")
    assert {row["split"] for row in rows} == {"val"}
    assert {row["class"]: float(row["iou"]) for row in rows} == pytest.approx(expected, abs=1)


def test_only_unedited_report_is_replaced(tmp_path):
    model_path = STORED / "format-1/model"
    for _ in range(2):
        mir_jax.report(model_path, tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert "Give <code>--dataset</code>" in text
    for user_text in ("<p>Index", text.replace("<h2>Maps", "<h2>Site")):
        (tmp_path / "page.html").write_text(user_text)
        with pytest.raises(InputError, match="never overwritten"):
            mir_jax.report(model_path, tmp_path / "page.html")
