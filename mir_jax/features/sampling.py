"""Weighted samples of tiles and pixels, whose weights sum without bias to those of all pixels."""

import numpy as np

_MIN_NEGATIVE_TILES = 128  # read for each label, of the tiles without a new class


def compute_sampling_probabilities(has_label: np.ndarray, is_new_label: np.ndarray) -> np.ndarray:
    """Return each tile's probability of being read. Tiles without a new class only supply negatives, so a sample does.

    Args:
        has_label: Whether each tile holds each label, indexed [tile, label].
        is_new_label: Whether each label is a class that the step adds.
    """
    has_new_label = has_label[:, is_new_label].any(1)
    negative_tile_count = max(_MIN_NEGATIVE_TILES, has_new_label.sum() / 4)
    label_probabilities = negative_tile_count / np.maximum(has_label[~has_new_label].sum(0), 1)
    return np.where(has_new_label, 1, (has_label * label_probabilities).max(1).clip(max=1))


def sample_pixels(
    labels: np.ndarray, label_weights: np.ndarray, sample_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw pixels of one tile, equally many of each label.

    Args:
        labels: The tile's labels, (y, x).
        label_weights: The weight of one pixel of each label. A label of weight 0 is not drawn.
        sample_count: The number of samples.
        rng: Decides the draw.

    Returns:
        The samples' rows and columns (sample, 2), their labels, and the total weight of the pixels each represents.
    """
    flat_labels = labels.ravel()
    present_labels = np.flatnonzero(np.bincount(flat_labels, minlength=256) * label_weights)
    pixel_indices = np.zeros(sample_count, int)
    sample_weights = np.zeros(sample_count, np.float32)
    label_slots = np.array_split(np.arange(sample_count), len(present_labels) or 1)
    for label, slots in zip(rng.permutation(present_labels), label_slots, strict=False):
        if len(slots):
            candidates = np.flatnonzero(flat_labels == label)
            stratified_positions = (np.arange(len(slots)) + rng.random(len(slots))) / len(slots)
            pixel_indices[slots] = candidates[(stratified_positions * len(candidates)).astype(int)]
            sample_weights[slots] = label_weights[label] * len(candidates) / len(slots)
    coordinates = np.stack(np.divmod(pixel_indices, labels.shape[1]), axis=-1)
    return coordinates, flat_labels[pixel_indices], sample_weights


class Reservoir:
    """A bounded sample of a stream of weighted feature vectors.

    This is priority sampling (Duffield, Lund and Thorup, 2007), which keeps samples of large weight more often.
    """

    def __init__(self, capacity: int, feature_count: int, rng: np.random.Generator) -> None:
        """Allocate `capacity` vectors of `feature_count` values. `rng` draws the priorities."""
        self._features = np.empty((capacity, feature_count), np.float32)
        self._weights = np.zeros(capacity, np.float32)
        self._priorities = np.arange(-capacity, 0.0)  # so that the slots fill from the front
        self._threshold = 0.0
        self._rng = rng

    def add(self, features: np.ndarray, weights: np.ndarray) -> None:
        """Offer `features` (sample, feature) with their positive `weights`."""
        capacity = len(self._weights)
        sample_count = len(weights)
        priorities = np.concatenate([self._priorities, weights / (1 - self._rng.random(sample_count))])
        evicted = np.argpartition(priorities, sample_count)[:sample_count]
        free_slots = evicted[evicted < capacity]
        accepted = np.setdiff1d(np.arange(sample_count), evicted - capacity)
        self._features[free_slots] = features[accepted]
        self._weights[free_slots] = weights[accepted]
        self._priorities[free_slots] = priorities[capacity + accepted]
        self._threshold = priorities[evicted].max(initial=self._threshold)

    def finish(self) -> np.ndarray:
        """Return the kept features, each multiplied in place by the square root of its weight."""
        sample_count = np.count_nonzero(self._weights)
        weights = np.maximum(self._weights[:sample_count, None], self._threshold)
        self._features[:sample_count] *= np.sqrt(weights, dtype=np.float32)
        return self._features[:sample_count]
