"""Downsampled copies of a volume: slices for images, and previews for surfaces."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import lvdask as lv
from lvdask.core.devices import to_cpu
from lvdask.dashboard.scene import SceneBuilder, compute_side_lengths
from lvdask.dashboard.widgets import format_title
from lvdask.datamodel.grid import decode_values, find_grid, get_data
from lvdask.parallel.scheduling import compute_with_progress

MAX_VOXELS = 2**22
MAX_TRIANGLES = 400_000
_IMAGE_SIZE = 400


class SliceImage(NamedTuple):
    """A slice, with both coordinates increasing."""

    values: np.ndarray
    x: np.ndarray
    y: np.ndarray

    @property
    def window(self) -> list[tuple[float, float]]:
        """The outer edges of the cells along x and y."""
        return [tuple(_compute_cell_edges(line)[[0, -1]].tolist()) for line in (self.x, self.y)]

    def resample_to_pixels(self) -> np.ndarray:
        """Resample to a uniform pixel grid by nearest neighbour, for non-uniform axes."""
        fractions = (np.arange(_IMAGE_SIZE) + 0.5) / _IMAGE_SIZE
        columns, rows = (
            np.searchsorted(_compute_cell_edges(line)[1:-1], low + fractions * (high - low))
            for line, (low, high) in zip((self.x, self.y), self.window, strict=True)
        )
        return self.values[np.ix_(rows, columns)]


class VolumeAxes:
    """The axes of a volume.

    Attributes
    ----------
    dims : list
        The dimensions along x, y and, in 3-D, z.
    nonspatial_dims : list
        The other dimensions longer than 1, such as time or ensemble member.
    coords : dict of xarray.DataArray
        The labels along each dimension; indices where there are none.
    """

    def __init__(self, array: xr.DataArray, spatial_dims: Any) -> None:
        grid = find_grid(array, spatial_dims)
        dims = [dim for _, dim in sorted(zip(grid.axes, grid.dims, strict=True))]
        non_degenerate = [dim for dim in dims if array.sizes[dim] > 1]
        self.dims = non_degenerate if len(non_degenerate) >= 2 else dims[:2]
        self.sizes = dict(array.sizes)
        self.nonspatial_dims = [dim for dim in grid.pooled if array.sizes[dim] > 1]
        self.coords = {dim: array[dim].reset_coords(drop=True).compute() for dim in array.dims}
        self.axis_values = {dim: _to_monotonic(self.coords[dim]) for dim in self.dims}
        self.titles = {
            dim: format_title(array[dim]) if dim in array.coords else f"{dim} (index)"
            for dim in self.dims
        }

    def is_positive_down(self, dim: Hashable) -> bool:
        """Return whether `dim` increases downwards, as depths and pressures do."""
        attrs = self.coords[dim].attrs
        pressure = str(attrs.get("units")).lower() in ("pa", "hpa", "mb", "mbar", "millibars")
        return str(attrs.get("positive", "down" if pressure else "up")).lower() == "down"

    def select_step(self, array: xr.DataArray, position: dict[Hashable, int]) -> xr.DataArray:
        """Return one step of an array, on (z, y, x), lazily."""
        indexers = {dim: position.get(dim, 0) for dim in array.dims if dim not in self.dims}
        array = decode_values(array.reset_coords(drop=True)).isel(indexers, drop=True)
        return array.transpose(*self.dims[::-1])

    def load_slice(self, step: xr.DataArray, slice_dim: Hashable | None, index: int) -> SliceImage:
        """Return the slice of one step across a dimension; in 2-D, `slice_dim` is None."""
        section = step if slice_dim is None else step.isel({slice_dim: index})
        indices = [_choose_indices(size, -(-size // _IMAGE_SIZE)) for size in section.shape]
        y, x = (
            self.axis_values[dim][axis_indices]
            for dim, axis_indices in zip(section.dims, indices, strict=True)
        )
        return SliceImage(
            _read_subset(section, indices)[np.ix_(y.argsort(), x.argsort())], np.sort(x), np.sort(y)
        )

    def load_preview(self, step: xr.DataArray) -> "VolumePreview":
        """Return one step on the host, with no more than about `MAX_VOXELS` voxels."""
        longest = max(step.shape)
        while np.prod(np.minimum(step.shape, longest), dtype=float) > MAX_VOXELS:
            longest = int(longest * 0.95)
        indices = [_choose_indices(size, -(-size // longest)) for size in step.shape]
        return VolumePreview(self, _read_subset(step, indices), indices)

    def compute_frame_size(self, dims: list[Hashable], width: int, height: int) -> tuple[int, int]:
        """Return the largest (width, height) of a slice; to scale if its axes share a unit."""
        x_extent, y_extent = (np.ptp(_compute_cell_edges(self.axis_values[dim])) for dim in dims)
        if (
            self._get_unit(dims[0]) != self._get_unit(dims[1])
            or not 1 / 3 < x_extent / y_extent < 3
        ):
            return width, height
        scale = min(width / x_extent, height / y_extent)
        return round(scale * x_extent), round(scale * y_extent)

    def _get_unit(self, dim: Hashable) -> str:
        units = str(self.coords[dim].attrs.get("units", ""))
        return "degrees" if units.startswith("degree") else units

    def create_scene_builder(self) -> SceneBuilder:
        """Return a builder that holds the volume's bounding box."""
        lines = [self.axis_values[dim] for dim in self.dims]
        low, high = (np.array([end(line) for line in lines]) for end in (np.min, np.max))
        units = [self._get_unit(dim) for dim in self.dims]
        z_sign = -1 if self.is_positive_down(self.dims[2]) else 1
        sides = compute_side_lengths(high - low, units) * [1, 1, z_sign]
        return SceneBuilder([self.titles[dim] for dim in self.dims], low, high, sides)


