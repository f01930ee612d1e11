"""Choose the label regions to score on when there is no `val` split: one held-out set, or two folds."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse

from mir_jax.data.regions import BLOCK_COUNT, Region
from mir_jax.data.scenes import Dataset
from mir_jax.errors import InputError

FOLD_COUNT = 2
NO_FOLD = -1  # trained on in every fold, and never scored


def _group_regions(dataset: Dataset, regions: Sequence[Region], *, by_scene: bool) -> np.ndarray:
    """Return a group index for each region. A group is never split between training and scoring.

    A polygon that labels several scenes, such as two dates, is one group. Where the ground between the polygons is
    labelled too, a polygon joins the block around it, so that the errors along its outline are scored with it.
    """
    scenes = dataset.get_split("train")
    scenes_with_blocks = {region.scene_index for region in regions if region.id < BLOCK_COUNT}
    grids = {}
    for scene_index in {region.scene_index for region in regions}:
        with scenes[scene_index].open_image(dataset.bands) as image:
            grids[scene_index] = image.native_grid
    label_sources = [scene.label_source or index for index, scene in enumerate(scenes)]
    first_region_by_key: dict[Hashable, int] = {}
    edges = []
    for index, region in enumerate(regions):
        source = label_sources[region.scene_index]
        grid = grids[region.scene_index]
        ground = (source, grid.get_bounds())  # equal for two dates on one grid
        keys: list[Hashable] = [(source, region.id)] if region.id >= BLOCK_COUNT else []
        if by_scene:
            keys.append(ground)
        elif region.scene_index in scenes_with_blocks:
            keys.append((ground, region.block))
        edges += [(index, first_region_by_key.setdefault(key, index)) for key in keys]
    graph = sparse.coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(len(regions),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _sum_label_counts(regions: Sequence[Region], group_indices: np.ndarray) -> np.ndarray:
    """Return pixel counts, indexed [group, label]."""
    counts = np.zeros((group_indices.max() + 1, len(regions[0].label_counts)), np.int64)
    np.add.at(counts, group_indices, [region.label_counts for region in regions])
    return counts


def _hold_out_groups(counts: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of the groups to hold out, from their label `counts`."""
    totals = counts.sum(0)
    # Groups of one class each are stratified. Mixed groups are not, because a rare class would draw in most of them.
    is_stratified = (np.count_nonzero(counts, axis=1) == 1).all()
    is_held_out = np.zeros(len(counts), bool)
    held_counts = np.zeros_like(totals)
    for group in np.random.default_rng(seed).permutation(len(counts)):
        labels = counts[group] > 0 if is_stratified else slice(None)
        is_needed = held_counts[labels].sum() < fraction * totals[labels].sum()
        if is_needed and (held_counts + counts[group] <= max(fraction, 0.5) * totals).all():
            is_held_out[group] = True
            held_counts += counts[group]
    return is_held_out


def choose_held_out_regions(dataset: Dataset, regions: Sequence[Region], fraction: float, seed: int) -> np.ndarray:
    """Return a mask of the regions to score on. Every class keeps at least half of its pixels for training.

    Args:
        dataset: Whole scenes are held out if that makes two or more; otherwise polygons or blocks.
        regions: Those of its training split.
        fraction: Of the labelled pixels, approximately. Above one half, a class may keep less than half.
        seed: Decides the choice.
    """
    for by_scene in (True, False) if len(dataset.get_split("train")) * fraction >= 2 else (False,):
        if regions:
            group_indices = _group_regions(dataset, regions, by_scene=by_scene)
            is_held_out = _hold_out_groups(_sum_label_counts(regions, group_indices), fraction, seed)
            if is_held_out.any():
                return is_held_out[group_indices]
    raise InputError(
        f"{dataset.path} has too few polygons or labelled blocks to hold any out: every class must keep half of its "
        "pixels. Label more, or leave out --holdout."
    )


def _assign_group_folds(counts: np.ndarray) -> np.ndarray:
    """Alternate each label's groups between the folds. A group of several labels counts for its rarest.

    Polygons are numbered by area, so the folds get polygons of similar sizes.
    """
    rarest_labels = np.where(counts > 0, counts.sum(0), np.inf).argmin(1)
    folds = np.zeros(len(counts), int)
    for label in np.unique(rarest_labels):
        groups = np.flatnonzero(rarest_labels == label)
        folds[groups] = np.arange(len(groups)) % FOLD_COUNT
    fold_counts = [counts[folds == fold].sum(0) for fold in range(FOLD_COUNT)]
    is_in_one_fold = np.count_nonzero(fold_counts, axis=0) == 1  # holding it out would leave nothing to learn it from
    return np.where(counts[:, is_in_one_fold].any(1), NO_FOLD, folds)


def assign_folds(dataset: Dataset, regions: Sequence[Region]) -> np.ndarray:
    """Return each region's fold for cross-validation, or `NO_FOLD`. Every label is in each fold's training set.

    Args:
        dataset: Whole scenes are assigned if each fold gets two or more and no class is left unscored.
        regions: Those of its training split; at least one.
    """
    for by_scene in (True, False) if len(dataset.get_split("train")) >= 2 * FOLD_COUNT else (False,):
        group_indices = _group_regions(dataset, regions, by_scene=by_scene)
        folds = _assign_group_folds(_sum_label_counts(regions, group_indices))[group_indices]
        if NO_FOLD not in folds:
            break
    return folds
