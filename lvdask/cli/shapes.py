"""``lvdask shapes build`` and ``lvdask shapes query``."""

import argparse
import itertools
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import (
    add_command,
    check_output_paths,
    escape_control_characters,
    get_file_stem,
    print_field,
    save_image,
)
from lvdask.cli.resuming import open_resumable_job
from lvdask.core.errors import InputError, check_count, import_extra
from lvdask.io.paths import find_files
from lvdask.storage.atomic import check_file_replaceable, find_latest_complete, resolve_local_path
from lvdask.storage.format import read_header
from lvdask.storage.scratch import create_step_directory

_MESH_SUFFIXES = (".obj", ".ply", ".stl", ".vtp")
_MAX_PRINTED_SOURCE_COUNT = 8


def add_commands(commands: Any) -> None:
    """Add the command, and its two actions, to the parser."""
    summary = "collect the shapes in volumes, and search them"
    shapes = commands.add_parser("shapes", help=summary, description=summary)
    actions = shapes.add_subparsers(title="actions", metavar="ACTION", required=True)

    parser = add_command(actions, "build", _run_build, "extract, encode and index shapes")
    options.add_files_argument(parser, "volumes, meshes or saved Shapes")
    options.add_output_option(parser, "default: NAME_shapes.zarr")
    parser.add_argument("--add", action="store_true", help="extend the output, with its own model")
    parser.add_argument("--model", metavar="PATH", help="a saved model or index; skips training")
    parser.add_argument("--max-steps", type=int, metavar="N", help="of training; 0 skips it")
    options.add_seed_option(parser)
    options.add_no_picture_option(parser)
    group = _add_volume_group(parser)
    group.add_argument("--n-levels", type=int, default=255, metavar="N", help="default: 255")
    group.add_argument("--levels", type=float, nargs="+", metavar="LEVEL", help="explicit levels")
    group.add_argument("--min-points", type=int, default=1500, metavar="N", help="default: 1500")

    parser = add_command(
        actions, "query", _run_query, "find the shapes that are most similar to a query"
    )
    parser.add_argument("index", metavar="INDEX", help="the output of build")
    parser.add_argument("query", metavar="QUERY", help="a shape ID, a mesh file or a volume")
    parser.add_argument("-k", type=int, default=5, help="number of matches; default: 5")
    parser.add_argument("--source", nargs="+", metavar="NAME", help="search only these volumes")
    parser.add_argument("--all-levels", action="store_true", help="list an object more than once")
    options.add_output_option(parser, "the PNG image; default: INDEX_QUERY.png")
    options.add_no_picture_option(parser)
    _add_volume_group(parser).add_argument(
        "--level", type=float, help="query with its largest component"
    )


