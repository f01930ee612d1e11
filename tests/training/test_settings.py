import pytest

from mir_jax import InputError
from mir_jax.config import Settings
from mir_jax.training.settings import create_method, resolve_settings


def test_option_precedence(tmp_path):
    (tmp_path / "c.toml").write_text("batch-size = 2\nepochs = 3\nseed = 5\n[method_options]\ndistill_weight = 2")
    settings = resolve_settings(
        Settings(crop=64, iterations=9, seed=1).get_inherited_options(), tmp_path / "c.toml", {"seed": 7}
    )
    assert (settings.crop, settings.batch_size, settings.seed, settings.count_iterations(10)) == (64, 2, 7, 15)
    assert create_method(settings).distill_weight == 2
    assert resolve_settings(settings.get_inherited_options(), None, {"method": "finetune"}).method_options == {}


@pytest.mark.parametrize(("first_line", "kept"), [("", True), ('method = "quick"', True), ('method = "mib"', False)])
def test_file_method_options_follow_method(tmp_path, first_line, kept):
    (tmp_path / "c.toml").write_text(f"{first_line}\n[method_options]\npenalty = 2")
    assert (create_method(resolve_settings({}, tmp_path / "c.toml", {"method": "quick"})).penalty == 2) == kept


def test_default_iteration_count():
    assert [Settings().count_iterations(tiles) for tiles in (1, 1000)] == [300, 2500]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "swin-tt"}, "Did you mean 'swin-t'"),
        ({"method": "MiR"}, "Did you mean 'mir'"),
        ({"batchsize": 2}, "Did you mean 'batch_size'"),
        ({"method_options": {"distil_weight": 1}}, "Did you mean 'distill_weight'"),
        ({"crop": 100}, "multiple of 32"),
        ({"iterations": 0}, "above 0"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"epochs": 1, "iterations": 1}, "not both"),
        ({"precision": "half"}, "'bfloat16'"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        resolve_settings({}, None, options)
