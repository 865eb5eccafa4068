"""``lvdask isosurface``."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import xarray as xr

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import (
    add_command,
    check_output_paths,
    get_file_stem,
    print_field,
    save_image,
)
from lvdask.cli.resuming import open_resumable_job
from lvdask.core.errors import InputError
from lvdask.storage.atomic import check_file_replaceable


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    parser = add_command(
        commands, "isosurface", _run_isosurface, "extract one isosurface of a volume"
    )
    options.add_files_argument(parser, "one volume, or a series")
    surface_options = parser.add_mutually_exclusive_group(required=True)
    surface_options.add_argument("--level", type=float, help="the value on the surface")
    surface_options.add_argument(
        "--feature", type=int, metavar="K", help="enclose one label of a result of 'lvdask volume'"
    )
    options.add_output_option(
        parser,
        "a .ply, .stl, .obj or .vtp file, or a .zarr directory, which may exceed memory; "
        "default: NAME_VARIABLE_LEVEL.zarr, with any selection before the level",
    )
    options.add_no_picture_option(parser)
    group = parser.add_argument_group("input")
    options.add_field_options(group)
    group.add_argument(
        "--sample",
        nargs="+",
        default=[],
        metavar="NAME",
        help="variables to sample at the vertices",
    )


def _run_isosurface(args: argparse.Namespace) -> None:
    from lvdask.datamodel.grid import find_grid

    start_time = time.perf_counter()
    volume = options.apply_selection(options.open_volume(args, args.files), args)
    name = options.get_variable_name(volume, args)
    for dim in find_grid(volume[name]).pooled:
        if volume.sizes[dim] > 1:
            raise InputError(
                f"{name} has {volume.sizes[dim]} steps along {dim!r}: choose one with "
                f"--isel {dim}=0 or --sel {dim}=VALUE"
            )
    field, level, value = volume[name], args.level, f"{args.level or 0:.15g}"
    if args.feature is not None:
        _check_feature(volume, name, args.feature)
        field = field.copy(data=field.data == args.feature).rename(f"in feature {args.feature}")
        level, value = 0.5, f"feature {args.feature}"
    surface = lv.isosurface(field, level, sample=volume[args.sample])
    stem = get_file_stem(args.files[0])
    # Another step or level must not replace this result.
    selections = [*args.sel, *(selection.replace("=", "_index_") for selection in args.isel)]
    description = "_".join([stem, name, *selections, value])
    default_name = "".join(c if c.isalnum() or c in ".-" else "_" for c in description)
    output, image_path = _check_mesh_paths(args.output or f"{default_name}.zarr", args.files)
    if output.suffix == ".zarr":
        with open_resumable_job(args, output) as job, job.checkpoint_stage("contouring"):
            surface.to_zarr(output)
        mesh = lv.load(output)
    else:
        lv.export(mesh := surface.compute(), output)
    saved = str(output)
    if mesh.sizes["face"] and not args.no_picture:
        if args.feature is not None:  # The level 0.5 of the mask is an internal value.
            mesh = mesh.assign_attrs(variable=value, level=math.nan)
        save_image(lv.plot.surface(mesh, next(iter(args.sample), None)), image_path, output)
        saved += f" and {image_path}"
    sizes = f"{mesh.sizes['vertex']:,} vertices, {mesh.sizes['face']:,} triangles"
    print_field("surface", f"{name} = {value}: {sizes}")
    if not mesh.sizes["face"]:
        print_field("note", f"{_explain_empty_mesh(field, args.feature)}, so the mesh is empty")
    print_field("saved", f"{saved}, in {time.perf_counter() - start_time:.1f} s")


def _check_feature(volume: xr.Dataset, name: str, feature: int) -> None:
    """Raise if `feature` is not in the feature table of a result of 'lvdask volume'."""
    features = volume.indexes.get("feature") if name == "label" else None
    if features is not None and feature not in (-1, *features):
        raise InputError(f"there is no feature {feature}; they go from 0 to {features.max()}")


def _explain_empty_mesh(field: xr.DataArray, feature: int | None) -> str:
    from lvdask.datamodel.grid import decode_values
    from lvdask.parallel.scheduling import compute_with_progress

    values = decode_values(field)
    low, high = map(float, compute_with_progress("finding the range", values.min(), values.max()))
    if feature is not None:
        return "it has no boundary" if high else "no voxel has this label (for values, use --level)"
    if math.isnan(low):
        return "all values are missing"
    extent = f"{low:.6g} to {high:.6g} {field.attrs.get('units', '')}".strip()
    return f"the values never cross this level (they run from {extent})"


def _check_mesh_paths(output: str, inputs: list[str]) -> tuple[Path, Path]:
    """Return the paths of the mesh and of its PNG image; raise if either cannot be written."""
    from lvdask.io.export.meshes import get_mesh_writer

    path = Path(output).expanduser()
    if path.suffix == ".zarr":
        return check_output_paths(output, inputs)
    get_mesh_writer(path)
    image_path = path.with_name(f"{path.name}.png")
    for target in (output, image_path):
        check_file_replaceable(target)
    return path, image_path
