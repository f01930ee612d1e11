"""Score a model on whole, stitched scenes, or on tiles."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mir_jax.data.scenes import Dataset
from mir_jax.data.tiles import Tiles
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.legend import IGNORE, NO_DATA, LabelScheme, Legend
from mir_jax.metrics import compute_scores, count_label_pairs
from mir_jax.results import Scores
from mir_jax.runtime import processes
from mir_jax.runtime.console import track_progress
from mir_jax.scenario import get_top_k_indices

_MAX_SEARCHED_PIXELS = 2**21  # for each class that is not found in its best tile
SPARSE_LABELS_NOTE = "Only labelled pixels are scored, so errors along outlines and between the labels do not show."
_MAX_IGNORED_FRACTION = 0.1  # of the pixels with data; with more, the scores get that note


def _to_confusion_matrix(pair_counts: np.ndarray, legend: Legend, scheme: LabelScheme) -> np.ndarray:
    """Convert counts indexed [dataset label, predicted channel] to [true channel, predicted channel]."""
    matrix = np.zeros_like(pair_counts)
    np.add.at(matrix, legend.create_label_table(scheme, unlearned_channel=IGNORE), pair_counts)
    return matrix[: len(legend.values), : len(legend.values)]


def summarize_pair_counts(pair_counts: np.ndarray, legend: Legend, scheme: LabelScheme, split: str) -> Scores:
    """Compute scores, and count the labelled pixels that are not scored because the model lacks their class.

    Args:
        pair_counts: Pixel counts, indexed [dataset label, predicted channel].
        legend: The model's.
        scheme: The dataset's.
        split: What was scored.
    """
    scores = compute_scores(_to_confusion_matrix(pair_counts, legend, scheme), legend, split)
    label_counts = pair_counts[:, :NO_DATA].sum(1)
    scores["unscored"] = {
        name: int(label_counts[label])
        for label, name in enumerate(scheme.classes, 1)
        if label_counts[label] and name not in scores["iou"]
    }
    unscored_count = sum(scores["unscored"].values())
    scores["unscored_fraction"] = unscored_count / max(1, unscored_count + scores["pixels"])
    if np.count_nonzero(np.sum(scores["confusion"], axis=1)) == 1:
        scores["note"] = "Every scored pixel has the same label, so false positives are not counted: IoU is recall."
    elif label_counts[IGNORE] > _MAX_IGNORED_FRACTION * label_counts.sum():
        scores["note"] = SPARSE_LABELS_NOTE
    return scores


def score_split(predictor: SlidingWindowPredictor, dataset: Dataset, split: str) -> Scores:
    """Map and score a split. Every pixel counts once, on its scene's own grid. The processes share the scenes.

    Args:
        predictor: The model.
        dataset: Its classes match the model's by name.
        split: The split's name.
    """
    scenes = processes.get_process_shard(dataset.get_split(split))
    used_labels = np.s_[[*range(len(dataset.scheme.classes) + 1), IGNORE], : len(predictor.model.legend.values)]

    def count_local_pairs() -> list[list[int]]:
        counts = np.zeros((256, 256), np.int64)
        with track_progress(f"Scoring {split}", len(scenes)) as advance:
            for scene in scenes:
                with predictor.model.input_spec.open(scene.open_image, dataset.bands) as image:
                    labels = scene.open_labels(image, image.native_grid)
                    for strip in predictor.iterate_strips(image):
                        counts += count_label_pairs(labels.read(strip.window), strip.channels)
                        advance(strip.window.height / image.native_grid.height)
        return counts[used_labels].tolist()

    pair_counts = np.zeros((256, 256), np.int64)
    pair_counts[used_labels] = np.sum(processes.run_and_gather(count_local_pairs), axis=0)
    return summarize_pair_counts(pair_counts, predictor.model.legend, dataset.scheme, split)


def _predict_tiles(
    predictor: SlidingWindowPredictor, tiles: Tiles, tile_indices: Iterable[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the labels and the predicted channels of each tile, mapped alone."""
    loaded_tiles = (tiles.source[int(index)] for index in tile_indices)
    windows = ((tile["labels"], tile["image"], tile["labels"] != NO_DATA) for tile in loaded_tiles)
    for labels, logits in predictor.model.iterate_logits(windows):
        assert logits is not None
        yield labels, predictor.classify_window(logits)


def count_tile_pairs(predictor: SlidingWindowPredictor, tiles: Tiles) -> np.ndarray:
    """Map `tiles`, which were cut without overlap, and return counts indexed [dataset label, predicted channel].

    A scene's last tiles are flush with its edges, so the part that repeats the tile before is left out.
    """
    pair_counts = np.zeros((256, 256), np.int64)
    predictions = _predict_tiles(predictor, tiles, range(len(tiles.tile_origins)))
    for (_, top, left), (labels, channels) in zip(tiles.tile_origins, predictions, strict=True):
        unrepeated = np.s_[-top % tiles.side :, -left % tiles.side :]
        pair_counts += count_label_pairs(labels[unrepeated], channels[unrepeated])
    return pair_counts


def find_unpredicted_classes(
    predictor: SlidingWindowPredictor, tiles: Tiles, scheme: LabelScheme, class_pixel_counts: Mapping[str, np.ndarray]
) -> list[str]:
    """Return the classes that the model predicts on none of their training pixels, in the tiles that have most.

    Args:
        predictor: The model.
        tiles: The training tiles.
        scheme: Their dataset's.
        class_pixel_counts: For each class to look for, its pixel count in every tile.
    """
    legend = predictor.model.legend

    def iterate_predicted_names(tile_indices: Iterable[int]) -> Iterator[str]:
        for labels, channels in _predict_tiles(predictor, tiles, tile_indices):
            matrix = _to_confusion_matrix(count_label_pairs(labels, channels), legend, scheme)
            yield from itertools.compress(legend.names, np.diag(matrix)[1:])

    # One batch, of each class's best tile, settles most classes.
    predicted_names = set(iterate_predicted_names({int(counts.argmax()) for counts in class_pixel_counts.values()}))
    tile_count = max(8, _MAX_SEARCHED_PIXELS // tiles.side**2)
    return [
        name
        for name, counts in class_pixel_counts.items()
        if name not in predicted_names and name not in iterate_predicted_names(get_top_k_indices(counts, tile_count))
    ]
