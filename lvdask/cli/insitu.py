"""``lvdask insitu``."""

import argparse
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

import lvdask as lv
from lvdask.cli import options
from lvdask.cli.common import add_command, check_output_paths, save_image
from lvdask.core.errors import InputError
from lvdask.insitu.forecast.analysis import MODELS
from lvdask.insitu.series import (
    LOCATION_NAMES,
    TIME_NAMES,
    TimeAxis,
    find_locations,
    find_time_axis,
)
from lvdask.io.paths import find_files

_DEFAULT_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2)
_MAX_PRINTED_RUN_COUNT = 12


def add_commands(commands: Any) -> None:
    """Add the command to the parser."""
    parser = add_command(
        commands,
        "insitu",
        _run_insitu,
        "find break points, events and delay times in stored output",
    )
    options.add_files_argument(parser, "netCDF, Zarr or a table")
    options.add_output_option(parser, "the result, a Zarr directory; default: only print it")
    parser.add_argument("-v", "--variables", nargs="+", metavar="NAME", help="default: all")
    options.add_table_options(parser)
    parser.add_argument("--dim", help="time dimension or column; default: detected by name")
    parser.add_argument(
        "--location-dim", metavar="DIM", help="dimension along which a wave travels"
    )
    parser.add_argument("--until", metavar="TIME", help="use only the samples up to this time")
    parser.add_argument("--max-events", type=int, metavar="N", help="per time series; default: 256")
    group = parser.add_argument_group("waves")
    group.add_argument(
        "--thresholds",
        nargs="+",
        type=float,
        metavar="FRACTION",
        help=f"of the largest value; default: {' '.join(map(str, _DEFAULT_THRESHOLDS))}",
    )
    group.add_argument("--end-time", metavar="TIME", help="default: the last time in the file")
    group.add_argument(
        "--model", choices=MODELS, default="auto", help="forecast model of the peaks"
    )
    group.add_argument("--order", type=int, help="of the auto-regression; default: from the data")
    group.add_argument("--lag", type=int, help="in samples; default: from the data")


def _run_insitu(args: argparse.Namespace) -> None:
    from lvdask.parallel.scheduling import compute_with_progress

    paths = args.output and check_output_paths(args.output, args.files)
    ds = _open_files(args)
    clock = find_time_axis(ds, args.dim)
    # Convert the time coordinate to numbers, as in a `Probe`.
    ds = ds.drop_vars([k for k in ds.coords if clock.dim in ds[k].dims]).rename_dims(
        {} if clock.dim == "time" else {clock.dim: "time"}
    )
    time = clock.time.compute().rename({} if clock.dim == "time" else {clock.dim: "time"})
    if time.ndim > 1:
        raise InputError("the time coordinate differs between runs: use lv.insitu from Python")
    data = _select_variables(
        ds.drop_vars("time", errors="ignore").assign_coords(time=time), args.variables
    )
    end = _parse_time(clock, "--end-time", args.end_time, float(time.max()))
    data = data.isel(time=time.values <= _parse_time(clock, "--until", args.until, np.inf))
    if data.sizes["time"] == 0:
        raise InputError(f"there are no samples up to --until {args.until}")

    location_dim = _find_location_dim(data, args)
    thresholds = args.thresholds or _DEFAULT_THRESHOLDS
    regression_options = {"order": args.order, "lag": args.lag}
    stacked = lv.to_gpu(data) if args.device == "gpu" else data
    stacked = stacked.to_dataarray("variable")
    if location_dim is None:
        result = lv.insitu.delay_time(stacked)
    else:
        result = lv.insitu.break_point(
            stacked,
            thresholds,
            end_time=end,
            model=args.model,
            location_dim=location_dim,
            **regression_options,
        )
    lazy_results = [result]
    if location_dim is None or paths:
        max_events = (
            min(2 * data.sizes["time"], 256) if args.max_events is None else args.max_events
        )
        lazy_results.append(lv.insitu.events(stacked, max_events=max_events))
    result, *events = compute_with_progress("analysing", *map(lv.to_cpu, lazy_results))
    events = [e.isel(event=(e["kind"] != "").any(set(e.dims) - {"event"}).values) for e in events]
    if location_dim:
        print(*_format_break_points(result, clock.format_time(end)), sep="\n")
    else:
        print(*_format_events(result, events[0], clock), sep="\n")
    if paths:
        output, image_path = paths
        lv.save(result.assign_attrs(lvdask_job="insitu"), output, {"events": events[0]})
        first = next(iter(data.values()))
        first = first.isel({dim: 0 for dim in first.dims if dim not in ("time", location_dim)})
        probe = lv.insitu.replay(first, **regression_options)
        figure = lv.plot.forecast(probe, thresholds, end_time=end, model=args.model)
        save_image(figure, image_path, output)
        print(f"saved {output} and {image_path}")


