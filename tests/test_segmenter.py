import numpy as np
import pytest

import mir_jax
from mir_jax import InputError, Segmenter
from mir_jax.data.synthetic import generate_landscape
from tests.files import NANO, TINY, get_weights_digest, write_raster, write_toml

BANDS_FIRST, LABELS = generate_landscape(3, 128)
IMAGE = BANDS_FIRST.transpose(1, 2, 0)
STROKES = np.arange(128)[:, None] % 8 == 0


@pytest.mark.parametrize("method", ["quick", "mir"])
def test_segmenter_equals_commands(tmp_path, shallow, method):
    options = {**NANO, "method": "quick"} if method == "quick" else {**TINY, "method": "mir", "head": shallow()}
    options["iterations"] = 3
    write_raster(tmp_path / "image.tif", BANDS_FIRST)
    segmenter = Segmenter(classes={"a": 1, "b": 2, "c": 3}, **options)
    for step, (classes, values) in enumerate([("a = 1\nb = 2", [1, 2]), ("c = 3", [3])], 1):
        labels = LABELS * np.isin(LABELS, values)
        write_raster(tmp_path / "labels.tif", labels)
        dataset = write_toml(tmp_path, f"complete = true\nignore = [0]\n[classes]\n{classes}")
        if step == 1:
            mir_jax.train(dataset, tmp_path / "run-1", validate="off", **options)
        else:
            mir_jax.learn(tmp_path / "run-1", dataset, tmp_path / "run-2", validate="off")
        segmenter.partial_fit(IMAGE, labels).save(tmp_path / f"model-{step}")
        assert get_weights_digest(tmp_path / f"model-{step}") == get_weights_digest(tmp_path / f"run-{step}")
    np.testing.assert_array_equal(segmenter.predict(IMAGE), mir_jax.load(tmp_path / "run-2").predict(IMAGE))


def test_strokes_give_accurate_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = 10 * LABELS
    segmenter = Segmenter(**NANO).fit(IMAGE, values * STROKES * (LABELS < 4))
    assert not list(tmp_path.iterdir())
    segmenter.save("model")
    segmenter = Segmenter.load("model").partial_fit(BANDS_FIRST, values * (LABELS == 4))
    predicted = segmenter.predict(IMAGE)
    probabilities = segmenter.predict_proba(IMAGE)
    assert (predicted == values).mean() > 0.9
    assert segmenter.classes_.tolist() == [10, 20, 30, 40]
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    np.testing.assert_array_equal(segmenter.classes_[probabilities.argmax(-1)], predicted)
    with pytest.raises(InputError, match="no new class"):
        segmenter.partial_fit(IMAGE, values)
    with pytest.raises(InputError, match="never overwritten"):
        segmenter.save("model")


@pytest.mark.parametrize(
    ("unlabelled_value", "options", "expected_classes"),
    [(255, {}, [0, 1]), (-1, {}, [0, 1]), (9, {"ignore": [9], "classes": {"other": 0}}, [0, 1])],
)
def test_zero_is_learned_beside_another_marker(unlabelled_value, options, expected_classes):
    expected = (LABELS == 2).astype(int)
    segmenter = Segmenter(**NANO, **options).fit(IMAGE, np.where(STROKES, expected, unlabelled_value))
    assert segmenter.classes_.tolist() == expected_classes
    assert (segmenter.predict(IMAGE) == expected).mean() > 0.9


@pytest.mark.parametrize(
    ("image", "labels", "message"),
    [
        (IMAGE[1:], LABELS, r"shape \(127, 128, 3\)"),
        (IMAGE, LABELS / 3, "whole numbers"),
        (IMAGE, LABELS.astype(str), "whole numbers"),
        (IMAGE, 0 * LABELS, "no class"),
        (IMAGE, LABELS == 1, "nothing to tell it from"),
    ],
)
def test_fit_rejects_bad_arrays(image, labels, message):
    with pytest.raises(InputError, match=message):
        Segmenter(**NANO).fit(image, labels)


def test_predict_requires_fit():
    with pytest.raises(InputError, match="Call fit first"):
        Segmenter().predict(IMAGE)
