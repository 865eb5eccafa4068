"""``lvdask volume``."""

import argparse
import itertools
import time
import warnings
from typing import Any

import xarray as xr

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import (
    add_command,
    check_output_paths,
    create_source_attrs,
    print_field,
    save_image,
)
from lvdask.cli.resuming import open_resumable_job
from lvdask.core.errors import InputError, check_count, check_positive

_MAX_PRINTED_FEATURE_COUNT = 12


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    parser = add_command(
        commands, "volume", _run_volume, "find features in a volume with voxel2vec"
    )
    options.add_files_argument(parser, "one volume, or a series")
    options.add_output_option(parser, required=True)
    group = parser.add_argument_group("input")
    group.add_argument("-v", "--variables", nargs="+", metavar="NAME", help="variables to combine")
    options.add_volume_options(group)
    options.add_scale_option(group, nargs="+")
    group = parser.add_argument_group("model")
    group.add_argument("--bins", type=int, metavar="N", help="per variable; default: automatic")
    group.add_argument(
        "--binning", choices=["auto", "even", "quantile"], default="auto", help="default: auto"
    )
    group.add_argument(
        "--window",
        nargs="+",
        type=int,
        default=[1],
        metavar="N",
        help="one value, or one per dimension",
    )
    group.add_argument("--eps", type=float, help="of DBSCAN; default: automatic")
    options.add_seed_option(group)
    group = parser.add_argument_group("further results")
    group.add_argument(
        "--values", type=int, default=3, metavar="N", help="representative values; default: 3"
    )
    group.add_argument(
        "--transfer-function", metavar="FILE.json", help="write a colour map preset for ParaView"
    )
    group.add_argument(
        "--steps", type=int, metavar="N", help="compare the steps, and choose N representatives"
    )