def _open_files(args: argparse.Namespace) -> xr.Dataset:
    parts = [_open_file(path, args) for path in find_files(args.files)]
    if len(parts) == 1:
        return parts[0]
    dim = find_time_axis(parts[0], args.dim).dim
    try:
        return xr.concat(parts, dim, "minimal", "minimal", compat="override", join="exact")
    except ValueError as error:
        raise InputError(f"the files cannot be joined along {dim!r}: {error}") from error


def _open_file(path: str, args: argparse.Namespace) -> xr.Dataset:
    from lvdask.io.arrays.netcdf import open_labelled_dataset
    from lvdask.io.formats import FORMAT_DESCRIPTIONS, detect_format, wrap_read_errors
    from lvdask.io.tables.reader import TABLE_FORMATS

    with wrap_read_errors(path):
        kind = detect_format(path)
        if kind in TABLE_FORMATS:
            return _open_time_table(path, args)
        if kind not in ("netcdf3", "hdf5", "zarr"):
            raise InputError(f"it is {FORMAT_DESCRIPTIONS[kind]}, and not netCDF, Zarr or a table")
        ds = open_labelled_dataset(path, kind, args.group)
        times = [
            k
            for k, v in ds.items()
            if v.ndim == 1 and (k == args.dim or str(k).lower() in TIME_NAMES)
        ]
        return ds.set_coords(times).chunk("auto")


def _open_time_table(path: str, args: argparse.Namespace) -> xr.Dataset:
    """Open a table with one row per time, or one row per time and location."""
    from lvdask.io.tables.reader import open_table

    def find_time_column(names: list[str]) -> list[str]:
        if args.dim:
            return [name for name in names if name == args.dim]
        return [name for expected in TIME_NAMES for name in names if name.lower() == expected][:1]

    table = open_table(path, args.decimal, find_time_column, "t")
    if (name := next(iter(find_time_column(list(map(str, table)))), None)) is None:
        description = f"{args.dim!r}" if args.dim else "of time"
        raise InputError(
            f"it has no column {description}: name it with --dim (unnamed ones are column_1...)"
        )
    table = table.compute()
    (rows,) = map(str, table.dims)
    time_names = [k for k in table if str(k).lower() in TIME_NAMES]
    location_names = [k for k in table if str(k).lower() in LOCATION_NAMES]
    has_repeated_times = 2 * len(np.unique(table[name])) <= table.sizes[rows]
    location_name = args.location_dim or (
        location_names[0] if location_names and has_repeated_times else None
    )
    table = table.set_coords([name, *time_names])
    if location_name is None:
        return table.swap_dims({rows: name})
    if location_name not in table:
        raise InputError(f"it has no column {location_name!r} for --location-dim")
    levels: dict[Any, Any] = {rows: [name, location_name]}
    table = table.drop_vars(set(time_names) - {name}).set_index(levels)
    return table.drop_duplicates(rows, keep="last").unstack(rows)


def _select_variables(ds: xr.Dataset, names: list[str] | None) -> xr.Dataset:
    usable = [k for k, array in ds.items() if "time" in array.dims and array.dtype.kind in "biuf"]
    usable = [k for k in usable if not re.search("_(bnds|bounds)$", str(k))]
    if not usable or not set(names or ()) <= set(usable):
        unknown = next((name for name in names or () if name not in usable), None)
        problem = "no variable" if unknown is None else f"no variable {unknown!r}"
        raise InputError(f"there is {problem} with numeric time series; available: {usable}")
    if len({frozenset(ds[name].dims) for name in names or usable}) > 1:
        shapes = ", ".join(f"{name} {ds[name].dims}" for name in names or usable)
        raise InputError(f"choose variables of one shape with -v, from {shapes}")
    return ds[names or usable]


