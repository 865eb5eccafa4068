"""`ClusterTree`: hierarchical k-means, split node by node by the user."""

import functools
import numbers
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from lvdask.core.devices import Array, get_array_module
from lvdask.core.errors import InputError, check_count
from lvdask.latent.kmeans.centroids import (
    DEFAULT_SAMPLE_SIZE,
    compute_cluster_statistics,
    fit_centroids,
)
from lvdask.latent.kmeans.cluster_count import resolve_cluster_count
from lvdask.latent.kmeans.estimator import KMeans
from lvdask.latent.nearest import DecisionPath, assign_labels, compute_margins, compute_path_mask
from lvdask.latent.rows import (
    ChunkedVectors,
    VectorChunk,
    check_ignored_target,
    get_column_names,
    label_rows,
    match_fitted_columns,
)
from lvdask.learning.estimator import Estimator

type Node = int | str


class ClusterTree(Estimator):
    """A hierarchy of clusters, grown by splitting the nodes that you choose with k-means.

    A node is identified by its integer ID or its name. IDs are never reused, so labels that were
    computed earlier stay valid. The tree stores only centroids, so it applies unchanged to the
    latent vectors of another time step. It takes the same containers as `KMeans`.

    Parameters
    ----------
    sample : int
        The approximate number of a node's rows to which each split is fitted.
    seed : int

    Examples
    --------
    >>> z = np.array([[0.0], [1], [10], [11], [90]])
    >>> tree = lv.ClusterTree().fit(z)
    >>> low, high = tree.split(tree.root, 2)
    >>> tree.split(low, 2)
    [3, 4]
    >>> tree.rename(high, "hot")
    >>> tree.mask(z, "hot")
    array([False, False, False, False,  True])
    >>> tree.revoke(low)
    >>> tree.predict(z)
    array([1, 1, 1, 1, 2], dtype=int32)
    """

    root = 0
    """The ID of the node that contains every row."""

    def __init__(self, *, sample: int = DEFAULT_SAMPLE_SIZE, seed: int = 0) -> None:
        self.sample = sample
        self.seed = seed
        self._rows: ChunkedVectors | None = None

    def fit(self, z: Any, y: Any = None, *, weights: Any = None) -> Self:
        """Start a tree of one node, and keep a reference to `z` for the splits.

        Lazy vectors are computed once now and twice for each split, so persist them first.
        `y` and `weights` are as in `KMeans.fit`.
        """
        check_ignored_target(y)
        rows = ChunkedVectors.from_input(z, weights)
        size = sum(rows.compute_per_chunk("counting", _sum_finite_row_weights))
        if size == 0:
            raise InputError("there is nothing to cluster: every row has a NaN or zero weight")
        self._fitted = _create_nodes(
            [self.root], -1, np.full((1, rows.vector_length), np.nan), [size]
        )
        self._fitted.attrs.update(columns=get_column_names(z), next_node=1)
        self._rows = rows
        return self

    def attach(self, z: Any, weights: Any = None) -> Self:
        """Set the vectors for further splits; a tree from `lvdask.load` needs this first."""
        self._rows = ChunkedVectors.from_input(match_fitted_columns(z, self._state), weights)
        return self

    def split(self, node: Node, k: int | str | KMeans = 2) -> list[int]:
        """Divide a leaf into `k` clusters, and return them, the largest first.

        ``k="auto"`` estimates k as `KMeans` does; a leaf with no structure is not split, and the
        list is empty. A fitted `KMeans` supplies its own centroids, in its own order.
        """
        node, state = self._get_node_id(node), self._state
        if self.children(node):
            raise InputError(f"node {node} is split already: revoke it first")
        if self._rows is None:
            raise InputError("this tree holds no vectors to split: call attach(z) first")
        path = self._get_path(node)
        rows = replace(
            self._rows, row_filter=functools.partial(compute_path_mask, path=path) if path else None
        )
        valid_fraction = float(state["size"].sel(node=node) / state["size"].sel(node=self.root))
        sample_size = check_count("sample", self.sample)
        if isinstance(k, KMeans):
            if k.cluster_centers_.shape[1] != rows.vector_length:
                raise InputError(
                    f"this KMeans was not fitted to vectors of length {rows.vector_length}"
                )
            kmeans_columns, tree_columns = k._state.attrs["columns"], state.attrs["columns"]
            if kmeans_columns and tree_columns and kmeans_columns != tree_columns:
                raise InputError(
                    f"this KMeans was fitted to the columns {kmeans_columns}, not {tree_columns}"
                )
            clusters = compute_cluster_statistics(rows, k.cluster_centers_)
        elif (count := resolve_cluster_count(rows, k, 2, self.seed, valid_fraction or 1.0)) > 1:
            clusters = fit_centroids(rows, count, sample_size, self.seed, valid_fraction or 1.0)
        else:
            return []
        first_id = state.attrs["next_node"]
        node_ids = list(range(first_id, first_id + len(clusters.centroids)))
        nodes = xr.concat(
            [state, _create_nodes(node_ids, node, clusters.centroids, clusters.sizes)], "node"
        )
        self._fitted = nodes.assign_attrs(next_node=first_id + len(node_ids))
        return node_ids

    def revoke(self, node: Node) -> None:
        """Undo the split of a node, and all splits below it."""
        removed = self.children(node)
        for child in removed:  # breadth-first: the loop extends its own list
            removed += self.children(child)
        self._fitted = self._state.drop_sel(node=removed)

    def rename(self, node: Node, name: str) -> None:
        """Set the name of a node, which must be unique; ``""`` removes it."""
        node, names = self._get_node_id(node), self.table["name"].astype(object)
        if not isinstance(name, str):
            raise InputError(f"name must be a string, not {name!r}")
        if name and (names.drop(node) == name).any():
            raise InputError(f"another node is named {name!r} already")
        names[node] = name
        self._fitted = self._state.assign(name=("node", names.to_numpy(str)))

    def children(self, node: Node) -> list[int]:
        """Return the clusters that a node is split into, the largest first."""
        state = self._state
        return state["node"].values[state["parent"].values == self._get_node_id(node)].tolist()

    @property
    def leaves(self) -> list[int]:
        """The nodes that are not split: the labels that `predict` gives."""
        return np.setdiff1d(self._state["node"], self._state["parent"]).tolist()

    @property
    def table(self) -> pd.DataFrame:
        """Each node's parent (-1 for the root), name, and size at the time of its creation."""
        return self._state[["parent", "name", "size"]].to_dataframe()

    def predict(self, z: Any) -> Any:
        """Return the leaf of each row, or -1 for a row with NaN; lazy if `z` is."""
        splits = {
            parent: (self._get_child_centroids(parent), np.array(self.children(parent), np.int32))
            for parent in np.unique(self._state["parent"])[1:].tolist()
        }
        return label_rows(z, functools.partial(_assign_leaves, splits=splits), self._state)

    def mask(self, z: Any, node: Node) -> Any:
        """Return a boolean mask of the rows in `node`, leaf or not; lazy if `z` is."""
        path = self._get_path(self._get_node_id(node))
        return label_rows(
            z, functools.partial(compute_path_mask, path=path), self._state, "mask", bool
        )

    def margin(self, z: Any, node: Node) -> Any:
        """Return each row's signed distance to the boundary of `node`; negative is outside."""
        path = self._get_path(self._get_node_id(node))
        return label_rows(
            z, functools.partial(compute_margins, path=path), self._state, "margin", float
        )

    def __repr__(self) -> str:
        lines, stack = [super().__repr__()], [(self.root, 1)] * (self._fitted is not None)
        while stack:
            node, depth = stack.pop()
            row = self.table.loc[node]
            lines.append(f"{'  ' * depth}{node} {row['name']}".rstrip() + f": {row['size']:,.9g}")
            stack += [(child, depth + 1) for child in reversed(self.children(node))]
        return "\n".join(lines)

    def _get_node_id(self, node: Node) -> int:
        state = self._state
        if isinstance(node, str) and node and node in state["name"].values:
            return int(state["node"].values[state["name"].values == node][0])
        if isinstance(node, numbers.Integral) and node in state["node"].values:
            return int(node)
        valid_nodes = [*state["node"].values.tolist(), *filter(None, state["name"].values.tolist())]
        raise InputError(f"the tree has no node {node!r}; it has {valid_nodes}")

    def _get_child_centroids(self, parent: int) -> np.ndarray:
        return self._state["center"].values[self._state["parent"].values == parent]

    def _get_path(self, node: int) -> DecisionPath:
        if node == self.root:
            return []
        parent = int(self._state["parent"].sel(node=node))
        return [
            *self._get_path(parent),
            (self._get_child_centroids(parent), self.children(parent).index(node)),
        ]


