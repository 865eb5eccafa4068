"""A particle Dataset as the blocks of a Dask graph."""

import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import TaskRef

from lvdask.core.devices import Array, get_array_module, is_lazy, is_on_gpu, to_cpu, to_cupy
from lvdask.datamodel.box import Box
from lvdask.datamodel.particles import get_axis_names
from lvdask.kernels.launch import to_contiguous
from lvdask.neighbors.tile_layout import TileLayout, wrap_axis
from lvdask.parallel.chunking import choose_particle_chunks, fits_gpu_shuffle
from lvdask.parallel.graph import GraphBuilder, chunk_without_copy

LAYOUT_ATTRS = ("tile_axes", "tile_cuts")


@dataclass(frozen=True)
class ParticleChunk:
    """One chunk of particles inside a task."""

    start: int
    """The row of its first particle."""
    box: Box
    axes: Sequence[Array]
    columns: Sequence[Array]

    def __len__(self) -> int:
        return len(self.axes[0])

    def subset(self, index: Array) -> "ParticleChunk":
        """Return the particles at `index`, which counts from the start of the block."""
        index = get_array_module(self.axes[0]).asarray(index)
        axes, columns = ([array[index] for array in part] for part in (self.axes, self.columns))
        return ParticleChunk(self.start, self.box, axes, columns)

    def positions(self) -> tuple[Array, Array | None]:
        """Return float64 (x, y, z) rows, and a mask of the finite ones if some are not.

        Positions are relative to the low corner of the box, and wrapped into it.
        """
        xp, box = get_array_module(self.axes[0]), self.box
        out = (xp.empty if len(self.axes) == 3 else xp.zeros)((len(self), 3))
        limits, flags = xp.asarray(box.limits), xp.zeros((3, 2), np.int32)
        for k, column in enumerate(self.axes):
            column = to_contiguous(
                column, np.float32 if np.can_cast(column.dtype, "f4") else np.float64
            )
            wrap_axis(len(self), column, k, box.origin[k], box.periods[k], limits, out, flags[k])
        missing, outside = np.array(flags.tolist()).T
        for k in np.flatnonzero(outside).tolist():
            finite = self.axes[k][xp.isfinite(self.axes[k])]
            box.check_fits(k, float(finite.min()), float(finite.max()))
        return out, xp.isfinite(out).all(axis=1) if missing.any() else None


@dataclass(frozen=True)
class ChunkedParticles:
    """Positions and chosen columns as Dask arrays with the same chunks, on one device."""

    box: Box
    axes: list[da.Array]
    columns: list[da.Array]
    layout: TileLayout | None
    """The tiles of `lvdask.tile`, if the chunks are those."""

    @classmethod
    def from_dataset(
        cls, ds: xr.Dataset, columns: Sequence[xr.Variable] = (), box: Box | None = None
    ) -> Self:
        """Create from a normalised Dataset, without computing anything."""
        axes = [ds[axis].variable for axis in get_axis_names(ds)]
        variables = [*axes, *columns]
        gpu = any(is_on_gpu(variable._data) for variable in variables)
        chunks = next((v.chunks[0] for v in variables if v.chunks), None)
        chunks = chunks or choose_particle_chunks(axes[0].size, gpu)
        arrays = [_to_dask_array(variable, chunks, gpu) for variable in variables]
        layout = None
        if all(name in ds.attrs for name in LAYOUT_ATTRS):
            tile_axes, cuts = (np.ravel(ds.attrs[name]) for name in LAYOUT_ATTRS)
            if len(cuts) == len(tile_axes) == len(chunks) - 1:
                layout = TileLayout(tile_axes.astype(np.int64).clip(0, 2), cuts.astype(float))
        box = box or Box.from_attrs(ds.attrs, len(axes))
        return cls(box, arrays[: len(axes)], arrays[len(axes) :], layout)

    def __len__(self) -> int:
        return len(self.axes[0])

    @property
    def chunks(self) -> tuple[int, ...]:
        """The number of rows in each chunk."""
        return self.axes[0].chunks[0]

    @property
    def starts(self) -> np.ndarray:
        """The first row of each chunk, and then the number of rows."""
        return np.array([0, *itertools.accumulate(self.chunks)])

    @property
    def exceeds_gpu_memory(self) -> bool:
        """Whether the particles are on a GPU that cannot hold all of them during a shuffle."""
        return is_on_gpu(self.axes[0]) and not fits_gpu_shuffle(len(self), len(self.columns))

    def to_shuffle_device(self) -> Self:
        """Return the particles on the host if they exceed the GPU's memory, else unchanged."""
        if not self.exceeds_gpu_memory:
            return self
        return replace(
            self, axes=list(map(to_cpu, self.axes)), columns=list(map(to_cpu, self.columns))
        )

    def create_meta(self, dtype: Any, ndim: int = 1) -> Array:
        """Return an empty array on the device of the particles."""
        return get_array_module(self.axes[0]).empty((0,) * ndim, dtype)

    def map(self, graph: GraphBuilder, function: Callable[..., Any], *args: Any) -> list[TaskRef]:
        """Add ``function(block, *args)`` for each chunk."""
        return [graph.add(function, block, *args) for block in self.blocks(graph)]

    def blocks(self, graph: GraphBuilder) -> list[TaskRef]:
        """Add a `ParticleChunk` for each chunk."""
        axes, columns = ([graph.blocks(a) for a in part] for part in (self.axes, self.columns))
        return [
            graph.add(ParticleChunk, start, self.box, [a[k] for a in axes], [c[k] for c in columns])
            for k, start in enumerate(self.starts[:-1].tolist())
        ]


def _to_dask_array(variable: xr.Variable, chunks: tuple[int, ...], gpu: bool) -> da.Array:
    if is_lazy(variable._data):
        array = variable.data.rechunk({0: chunks, **dict.fromkeys(range(1, variable.ndim), -1)})
    elif variable._in_memory:
        array = chunk_without_copy(variable.data, (chunks, *variable.shape[1:]))
    else:
        sizes = dict.fromkeys(variable.dims, -1) | {variable.dims[0]: chunks}
        array = variable.to_base_variable().chunk(sizes, name=f"read-{uuid.uuid4().hex}").data
    if gpu and not is_on_gpu(array) and array.dtype.kind in "biuf":
        return array.map_blocks(to_cupy, meta=to_cupy(array._meta))
    return array