def _parse_time(clock: TimeAxis, option: str, text: str | None, default: float) -> float:
    value: Any = text
    if text is not None and clock.epoch is not None and not isinstance(clock.epoch, np.generic):
        try:
            value = xr.date_range(text, periods=1, calendar=clock.epoch.calendar, use_cftime=True)[
                0
            ]
        except ValueError as error:
            raise InputError(f"{option} must be a date such as {clock.epoch}") from error
    number = clock.to_number(option, value)
    return default if text is None else np.inf if number is None else number


def _find_location_dim(data: xr.Dataset, args: argparse.Namespace) -> Hashable | None:
    has_location_name = any(str(dim).lower() in LOCATION_NAMES for dim in data.dims)
    if not (has_location_name or args.location_dim or args.thresholds):
        return None
    if len(data.dims) == 1:
        raise InputError("break points need a dimension of locations, and this has only time")
    return find_locations(data, find_time_axis(data, "time"), args.location_dim)[0]


def _list_runs(result: xr.Dataset, inner_dim: str) -> list[tuple[str, dict[Hashable, Any]]]:
    """Return the label and the ``isel`` indexers of the first runs of each variable."""
    dims = ["variable", *(dim for dim in result.dims if dim not in (inner_dim, "variable"))]
    run_shape = [result.sizes[dim] for dim in dims[1:]]
    runs = []
    for k, name in enumerate(result["variable"].values):
        for flat_index in range(min(int(np.prod(run_shape)), _MAX_PRINTED_RUN_COUNT)):
            indexers: dict[Hashable, Any] = dict(
                zip(dims, (k, *np.unravel_index(flat_index, run_shape)), strict=True)
            )
            label = "".join(f", {dim} {result[dim].values[indexers[dim]]}" for dim in dims[1:])
            runs.append((f"{name}{label}", indexers))
    return runs


def _format_omitted_count(result: xr.Dataset, inner_dim: str, printed_count: int) -> list[str]:
    run_count = int(np.prod([size for dim, size in result.sizes.items() if dim != inner_dim]))
    omitted_count = run_count - printed_count
    return [f"and {omitted_count} more, which -o saves"] * (omitted_count > 0)


def _format_break_points(result: xr.Dataset, end: str) -> list[str]:
    lines, runs = [], _list_runs(result, "threshold")
    for label, indexers in runs:
        lines.append(f"{label}: break points at time {end}")
        for threshold, row in result.isel(indexers).to_dataframe().iterrows():
            text = "undetermined by these samples"
            if np.isfinite(row["radius"]):
                text = f"{row['radius']:.6g}" + (" or beyond" if row["beyond"] else "")
                if row["low"] != row["high"]:
                    text += f" ({row['low']:.6g} to {row['high']:.6g})"
            lines.append(f"  {threshold:<8g}{text}")
    return lines + _format_omitted_count(result, "threshold", len(runs))


def _format_events(delays: xr.Dataset, events: xr.Dataset, clock: TimeAxis) -> list[str]:
    lines, runs = [], _list_runs(delays, "")
    width = max(len(label) for label, _ in runs)
    for label, indexers in runs:
        run_events, delay, parts = events.isel(indexers), delays["delay"].isel(indexers).item(), []
        for kind, word, sign in (("maximum", "highest", 1), ("minimum", "lowest", -1)):
            extrema = run_events.isel(event=run_events["kind"].values == kind)
            if count := extrema.sizes["event"]:
                extremum_time = extrema["time"].values[(sign * extrema["value"].values).argmax()]
                parts.append(
                    f"{kind} at {clock.format_time(extremum_time)}"
                    + f" ({word} of {count})" * (count > 1)
                )
        if np.isfinite(delay):
            parts.append(f"stage change at {clock.format_time(delay)}")
        lines.append(
            f"{label:<{width}}  {'; '.join(parts) or 'no maximum, minimum or stage change'}"
        )
    return lines + _format_omitted_count(delays, "", len(runs))