def _add_volume_group(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("volumes")
    options.add_field_options(group)
    group.add_argument("--smooth", type=float, default=0, metavar="VOXELS", help="Gaussian sigma")
    options.add_scale_option(group, nargs=1)
    return group


def _run_build(args: argparse.Namespace) -> None:
    start_time, files = time.perf_counter(), find_files(args.files)
    if args.add and (args.model or not args.output):
        raise InputError("--add needs -o with the index to extend, and takes no --model")
    check_count("--max-steps", args.max_steps or 0, 0)
    check_count("--seed", args.seed, 0)
    output, image_path = check_output_paths(
        args.output or f"{get_file_stem(files[0])}_shapes.zarr", files
    )
    index = _load_index(str(output)) if args.add else None
    model = (
        _get_model(index) if args.add else _get_model(lv.load(args.model)) if args.model else None
    )
    with open_resumable_job(args, output) as job:
        # The first call saves the shapes and the second loads them, which avoids recontouring.
        for _ in range(2):
            shapes = job.load_or_compute("shapes", lambda: _collect_shapes(files, args, index))
        if model is None:
            untrained = lv.ShapeAutoencoder(max_steps=args.max_steps, seed=args.seed)
            with job.checkpoint_stage("training"):
                checkpoint_directory = create_step_directory()
            model = job.load_or_compute(
                "model",
                lambda: untrained.fit(shapes, checkpoint=checkpoint_directory, device=args.device),
            )
        codes = job.load_or_compute("codes", lambda: model.transform(shapes, device=args.device))
        if index is None:
            index = lv.ShapeIndex(codes, shapes, model, seed=args.seed)
        else:
            index.add(codes, shapes)
        index.save(output)
    _print_summary(
        index := lv.load(output), len(shapes), output, None if args.no_picture else image_path
    )
    print_field("time", f"{time.perf_counter() - start_time:.1f} s")


def _collect_shapes(files: list[str], args: argparse.Namespace, index: Any) -> Any:
    extract_options = {name: getattr(args, name) for name in ("n_levels", "levels", "min_points")}
    # Sources are named by relative path, which distinguishes files with the same name.
    root = os.path.commonpath([Path(file).parent for file in files])
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.filterwarnings("always", "no shapes were found")
        collections = [
            shapes
            for file in dict.fromkeys(files)
            for shapes in _read_shapes(
                file, Path(file).relative_to(root).as_posix(), args, extract_options
            )
        ]
    reasons = list(
        dict.fromkeys(_replace_parameter_names(str(warning.message)) for warning in caught_warnings)
    )
    if not len(shapes := lv.Shapes.concat(collections)):
        raise InputError(reasons[0] if reasons else "the files hold no shapes")
    for reason in reasons[:_MAX_PRINTED_SOURCE_COUNT]:
        print_field("note", f"in one volume, {reason}")
    if index is not None:
        _check_sources_are_new(shapes, index)
    return shapes


def _check_sources_are_new(shapes: Any, index: Any) -> None:
    """Raise if `index` has a source of `shapes`; a different volume with the same name is valid."""
    import pandas as pd

    from lvdask.shapes.codes import disambiguate_sources, read_codes

    names = disambiguate_sources(
        pd.concat([read_codes(index.codes).table, shapes._get_code_columns()])
    )["source"]
    if duplicates := set(names.iloc[: len(index)]) & set(names.iloc[len(index) :]):
        raise InputError(
            f"the index already has shapes from {min(duplicates)!r}: omit or rename it"
        )


def _replace_parameter_names(message: str) -> str:
    return message.replace("min_points=", "--min-points ")


def _read_shapes(
    file: str, name: str, args: argparse.Namespace, extract_options: Any
) -> Iterator[Any]:
    """Yield the shapes of a mesh file, of a saved collection, or of each step of a volume."""
    from lvdask.datamodel.grid import find_grid

    if Path(file).suffix.lower() in _MESH_SUFFIXES:
        yield lv.Shapes.from_meshes([_read_mesh(file)], name)
        return
    if (read_header(Path(file)) or {}).get("kind") in ("Shapes", "ShapeIndex"):
        saved = lv.load(file)
        if (shapes := getattr(saved, "shapes", saved)) is None:
            raise InputError(f"{name} holds codes and no shapes")
        yield shapes
        return
    volume = options.apply_selection(options.open_volume(args, file), args)
    field = volume[options.get_variable_name(volume, args)]
    dims = find_grid(field).pooled
    selections = [str(field.name)] * (args.variable is not None) + args.sel + args.isel
    for step in itertools.product(*(range(field.sizes[dim]) for dim in dims)):
        indexers = dict(zip(dims, step, strict=True))
        qualifiers = selections + [
            f"{dim}={position}" for dim, position in indexers.items() if field.sizes[dim] > 1
        ]
        source = f"{name} ({', '.join(qualifiers)})" if qualifiers else name
        scale = options.parse_scale(args) or None
        yield lv.extract_shapes(
            field.isel(indexers), smooth=args.smooth, source=source, scale=scale, **extract_options
        )


def _read_mesh(file: str) -> tuple[Any, Any]:
    pyvista = import_extra("pyvista", "formats")
    # VTK only logs its errors, and returns what it has read so far.
    with warnings.catch_warnings(action="ignore"), pyvista.VtkErrorCatcher(False, False) as log:
        mesh = pyvista.read(file).triangulate()
    if log.error_events or not len(mesh.faces):
        raise InputError(f"{file} is damaged, or holds no faces")
    return mesh.points, mesh.regular_faces


def _print_summary(index: Any, new_count: int, output: Path, image_path: Path | None) -> None:
    from lvdask.shapes.similarity import MAX_SIMILARITY_LEVELS

    table, codes = index.table, index.codes
    added = f", {new_count:,} of them new" * (new_count < len(table))
    counts = f"objects: {table['object'].nunique():,}, sources: {table['source'].nunique():,}"
    print_field("shapes", f"{len(table):,}{added}; {counts}")
    if len(index.model.loss_) and len(index.model.held_out_):
        accuracy, baseline, _ = index.model.accuracy_.mean()
        print_field(
            "accuracy", f"{accuracy:.3f} on held-out shapes; all-occupied baseline {baseline:.3f}"
        )
    level_counts = table[table["level"].notna()].groupby("source", sort=False)["level"].nunique()
    sources = level_counts.index[level_counts.between(2, MAX_SIMILARITY_LEVELS)][
        :_MAX_PRINTED_SOURCE_COUNT
    ]
    matrices = [lv.isosurface_similarity(codes, source=source) for source in sources]
    for matrix in matrices:
        source_rows = table[table["source"] == matrix.attrs["source"]]
        largest = source_rows.groupby("level")["points"].idxmax()
        levels = matrix["level"].values[matrix["representative"].values]
        listing = ", ".join(f"{level:.4g} (shape {largest[level]})" for level in levels)
        print_field("levels", f"{matrix.attrs['source']}: {listing}")
    if image_path is not None:
        figure = lv.plot.level_similarity(*matrices[:1]) if matrices else None
        save_image(lv.plot.gallery(index.shapes) if figure is None else figure, image_path, output)
    print_field("saved", f"{output}{'' if image_path is None else f' and {image_path}'}")


def _run_query(args: argparse.Namespace) -> None:
    index = _load_index(args.index)
    default_name = f"{get_file_stem(args.index)}_{get_file_stem(args.query)}.png"
    image_path = Path(args.output or default_name).expanduser()
    if not args.no_picture and check_file_replaceable(image_path).suffix.lower() != ".png":
        raise InputError(f"{image_path}: the image path must end in .png")
    if args.query.isdecimal():
        query = query_code = int(args.query)
    else:
        query = _extract_query_shape(args)
        query_code = _get_model(index).transform(query, device=args.device)
    matches = index.query(query_code, args.k, source=args.source, distinct=not args.all_levels)
    columns = [c for c in ("similarity", "source", "level", "points", *"xyz") if c in matches]
    text = matches[columns].reset_index().to_string(index=False, float_format="{:.4g}".format)
    hint = "" if args.all_levels else "; --all-levels lists the query's own too"
    for line in text.split("\n") if len(matches) else [f"there is no other object{hint}"]:
        print(escape_control_characters(line))
    if not args.no_picture and index.shapes is not None:
        index_path = find_latest_complete(resolve_local_path(args.index))
        save_image(lv.plot.matches(index, matches, query), image_path, index_path)
        print_field("saved", str(image_path))


def _extract_query_shape(args: argparse.Namespace) -> Any:
    file, *other_files = find_files(args.query)
    is_mesh = Path(file).suffix.lower() in _MESH_SUFFIXES
    if args.level is None and not is_mesh and read_header(Path(file)) is None:
        raise InputError(f"give --level, or a mesh file ({', '.join(_MESH_SUFFIXES)})")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no shapes were found")
        extract_options = {"levels": [args.level], "min_points": 1}
        collections = list(
            itertools.islice(_read_shapes(file, Path(file).name, args, extract_options), 2)
        )
    if other_files or len(collections) > 1:
        raise InputError("a query is one file and one step: choose it with --isel or --sel")
    if not len(collections[0]):
        raise InputError(f"{args.query} has no surface at level {args.level}")
    return collections[0][[collections[0].table["points"].argmax()]]


def _load_index(path: str) -> Any:
    if not isinstance(index := lv.load(path), lv.ShapeIndex):
        raise InputError(f"{path} holds a {type(index).__name__}: run lvdask shapes build first")
    return index


def _get_model(saved: Any) -> Any:
    if not isinstance(model := getattr(saved, "model", saved), lv.ShapeAutoencoder):
        raise InputError(f"this {type(saved).__name__} holds no ShapeAutoencoder to encode with")
    return model
