"""`Shapes`: a table, and a mesh for each of its rows."""

import numbers
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import dask
import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError
from lvdask.objects.measure.external_meshes import measure_meshes
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes.mesh_stores import (
    MESH_ARRAY_NAMES,
    ArrayMeshStore,
    Mesh,
    MeshStore,
    concatenate_meshes,
)
from lvdask.storage.atomic import PathLike
from lvdask.storage.format import get_stored_fields
from lvdask.storage.spill import save_with_spill_directory
from lvdask.surfaces import graphs
from lvdask.surfaces.graphs import Opaque
from lvdask.surfaces.mesh import concatenate_delayed, create_mesh_dataset, get_axis_attrs

_POINTS_PER_READ = 2**22

SPACE_KEYS = {
    "names": "names",
    "units": "units",
    "unit": "unit",
    "factors": "factors",
    "spherical": "spherical",
    "down": "down",
}
"""The stored key of each field of `CoordinateSystem`."""


class Shapes:
    """A collection of connected surfaces, whose meshes need not fit in memory.

    `lvdask.extract_shapes`, `from_meshes` and `lvdask.load` make one. ``shapes[3]`` is a mesh, as
    from `LazyMesh.compute`; a slice, a list or a mask gives a smaller collection; ``a + b``
    concatenates; and iteration reads the meshes a few million points at a time.

    Examples
    --------
    >>> peaks = np.zeros((9, 9, 9))
    >>> peaks[2, 2, 2] = peaks[6, 6, 5:7] = 1
    >>> volume = xr.DataArray(peaks, dims=("z", "y", "x"))
    >>> shapes = lv.extract_shapes(volume, levels=[0.5], min_points=1)
    >>> shapes.table[["points", "x", "z"]].values
    array([[10. ,  5.5,  6. ],
           [ 6. ,  2. ,  2. ]])
    >>> [mesh.sizes["face"] for mesh in shapes[shapes.table["z"] < 4]]
    [8]
    """

    def __init__(
        self, table: pd.DataFrame, stores: Sequence[MeshStore], spaces: Sequence[CoordinateSystem]
    ) -> None:
        # Private columns: the store's index, the row in that store, the coordinate system's index,
        # and the fingerprint of the source volume (or 0).
        self._table = table.reset_index(drop=True).rename_axis("shape")
        self._stores, self._spaces = list(stores), list(spaces)

    @classmethod
    def _from_store(
        cls,
        store: MeshStore,
        source: Any,
        spaces: Sequence[CoordinateSystem],
        space: Any = 0,
        fingerprint: Any = 0,
    ) -> Self:
        rows = np.arange(len(store.table))
        table = store.table.assign(_store=0, _row=rows, _space=space, _fingerprint=fingerprint)
        table.insert(0, "source", pd.Series(source, table.index, dtype=str))
        return cls(table, [store], spaces)

    @classmethod
    def from_meshes(
        cls, meshes: Iterable[Any], source: str | Sequence[str] = "", unit: str = ""
    ) -> Self:
        """Create an in-memory collection, with one shape for each mesh.

        Normals are the area-weighted means over the triangles around each vertex. A closed mesh
        with inward winding is reoriented.

        Parameters
        ----------
        meshes : iterable of (vertices, faces), or of mesh Datasets
            Cartesian vertices (n, 3), and triangles (m, 3) of zero-based indices. A Dataset in
            degrees, or in mixed units, raises an error.
        source : str, or one for each mesh
        unit : str
            The unit of length.

        Examples
        --------
        >>> corners = np.array([[0, 0, 0], [3, 0, 0], [0, 2, 0], [0, 0, 1]])
        >>> faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
        >>> lv.Shapes.from_meshes([(corners, faces), (corners, faces[:3])]).table["volume"].values
        array([ 1., nan])
        """
        table, arrays = measure_meshes(meshes)
        if not isinstance(source, str) and len(source := list(source)) != len(table):
            raise InputError(f"source has {len(source)} names for {len(table)} meshes")
        return cls._from_store(
            ArrayMeshStore(table, arrays), source, [CoordinateSystem(units=(unit,) * 3, unit=unit)]
        )

    @classmethod
    def concat(cls, collections: Iterable["Shapes"]) -> Self:
        """Concatenate collections, without reading any mesh.

        Examples
        --------
        >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
        >>> parts = [lv.extract_shapes(peak, 2, min_points=1, source=name) for name in "ab"]
        >>> list(lv.Shapes.concat(parts).table["source"])
        ['a', 'a', 'b', 'b']
        """
        tables, stores, spaces = [], [], []  # type: ignore[var-annotated]
        for shapes in collections:
            if not isinstance(shapes, Shapes):
                raise InputError(f"only Shapes can be joined, not a {type(shapes).__name__}")
            table = shapes._table.copy()
            table["_store"] += len(stores)
            table["_space"] += len(spaces)
            tables.append(table)
            stores += shapes._stores
            spaces += shapes._spaces
        return cls(pd.concat(tables), stores, spaces) if tables else cls.from_meshes([])

    @property
    def table(self) -> pd.DataFrame:
        """One row for each shape; a copy.

        ``source``, ``level``, ``points``, ``triangles``
            Where the shape comes from, and the size of its mesh.
        ``area``, ``volume``, ``unit``
            In `unit` squared and cubed. The volume is NaN unless the shape is closed.
        ``cavity``
            Whether it encloses values below the level.
        ``wraps``
            Whether it spans a whole periodic axis.
        ``x``, ``y``, ``z``, ``x_min`` to ``z_max``
            The centroid of the surface, and its bounds, in the volume's own coordinates.
        """
        units = np.array([space.unit for space in self._spaces], dtype=object)
        table = self._table.drop(columns=["_store", "_row", "_space", "_fingerprint"])
        return table.assign(unit=pd.Series(units[self._table["_space"]], table.index, dtype=str))

    def save(self, path: PathLike) -> None:
        """Write the table and the meshes as a Zarr store, which `lvdask.load` opens lazily.

        Each chunk of a source volume is read once more. During the write, a temporary uncompressed
        copy of the meshes is kept next to `path`.

        Examples
        --------
        >>> peak = xr.DataArray(np.pad([[[1]]], 1), dims=("z", "y", "x"))
        >>> lv.extract_shapes(peak, 3, min_points=1).save(directory / "shapes.zarr")
        >>> len(lv.load(directory / "shapes.zarr"))
        3
        """
        save_with_spill_directory(path, "Shapes", self._serialize)

    _save_in_parts = save  # what `lvdask.save` calls

    def __len__(self) -> int:
        return len(self._table)

    def __add__(self, other: "Shapes") -> "Shapes":
        return Shapes.concat([self, other])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, pd.Series) and pd.api.types.is_bool_dtype(key):
            if not key.index.isin(self._table.index).all():
                raise IndexError(f"the mask is not from the table of these {len(self)} shapes")
            key = np.sort(key.index[key.fillna(False)])  # the table may have been sorted
        try:
            rows = np.arange(len(self))[key]
        except IndexError as error:
            raise IndexError(
                f"index {len(self)} shapes with a number, a slice, a list or a mask: {error}"
            ) from error
        if isinstance(rows, numbers.Integral):
            return self._read_datasets(np.array([rows]))[0]
        return Shapes(self._table.iloc[rows], self._stores, self._spaces)

    def __iter__(self) -> Iterator[xr.Dataset]:
        for start, stop in graphs.split_by_size(self._table["points"].to_numpy(), _POINTS_PER_READ):
            yield from self._read_datasets(np.arange(start, stop))

    def __repr__(self) -> str:
        table = self._table
        return (
            f"<Shapes: {len(table):,} shapes of {table['points'].sum():,} points in all; "
            f"levels: {table['level'].nunique()}, sources: {table['source'].nunique()}>"
        )

    def _read_datasets(self, shape_indices: np.ndarray) -> list[xr.Dataset]:
        table = self._table.iloc[shape_indices]
        labels = zip(table["level"], table["source"], table["_space"], strict=True)
        meshes = []
        for arrays, (level, source, k) in zip(
            self._read_meshes(shape_indices), labels, strict=True
        ):
            attrs = {"level": level, "source": source, **get_axis_attrs(self._spaces[k])}
            meshes.append(create_mesh_dataset(arrays, attrs))
            meshes[-1].encoding["space"] = self._spaces[k]  # used by `to_shapes`
        return meshes

    def _get_code_columns(self) -> pd.DataFrame:
        """Return the columns that become the coordinates of codes."""
        return self.table.assign(fingerprint=self._table["_fingerprint"])

    def _with_sources(self, sources: pd.Series) -> "Shapes":
        return Shapes(self._table.assign(source=sources.astype(str)), self._stores, self._spaces)

    def _read_meshes(self, shape_indices: Any) -> list[Mesh]:
        rows_by_store, indices = _group_by_store(self._table.iloc[shape_indices])
        meshes = {
            store: self._stores[store].read_meshes(rows) for store, rows in rows_by_store.items()
        }
        return [meshes[store][index] for store, index in indices]

    def _get_used_stores(self) -> list[MeshStore]:
        return [self._stores[k] for k in self._table["_store"].unique()]

    def _to_stored(self) -> tuple[dict[str, Any], xr.Dataset]:
        # Used for a part of a composite result, whose output path is not known here.
        scratch_directory = tempfile.mkdtemp(".lvdask")
        weakref.finalize(self, shutil.rmtree, scratch_directory, ignore_errors=True)
        return self._serialize(scratch_directory)

    def _serialize(self, scratch_directory: str) -> tuple[dict[str, Any], xr.Dataset]:
        table = self._table
        spans = list(graphs.split_by_size(table["points"].to_numpy(), graphs.MAX_BATCH_VERTICES))
        parts = [
            dask.delayed(_read_concatenated)(job)
            for job in self._create_read_jobs(spans, scratch_directory)
        ]
        arrays = {}
        for name, dtype in zip(MESH_ARRAY_NAMES, (np.float64, np.float32, np.int32), strict=True):
            counts = table["triangles" if name == "faces" else "points"].to_numpy()
            lengths = [int(counts[a:b].sum()) for a, b in spans]
            arrays[name] = concatenate_delayed(parts, lengths, np.empty((0, 3), dtype), name)
        data = create_mesh_dataset(arrays, {})
        codes, sources = pd.factorize(table["source"])
        columns = table.drop(columns=["_store", "_row", "source"]).assign(source=codes)
        for name, column in columns.items():
            data[str(name).removeprefix("_")] = ("shape", column.to_numpy())
        spaces = [get_stored_fields(space, SPACE_KEYS) for space in self._spaces]
        measured = [
            str(name) for name in columns.columns.drop(["_space", "_fingerprint", "source"])
        ]
        return {"sources": list(sources), "spaces": spaces, "columns": measured}, data

    def _create_read_jobs(
        self, spans: list[tuple[int, int]], scratch_directory: str
    ) -> list[Opaque]:
        """Return for each span of rows a reader for each of its stores, and the shapes' indices."""
        batches = [_group_by_store(self._table.iloc[a:b]) for a, b in spans]
        groups: dict[int, list[np.ndarray]] = {}
        for rows_by_store, _ in batches:
            for store, rows in rows_by_store.items():
                groups.setdefault(store, []).append(rows)
        readers = {
            k: iter(self._stores[k].create_readers(row_groups, scratch_directory))
            for k, row_groups in groups.items()
        }
        return [
            Opaque(({store: next(readers[store]) for store in rows_by_store}, indices))
            for rows_by_store, indices in batches
        ]

    @classmethod
    def _from_stored(cls, params: dict[str, Any], data: xr.Dataset) -> Self:
        metadata = data.drop_vars(MESH_ARRAY_NAMES).compute(scheduler="synchronous")
        table = pd.DataFrame({name: metadata[name].to_numpy() for name in params["columns"]})
        spaces = [
            CoordinateSystem(**{field: space[key] for field, key in SPACE_KEYS.items()})
            for space in params["spaces"]
        ]
        sources = np.array(params["sources"], dtype=object)[metadata["source"].to_numpy()]
        store = ArrayMeshStore(table, {name: data[name].data for name in MESH_ARRAY_NAMES})
        fingerprints = metadata["fingerprint"].to_numpy() if "fingerprint" in metadata else 0
        return cls._from_store(store, sources, spaces, metadata["space"].to_numpy(), fingerprints)


def _group_by_store(table: pd.DataFrame) -> tuple[dict[int, np.ndarray], list[tuple[int, int]]]:
    """Return the sorted, unique rows of each store, and each shape's (store, index) in these."""
    stores, rows = table["_store"].to_numpy(), table["_row"].to_numpy()
    rows_by_store, indices = {}, np.empty(len(table), int)
    for store in np.unique(stores).tolist():
        in_store = stores == store
        rows_by_store[store], indices[in_store] = np.unique(rows[in_store], return_inverse=True)
    return rows_by_store, list(zip(stores.tolist(), indices.tolist(), strict=True))


def read_job(job: Opaque) -> list[Mesh]:
    """Return the meshes of one job from `Shapes._create_read_jobs`."""
    readers, indices = job.value
    meshes = {store: read() for store, read in readers.items()}
    return [meshes[store][index] for store, index in indices]


def _read_concatenated(job: Opaque) -> Mesh:
    return concatenate_meshes(read_job(job))