def _run_volume(args: argparse.Namespace) -> None:
    import holoviews as hv

    from lvdask.storage.checkpoints import checkpoint_array
    from lvdask.volumes.values import check_preset_path

    start_time = time.perf_counter()
    output, image_path = check_output_paths(args.output, args.files)
    volume = _open_variables(args)
    is_univariate = len(names := args.variables) == 1
    scale = options.parse_scale(args)
    check_count("--values", args.values)
    eps = "auto" if args.eps is None else check_positive("--eps", args.eps)
    if args.transfer_function and not is_univariate:
        raise InputError("--transfer-function needs a single variable")
    if args.transfer_function and check_preset_path(args.transfer_function).is_relative_to(
        output.resolve()
    ):
        raise InputError("--transfer-function must be outside the output directory")
    settings = {
        "bins": "auto" if args.bins is None else args.bins,
        "binning": args.binning,
        "window": args.window[0] if len(args.window) == 1 else args.window,
        "seed": args.seed,
    }
    parts: dict[str, Any] = {}
    if args.steps is not None:
        check_count("--steps", args.steps)
    with (
        open_resumable_job(args, output) as job,
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("default", UserWarning)
        if args.steps is not None:
            association = job.load_or_compute(
                "association", lambda: lv.association(volume[names], **settings)
            )
            parts["association"] = association = association.compute()
            parts["steps"] = lv.representative_steps(association, args.steps)
        with job.checkpoint_stage("counting"):
            model = job.load_or_compute(
                "model", lambda: lv.Voxel2Vec(**settings).fit(volume[names])
            )
        result = model.classify(volume, eps, scale=scale)
        with job.checkpoint_stage("labelling"):
            result["label"].data = checkpoint_array(result["label"].data)
        parts["model"] = model
        if is_univariate:
            value_count = min(args.values, len(model.vectors_))
            parts["representative_values"] = model.representative_values(value_count)
        source = create_source_attrs(args.files, options.get_volume_options(args))
        lv.save(result.assign_attrs(source, lvdask_job="volume"), output, parts)
    if args.transfer_function:
        model.transfer_function(value_count, args.transfer_function)

    views = list(lv.plot.features(lv.load(output)))
    if is_univariate:
        matrix = model.similarity(slice(None, None, len(model.vectors_) // 1024 + 1))
        views.append(lv.plot.similarity(matrix, parts["representative_values"]))
        views.append(lv.plot.transfer_function(model.transfer_function(value_count)))
    if args.steps is not None:
        views.extend(lv.plot.association(parts["association"], parts["steps"]))
    spacing = {"sublabel_format": "", "fig_size": 110, "hspace": 0.7, "vspace": 0.35}
    layout = hv.Layout(views).cols(2 if len(views) == 4 else 3)
    save_image(layout.opts(backend="matplotlib", shared_axes=False, **spacing), image_path, output)

    lines = _format_summary(result, parts) + [
        ("note", str(warning.message)) for warning in caught_warnings
    ]
    lines.append(
        ("saved", f"{output} and {image_path}, in {time.perf_counter() - start_time:.0f} s")
    )
    for name, text in lines:
        print_field(name, text)


def _open_variables(args: argparse.Namespace) -> xr.Dataset:
    """Open the input files, and set ``args.variables`` to the validated names."""
    from lvdask.datamodel.grid import get_field_variables

    volume = options.open_volume(args, args.files)
    fields = [str(array.name) for array in get_field_variables(volume) if array.ndim >= 2]
    if args.variables is None and len(fields) > 1:
        raise InputError(f"choose with --variables among: {', '.join(fields)}")
    args.variables = list(dict.fromkeys(args.variables or fields))
    for name in args.variables:
        if name not in fields:
            hint = "put spaces between names, and " * ("," in name)
            raise InputError(f"there is no field {name!r}; {hint}choose among: {', '.join(fields)}")
    return volume


def _format_summary(result: xr.Dataset, parts: dict[str, Any]) -> list[tuple[str, str]]:
    from lvdask.datamodel.grid import find_grid

    label, model = result["label"], parts["model"]
    grid = find_grid(label)
    periodic_dims = [str(dim) for dim in itertools.compress(grid.dims, grid.periodic)]
    boundary = f"periodic in {' '.join(periodic_dims)}" if periodic_dims else "not periodic"
    shape = " x ".join(f"{size} {dim}" for dim, size in label.sizes.items())
    bins = ", ".join(f"{name} in {len(edges) - 1} bins" for name, edges in model.edges_.items())
    lines = [
        ("volume", f"{shape}; {boundary}"),
        ("symbols", f"{len(model.vectors_):,} from {bins}"),
        ("features", f"{result.sizes['feature']}, with modularity {result.modularity:.2f}"),
    ]
    table = result.drop_dims(label.dims).to_dataframe()
    sizes = table["volume" if "volume" in table else "voxels"]
    fractions = sizes / sizes.sum()
    for k, row in table.head(_MAX_PRINTED_FEATURE_COUNT).iterrows():
        details = [f"{row['voxels']:,.0f} voxels"]
        if "volume" in row:
            details.append(f"{row['volume']:.3g} {result['volume'].attrs.get('units', '')}".strip())
        details[-1] += f" ({fractions[k]:.1%})"
        details += [f"{v} {row[f'{v}_low']:.4g} to {row[f'{v}_high']:.4g}" for v in model.edges_]
        lines.append((f"  {k}", ", ".join(details)))
    if len(table) > _MAX_PRINTED_FEATURE_COUNT:
        lines.append(("", f"and {len(table) - _MAX_PRINTED_FEATURE_COUNT} smaller ones"))
    if "representative_values" in parts:
        rows = parts["representative_values"].itertuples()
        lines.append(
            ("values", ", ".join(f"{r.value:.4g} ({r.low:.4g} to {r.high:.4g})" for r in rows))
        )
    if "steps" in parts:
        lines.append(("steps", ", ".join(parts["steps"].to_index().astype(str))))
    return lines