def _create_nodes(
    node_ids: list[int], parent: int, centroids: np.ndarray, sizes: ArrayLike
) -> xr.Dataset:
    variables = {
        "parent": ("node", np.full(len(node_ids), parent)),
        "name": ("node", np.full(len(node_ids), "")),
        "size": ("node", np.asarray(sizes, float)),
        "center": (("node", "latent"), centroids),
    }
    return xr.Dataset(variables, {"node": node_ids})


def _sum_finite_row_weights(chunk: VectorChunk) -> float:
    vectors, weights = chunk.flatten_rows()
    is_finite = compute_path_mask(vectors, [])
    return float(is_finite.sum() if weights is None else weights[is_finite].sum())


def _assign_leaves(
    rows: Array, splits: dict[int, tuple[np.ndarray, np.ndarray]], node: int = 0
) -> Array:
    """Return each row's leaf below `node`; `splits` maps a parent to its centroids and children."""
    xp = get_array_module(rows)
    if node not in splits:
        return compute_path_mask(rows, []).astype(np.int32) - 1
    centroids, children = splits[node]
    labels = xp.asarray(np.append(children, np.int32(-1)))[assign_labels(rows, centroids)]
    for child in set(children.tolist()) & set(splits):
        index = xp.flatnonzero(labels == child)
        labels[index] = _assign_leaves(rows.take(index, axis=0), splits, child)
    return labels
