"""EHNet's memory pool: hyper-classes, the cross information module and the adaptive update (sections 4.2 and 4.3).

Shapes are static: the pool has a row for every class, and masks select the rows in use.
"""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mir_jax.models.layers import normalize_vectors
from mir_jax.models.params import Params

CLASSES_PER_CLUSTER = 4
KMEANS_ITERATIONS = 10
CAPACITY_MULTIPLE = 8  # a pool is padded to a multiple of this many rows, so that most new classes need no compilation


@dataclass(frozen=True, kw_only=True)
class EmbeddingUpdateConfig:
    """How a step changes the pool. The defaults are the paper's, and the other values those of its Tables 3 and 4."""

    hyper: Literal["kept", "updated", "none"] = "kept"
    category: Literal["kept", "updated", "none"] = "updated"
    update: Literal["eaus", "linear", "none"] = "eaus"
    updated: Literal["all", "old", "new"] = "all"


def compute_capacity(row_count: int) -> int:
    """Round `row_count` up to a multiple of `CAPACITY_MULTIPLE`."""
    return row_count + -row_count % CAPACITY_MULTIPLE


def resize_pool(pool: Params, kept_count: int, row_count: int) -> Params:
    """Return the first `kept_count` classes of `pool`, followed by zero rows up to `row_count`."""
    padding = ((0, row_count - kept_count), (0, 0))
    return {name: np.pad(leaf[:kept_count], padding) if leaf.ndim == 2 else leaf for name, leaf in pool.items()}


def compute_class_means(rows: Float[Array, "r d"], row_classes: Float[Array, "r n"]) -> Float[Array, "n d"]:
    """Average `rows` by their one-hot `row_classes`. A class with no rows gets zeros."""
    return (row_classes / jnp.maximum(row_classes.sum(0), 1)).T @ rows


def compute_hyper_class(raw: Float[Array, "n d"], members: Bool[Array, "n"], class_index: Array) -> Float[Array, "d"]:
    """Return the mean of the other members in a class's K-means cluster, or the nearest one if there is none.

    Args:
        raw: Each class's raw embedding.
        members: The classes to cluster.
        class_index: The class whose hyper-class is computed.
    """
    x = normalize_vectors(jax.lax.stop_gradient(raw))
    cluster_count = math.ceil(len(raw) / CLASSES_PER_CLUSTER)
    used_clusters = jnp.arange(cluster_count) * CLASSES_PER_CLUSTER < members.sum()

    def compute_distances(centers: Array, cluster_mask: Array) -> Array:
        return jnp.where(cluster_mask, jnp.square(centers).sum(1) - 2 * x @ centers.T, jnp.inf)

    def add_farthest_center(i: Array, centers: Array) -> Array:
        distances = compute_distances(centers, jnp.arange(cluster_count) < i).min(1)
        return centers.at[i].set(x[jnp.where(members, distances, -jnp.inf).argmax()])

    def update_centers(_: Array, centers: Array) -> Array:
        assignment = jax.nn.one_hot(compute_distances(centers, used_clusters).argmin(1), cluster_count)
        assignment *= members[:, None]
        sizes = assignment.sum(0)[:, None]
        return jnp.where(sizes > 0, assignment.T @ x / jnp.maximum(sizes, 1), centers)

    centers = jax.lax.fori_loop(
        1, cluster_count, add_farthest_center, jnp.tile(x[members.argmax()], (cluster_count, 1))
    )
    centers = jax.lax.fori_loop(0, KMEANS_ITERATIONS, update_centers, centers)
    clusters = compute_distances(centers, used_clusters).argmin(1)
    indices = jnp.arange(len(raw))
    others = members & (indices != class_index)
    nearest = jnp.where(others.any(), jnp.where(others, x @ x[class_index], -jnp.inf).argmax(), class_index)
    neighbors = others & (clusters == clusters[class_index])
    neighbors = jnp.where(neighbors.any(), neighbors, indices == nearest)
    return (neighbors / neighbors.sum()) @ raw


def _compute_gate(head: Params, hyper: Array, category: Array) -> Array:
    """The cross information module: the weight of each channel, for both embeddings."""

    def apply_branch(name: str, x: Array) -> Array:
        first = head[f"gate_{name}1"]
        second = head[f"gate_{name}2"]
        return jax.nn.sigmoid(jax.nn.relu(x @ first["kernel"] + first["bias"]) @ second["kernel"] + second["bias"])

    return apply_branch("hyper", hyper) * apply_branch("category", category)


def _apply_adaptive_update(weights: Params, rows: Array, row_classes: Array) -> Array:
    """Equations 1 to 3, scaled as attention is: rows of one class attract, and rows of different classes repel.

    `row_classes` is one-hot, or zero for a row that is not in use.
    """
    relation = (rows @ weights["phi"]) @ (rows @ weights["psi"]).T / math.sqrt(rows.shape[1])
    attention = jax.nn.softmax(jnp.where(row_classes.any(1), relation, -1e30)) * (1 - 2 * row_classes @ row_classes.T)
    return rows + (attention.sum(1, keepdims=True) * rows - attention @ rows) @ weights["displacement"]


def update_embedding_pool(
    config: EmbeddingUpdateConfig,
    head: Params,
    pool: Params,
    known: Bool[Array, "n"],
    shots: Array,
    shot_classes: Float[Array, "r n"],
) -> Params:
    """Return the pool after a step.

    Args:
        config: Which embeddings are updated, and how.
        head: The head's parameters, of which the gates and the update are used.
        pool: The pool before the step.
        known: The classes that are in it.
        shots: The raw embeddings of the new classes' shots.
        shot_classes: Each shot's class, one-hot, or zero for a row that is not in use.
    """
    is_new = shot_classes.any(0)
    indices = jnp.arange(len(known))
    raw = jnp.where(is_new[:, None], compute_class_means(shots, shot_classes), pool["raw"])
    new_rows = {"category": (shots, shot_classes)}
    if "hyper" in pool and config.hyper != "none":
        candidates = jnp.where(known.any(), known, is_new)  # the first step's classes cluster with one another
        hyper = jax.vmap(lambda index: compute_hyper_class(raw, candidates | (indices == index), index))(indices)
        new_rows["category"] = (_compute_gate(head, shot_classes @ hyper, shots) * shots, shot_classes)
        new_rows["hyper"] = (_compute_gate(head, hyper, raw) * hyper, jnp.diag(is_new).astype(shot_classes.dtype))
    pool = pool | {"raw": raw}
    for name, (rows, row_classes) in new_rows.items():
        table = jnp.where(is_new[:, None], compute_class_means(rows, row_classes), pool[name])
        if getattr(config, name) == "updated" and config.update != "none":
            rows = jnp.concatenate([pool[name], rows])
            row_classes = jnp.concatenate([jnp.diag(known), row_classes])
            if config.update == "eaus":
                rows = _apply_adaptive_update(head["update"], rows, row_classes)
            else:
                rows += rows @ head["update"]["displacement"]
            is_updated = {"all": known | is_new, "old": known, "new": is_new}[config.updated] & is_new.any()
            table = jnp.where(is_updated[:, None], compute_class_means(rows, row_classes), table)
        pool[name] = table * (getattr(config, name) != "none")
    return pool
