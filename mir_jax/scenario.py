"""Which classes each step learns, and on which tiles."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mir_jax.errors import InputError

Shots = dict[str, list[np.ndarray]]  # for each class name, the tile indices of each example
_MIN_SUPPORT_PIXELS = 2048  # or an eighth of a tile, if that is less


def split_classes_into_steps(classes: Sequence[str], setting: str | None) -> list[list[str]]:
    """Return the class names of each step.

    Args:
        classes: All names, in learning order.
        setting: "3-2" is three and then two, and a final "s" repeats the last count. None is one step.
    """
    if setting is None:
        return [list(classes)]
    if not re.fullmatch(r"[1-9]\d{0,3}(-[1-9]\d{0,3})*s?", setting):
        raise InputError(
            f"Unknown setting {setting!r}. Give the number of classes that each step adds, such as 3-2 or 2-2-2, "
            "or 1-1s to repeat the last number."
        )
    counts = [int(count) for count in setting.rstrip("s").split("-")]
    while setting.endswith("s") and sum(counts) < len(classes):
        counts.append(counts[-1])
    if sum(counts) != len(classes):
        raise InputError(
            f"The setting {setting} learns {sum(counts)} classes, but there are {len(classes)}: {', '.join(classes)}. "
            "Change the setting, or choose the classes with --classes."
        )
    remaining = iter(classes)
    return [list(itertools.islice(remaining, count)) for count in counts]


def select_protocol_tiles(
    label_counts: np.ndarray, current_labels: list[int], future_labels: list[int], protocol: str | None
) -> np.ndarray:
    """Return the indices of the tiles that a step trains on.

    Args:
        label_counts: Pixel counts, indexed [tile, label].
        current_labels: The labels of the step's classes.
        future_labels: The labels of the classes that are not learned yet.
        protocol: "overlapped" keeps the tiles with a current class, and "disjoint" also drops those with a future
            one. None keeps every tile with a label.
    """
    if protocol is None:
        return np.flatnonzero(label_counts.any(1))
    is_selected = label_counts[:, current_labels].any(1)
    if protocol == "disjoint":
        is_selected &= ~label_counts[:, future_labels].any(1)
    return np.flatnonzero(is_selected)


def get_top_k_indices(pixel_counts: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the `k` largest nonzero `pixel_counts`, largest first."""
    return np.argsort(-pixel_counts, kind="stable")[: min(k, np.count_nonzero(pixel_counts))]


def select_support_candidates(pixel_counts: np.ndarray, crop: int, min_count: int) -> np.ndarray:
    """Return the indices where `pixel_counts >= min(2048, crop**2 / 8)`.

    If fewer than `min_count` qualify, return the indices of the `min_count` largest nonzero counts.
    """
    candidates = np.flatnonzero(pixel_counts >= min(_MIN_SUPPORT_PIXELS, crop**2 / 8))
    return candidates if len(candidates) >= min_count else get_top_k_indices(pixel_counts, min_count)


def draw_shots(
    class_pixel_counts: Mapping[str, np.ndarray],
    tile_indices: np.ndarray,
    example_ids: np.ndarray,
    shot_count: int,
    crop: int,
    seed: int,
) -> Shots:
    """Draw examples of each class at random. Two classes may draw the same one.

    Args:
        class_pixel_counts: For each class name, its pixel count in every tile.
        tile_indices: The tiles to draw from.
        example_ids: An id for every tile. Tiles with the same id form one example.
        shot_count: The number of examples of each class.
        crop: A tile's side in pixels.
        seed: Decides the draw.
    """
    rng = np.random.default_rng(seed)
    tile_example_ids = example_ids[tile_indices]
    shots = {}
    for name, pixel_counts in class_pixel_counts.items():
        example_pixel_counts = np.bincount(tile_example_ids, pixel_counts[tile_indices])
        candidates = select_support_candidates(example_pixel_counts, crop, shot_count)
        if len(candidates) < shot_count:
            raise InputError(
                f"--shots {shot_count} asks for more than the {len(candidates)} examples that hold {name!r}."
            )
        selected_ids = np.sort(rng.choice(candidates, shot_count, replace=False))
        shots[name] = [tile_indices[tile_example_ids == example_id] for example_id in selected_ids]
    return shots


def find_example_tiles(example: str, scene_paths: Sequence[Path], tile_origins: np.ndarray, crop: int) -> np.ndarray:
    """Return the indices of the tiles that one value of `--examples` names.

    Args:
        example: `FILE` for all tiles of a scene, or `FILE@ROW,COLUMN` for the one that holds that pixel.
        scene_paths: The image of each training scene.
        tile_origins: The scene index, top and left of each tile.
        crop: A tile's side in pixels.
    """
    pixel_match = re.fullmatch(r"(.+)@(\d{1,9}),(\d{1,9})", example)
    path = Path(pixel_match[1] if pixel_match else example)
    matches = [i for i, scene_path in enumerate(scene_paths) if scene_path.parts[-len(path.parts) :] == path.parts]
    matches = matches or [i for i, scene_path in enumerate(scene_paths) if scene_path.resolve() == path.resolve()]
    if not matches:
        raise InputError(f"The example {path} matches no training image. Check it.")
    if len(matches) > 1:
        raise InputError(f"The example {path} matches {len(matches)} training images. Give more of its path.")
    tile_indices = np.flatnonzero(tile_origins[:, 0] == matches[0])
    if pixel_match:
        offsets = np.array([int(pixel_match[2]), int(pixel_match[3])]) - tile_origins[tile_indices, 1:]
        return tile_indices[((offsets >= 0) & (offsets < crop)).all(1)][-1:]
    return tile_indices


def assign_examples_to_classes(class_pixel_counts: Mapping[str, np.ndarray], examples: Sequence[np.ndarray]) -> Shots:
    """Make each example a shot of every class that it holds.

    Args:
        class_pixel_counts: For each class name, its pixel count in every tile.
        examples: The tile indices of each example. Their order and any duplicates have no effect.
    """
    distinct_examples = [np.array(tile_indices) for tile_indices in sorted(set(map(tuple, examples)))]
    shots = {}
    for name, pixel_counts in class_pixel_counts.items():
        shots[name] = [tile_indices for tile_indices in distinct_examples if pixel_counts[tile_indices].any()]
        if not shots[name]:
            raise InputError(f"None of --examples holds {name!r}. Add one, or leave it out of --classes.")
    return shots
