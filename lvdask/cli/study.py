"""``lvdask study``."""

import argparse
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import add_command, check_output_paths, print_field, save_image
from lvdask.core.devices import to_device
from lvdask.core.errors import InputError
from lvdask.storage.atomic import resolve_local_path
from lvdask.storage.format import read_header

_IDENTIFIER_COLUMN = re.compile(r"(?i)(\w+[_ ])?(id|index|label|class|cluster|target)|row")
_MAX_PRINTED_NAME_COUNT = 8


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    summary = "find the number of clusters and the parameters on which five methods agree"
    parser = add_command(commands, "study", _run_study, summary)
    parser.add_argument(
        "file", metavar="FILE", help="a saved result or study, or a table or array of vectors"
    )
    options.add_output_option(parser, default="study.zarr")
    parser.add_argument(
        "--labels", action="store_true", help="also label every row, as the part 'labels'"
    )
    group = parser.add_argument_group("input")
    group.add_argument(
        "--variables", nargs="+", metavar="NAME", help="one array, or columns; default: all"
    )
    group.add_argument("--drop", nargs="+", default=[], metavar="NAME", help="columns to exclude")
    options.add_table_options(group)
    group = parser.add_argument_group("study")
    group.add_argument("--sample", type=int, default=5000, metavar="N", help="default: 5000")
    group.add_argument(
        "--min-size", type=int, metavar="N", help="minimum cluster size in the sample"
    )
    group.add_argument(
        "--embeddings", nargs="*", choices=["tsne", "umap"], help="disabled if none is named"
    )
    group.add_argument(
        "--metric", choices=["euclidean", "cosine"], help="default: cosine for symbols and shapes"
    )
    options.add_seed_option(group)
    group = parser.add_argument_group("limits, each one value or a low and a high one")
    group.add_argument("-k", "--clusters", nargs="+", type=int, metavar="K")
    group.add_argument("--eps", nargs="+", type=float, metavar="X")
    group.add_argument("--min-samples", nargs="+", type=int, metavar="N")
    group = parser.add_argument_group("autoencoder, applied to the input first")
    group.add_argument("--latent-dim", type=int, metavar="N")
    group.add_argument("--hidden", nargs="+", type=int, metavar="N", help="default: 400")
    group.add_argument("--window", type=int, metavar="N", help="steps, if the rows are a series")


def _run_study(args: argparse.Namespace) -> None:
    from lvdask.latent.study.consensus import parse_limits

    start_time, (output, image_path) = (
        time.perf_counter(),
        check_output_paths(args.output, [args.file]),
    )
    limit_options = {"n_clusters": args.clusters, "eps": args.eps, "min_samples": args.min_samples}
    limits = parse_limits(
        {name: x[0] if len(x) == 1 else x for name, x in limit_options.items() if x}
    )
    if args.latent_dim is None and (args.hidden or args.window):
        raise InputError("--hidden and --window are for the autoencoder: give --latent-dim too")
    lines: dict[str, str] = {}
    parts: dict[str, Any] = {}
    study, metric = _open_input(args, lines)
    if isinstance(study, lv.ParameterStudy):
        if args.labels or args.latent_dim:
            raise InputError("a saved study can only be narrowed: it holds only its sample")
    else:
        vectors = to_device(study, args.device)
        if args.latent_dim is not None:
            model = lv.Autoencoder(
                args.hidden or [400], args.latent_dim, window=args.window, seed=args.seed
            )
            vectors, metric, parts["model"] = model.fit_transform(vectors), "euclidean", model
            lines["encoded"] = f"with a held-out error of {model.loss_:.3g}"
        study = lv.study_parameters(
            vectors,
            sample=args.sample,
            min_size=args.min_size,
            embeddings=args.embeddings,
            metric=args.metric or metric,
            seed=args.seed,
        )
    study = study.narrow(**limits)
    if args.labels and study.recommended:
        parts["labels"] = study.predict(vectors)
    elif args.labels:
        lines["labels"] = "none, since nothing is recommended; -k forces a cluster count"
    lv.save(study, output, parts)
    save_image(lv.plot.study(study), image_path, output)
    for name, text in lines.items():
        print_field(name, text)
    print(study)
    print_field("saved", f"{output} and {image_path}, in {time.perf_counter() - start_time:.0f} s")


def _open_input(args: argparse.Namespace, lines: dict[str, str]) -> tuple[Any, str]:
    """Return the vectors or the saved study in the input file, and the default metric."""
    from lvdask.io.paths import find_files

    if len(paths := find_files(args.file)) != 1:
        raise InputError(f"{args.file} names {len(paths)} files: choose one")
    if "://" in paths[0] or not read_header(directory := resolve_local_path(paths[0])):
        return _select_vectors(_open_data_file(paths[0], args), args, lines), "euclidean"
    loaded = _load_vectors(directory, args)
    if isinstance(loaded, lv.ParameterStudy):
        return loaded, ""
    loaded = _select_vectors(loaded, args, lines) if isinstance(loaded, xr.Dataset) else loaded
    return loaded, "cosine" if {"shape", "symbol"} & set(loaded.dims) else "euclidean"


