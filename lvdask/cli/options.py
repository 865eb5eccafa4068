"""Options that several commands share, and the functions that interpret them."""

import argparse
from typing import Any

import xarray as xr

import lvdask as lv
from lvdask.core.errors import InputError

type OptionGroup = argparse._ActionsContainer
"""A parser, or one of its argument groups."""


def add_files_argument(parser: OptionGroup, help: str) -> None:
    """Add the positional input files."""
    parser.add_argument("files", nargs="+", metavar="FILE", help=help)


def add_output_option(
    parser: OptionGroup,
    help: str = "the result, a Zarr directory",
    *,
    default: str | None = None,
    required: bool = False,
) -> None:
    """Add ``--output``."""
    help += "; default: %(default)s" * (default is not None)
    parser.add_argument("-o", "--output", default=default, required=required, help=help)


def add_no_picture_option(parser: OptionGroup) -> None:
    """Add ``--no-picture``."""
    parser.add_argument("--no-picture", action="store_true", help="do not write a PNG image")


def add_seed_option(group: OptionGroup) -> None:
    """Add ``--seed``."""
    group.add_argument("--seed", type=int, default=0, help="random seed; default: 0")


def add_group_option(group: OptionGroup) -> None:
    """Add ``--group``."""
    group.add_argument("--group", help="group in netCDF, HDF5 or Zarr, or openPMD species")


def add_table_options(group: OptionGroup) -> None:
    """Add ``--group`` and ``--decimal``."""
    add_group_option(group)
    group.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="decimal separator of a text table"
    )


def add_particle_format_options(group: OptionGroup) -> None:
    """Add the options of `get_particle_format_options`."""
    group.add_argument(
        "--positions", nargs="+", metavar="NAME", help="position variables; default: detected"
    )
    group.add_argument("--periodic", metavar="AXES", help="periodic axes, such as xyz, xy or none")
    group.add_argument(
        "--particle-type", nargs="+", type=int, metavar="N", help="Gadget types; default: 1"
    )
    add_table_options(group)


