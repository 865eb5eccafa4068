"""Selection of the reader for each particle file, and enumeration of its time steps."""

import dataclasses
import functools
import posixpath
import re
from collections.abc import Callable, Sequence

import xarray as xr
from dask.tokenize import tokenize

from lvdask.core.errors import InputError
from lvdask.io.arrays import containers
from lvdask.io.formats import FORMAT_DESCRIPTIONS, detect_format, wrap_read_errors
from lvdask.io.particles.processor_files import Frame, group_frames
from lvdask.io.particles.trajectories import split_dataset_steps
from lvdask.io.particles.unlabelled_arrays import get_leaf_names, label_particle_arrays
from lvdask.io.sources import compute_fingerprint

PARTICLE_FORMATS = (
    *containers.CONTAINER_FORMATS,
    "parquet",
    "directory",
    "lammps",
    "xyz",
    "gsd",
    "vtk_points",
    "text",
)


@dataclasses.dataclass(frozen=True)
class ReaderOptions:
    """The arguments of `lvdask.open_particles` that readers need."""

    positions: list[str] | None
    particle_type: int | Sequence[int] | None
    group: str | None
    decimal: str | None


@dataclasses.dataclass(frozen=True)
class Step:
    """An unopened time step."""

    path: str
    read: Callable[[], list[xr.Dataset]]
    """Returns its parts, to be concatenated along the particle dimension."""
    token: str
    """A hash of the fingerprints of the files and of the options."""
    positions: list[str] | None
    frame: Frame | None = None
    """Set if other files may hold further particles of this step."""


def find_steps(paths: Sequence[str], options: ReaderOptions) -> list[Step]:
    """Return the steps of all files, in order."""
    steps: list[Step] = []
    visited_parts: set[str] = set()
    for path in paths:
        if path in visited_parts:
            continue
        with wrap_read_errors(path):
            format_name = detect_format(path)
            if options.group is not None and format_name not in ("hdf5", "zarr"):
                raise InputError(
                    f"group={options.group!r}, but the file is {FORMAT_DESCRIPTIONS[format_name]}, "
                    "which has no groups"
                )
            hdf5_steps, files = (
                _find_hdf5_steps(path, options) if format_name == "hdf5" else (None, [])
            )
            if options.particle_type is not None and not files:
                raise InputError(
                    f"particle_type={options.particle_type!r} requires a Gadget snapshot"
                )
            visited_parts |= set(files) if len(files) > 1 else set()
            file_steps = (
                _find_file_steps(path, format_name, options, len(paths) == 1)
                if hdf5_steps is None
                else hdf5_steps
            )
            if not file_steps:
                raise InputError("there are no particles: the file has no steps")
            steps += file_steps
    return _join_processor_files(steps)


def _find_hdf5_steps(path: str, options: ReaderOptions) -> tuple[list[Step] | None, list[str]]:
    """Return the steps if the layout is that of a known code, and all files of a Gadget step."""
    from lvdask.io.arrays.hdf5 import open_hdf5_file
    from lvdask.io.particles import gadget, openpmd, phantom

    group, positions = (options.group or "").strip("/"), options.positions
    particle_type = options.particle_type
    if particle_type is None and (match := re.fullmatch("PartType([0-9]+)", group)):
        # Read as a plain group, it would lack the box, the masses and the other files.
        group, particle_type = "", int(match[1])
    files: list[str] = []
    reads: list[Callable[[], list[xr.Dataset]]]
    with open_hdf5_file(path) as file:
        if "openPMD" in file.attrs:
            selection = openpmd.get_species_selection(options.group, positions)
            groups = openpmd.find_species(file, selection)
            reads = [functools.partial(openpmd.open_species, path, *g) for g in groups]
            positions = None if _is_path_to("position", positions) else positions
        elif phantom.is_phantom_dump(file) and group in ("", "particles"):
            if not _is_path_to("particles", positions) and positions != get_leaf_names(positions):
                return None, []
            reads, positions = (
                [functools.partial(phantom.open_phantom, path)],
                get_leaf_names(positions),
            )
        elif "Header" in file and "Ngroups_ThisFile" in file["Header"].attrs:
            if group not in ("", "Group", "Subhalo") or positions:
                return None, []
            files = gadget.list_snapshot_files(path, file)
            reads = [functools.partial(gadget.open_group_catalog, files, group or "Group")]
        elif not group and (files := gadget.list_snapshot_files(path, file)):
            reads = [functools.partial(gadget.open_gadget, files, particle_type)]
        else:
            return None, []
    token = tokenize([compute_fingerprint(name) for name in files or [path]], repr(options))
    return [Step(path, read, f"{token}-{k}", positions) for k, read in enumerate(reads)], files


