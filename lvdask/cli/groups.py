"""``lvdask separate``."""

import argparse
from typing import Any

import numpy as np
import xarray as xr

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import add_command, check_output_paths, load_part, print_field, save_image
from lvdask.cli.resuming import open_resumable_job
from lvdask.core.errors import InputError
from lvdask.io.paths import find_files

_DEFAULT_LINKING_LENGTH = 0.2
_MAX_PRINTED_COUNT = 10


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    summary = "split a snapshot, or clusters of a result of 'particles', into measured groups"
    parser = add_command(commands, "separate", _run_separate, summary)
    options.add_particle_options(parser)
    options.add_output_option(parser, required=True)
    parser.add_argument(
        "--step", type=int, help="the step to split, from 0; default: the last of a single file"
    )
    group = parser.add_argument_group("groups")
    group.add_argument(
        "--cluster",
        nargs="+",
        type=parse_cluster,
        metavar="K",
        help="cluster labels, or 'densest'; default: all particles",
    )
    distance = group.add_mutually_exclusive_group()
    distance.add_argument("--eps", type=float, help="maximum neighbour distance, in position units")
    distance.add_argument(
        "--linking-length",
        type=float,
        metavar="FRACTION",
        help=f"--eps in mean particle spacings; default: {_DEFAULT_LINKING_LENGTH}",
    )
    group.add_argument(
        "--min-samples", type=int, default=2, metavar="N", help="default: 2, friends-of-friends"
    )
    group.add_argument("--min-size", type=int, default=20, metavar="N", help="default: 20")


def parse_cluster(text: str) -> int | str:
    """Parse a value of ``--cluster``."""
    return text if text == "densest" else int(text)


def _resolve_cluster_labels(ds: xr.Dataset, requested: list[Any]) -> list[int]:
    """Return the sorted labels that ``--cluster`` selects."""
    import dask.array as da

    from lvdask.particles.density import estimate_cluster_densities

    if "label" not in ds:
        raise InputError("--cluster needs a result of 'lvdask particles', which has labels")
    if "densest" in requested:
        if (densities := estimate_cluster_densities(ds).dropna()).empty:
            raise InputError("--cluster densest: there are no labelled particles to compare")
        requested = [int(densities.idxmax()) if k == "densest" else k for k in requested]
    present = np.asarray(da.unique(lv.to_cpu(ds["label"]).data)).tolist()
    if absent := set(requested) - set(present):
        listing = ", ".join(map(str, present[:_MAX_PRINTED_COUNT]))
        listing += ", ..." * (len(present) > _MAX_PRINTED_COUNT)
        raise InputError(f"--cluster {min(absent)} has no particles; the labels are {listing}")
    return sorted(set(requested))


def _run_separate(args: argparse.Namespace) -> None:
    output, image_path = check_output_paths(args.output, args.files)
    series = options.open_series(args)
    step, paths = options.get_step_index(args, len(series)), find_files(args.files)
    if args.step is None and len(series) > 1 and len(paths) > 1:
        raise InputError(
            f"the {len(paths)} files hold {len(series)} steps, and one is separated at a time: "
            f"choose it with --step, from 0 to {len(series) - 1}, or -1 for the last"
        )
    # If the inputs are several results, each is one step and has its own model.
    ds, model = series[step], load_part(paths[step if len(paths) == len(series) else 0], "model")
    is_default_distance = args.eps is None and args.linking_length is None
    linking_length = _DEFAULT_LINKING_LENGTH if is_default_distance else args.linking_length
    labels = args.cluster and _resolve_cluster_labels(ds, args.cluster)
    mask = ds["label"].isin(labels) if labels else None
    ds = ds.drop_vars(["latent", "group"], errors="ignore")
    with open_resumable_job(args, output) as job:
        limits = args.min_samples, args.min_size
        with job.checkpoint_stage("grouping"):
            groups = lv.separate(ds, mask, args.eps, *limits, linking_length=linking_length)
        table = lv.measure(ds, groups)
        if table.empty and is_default_distance and labels and model is not None:
            # In a liquid or a solid no particles are as close as 0.2 mean spacings.
            with job.checkpoint_stage("grouping-by-radius"):
                groups = lv.separate(ds, mask, model.radius_, *limits)
            table = lv.measure(ds, groups)
        result = ds.assign(group=groups.variable)
        result.attrs = {"lvdask_step": step, **ds.attrs, "lvdask_job": "separate"}
        lv.save(result, output, {"table": table} | ({} if model is None else {"model": model}))
    result = lv.load(output)
    save_image(lv.plot.clusters(result, result["group"]), image_path, output)

    grouped_fraction = table["count"].sum() / ds.sizes["particle"]
    if len(series) > 1:
        print_field("step", f"{step}, of 0 to {len(series) - 1}")
    if labels:
        print_field("cluster", ", ".join(map(str, labels)))
    print_field(
        "groups",
        f"{len(table):,}, with {grouped_fraction:.1%} of the particles, at eps {groups.eps:.4g}",
    )
    if len(table):
        columns = [name for name in ("count", "mass", *"xyz", "radius") if name in table]
        print(table[columns].head(_MAX_PRINTED_COUNT).to_string(float_format="{:.5g}".format))
    else:
        alternative = "another --cluster, or " * bool(labels)
        print_field(
            "note", f"no group has {args.min_size} particles: try {alternative}a larger --eps"
        )
    print_field("saved", f"{output}, its table {output / 'table'}, and {image_path}")