def _load_vectors(directory: Path, args: argparse.Namespace) -> Any:
    saved = lv.load(directory)
    kind = type(saved).__name__
    if kind in ("Voxel2Vec", "ShapeIndex"):
        return saved.vectors_ if kind == "Voxel2Vec" else saved.codes
    if kind in ("ParameterStudy", "DataArray"):
        return saved
    if kind == "DataFrame":
        return saved.reset_index(drop=True).rename(columns=str).to_xarray().drop_vars("index")
    job = saved.attrs.get("lvdask_job") if kind == "Dataset" else None
    if kind == "Dataset" and (job != "volume" or args.variables):
        return saved
    for part in ["model"] if job else ["codes", "index"]:
        if read_header(directory / part):
            return _load_vectors(directory / part, args)
    raise InputError(
        f"{directory} holds a {kind}, and no latent vectors: transform your data with it"
    )


def _open_data_file(path: str, args: argparse.Namespace) -> xr.Dataset:
    from lvdask.io import formats
    from lvdask.io.arrays import containers
    from lvdask.io.tables import reader

    with formats.wrap_read_errors(path):
        kind = formats.detect_format(path)
        if kind in reader.TABLE_FORMATS:
            required = reader.require_columns([*(args.variables or ()), *args.drop])
            return reader.open_table(path, args.decimal, required)
        if kind not in containers.CONTAINER_FORMATS:
            raise InputError(
                f"it is {formats.FORMAT_DESCRIPTIONS[kind]}, which holds no table or latent vectors"
            )
        opened = containers.open_arrays(path, kind, args.group)
        if isinstance(opened, xr.Dataset):
            return opened
        variables = {
            name: array.to_variable([f"axis{k}_{size}" for k, size in enumerate(array.shape)])
            for name, array in opened.arrays.items()
        }
        return containers.decode_cf_values(xr.Dataset(variables))


def _select_vectors(
    ds: xr.Dataset, args: argparse.Namespace, lines: dict[str, str]
) -> xr.DataArray:
    """Return the only array of vectors in a Dataset, or else its stacked columns."""
    for name in (*(args.variables or ()), *args.drop):
        if name not in ds.variables:
            raise InputError(
                f"there is no {name!r} in {args.file}, only {_format_names(ds.variables)}"
            )
    names = [name for name in args.variables or ds if name not in args.drop]
    if not args.variables and "latent" in ds.variables and ds["latent"].ndim > 1:
        names = ["latent"]
    unusable = [name for name in names if ds[name].dtype.kind not in "biuf" or not ds[name].ndim]
    if args.variables and unusable:
        raise InputError(f"{unusable[0]!r} does not hold numbers, one for each row")
    names = [name for name in names if name not in unusable]
    arrays = [name for name in names if ds[name].ndim > 1]
    if len(arrays) == 1 and (len(names) == 1 or not args.variables):
        lines["vectors"] = f"{arrays[0]}, shaped {ds[arrays[0]].shape}"
        array = ds.variables[arrays[0]]
        coords = {
            n: c for n, c in ds.coords.items() if n != arrays[0] and {*c.dims} < {*array.dims}
        }
        vectors = xr.DataArray(array, coords)
        return (
            vectors
            if "latent" in vectors.dims
            else vectors.drop_vars([vectors.dims[-1]], errors="ignore").rename(
                {vectors.dims[-1]: "latent"}
            )
        )
    if len({ds[name].dims for name in names}) > 1 or (arrays and not args.variables):
        raise InputError(f"choose with --variables among {_format_names(names)}")
    if not args.variables:
        head = ds[names].head(100).compute() if names else ds
        unusable += [name for name in names if _is_identifier_column(head[name])]
        names = [name for name in names if name not in unusable]
    if not names:
        raise InputError(f"{args.file} has no columns of measurements: name some with --variables")
    lines["columns"] = _format_names(names)
    if unusable:
        lines["excluded"] = f"{_format_names(unusable)}; --variables names the columns to use"
    return ds[names].to_dataarray("latent").drop_vars("latent").transpose(..., "latent")


def _is_identifier_column(column: xr.DataArray) -> bool:
    """Return whether `column` is an identifier, a class label or evenly spaced, such as time."""
    differences = np.diff(column.values.astype(np.float64))
    is_counter = (
        len(differences) > 0
        and differences[0] > 0
        and np.allclose(differences, differences[0], 0.01, 0)
    )
    return bool(is_counter or _IDENTIFIER_COLUMN.fullmatch(str(column.name)))


def _format_names(names: Any) -> str:
    names = [str(name) for name in names]
    if len(names) > _MAX_PRINTED_NAME_COUNT:
        head = ", ".join(names[: _MAX_PRINTED_NAME_COUNT - 1])
        return f"{head} ... {names[-1]} ({len(names):,} in all)"
    return ", ".join(names)
