"""Opening particle files: one snapshot, or a series of them."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from lvdask.core.devices import to_device
from lvdask.core.errors import InputError, check_count
from lvdask.datamodel.globe import compute_geographic_centre, is_in_degrees, project_to_metres
from lvdask.datamodel.missing import compute_finite_range
from lvdask.datamodel.particles import (
    as_particles,
    find_positions,
    get_position_columns,
    normalise_particles,
)
from lvdask.io.arrays.lazy import chunk_dataset
from lvdask.io.formats import wrap_read_errors
from lvdask.io.particles.boxes import BOX_CHECK, reconcile_box
from lvdask.io.particles.dispatch import ReaderOptions, Step, find_steps
from lvdask.io.particles.positions import split_vector
from lvdask.io.paths import Files, find_files
from lvdask.parallel.chunking import choose_particle_chunks

type Positions = str | Sequence[str] | None


class ParticleSeries(Sequence[xr.Dataset]):
    """Time steps of particles. A step is opened, lazily, on first access."""

    def __init__(self, steps: Sequence[Callable[[], xr.Dataset]]) -> None:
        self._steps = list(steps)
        self._opened: dict[int, xr.Dataset] = {}

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> xr.Dataset: ...
    @overload
    def __getitem__(self, index: slice) -> "ParticleSeries": ...
    def __getitem__(self, index: int | slice) -> "xr.Dataset | ParticleSeries":
        if isinstance(index, slice):
            return ParticleSeries(self._steps[index])
        index = range(len(self))[index]
        if index not in self._opened:
            self._opened[index] = self._steps[index]()
        return self._opened[index].copy()

    def __repr__(self) -> str:
        return f"<ParticleSeries of {len(self)} steps>"


def open_particles(
    files: Files,
    *,
    chunks: int | None = None,
    step: int | None = None,
    box: Any = None,
    periodic: Any = None,
    positions: Positions = None,
    particle_type: int | Sequence[int] | None = None,
    group: str | None = None,
    decimal: str | None = None,
    device: str = "cpu",
) -> xr.Dataset:
    r"""Open one snapshot of particles as a lazy Dataset.

    No array is read, unless the box is unknown or, as in AMBER and Phantom files, must be checked:
    then the positions are read once. Text, VTK and GSD are read once to determine their variables
    and sizes.

    Parameters
    ----------
    files : path, pattern, fsspec URL or list of these
        netCDF, Zarr, HDF5 (Gadget, AREPO, SWIFT, Phantom, openPMD or any layout), Parquet (a
        file, or a directory of parts), a LAMMPS dump, XYZ, GSD, VTK, npy, npz or a text table,
        detected by content. Any one file of a Gadget snapshot opens all of its files.
    chunks : int, optional
        Particles per chunk; -1 for all in one. By default about half a million.
    step : int, optional
        Which step to open, counting from 0, where the files hold several.
    box, periodic, positions : optional
        As for `as_particles`. By default they come from the file.
    particle_type : int or list of int, optional
        In a Gadget snapshot: by default dark matter (1), or else the lowest type present. Several
        types keep the variables that they share, and gain ``type``.
    group : str, optional
        The group to open in a netCDF, HDF5 or Zarr file, the species in an openPMD file, or
        ``"Subhalo"`` in a SUBFIND catalogue.
    decimal : {".", ","}, optional
        The decimal mark of a text table, if its numbers are ambiguous.
    device : {"cpu", "gpu"}

    Returns
    -------
    xarray.Dataset
        Longitude and latitude become x, y and z in metres east, north and up from the middle of
        the first step, and stay as further coordinates.

    Raises
    ------
    InputError
        For a file that is corrupt, ambiguous or of another format, or has a sheared periodic box.

    Examples
    --------
    >>> lv.datasets.halos(1000).to_netcdf(directory / "snap.nc")
    >>> lv.open_particles(directory / "snap.nc", chunks=400).chunks["particle"]
    (400, 400, 200)
    >>> _ = (directory / "probe.csv").write_text("Run 7\nX;Y;heat\n0,5;1;20,25\n1,5;2;21\n")
    >>> lv.open_particles(directory / "probe.csv")["heat"].values
    array([20.25, 21.  ])
    """
    series = open_particle_series(
        files,
        chunks=chunks,
        box=box,
        periodic=periodic,
        positions=positions,
        particle_type=particle_type,
        group=group,
        decimal=decimal,
        device=device,
    )
    return series[choose_step(series, step, files)]


def open_particle_series(
    files: Files,
    *,
    chunks: int | None = None,
    box: Any = None,
    periodic: Any = None,
    positions: Positions = None,
    particle_type: int | Sequence[int] | None = None,
    group: str | None = None,
    decimal: str | None = None,
    device: str = "cpu",
) -> ParticleSeries:
    """Open time steps of particles as a lazy sequence of Datasets.

    Each file is a step, in natural order (2 before 10), or several if it holds frames,
    trajectories or a table with recurring identifiers. The per-processor files of a LAMMPS dump
    are joined. The arguments are those of `open_particles`.

    Returns
    -------
    sequence of xarray.Dataset

    Examples
    --------
    >>> for step in (2, 10):
    ...     lv.datasets.halos(100 * step).to_netcdf(directory / f"snap_{step}.nc")
    >>> [ds.sizes["particle"] for ds in lv.open_particle_series(directory / "snap_*.nc")]
    [200, 1000]
    """
    if chunks is not None and chunks != -1:
        check_count("chunks", chunks)
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}")
    names = [positions] if isinstance(positions, str) else list(positions or ())
    steps = find_steps(
        find_files(files), ReaderOptions(names or None, particle_type, group, decimal)
    )
    opener = _StepOpener(steps, chunks, box, periodic, device)
    return ParticleSeries([functools.partial(opener.open_step, step) for step in steps])


def choose_step(series: Sequence[Any], step: int | None, files: Files) -> int:
    """Validate `step` as an index of `series`; None selects the only step."""
    if step is None and len(series) == 1:
        return 0
    if not isinstance(step, numbers.Integral) or not -len(series) <= step < len(series):
        names = ", ".join(map(str, files)) if isinstance(files, list | tuple) else files
        raise InputError(
            f"{names} holds {len(series)} step{'s' * (len(series) != 1)}: choose one with step= "
            f"from 0 to {len(series) - 1}, or use lv.open_particle_series"
        )
    return int(step)


@dataclasses.dataclass
class _StepOpener:
    """Converts the output of the format readers to particle Datasets."""

    steps: list[Step]
    chunks: int | None
    box: Any
    periodic: Any
    device: str

    def open_step(self, step: Step) -> xr.Dataset:
        with wrap_read_errors(step.path):
            ds, names = self._join_parts(step)
            has_1d_columns = len({ds[name].dims for name in names}) == 1 == ds[names[0]].ndim
            if has_1d_columns and ds[names[0]].size and is_in_degrees(ds, names):
                ds, names = project_to_metres(ds, names, self._origin), list("xyz")
            if len(names) == 1 and ds[names[0]].chunks and ds[names[0]].ndim == 2:
                is_unchecked = BOX_CHECK in ds.attrs or not {"box_min", "box_max"} <= set(ds.attrs)
                ds, names = split_vector(ds, names[0], self.box is None and is_unchecked)
            ranges = [column.encoding.get("range") for column in get_position_columns(ds, names)[0]]
            ds = reconcile_box(
                normalise_particles(ds.drop_encoding(), names), self.box, self.periodic, ranges
            )
            return to_device(as_particles(ds, self.box, self.periodic), self.device)

    @functools.cached_property
    def _origin(self) -> tuple[float, float]:
        """The (longitude, latitude) origin of all steps, so that their positions are comparable."""
        for step in self.steps:
            ds, names = self._join_parts(step)
            if ds[names[0]].size:
                return compute_geographic_centre(ds, names)
        raise InputError("there are no particles")

    def _join_parts(self, step: Step) -> tuple[xr.Dataset, list[str]]:
        parts = step.read()
        names = find_positions(parts[0], step.positions)
        column = get_position_columns(parts[0], names)[0][0]
        if column.ndim != 1 or (column.size == 0 and len(parts) == 1):
            return parts[0], names  # `normalise_particles` raises the error
        (dim,) = column.dims
        parts = [part for part in parts if part.sizes.get(dim)] or parts[:1]
        for k, part in enumerate(parts):
            if mismatched := set(part.variables) ^ set(parts[0].variables):
                raise InputError(f"only some parts hold {', '.join(sorted(map(str, mismatched)))}")
            size: Any = self.chunks
            position = part[names[0]].variable
            blocks = position.chunksizes.get(dim) or position.encoding.get("blocks", ())
            if size is None and self.device == "cpu" and len(blocks) > 1:
                size = blocks  # the blocks in which the file is parsed or decompressed
            size = size or choose_particle_chunks(
                part.sizes[dim] or 1, self.device == "gpu", int(len(parts) == 1)
            )
            if part.sizes[dim]:
                parts[k] = chunk_dataset(part, {dim: size}, tokenize(step.token, k))
        ds = parts[0]
        if len(parts) > 1:
            ds = xr.concat(parts, dim, "minimal", "minimal", compat="override", join="exact")
            ds = ds.chunk({dim: self.chunks}) if self.chunks else ds
            for name in names:
                # `concat` keeps the range of the first part only.
                ranges = [part[name].encoding.get("range") for part in parts]
                is_known = all(extent is not None for extent in ranges)
                ds[name].encoding["range"] = (
                    compute_finite_range(np.array(ranges).ravel()) if is_known else None
                )
        # No saved result can have a slash in a name.
        slashed = {n: str(n).replace("/", "_") for n in ds.variables if "/" in str(n)}
        return ds.rename_vars(slashed), [slashed.get(name, name) for name in names]