class VolumePreview(NamedTuple):
    """Every n-th voxel of one step, on (z, y, x), and their indices along each axis."""

    axes: VolumeAxes
    values: np.ndarray
    indices: list[np.ndarray]
    fill_values: Sequence[float] = ()
    """The undeclared fill values that were replaced by NaN in `values`."""

    def add_surface(
        self, builder: SceneBuilder, values: np.ndarray, level: float, closed: bool, *style: Any
    ) -> str:
        """Add the isosurface of `values`, which lie on these voxels, and return a summary.

        A `closed` surface has caps where it meets the box; `values` must then be 0 outside it.
        """
        stride = 1
        while True:
            indices = [_choose_indices(size, stride) for size in values.shape]
            subsampled = np.pad(values[np.ix_(*indices)], int(closed))
            mesh = lv.isosurface(xr.DataArray(subsampled, dims=("z", "y", "x")), level).compute()
            if mesh.sizes["face"] <= MAX_TRIANGLES:
                break
            stride = max(stride + 1, int(stride * np.sqrt(mesh.sizes["face"] / MAX_TRIANGLES)))
        positions, normals = mesh["vertices"].to_numpy() - closed, mesh["normals"].to_numpy().copy()
        faces, axes = mesh["faces"].to_numpy(), self.axes
        for k, dim in enumerate(axes.dims):
            full = axes.axis_values[dim]
            line = ((full - full.min()) / np.ptp(full))[self.indices[2 - k][indices[2 - k]]]
            index = np.arange(len(line))
            normals[:, k] /= np.interp(positions[:, k], index, np.gradient(line))
            positions[:, k] = np.interp(positions[:, k], index, line)
            faces = faces if line[0] < line[-1] else faces[:, ::-1]
        builder.add_surface(positions, normals, faces, *style)
        voxel_count = np.prod([len(axis_indices) for axis_indices in indices])
        reduction = np.prod([axes.sizes[dim] for dim in axes.dims], dtype=float) / voxel_count
        suffix = f", from 1 voxel in {reduction:.0f}" if reduction >= 1.5 else ""
        return f"{len(faces):,} triangles{suffix}"


def _to_monotonic(coord: xr.DataArray) -> np.ndarray:
    """Return `coord` as strictly monotonic floats: unwrap longitudes, or fall back to indices."""
    line = coord.to_numpy().astype(np.float64)
    for candidate in (line, np.unwrap(line, period=360)):
        if (np.diff(candidate) > 0).all() or (np.diff(candidate) < 0).all():
            return candidate
    return np.arange(len(line), dtype=np.float64)


def _compute_cell_edges(line: np.ndarray) -> np.ndarray:
    padded = np.pad(line, 1, "reflect", reflect_type="odd") if len(line) > 1 else line + [-1, 0, 1]  # noqa: RUF005
    return (padded[1:] + padded[:-1]) / 2


def _choose_indices(size: int, stride: int) -> np.ndarray:
    """Return about every `stride`-th index, with both ends."""
    return np.linspace(0, size - 1, max(-(-size // stride), min(size, 2))).round().astype(int)


def _read_subset(array: xr.DataArray, indices: list[np.ndarray]) -> np.ndarray:
    data: Any = get_data(array)
    for axis, axis_indices in enumerate(indices):
        if len(axis_indices) < data.shape[axis]:
            data = data[(*[slice(None)] * axis, axis_indices)]
    return compute_with_progress("drawing", to_cpu(data))[0]