def _is_path_to(group: str, positions: list[str] | None) -> bool:
    return any(posixpath.basename(posixpath.dirname(name)) == group for name in positions or ())


def _join_processor_files(steps: list[Step]) -> list[Step]:
    frames = [step.frame for step in steps if step.frame]
    if len(frames) < len(steps) or len({step.path for step in steps}) == 1:
        return steps
    joined = []
    for indices in group_frames(frames):
        read = functools.partial(_read_frames, *(frames[index].read for index in indices))
        token = tokenize([steps[index].token for index in indices])
        joined.append(dataclasses.replace(steps[indices[0]], read=read, token=token))
    return joined


def _find_file_steps(
    path: str, format_name: str, options: ReaderOptions, is_only_file: bool
) -> list[Step]:
    if format_name not in PARTICLE_FORMATS:
        hint = (
            ""
            if format_name == "unknown"
            else ", which lv.open_volume opens, and holds no particles"
        )
        raise InputError(f"{path} is {FORMAT_DESCRIPTIONS[format_name]}{hint}")
    token, positions = tokenize(compute_fingerprint(path), repr(options)), options.positions
    if format_name in ("text", "parquet", "directory"):
        from lvdask.io.particles.table_steps import read_single_step, split_table_steps
        from lvdask.io.particles.tables import find_rockstar_part, open_particle_table

        read = functools.partial(open_particle_table, path, positions, options.decimal)
        if is_only_file:
            reads = split_table_steps(read(), token)
            return [Step(path, read, f"{token}-{k}", positions) for k, read in enumerate(reads)]
        # Counting the steps of many tables would read them all on opening.
        read = functools.partial(read_single_step, read, token)
        part = find_rockstar_part(path, read) if format_name == "text" else None
        return [Step(path, read, token, positions, part)]
    if format_name == "lammps":
        from lvdask.io.particles.lammps import list_lammps_frames

        return [
            Step(
                path, functools.partial(_read_frames, frame.read), f"{token}-{k}", positions, frame
            )
            for k, frame in enumerate(list_lammps_frames(path))
        ]
    if format_name in containers.CONTAINER_FORMATS:
        opened = containers.open_arrays(path, format_name, options.group)
        if isinstance(opened, containers.UnlabelledArrays):
            groups, positions = label_particle_arrays(opened, positions), get_leaf_names(positions)
        else:
            groups = [opened]
        frames = [
            f
            for k, ds in enumerate(groups)
            for f in split_dataset_steps(ds, positions, f"{token}-{k}")
        ]
    else:
        frames = _list_frames(path, format_name)
    return [
        Step(path, functools.partial(_read_frames, frame), f"{token}-{k}", positions)
        for k, frame in enumerate(frames)
    ]


def _list_frames(path: str, format_name: str) -> list[Callable[[], xr.Dataset]]:
    if format_name == "gsd":
        from lvdask.io.particles.gsd import list_gsd_frames

        return list_gsd_frames(path)
    if format_name == "vtk_points":
        from lvdask.io.vtk import open_vtk_points

        return [functools.partial(open_vtk_points, path)]
    from lvdask.io.particles.xyz import list_xyz_frames

    return list_xyz_frames(path)


def _read_frames(*reads: Callable[[], xr.Dataset]) -> list[xr.Dataset]:
    return [read() for read in reads]
