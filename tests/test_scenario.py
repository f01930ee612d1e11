import numpy as np
import pytest

from mir_jax import InputError
from mir_jax.scenario import draw_shots, select_protocol_tiles, split_classes_into_steps

CLASS_PIXEL_COUNTS = np.random.default_rng(0).choice([0, 1, 500], 50)
LABEL_COUNTS = np.array([[9, 0, 0, 0], [0, 5, 0, 0], [0, 5, 4, 0], [0, 0, 4, 3], [0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("setting", "steps"), [(None, "abcde"), ("3-2", "abc de"), ("1-1s", "a b c d e"), ("1-2s", "a bc de")]
)
def test_setting_splits_classes(setting, steps):
    assert split_classes_into_steps("abcde", setting) == [list(step) for step in steps.split()]


@pytest.mark.parametrize("setting", ["3-3", "2-2s", "0-5", "three", "", "3-2-"])
def test_invalid_setting_is_rejected(setting):
    with pytest.raises(InputError, match="setting"):
        split_classes_into_steps("abcde", setting)


@pytest.mark.parametrize(("protocol", "tiles"), [(None, [0, 1, 2, 3]), ("overlapped", [2, 3]), ("disjoint", [2])])
def test_protocol_selects_tiles(protocol, tiles):
    assert select_protocol_tiles(LABEL_COUNTS, [2], [3], protocol).tolist() == tiles


def draw_five_shots(seed):
    tile_indices = np.arange(len(CLASS_PIXEL_COUNTS))
    return np.ravel(draw_shots({"a": CLASS_PIXEL_COUNTS}, tile_indices, tile_indices, 5, 32, seed)["a"]).tolist()


def test_shot_sampling_is_deterministic():
    assert draw_five_shots(1) == draw_five_shots(1) != draw_five_shots(2)


def test_shots_meet_minimum_pixel_count():
    assert CLASS_PIXEL_COUNTS[draw_five_shots(1)].tolist() == [500] * 5


def test_too_many_shots_are_rejected():
    with pytest.raises(InputError, match="more than the 2 examples that hold 'a'"):
        draw_shots({"a": LABEL_COUNTS[:, 1]}, np.arange(5), np.arange(5), 5, 32, 0)


def test_photograph_is_one_shot():
    shots = draw_shots({"a": np.array([9, 9, 0, 9])}, np.arange(4), np.array([0, 0, 1, 2]), 2, 32, 0)
    assert [shot.tolist() for shot in shots["a"]] == [[0, 1], [3]]
