"""`ShapeIndex`: the third stage of IsoExplorer."""

import numbers
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError, check_count
from lvdask.objects.link.levels import link_across_levels
from lvdask.shapes.autoencoder import ShapeAutoencoder, to_shapes
from lvdask.shapes.codes import (
    Codes,
    create_model_mismatch_error,
    disambiguate_sources,
    find_source_rows,
    label_codes,
    read_codes,
    read_unit_vectors,
    to_pandas_column,
)
from lvdask.shapes.collection import Shapes
from lvdask.shapes.search import CosineSearch
from lvdask.storage import format
from lvdask.storage.atomic import PathLike, resolve_local_path
from lvdask.storage.spill import save_with_spill_directory
from lvdask.surfaces import LazyMesh
from lvdask.surfaces.mesh import is_mesh

_BOUND_COLUMNS = [f"{axis}_{end}" for axis in "xyz" for end in ("min", "max")]
_HIDDEN_COLUMNS = ["triangles", "wraps", "similarity", *_BOUND_COLUMNS]


class ShapeIndex:
    """A nearest-neighbour index of shape codes, within a volume or across many.

    Parameters
    ----------
    codes : xarray.DataArray or array
        From `ShapeAutoencoder.transform`. Shapes are numbered by their row, from 0.
    shapes : Shapes, optional
        The same shapes, to be drawn and saved with the index.
    model : ShapeAutoencoder, optional
        The model that produced the codes. With it, `query` and `add` take meshes too.
    exact : bool, optional
        Whether to compare a query with every code, or only with those of a similar hash. By
        default, whichever is faster.
    seed : int
        For the hyperplanes of the hash.

    Examples
    --------
    >>> shapes = lv.datasets.solids(3, kinds=["ring", "star"])
    >>> model = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(shapes)
    >>> index = lv.ShapeIndex(model.transform(shapes), shapes, model)
    >>> new = lv.datasets.solids(1, kinds=["star"], seed=1)[0]
    >>> list(index.query(new, k=2)["source"])
    ['star', 'star']
    """

    def __init__(
        self,
        codes: Any,
        shapes: Shapes | None = None,
        model: ShapeAutoencoder | None = None,
        *,
        exact: bool | None = None,
        seed: int = 0,
    ) -> None:
        if exact not in (None, True, False):
            raise InputError(f"exact must be True, False or None, not {exact!r}")
        if model is not None and not isinstance(model, ShapeAutoencoder):
            raise InputError(f"model must be a ShapeAutoencoder, not a {type(model).__name__}")
        self._exact, self._seed = exact, check_count("seed", seed, 0)
        parsed = read_codes(codes)
        if model is not None and model._name != parsed.model.partition("/")[0]:
            raise create_model_mismatch_error(parsed.model, model._name)
        # Copy the model, so that refitting the original does not affect the index.
        self._model = model and ShapeAutoencoder._from_stored(*model._to_stored())
        self._set_contents(_add_shape_columns(parsed, shapes), shapes)

    def _set_contents(self, codes: Codes, shapes: Shapes | None) -> None:
        codes = codes._replace(table=disambiguate_sources(codes.table))
        if shapes is not None:
            shapes = shapes._with_sources(codes.table["source"])
        objects = link_across_levels(codes.table)
        self._codes, self._shapes, self._source_rows_cache = codes, shapes, {}  # type: ignore[var-annotated]
        self._search = CosineSearch(codes.rows, objects, self._exact, self._seed)
        result_table = self.table.drop(columns=_HIDDEN_COLUMNS, errors="ignore")
        result_table.insert(0, "similarity", np.float32(0))
        self._result_table = result_table.copy()

    @property
    def codes(self) -> xr.DataArray:
        """The codes, as unit vectors on the host."""
        rows = self._codes.rows.view()
        rows.flags.writeable = False
        return label_codes(rows, self._codes.table, self._codes.model)

    @property
    def shapes(self) -> Shapes | None:
        """The shapes, if they were given."""
        return self._shapes

    @property
    def model(self) -> ShapeAutoencoder | None:
        """The model, if it was given."""
        return self._model

    @property
    def table(self) -> pd.DataFrame:
        """The columns of `Shapes.table`, and ``object``.

        ``object`` is the index of the first shape of the same object, across levels.
        """
        table = self._codes.table.drop(columns="fingerprint", errors="ignore")
        return table.assign(object=self._search.objects)

    def query(
        self, query: Any, k: int = 5, *, source: Any = None, distinct: bool = True
    ) -> pd.DataFrame:
        """Return the `k` shapes most similar to `query`, best first.

        Parameters
        ----------
        query : int, code, mesh or Shapes
            The number of a stored shape, which is then excluded from the result; or a code or a
            mesh, which is treated as new. Several codes or shapes are several queries.
        k : int
        source : str or list of str, optional
            Search only these volumes.
        distinct : bool
            List each object once, at its best level, and not a stored query's own object.

        Returns
        -------
        pandas.DataFrame
            The cosine, ``similarity``, and the main columns of `table`. Its index is ``shape``, or
            for several queries (``query``, ``shape``). It may have fewer than `k` rows.

        Examples
        --------
        >>> index = lv.ShapeIndex(np.array([[1.0, 0], [0, 1], [3, 4]]))
        >>> index.query(0)["similarity"].astype(float).round(2).to_dict()
        {2: 0.6, 1: 0.0}
        """
        k, candidate_rows, excluded_row = check_count("k", k), None, None
        if source is not None:
            key = tuple(map(str, np.atleast_1d(source)))
            if (candidate_rows := self._source_rows_cache.get(key)) is None:
                candidate_rows = find_source_rows(self._codes.table, source)
                self._source_rows_cache = {key: candidate_rows}
        if isinstance(query, numbers.Integral) and not isinstance(query, bool):
            excluded_row = self._check_shape_index(int(query))
            vectors = self._codes.rows[excluded_row : excluded_row + 1]
        else:
            vectors, name = read_unit_vectors(
                self._encode_shapes(query) if _is_shape(query) else query
            )
            # Skip the model check if either side is an unlabelled array.
            self._check_comparable(vectors, self._codes.model and (name or self._codes.model))
        if not len(vectors):
            raise InputError("the query holds no shapes")
        matches = [
            self._search.find_nearest(row, k, candidate_rows, excluded_row, distinct)
            for row in vectors
        ]
        result = self._result_table.take(np.concatenate([rows for rows, _ in matches]))
        result["similarity"] = np.concatenate([cosines for _, cosines in matches])
        if len(matches) > 1:
            queries = np.arange(len(matches)).repeat([len(rows) for rows, _ in matches])
            result = result.set_index([pd.Index(queries, name="query"), result.index])
        return result

    def add(self, codes: Any, shapes: Shapes | None = None) -> Self:
        """Append shapes, and return the index.

        Parameters
        ----------
        codes : xarray.DataArray, array, Shapes or mesh
            Codes from the same model; or shapes, which the index's own model encodes.
        shapes : Shapes, optional
            The shapes of those codes; needed if the index holds shapes.

        Examples
        --------
        >>> len(lv.ShapeIndex(np.eye(3)).add(np.ones((2, 3))))
        5
        """
        if _is_shape(codes):
            codes = self._encode_shapes(shapes := to_shapes(codes))
        new, old = read_codes(codes), self._codes
        self._check_comparable(new.rows, new.model)
        joined = None
        if self._shapes is not None:
            if shapes is None:
                raise InputError("this index holds its shapes, so pass them: add(codes, shapes)")
            new = _add_shape_columns(new, shapes)
            joined = self._shapes + shapes
        if mismatched := set(old.table) ^ set(new.table):
            raise InputError(f"only some of the codes have the coordinate {min(mismatched)!r}")
        table = pd.concat([old.table, new.table], ignore_index=True).rename_axis("shape")
        self._set_contents(Codes(np.concatenate([old.rows, new.rows]), table, old.model), joined)
        return self

    def save(self, path: PathLike) -> None:
        """Write the codes, with any shapes and model, as a Zarr store for `lvdask.load`.

        Examples
        --------
        >>> lv.ShapeIndex(np.eye(3)).save(directory / "index.zarr")
        >>> len(lv.load(directory / "index.zarr"))
        3
        """
        replacing = resolve_local_path(path).exists()
        save_with_spill_directory(path, "ShapeIndex", self._serialize)
        if replacing and self._shapes is not None:  # they may refer to the replaced store
            self._shapes = self._from_stored(*format.read_result(path)[1:]).shapes

    _save_in_parts = save  # what `lvdask.save` calls

    def __len__(self) -> int:
        return len(self._codes.rows)

    def __repr__(self) -> str:
        table = self._codes.table
        return (
            f"<ShapeIndex: {len(self):,} shapes of {len(np.unique(self._search.objects)):,} "
            f"objects; sources: {table['source'].nunique() if 'source' in table else 0}>"
        )

    def _check_shape_index(self, number: int) -> int:
        if not -len(self) <= number < len(self):
            raise InputError(f"there is no shape {number}: the index has {len(self)} shapes")
        return number % len(self)

    def _encode_shapes(self, shapes: Any) -> xr.DataArray:
        if self._model is None:
            raise InputError("this index has no model for meshes: pass model.transform(shapes)")
        part: Any = self._codes.model.partition("/")[2] or "both"
        return self._model.transform(shapes, part=part)

    def _check_comparable(self, rows: np.ndarray, model: str) -> None:
        if model != self._codes.model:
            raise create_model_mismatch_error(self._codes.model, model)
        if rows.shape[1] != (size := self._codes.rows.shape[1]):
            raise InputError(f"the index has codes of length {size}, not {rows.shape[1]}")

    def _to_stored(self) -> tuple[dict[str, Any], xr.Dataset]:
        return self._serialize(None)

    def _serialize(self, scratch_directory: str | None) -> tuple[dict[str, Any], xr.Dataset]:
        table = self._codes.table
        params: dict[str, Any] = {"exact": self._exact, "seed": self._seed}
        params |= {"name": self._codes.model, "columns": list(table)}
        data = xr.Dataset({"code": (("shape", "latent"), self._codes.rows)})
        for key, column in self.codes.drop_vars("model").coords.items():
            data[f"table_{key}"] = column.variable
        parts = {}
        if self._model is not None:
            parts["model"] = self._model._to_stored()
        if (shapes := self._shapes) is not None:
            parts["shapes"] = (
                shapes._to_stored()
                if scratch_directory is None
                else shapes._serialize(scratch_directory)
            )
        for name, (part_state, part) in parts.items():
            params[name] = {"params": part_state, "attrs": part.attrs}
            data.update(part.rename({key: f"{name}_{key}" for key in part.data_vars}))
        return params, data

    @classmethod
    def _from_stored(cls, params: dict[str, Any], data: xr.Dataset) -> Self:
        def load_part(name: str, kind: Any) -> Any:
            if name not in params:
                return None
            keys = [key for key in map(str, data.data_vars) if key.startswith(f"{name}_")]
            part_state = data[keys].rename({key: key.removeprefix(f"{name}_") for key in keys})
            part_state.attrs = params[name]["attrs"]
            return kind._from_stored(params[name]["params"], part_state)

        columns = {f"table_{name}": name for name in params["columns"]}
        metadata = data[["code", *columns]].compute(scheduler="synchronous")
        table = pd.DataFrame(
            {name: to_pandas_column(metadata[key].values) for key, name in columns.items()},
            pd.RangeIndex(data.sizes["shape"], name="shape"),
        )
        # Bypass __init__: normalising again would change the codes' rounding.
        index = cls.__new__(cls)
        index._exact, index._seed = params["exact"], params["seed"]
        index._model = load_part("model", ShapeAutoencoder)
        index._set_contents(
            Codes(metadata["code"].values, table, params["name"]), load_part("shapes", Shapes)
        )
        return index


def _is_shape(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2
    return isinstance(value, Shapes | LazyMesh) or is_mesh(value) or is_pair


def _add_shape_columns(codes: Codes, shapes: Any) -> Codes:
    """Check that `codes` match `shapes` row by row, and add their missing columns."""
    if shapes is None:
        return codes
    if not isinstance(shapes, Shapes):
        raise InputError(f"shapes must be Shapes, not a {type(shapes).__name__}")
    table = shapes._get_code_columns()
    columns = [name for name in ("points", "area", "x_min", "x_max") if name in codes.table]
    expected, actual = (rows[columns].to_numpy(float) for rows in (table, codes.table))
    if len(expected) != len(actual) or not np.allclose(expected, actual, rtol=1e-6, atol=0):
        raise InputError(
            f"the {len(codes.rows)} codes are not those of these {len(shapes)} shapes, row by row: "
            "select the same rows of both"
        )
    return codes._replace(table=table.assign(**dict(codes.table.items())))
