"""The state of a search among shapes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import lvdask as lv
from lvdask.core.errors import InputError, check_count
from lvdask.dashboard.explorer import Explorer, action
from lvdask.dashboard.shapes.options import MAX_MATCHES, SCOPES
from lvdask.shapes.codes import find_source_rows
from lvdask.shapes.similarity import MAX_SIMILARITY_LEVELS
from lvdask.surfaces.field import check_level


def open_explorer(
    data: Any, results: Sequence[Any], opened_path: Path | None, seed: int
) -> Explorer:
    """Return the explorer of an index, or of shapes with their codes, model or index."""
    kinds = {"codes": xr.DataArray | np.ndarray, "shapes": lv.Shapes}
    kinds |= {"model": lv.ShapeAutoencoder, "index": lv.ShapeIndex}
    parts: dict[str, Any] = {}
    for item in (data, *results):
        name = next((name for name, kind in kinds.items() if isinstance(item, kind)), None)
        if name is None or name in parts:
            raise InputError(
                f"unexpected {type(item).__name__} in results: shapes are explored with their "
                "codes, model or index, at most one of each"
            )
        parts[name] = item
    if (index := parts.get("index")) is not None and len(parts) > 1:
        parts = {"codes": index.codes, "shapes": index.shapes, "model": index.model} | parts
    shapes, notes = parts.get("shapes", getattr(index, "shapes", None)), []
    if shapes is None or not len(shapes):
        raise InputError("there are no shapes to draw: pass them, as in lv.explore(index, shapes)")
    if "shapes" in parts:
        if "codes" not in parts and "model" not in parts:
            parts["model"] = lv.ShapeAutoencoder(max_steps=0, seed=seed).fit(shapes)
            notes.append("with no model, shapes are compared by their histograms alone")
        codes = parts["codes"] if "codes" in parts else parts["model"].transform(shapes)
        index = lv.ShapeIndex(codes, shapes, parts.get("model"), seed=seed)
    app = ShapeExplorer(index, seed)
    app._opened_path, app.notes = opened_path, notes
    return app


class ShapeExplorer(Explorer):
    """A query among shapes, its matches, and the levels of one volume.

    Attributes
    ----------
    index : ShapeIndex
    source : str
        The displayed volume.
    level : float or None
        The level that `table` is filtered by.
    shape : int
        The query.
    matches : pandas.DataFrame
        As from `ShapeIndex.query`, with the options `k`, `scope` and `distinct`.
    similarity : xarray.DataArray or None
        Of the levels of `source`, if it has several.

    Examples
    --------
    >>> app = lv.explore(lv.datasets.solids(2, kinds=["ring", "star"]))
    >>> app.query(2, k=1)
    >>> list(app.matches.index), app.source
    ([3], 'star')
    """

    def __init__(self, index: Any, seed: int) -> None:
        super().__init__(seed)
        self._table = index.shapes.table
        self.index, self.sources = index, list(self._table["source"].unique())
        self.k, self.scope, self.distinct = 5, "all", True
        self.source: Any = None
        self.show(self.sources[0])
        candidates = self.table
        if (matrix := self.similarity) is not None:  # use the largest block's representative level
            common = matrix["block"] == np.bincount(matrix["block"]).argmax()
            candidates = candidates[
                candidates["level"] == matrix["level"][common & matrix["representative"]].item()
            ]
        self.query(int(candidates["points"].idxmax()))

    @property
    def table(self) -> pd.DataFrame:
        """The shapes of `source`, at `level` if one is chosen."""
        table = self._table[self._table["source"] == self.source]
        return table if self.level is None else table[table["level"] == self.level]

    @action
    def show(self, source: str) -> None:
        """Show another volume's levels, shapes and matches."""
        if source == self.source:
            return
        levels = self._table["level"].iloc[find_source_rows(self._table, [source])].nunique()
        self.similarity: xr.DataArray | None = None
        if 1 < levels <= MAX_SIMILARITY_LEVELS:
            self.similarity = lv.isosurface_similarity(self.index.codes, source=source)
        self.source = source
        self.level: float | None = None

    @action
    def set_level(self, level: float | None) -> None:
        """List the shapes at the nearest level, and query by the largest; None lists all."""
        if level is None:
            self.level = None
            return
        levels = self._table["level"][self._table["source"] == self.source].dropna().to_numpy()
        if not len(levels):
            raise InputError(
                f"the shapes of {self.source!r} are imported meshes, and have no levels"
            )
        self.level = float(levels[np.abs(levels - check_level(level)).argmin()])
        self.query(int(self.table["points"].idxmax()))

    @action
    def query(
        self,
        shape: int | None = None,
        *,
        k: int | None = None,
        scope: str | None = None,
        distinct: bool | None = None,
    ) -> None:
        """Search by a stored shape, and show its volume. Omitted options keep their values.

        Parameters
        ----------
        shape : int
        k : int
        scope : {"all", "same", "other"}
            Which volumes to search, relative to the shape's volume.
        distinct : bool
        """
        shape = self.index._check_shape_index(
            check_count("shape", self.shape if shape is None else shape, 0)
        )
        k, scope = check_count("k", self.k if k is None else k), scope or self.scope
        distinct = self.distinct if distinct is None else bool(distinct)
        if k > MAX_MATCHES:
            raise InputError(f"k must be at most {MAX_MATCHES}, not {k}: use app.index.query")
        if scope not in SCOPES:
            raise InputError(f"scope must be one of {', '.join(SCOPES)}, not {scope!r}")
        query_source = self._table["source"].iloc[shape]
        sources = {
            "same": [query_source],
            "other": [name for name in self.sources if name != query_source],
        }.get(scope)
        if sources == []:
            raise InputError("scope='other', but there is no other volume to search")
        self.matches: pd.DataFrame = self.index.query(shape, k, source=sources, distinct=distinct)
        self.shape: int = shape
        self.k, self.scope, self.distinct = k, scope, distinct
        self.show(query_source)

    def _build_layout(self, page: Any) -> Any:
        from lvdask.dashboard.shapes.views import build_layout

        return build_layout(page)

    def _to_saved(self) -> tuple[Any, dict[str, Any]]:
        return self.index, {}
