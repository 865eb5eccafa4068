"""``lvdask track``."""

import argparse
from pathlib import Path
from typing import Any

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import add_command, check_output_paths, load_part, print_field, save_image
from lvdask.core.errors import InputError, check_count


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    parser = add_command(commands, "track", _run_track, "track particle features through time")
    options.add_particle_options(parser)
    options.add_output_option(parser, required=True)
    group = parser.add_argument_group("features")
    seeds = group.add_mutually_exclusive_group(required=True)
    seeds.add_argument(
        "--center",
        nargs="+",
        type=float,
        action="append",
        metavar="X",
        help="position of a feature; repeat the option for more",
    )
    seeds.add_argument(
        "--groups",
        metavar="RESULT",
        help="a result of 'lvdask separate', which also gives the widths, the start and the model",
    )
    group.add_argument(
        "--largest", type=int, default=10, metavar="N", help="number of groups; default: 10"
    )
    group.add_argument("--width", type=float, help="side length of the box around each feature")
    group.add_argument("--start", type=int, help="the step of --center; default: 0")
    group.add_argument("--direction", choices=["both", "forward", "backward"], default="both")
    group.add_argument(
        "--model", help="a saved model, or a result of 'lvdask particles'; default: train one"
    )
    options.add_seed_option(group)


def _run_track(args: argparse.Namespace) -> None:
    inputs = [*args.files, *filter(None, [args.model, args.groups])]
    output, image_path = check_output_paths(args.output, inputs)
    series = options.open_series(args)
    center, start, model = args.center, 0, None
    if args.groups:
        center, start, model = _load_groups(args.groups, check_count("--largest", args.largest))
    elif args.width is None:
        raise InputError("--center needs --width")
    if args.model:
        model = load_part(args.model, "model") or lv.load(args.model)
        if not isinstance(model, lv.PatchAutoencoder):
            raise InputError(f"--model {args.model} holds no PatchAutoencoder")
    model = model or lv.PatchAutoencoder(seed=args.seed).fit(series)
    start = start if args.start is None else args.start
    trajectories = lv.track(
        series, model, center, args.width, start=start, direction=args.direction
    )
    lv.save(trajectories.assign_attrs(lvdask_job="track"), output, {"model": model})
    save_image(lv.plot.tracks(trajectories), image_path, output)
    for k, name in enumerate(trajectories["trajectory"].values):
        print_field(f"feature {name}", _format_trajectory(trajectories.isel(trajectory=k)))
    print_field("saved", f"{output} and {image_path}")


def _load_groups(path: str, group_count: int) -> tuple[Any, int, Any]:
    """Return the table of the largest groups, their step, and their model if they have one."""
    if Path(path).name == "table" and not Path(path, "table").exists():
        path = str(Path(path).parent)  # The parent result has the step and the model.
    saved, table = lv.load(path), load_part(path, "table")
    if table is None:
        raise InputError(
            f"--groups {path} has no table of groups: create one with 'lvdask separate'"
        )
    table = table.dropna(subset="radius").head(group_count)
    if table.empty:
        raise InputError(f"--groups {path} holds no group that has a centre")
    # The dashboard may have been saved at a different step than that of its groups.
    step = getattr(load_part(path, "groups"), "step", saved.attrs.get("lvdask_step", 0))
    return table, int(step), load_part(path, "model")


def _format_trajectory(trajectory: Any) -> str:
    tracked = trajectory.isel(step=~trajectory["lost"].values)
    if tracked.sizes["step"] == 0:
        return "no feature in the box differs from the background"
    endpoints = []
    for end in (tracked.isel(step=0), tracked.isel(step=-1)):
        position = ", ".join(f"{value:.5g}" for value in end["center"].values)
        endpoints.append(f"({position}) at step {end['step'].item()}")
    return f"from {endpoints[0]} to {endpoints[1]}" + (
        "; lost beyond" if trajectory["lost"].any() else ""
    )