def get_particle_format_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments that tell the particle readers how to interpret a file."""
    names = ("positions", "particle_type", "group", "decimal")
    periodic = False if args.periodic == "none" else args.periodic
    return {"periodic": periodic} | {name: getattr(args, name) for name in names}


def add_particle_options(parser: argparse.ArgumentParser) -> None:
    """Add the input files and the options of `open_series`."""
    add_files_argument(parser, "one snapshot, or several time steps")
    group = parser.add_argument_group("input")
    add_particle_format_options(group)
    group.add_argument(
        "--box", nargs="+", type=float, metavar="X", help="lower corner, then upper corner"
    )
    group.add_argument("--chunks", type=int, metavar="N", help="particles per chunk")


def get_particle_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `lvdask.open_particle_series`."""
    box = args.box
    if box is not None:
        if len(box) not in (2, 4, 6):
            raise InputError(
                f"--box takes 2, 4 or 6 numbers (lower corner, then upper corner), got {len(box)}"
            )
        box = box[: len(box) // 2], box[len(box) // 2 :]
    return {"chunks": args.chunks, "box": box} | get_particle_format_options(args)


def open_series(args: argparse.Namespace) -> Any:
    """Open the input files as a particle series."""
    return lv.open_particle_series(args.files, **get_particle_options(args), device=args.device)


def get_step_index(args: argparse.Namespace, step_count: int) -> int:
    """Return ``--step`` as a non-negative index; the default is the last step."""
    step = -1 if args.step is None else args.step
    if not -step_count <= step < step_count:
        raise InputError(f"--step must be from 0 to {step_count - 1}, not {step}")
    return step % step_count


def add_layout_options(group: OptionGroup) -> None:
    """Add the options for the grid metadata that a file lacks."""
    group.add_argument("--spatial-dims", nargs="+", metavar="DIM", help="default: detected by name")
    group.add_argument("--shape", nargs="+", type=int, metavar="N", help="of a raw file: NZ NY NX")
    group.add_argument("--dtype", help="of a raw file, such as uint8 or '>f4'")
    group.add_argument("--offset", type=int, default=0, help="header size of a raw file, in bytes")
    group.add_argument(
        "--spacing", nargs="+", type=float, metavar="D", help="of an array without coordinates"
    )


def get_layout_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the layout options and ``--group`` as keyword arguments of `lvdask.open_volume`."""
    names = ("group", "spatial_dims", "shape", "dtype", "offset")
    is_isotropic = args.spacing is not None and len(args.spacing) == 1
    spacing = args.spacing[0] if is_isotropic else args.spacing
    return {name: getattr(args, name) for name in names} | {"spacing": spacing}


def add_volume_options(group: OptionGroup) -> None:
    """Add the options of `open_volume`."""
    add_group_option(group)
    group.add_argument(
        "--periodic", nargs="*", metavar="DIM", help="periodic dimensions; all if none is named"
    )
    add_layout_options(group)


def get_volume_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `lvdask.open_volume`."""
    return get_layout_options(args) | {"periodic": True if args.periodic == [] else args.periodic}


def open_volume(args: argparse.Namespace, files: str | list[str]) -> xr.Dataset:
    """Open `files` as one volume."""
    return lv.open_volume(files, device=args.device, **get_volume_options(args))


def add_scale_option(group: OptionGroup, nargs: int | str) -> None:
    """Add ``--scale``, which can be repeated and takes `nargs` values each time."""
    group.add_argument(
        "--scale",
        action="extend",
        nargs=nargs,
        default=[],
        metavar="DIM=LENGTH",
        help="length per unit of an axis, in metres or the unit of the other axes, as in level=8",
    )


def parse_scale(args: argparse.Namespace) -> dict[str, float]:
    """Return ``--scale`` as ``{dimension: length}``."""
    try:
        return {dim: float(length) for dim, length in (text.rsplit("=", 1) for text in args.scale)}
    except ValueError as error:
        raise InputError(f"--scale takes DIM=LENGTH, as in level=8, not {args.scale}") from error


def add_selection_options(group: OptionGroup) -> None:
    """Add the options of `apply_selection`."""
    for option, kind, example in (("--sel", "value", "2016-02-01"), ("--isel", "index", "0")):
        group.add_argument(
            option,
            action="append",
            default=[],
            metavar=f"DIM={kind.upper()}",
            help=f"select by {kind}, such as time={example}",
        )


def apply_selection(volume: xr.Dataset, args: argparse.Namespace) -> xr.Dataset:
    """Apply ``--sel`` and ``--isel``."""
    for option, selections in (("--sel", args.sel), ("--isel", args.isel)):
        for selection in selections:
            dim, _, text = selection.partition("=")
            if dim not in volume.dims or not text:
                raise InputError(
                    f"{option} takes DIM=VALUE, not {selection!r}; the dimensions are "
                    f"{', '.join(map(str, volume.dims))}"
                )
            values = volume[dim].to_numpy()
            try:
                if option == "--isel":
                    volume = volume.isel({dim: int(text)})
                else:
                    volume = volume.sel({dim: float(text) if values.dtype.kind in "iuf" else text})
            except (KeyError, IndexError, ValueError, TypeError) as error:
                raise InputError(
                    f"{option} {selection} matches nothing: {dim} has {len(values)} values, from "
                    f"{values[0]} to {values[-1]}"
                ) from error
    return volume


def add_field_options(group: OptionGroup) -> None:
    """Add the options that open a volume and select one 3-D field of it."""
    group.add_argument("-v", "--variable", metavar="NAME", help="required if a file has several")
    add_selection_options(group)
    add_volume_options(group)


def get_variable_name(volume: xr.Dataset, args: argparse.Namespace) -> str:
    """Return ``--variable``, or the name of the only variable with three or more dimensions."""
    field_names = [str(name) for name, array in volume.items() if array.ndim >= 3]
    if not field_names:
        raise InputError(f"no variable has three dimensions; the data has {dict(volume.sizes)}")
    if args.variable is None and len(field_names) > 1:
        raise InputError(f"choose with --variable among: {', '.join(field_names)}")
    variable_name = args.variable or field_names[0]
    for name in [variable_name, *getattr(args, "sample", ())]:
        if name not in volume.data_vars:
            available = ", ".join(str(name) for name, array in volume.items() if array.ndim >= 2)
            raise InputError(f"there is no variable {name!r}; choose among: {available}")
    return variable_name
