"""`track`: the trajectories of particle features through a series of time steps."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.errors import InputError, check_positive
from lvdask.datamodel.box import Box
from lvdask.datamodel.particles import (
    as_steps,
    create_step_coords,
    get_axis_names,
    normalise_particles,
)
from lvdask.parallel.scheduling import create_progress_bar, one_blas_thread, progress
from lvdask.particles.autoencoder import PatchAutoencoder, check_model
from lvdask.particles.encoders.geoconv.network import Encoder
from lvdask.particles.tracking.mean_shift import SEARCH_EXTENT, SearchWindow
from lvdask.particles.tracking.regions import track_regions
from lvdask.particles.tracking.selection import encode_selected, select_particles_near

_WIDTH_PER_RADIUS = 5  # about twice the diameter of a uniform ball, 2.6 RMS radii


def track(
    series: Sequence[xr.Dataset],
    model: PatchAutoencoder,
    center: Any,
    width: Any = None,
    *,
    start: int = 0,
    direction: Literal["forward", "backward", "both"] = "both",
    min_similarity: float = 0.4,
) -> xr.Dataset:
    """Track features through time, by mean shift on the histogram of their latent vectors.

    Particles need no IDs, and their number and order may change. Each step is read once or
    twice, and only the particles near a box are encoded. In one step, a feature may deviate by
    about half of `width` from the position that its previous displacement predicts.

    Parameters
    ----------
    series : sequence of xarray.Dataset
    model : PatchAutoencoder
    center : (x, y, z), an array of them, or a table with those columns
        The position of each feature at `start`, such as a table from `measure`.
    width : float, or one for each feature
        The edge length of a cube that contains the feature and some background. For rows from
        `measure`, by default five times their ``radius``.
    start : int
        The step of `center`.
    direction : {"both", "forward", "backward"}
    min_similarity : float
        A feature is lost when its Bhattacharyya coefficient (0 to 1) with the previous step is
        lower, or when its contrast with the background falls to a quarter of the initial value.

    Returns
    -------
    xarray.Dataset
        CF trajectories: ``center`` (trajectory, step, axis), also as the coordinates ``x``, ``y``
        and ``z``; ``similarity``; and ``lost``, where both are NaN. A single centre omits the
        dimension ``trajectory``.

    Examples
    --------
    >>> ds = lv.datasets.halos(20_000)
    >>> series = [ds.assign_coords(x=(ds["x"] + 2 * step) % 100) for step in range(3)]
    >>> model = lv.PatchAutoencoder(radius=3.0, max_steps=100).fit(ds)
    >>> halo = lv.measure(ds, lv.separate(ds, eps=0.7)).loc[0]
    >>> path = lv.track(series, model, halo[["x", "y", "z"]], width=8)
    >>> (path["x"].diff("step") % 100).round().values
    array([2., 2.])
    """
    steps = as_steps(series)
    check_model(model)
    if not isinstance(start, int | np.integer) or not -len(steps) <= start < len(steps):
        raise InputError(f"start must be a step from 0 to {len(steps) - 1}, not {start!r}")
    start %= len(steps)
    step_ranges = {
        "forward": [range(start + 1, len(steps))],
        "backward": [range(start - 1, -1, -1)],
    }
    step_ranges["both"] = step_ranges["forward"] + step_ranges["backward"]
    if direction not in step_ranges:
        raise InputError(f"direction must be 'both', 'forward' or 'backward', not {direction!r}")
    if check_positive("min_similarity", min_similarity) > 1:
        raise InputError(f"min_similarity must be at most 1, not {min_similarity}")
    start_ds = normalise_particles(steps[start])
    axes = get_axis_names(start_ds)
    box = Box.from_attrs(start_ds.attrs, len(axes))
    if width is None:
        if getattr(center, "radius", None) is None:
            raise InputError(
                "width is required unless center holds rows of lv.measure, with a radius"
            )
        max_width = box.periods[box.periods > 0].min(initial=np.inf) / 2
        width = np.minimum(_WIDTH_PER_RADIUS * center.radius, max_width)
    centres, widths, names = _parse_boxes(center, width, axes)
    box.check_cutoff("width", float(widths.max()))

    results, load_windows = {}, functools.partial(_load_search_windows, steps, model)
    visited = sorted(
        [start, *(step for step_range in step_ranges[direction] for step in step_range)]
    )
    coords = create_step_coords(steps, visited)
    with create_progress_bar("tracking", len(visited)) as bar, progress(False), one_blas_thread:
        for step, *result in track_regions(
            load_windows, centres, widths / 2, start, step_ranges[direction], min_similarity
        ):
            if step == start and np.isnan(result[1]).all():
                raise InputError(
                    f"nothing in the box differs from its background at start={start}: check that "
                    "center and width are in the units of the positions, and enclose the feature"
                )
            results[step] = result
            bar.update()

    positions, similarity = (
        np.stack([results[step][k] for step in visited], axis=1) for k in (0, 1)
    )
    origin = box.origin[: len(axes)]
    positions = box.wrap(positions - origin) + origin
    dims = ("trajectory", "step")
    out = xr.Dataset(
        {
            "center": ((*dims, "axis"), positions),
            "similarity": (dims, similarity, {"long_name": "similarity to the step before"}),
            "lost": (dims, np.isnan(similarity)),
            "width": ("trajectory", widths),
        },
        {
            "trajectory": (
                "trajectory",
                [0] if names is None else names,
                {"cf_role": "trajectory_id"},
            ),
            "axis": axes,
            **coords,
            **{
                a: (dims, positions[..., k], start_ds[a].attrs | {"axis": a.upper()})
                for k, a in enumerate(axes)
            },
        },
        {"Conventions": "CF-1.11", "featureType": "trajectory", "start": int(start)},
    ).assign_attrs(box.attrs() if box.known else {})
    return out.isel(trajectory=0) if names is None else out


def _parse_boxes(center: Any, width: Any, axes: list[str]) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return centres (features, axes), widths, and feature IDs, or None for a single centre."""
    is_table = hasattr(center, "columns")
    try:
        if isinstance(center, xr.DataArray) and "axis" in center.xindexes:
            center = center.sel(axis=axes).transpose(..., "axis")
        has_axis_labels = is_table or (isinstance(center, pd.Series) and axes[0] in center.index)
        centres = np.array(center[axes] if has_axis_labels else center, float)
        widths = np.array(np.broadcast_to(np.asarray(width, float), centres.shape[:-1]), ndmin=1)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"center must be ({', '.join(axes)}) or rows of those, and width one number or one "
            f"for each: {error}"
        ) from error
    if centres.ndim not in (1, 2) or centres.shape[-1] != len(axes) or centres.size == 0:
        raise InputError(
            f"center must be ({', '.join(axes)}) or rows of those, not {centres.shape}"
        )
    if not (np.isfinite(centres).all() and np.isfinite(widths).all() and (widths > 0).all()):
        raise InputError("center must be finite, and width finite and positive")
    names = center.index.to_numpy() if is_table else np.arange(len(centres))
    return np.atleast_2d(centres), widths, names if centres.ndim == 2 else None


def _load_search_windows(
    steps: Sequence[xr.Dataset],
    model: PatchAutoencoder,
    step: int,
    centres: np.ndarray,
    half_widths: np.ndarray,
) -> list[SearchWindow]:
    """Select and encode the particles around each box, at one step."""
    particles = model._to_chunked_particles(normalise_particles(steps[step]))
    box, ndim = particles.box, centres.shape[1]
    centres = box.wrap(np.pad(centres, ((0, 0), (0, 3 - ndim))) - box.origin)
    batch, members = select_particles_near(
        particles, model._scaling, centres, SEARCH_EXTENT * half_widths, model.radius_
    )
    selected = np.zeros(len(batch["position"]), bool)
    selected[np.concatenate(members)] = True
    latent = encode_selected(
        batch, selected, box.periods, model.radius_, model._load_record(Encoder)
    )
    return [
        SearchWindow(
            box.to_minimum_image(batch["position"][rows] - centre)[:, :ndim] / half_width,
            latent[rows],
        )
        for rows, centre, half_width in zip(members, centres, half_widths, strict=True)
    ]
