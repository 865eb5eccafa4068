"""``lvdask particles`` and ``lvdask demo``."""

import argparse
import time
from pathlib import Path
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
from lvdask.core.devices import to_device
from lvdask.core.errors import InputError, check_count


def add_commands(commands: Any) -> None:
    """Add both commands to the parser."""
    parser = add_command(commands, "particles", _run_particles, "find features among particles")
    options.add_particle_options(parser)
    options.add_output_option(parser, required=True)
    parser.add_argument("--step", type=int, help="the step to label, from 0; default: the last")
    _add_model_options(parser, default_cluster_count=2)

    parser = add_command(commands, "demo", _run_demo, "run 'particles' on a synthetic cosmic web")
    options.add_output_option(parser, default="demo.zarr")
    _add_model_options(parser, default_cluster_count=3)


def _add_model_options(parser: argparse.ArgumentParser, default_cluster_count: int) -> None:
    def create_auto_parser(kind: type) -> Any:
        def parse_number(text: str) -> Any:
            return text if text == "auto" else kind(text)

        return parse_number

    group = parser.add_argument_group("model")
    group.add_argument(
        "--attributes",
        nargs="*",
        metavar="NAME",
        help="default: all floating-point variables; positions only if none is named",
    )
    group.add_argument(
        "--relative",
        nargs="+",
        default=False,
        metavar="NAME",
        help="attributes to centre on each patch's mean",
    )
    group.add_argument(
        "--radius",
        type=create_auto_parser(float),
        default="auto",
        help="in the data's units; default: auto",
    )
    group.add_argument(
        "--latent-dim",
        type=create_auto_parser(int),
        default=16,
        metavar="N",
        help="or auto; default: 16",
    )
    group.add_argument(
        "-k",
        "--clusters",
        type=create_auto_parser(int),
        default=default_cluster_count,
        metavar="K",
        help="or auto; default: %(default)s",
    )
    options.add_seed_option(group)


def _run_particles(args: argparse.Namespace) -> None:
    paths = check_output_paths(args.output, args.files)
    series = options.open_series(args)
    _cluster_particles(
        series,
        options.get_step_index(args, len(series)),
        args,
        paths,
        create_source_attrs(args.files, options.get_particle_options(args)),
    )


def _run_demo(args: argparse.Namespace) -> None:
    paths = check_output_paths(args.output, [])
    _cluster_particles(
        [to_device(lv.datasets.halos(seed=args.seed), args.device)], 0, args, paths, {}
    )


def _cluster_particles(
    series: Any,
    step: int,
    args: argparse.Namespace,
    paths: tuple[Path, Path],
    attrs: dict[str, str],
) -> None:
    output, image_path = paths
    start_time, ds = time.perf_counter(), series[step]
    if args.clusters != "auto":
        check_count("--clusters", args.clusters)
    if clash := {"latent", "label"} & set(args.attributes or ()):
        raise InputError(f"the attribute {clash.pop()!r} has the name of a result: rename it")
    model = lv.PatchAutoencoder(
        args.attributes, args.radius, args.latent_dim, relative=args.relative, seed=args.seed
    )
    with open_resumable_job(args, output) as job:
        model = job.load_or_compute("model", lambda: model.fit(series))
        with job.checkpoint_stage("encoding"):
            latent = model.transform(ds)
        kmeans = job.load_or_compute(
            "kmeans", lambda: lv.KMeans(args.clusters, seed=args.seed).fit(latent)
        )
        result = ds.drop_vars(["latent", "label"], errors="ignore").assign(
            latent=latent.variable, label=kmeans.predict(latent).variable
        )
        result = result.assign_attrs(attrs, lvdask_job="particles", lvdask_step=step)
        lv.save(result, output, {"model": model, "kmeans": kmeans})
    result = lv.load(output)
    save_image(lv.plot.clusters(result, result["label"], seed=args.seed), image_path, output)

    _print_summary(result, model, kmeans, step, len(series))
    print_field("saved", f"{output} and {image_path}, in {time.perf_counter() - start_time:.0f} s")


def _print_summary(ds: xr.Dataset, model: Any, kmeans: Any, step: int, step_count: int) -> None:
    from lvdask.particles.density import estimate_cluster_densities

    particle_count = ds.sizes["particle"]
    periodic_axes = [axis for axis, flag in zip("xyz", ds.attrs["periodic"], strict=False) if flag]
    details = [
        f"{particle_count:,}",
        f"periodic in {' '.join(periodic_axes)}" if periodic_axes else "not periodic",
    ]
    if "particle_type" in ds.attrs:
        details.append("type " + " ".join(map(str, ds.attrs["particle_type"])))
    if step_count > 1:
        details.append(f"step {step} of {step_count}")
    lines = {
        "particles": ", ".join(details),
        "attributes": ", ".join(model.attributes_) or "none (positions only)",
        "radius": f"{model.radius_:.4g} {ds['x'].attrs.get('units', '')}".strip(),
        "latent": f"{model.latent_dim_} dimensions",
    }
    sizes = {f"cluster {k}": size for k, size in enumerate(kmeans.sizes_)}
    if unlabelled_count := particle_count - kmeans.sizes_.sum():
        sizes["unlabelled"] = unlabelled_count
    lines |= {name: f"{size:,.0f} ({size / particle_count:.1%})" for name, size in sizes.items()}
    if len(densities := estimate_cluster_densities(ds).dropna()) > 1:
        for k, ratio in densities.drop(lowest := densities.idxmin()).items():
            lines[f"cluster {k}"] += f", {ratio:,.1f} times as dense as cluster {lowest}"
    for name, text in lines.items():
        print_field(name, text)
