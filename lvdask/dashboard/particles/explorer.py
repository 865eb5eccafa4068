"""`ParticleExplorer`: the state and actions of the particle views."""

import copy
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Self

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

import lvdask as lv
from lvdask.core.devices import to_cpu
from lvdask.core.errors import InputError, check_positive, import_extra
from lvdask.dashboard.explorer import Explorer, action
from lvdask.dashboard.particles.frame import Colouring, Frame, persist_if_fits
from lvdask.datamodel.particles import DIM, as_steps, label_particle_array
from lvdask.latent.rows import match_fitted_columns
from lvdask.latent.tree import ClusterTree, Node
from lvdask.parallel.scheduling import compute_with_progress
from lvdask.storage.atomic import PathLike

BY_CLUSTER, BY_GROUP = "cluster (tree)", "group (separated)"


class ParticleExplorer(Explorer):
    """An interactively built cluster tree over particles, created by `lvdask.explore`.

    Attributes
    ----------
    tree : ClusterTree
        A tree that was passed in is copied, and not modified.
    step : int
    color : str
        One of `colors`.
    lassoed : numpy.ndarray
        The rows of the projected particles that lie inside the lasso.
    groups, table : xarray.DataArray and pandas.DataFrame, or None
        From the last `separate`; `groups` has the attributes ``step`` and ``node``.
    box : (center, width) or None
    path : xarray.Dataset or None
        From the last `track`.
    """

    def __init__(self, data: Any, parts: dict[str, Any], seed: int, step: int | None) -> None:
        super().__init__(seed)
        if find_spec("datashader") is None:  # the slow import is deferred to the first page
            import_extra("datashader", "dashboard")
        self.series = as_steps(data)
        self.model: Any = parts.get("model")
        self.step = self._check_step(-1 if step is None else step)
        z, tree = parts.get("latent"), parts.get("tree")
        if self.model is None and z is None:
            raise InputError(
                "there is nothing to explore: pass latent vectors or a fitted model after the "
                "data, as in lv.explore(ds, z) or lv.explore(volume, voxel2vec)"
            )
        if self.model is None and len(self.series) > 1:
            raise InputError("a series needs the model that encodes its steps: pass that too")
        ds = parts.get("particles", self.series[self.step])
        z = parts["model"].transform(ds) if z is None else z
        self._frame = Frame(ds, z if tree is None else match_fitted_columns(z, tree._state))
        self._initial_frame = self.step, self._frame
        self._kmeans = parts.get("kmeans") if tree is None else None
        if tree is None:
            self.tree = ClusterTree(seed=getattr(self._kmeans, "seed", seed)).fit(self._frame.z)
        else:
            self.tree = copy.copy(tree).attach(self._frame.z)
        self._node, self.color, self.method = self.tree.root, BY_CLUSTER, "pca"
        self.lassoed = np.empty(0, np.int64)
        self.groups: Any = parts.get("groups")
        self.table: Any = parts.get("table")
        self.path: Any = parts.get("track")
        self.box: tuple[tuple[float, ...], float] | None = None
        self._attrs: dict[str, Any] = {}
        self._revision = 0

    @classmethod
    def from_saved(cls, saved: xr.Dataset, series: Any, parts: dict[str, Any], seed: int) -> Self:
        """Restore a saved result; without its `series`, only the saved step can be shown."""
        step, notes = int(saved.attrs.get("lvdask_step", 0)), []
        series = None if series is None or "model" not in parts else as_steps(series)
        if series and (step >= len(series) or series[step].sizes[DIM] != saved.sizes[DIM]):
            series, notes = None, ["the source files do not match this result, so it has one step"]
        ds = saved.drop_vars(["latent", "label"])
        parts = {"latent": saved["latent"], "particles": ds} | parts
        app = cls(series or ds, parts, seed, step if series else 0)
        app.notes += notes
        app._attrs = {k: saved.attrs[k] for k in ("lvdask_source",) if k in saved.attrs}
        if series is None:  # keep the step index, which saved groups and tracks refer to
            app.step = app._attrs["lvdask_step"] = step
            app._initial_frame = step, app._frame
        view = json.loads(saved.attrs.get("lvdask_view", "{}"))
        app._node, app.lassoed = view.get("node", 0), np.array(view.get("lassoed", []), np.int64)
        app.box = (tuple(view["box"][0]), view["box"][1]) if view.get("box") else None
        app.color = view["color"] if view.get("color") in app.colors else BY_CLUSTER
        return app

    @property
    def node(self) -> int:
        """The selected node."""
        return self._node if self._node in self.tree.table.index else self.tree.root

    @property
    def particles(self) -> xr.Dataset:
        """The particles of the current step."""
        return self._frame.ds

    @property
    def latent(self) -> xr.DataArray:
        """Their latent vectors."""
        return label_particle_array(self.particles, self._frame.z, "latent", "latent")

    @property
    def labels(self) -> xr.DataArray:
        """The leaf of each particle, or -1 where its vector has a NaN."""
        return label_particle_array(self.particles, self._compute_labels()[0], "label")

    @property
    def mask(self) -> xr.DataArray:
        """Whether each particle belongs to the selected node."""
        return label_particle_array(self.particles, self._get_selection_mask(), "mask")

    @property
    def sizes(self) -> pd.Series:
        """The number of particles in each node, at the current step."""
        counts, nodes = self._compute_labels()[1], self.tree.table.index
        return pd.Series(
            [counts[self._list_leaves(node)].sum() for node in nodes], nodes, name="size"
        )

    @property
    def projection(self) -> xr.DataArray:
        """The projected sample, as from `lvdask.project`."""
        return self._compute_projection(self.method)

    @property
    def colors(self) -> list[str]:
        """The valid arguments of `color_by`."""
        separated = self.groups is not None and self.groups.attrs["step"] == self.step
        return [BY_CLUSTER, *[BY_GROUP] * separated, *self._frame.attributes]

    @action
    def select(self, node: Node) -> None:
        """Select a node by number or name, and clear the lasso."""
        self._node, self.lassoed = self.tree._get_node_id(node), self.lassoed[:0]
        if self.color == BY_GROUP and self._node != self.groups.attrs["node"]:
            self.color = BY_CLUSTER

    @action
    def split(self, k: Any = 2) -> list[int]:
        """Divide the selected node into `k` clusters, or "auto"; return them, the largest first."""
        self._kmeans = None
        if not (children := self.tree.split(self.node, k)):
            raise InputError(f"node {self.node} shows no clusters for k={k!r}: pass an integer k")
        return children

    @action
    def revoke(self) -> None:
        """Undo the split of the selected node, and all splits below it."""
        if not self.tree.children(self.node):
            raise InputError(f"node {self.node} is not split: choose its parent to remove it")
        self.tree.revoke(self.node)

    @action
    def rename(self, name: str) -> None:
        """Name the selected node."""
        self.tree.rename(self.node, name)

    @action
    def color_by(self, name: str) -> None:
        """Colour the particles by one of `colors`."""
        if name not in self.colors:
            raise InputError(f"cannot colour by {name!r}; choose among: {', '.join(self.colors)}")
        self.color = name

    @action
    def project(self, method: str) -> None:
        """Project the latent vectors to 2-D with "pca", "tsne" or "umap"."""
        self._compute_projection(method)
        self.method = method

    @action
    def lasso(self, rows: Any) -> None:
        """Show only `rows`; an empty sequence restores the selected node."""
        rows = np.unique(np.asarray(rows, np.int64))
        if len(rows) and (rows[0] < 0 or rows[-1] >= self._frame.size):
            raise InputError(f"rows must be from 0 to {self._frame.size - 1}")
        self.lassoed = rows

    @action
    def go_to(self, step: int) -> None:
        """Encode another step of the series, and apply the tree to it."""
        if (step := self._check_step(step)) == self.step or len(self.series) == 1:
            return
        if step == self._initial_frame[0]:
            frame = self._initial_frame[1]
        else:
            frame = Frame(ds := self.series[step], self.model.transform(ds))
        self.tree.attach(frame.z)
        self._frame, self.step, self.lassoed = frame, step, self.lassoed[:0]
        if self.color not in self.colors:
            self.color = BY_CLUSTER

    @action
    def separate(self, eps: float | None = None, min_size: int = 10) -> pd.DataFrame:
        """Separate the selected node into connected groups, and return their measures.

        `eps` is by default the model's radius, or without a model the mean spacing.
        """
        eps = getattr(self.model, "radius_", None) if eps is None else eps
        spacing = 1.0 if eps is None else None
        mask = self.tree.mask(self._frame.z, self.node)
        groups = lv.separate(self.particles, mask, eps, min_size=min_size, linking_length=spacing)
        groups = groups.copy(data=persist_if_fits(groups.chunk().data))
        self.table = lv.measure(self.particles, groups)
        self.groups = groups.assign_attrs(step=self.step, node=self.node)
        self.color, self.lassoed, self._revision = BY_GROUP, self.lassoed[:0], self._revision + 1
        return self.table

    @action
    def place_box(self, center: Sequence[float], width: float) -> None:
        """Set the centre and width of the box that `track` follows."""
        axes = self._frame.axes
        position = np.array(center, float)
        if position.shape != (len(axes),) or not np.isfinite(position).all():
            raise InputError(
                f"center must have a finite number for each of {', '.join(axes)}, not {center!r}"
            )
        self.box = tuple(position.tolist()), check_positive("width", width)

    @action
    def track(self) -> xr.Dataset:
        """Follow the box from the current step through the series, as `lvdask.track` does."""
        if len(self.series) < 2:
            raise InputError("tracking needs a series of steps and its model, and this is one step")
        if self.box is None:
            raise InputError("place a box first: tap the image, or a row of the table of groups")
        steps = _ProgressSeries(self.series, self._report_progress)
        self.path = lv.track(steps, self.model, *self.box, start=self.step)
        self.box, self._revision = None, self._revision + 1
        return self.path

    def save(self, path: PathLike) -> None:
        """Save the current step with its ``latent`` and ``label``; `lvdask.explore` reopens it.

        The directory also holds ``tree`` and, where they exist, ``model``, ``groups``, ``table``
        and ``track``, each for `lvdask.load`.
        """
        super().save(path)

    def __repr__(self) -> str:
        return f"<ParticleExplorer of {self._frame.size:,} particles, at node {self.node}>"

    def _to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        ds = self.particles
        ds = ds.rename({name: f"source_{name}" for name in ("latent", "label") if name in ds})
        view = {"node": self.node, "color": self.color, "box": self.box}
        result = ds.assign(latent=self.latent.variable, label=self.labels.variable).assign_attrs(
            {"lvdask_job": "particles", "lvdask_step": self.step} | self._attrs,
            lvdask_view=json.dumps(view | {"lassoed": self.lassoed.tolist()}),
        )
        groups = None if self.groups is None else self.groups.reset_coords(drop=True)
        parts = {"tree": self.tree, "model": self.model, "table": self.table, "track": self.path}
        return result, parts | {"groups": groups}

    def _build_layout(self, page: Any) -> Any:
        from lvdask.dashboard.particles.layout import build_layout

        return build_layout(page)

    def _get_startup_tasks(self) -> list[tuple[str, Callable[[], Any]]]:
        return [("Clustering", self._apply_initial_split)]

    def _apply_initial_split(self) -> None:
        """Split the root by the saved k-means model, if there is one."""
        if self._kmeans is not None and self._kmeans.k_ > 1 and self.node == self.tree.root:
            self.split(self._kmeans)
        # Warm up: import the k-means libraries before the first interactive split.
        ClusterTree(sample=16).fit(np.eye(64)).split(ClusterTree.root)

    def _check_step(self, step: Any) -> int:
        step_count = len(self.series)
        if not isinstance(step, int | np.integer) or not -step_count <= step < step_count:
            raise InputError(f"step must be from 0 to {step_count - 1}, not {step!r}")
        return int(step) % step_count

    def _list_leaves(self, node: int) -> list[int]:
        children = self.tree.children(node)
        return [leaf for child in children for leaf in self._list_leaves(child)] or [node]

    def _compute_labels(self) -> tuple[da.Array, np.ndarray]:
        """Return each particle's leaf, and the number of particles by leaf."""

        def compute() -> tuple[da.Array, np.ndarray]:
            labels = persist_if_fits(to_cpu(self.tree.predict(self._frame.z)))
            return labels, compute_with_progress(
                "counting", da.bincount(labels + 1, minlength=max_leaf + 2)
            )[0][1:]

        max_leaf = max(
            leaves := self.tree.leaves
        )  # numbers are never reused, so they identify a tree
        return self._frame.get_cached("labels", tuple(leaves), compute)

    def _get_selection_mask(self) -> da.Array:
        is_selected = np.zeros(max(self.tree.leaves) + 2, bool)
        is_selected[self._list_leaves(self.node)] = True
        return self._compute_labels()[0].map_blocks(is_selected.take, meta=is_selected[:0])

    def _compute_projection(self, method: str) -> xr.DataArray:
        z = self._frame.z
        return self._frame.get_cached(
            method, None, lambda: to_cpu(lv.project(z, method, seed=self.seed))
        )

    def _get_colouring(self) -> Colouring:
        frame = self._frame
        if self.color == BY_CLUSTER:
            return Colouring(self._compute_labels()[0], "cluster")
        if self.color == BY_GROUP:
            return Colouring(frame.get_column(self.groups.variable), "group")
        return frame.get_cached(
            "colour", self.color, lambda: frame.compute_colouring(self.color, self.seed)
        )

    def _get_display_key(self) -> tuple[Any, ...]:
        """Return a key that changes with the displayed particles or their colours."""
        revision = self._revision if self.color == BY_GROUP else 0
        return self.step, self._list_leaves(self.node), self.color, revision, self.lassoed.tobytes()


class _ProgressSeries(Sequence[xr.Dataset]):
    """A series that reports the fraction of its steps that have been accessed."""

    def __init__(self, steps: Sequence[xr.Dataset], report: Callable[[float], None]) -> None:
        self._steps, self._report_progress = steps, report
        self._accessed: set[int] = set()

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._accessed:
            self._report_progress(len(self._accessed) / len(self))
            self._accessed.add(index)
        return self._steps[index]
