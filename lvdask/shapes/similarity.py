"""`isosurface_similarity`: the cosine similarity between the levels of a volume."""

import itertools
import logging
from typing import Any

import numpy as np
import xarray as xr

from lvdask.core.devices import is_on_gpu, to_device
from lvdask.core.errors import InputError, check_count
from lvdask.latent.segmentation import MAX_SEGMENT_COUNT, find_optimal_segmentations
from lvdask.shapes.codes import disambiguate_sources, find_source_rows, format_names, read_codes
from lvdask.shapes.statistics import normalise_rows

MAX_SIMILARITY_LEVELS = 8192
_MAX_DEFAULT_BLOCKS = 8
_TIE_TOLERANCE = 1e-9


def isosurface_similarity(
    codes: xr.DataArray, n: int | None = None, *, source: str | None = None
) -> xr.DataArray:
    """Compare the isosurfaces of a volume, and partition its levels into similar blocks.

    A level's vector is the sum of its shapes' codes, weighted by their numbers of points.

    Parameters
    ----------
    codes : xarray.DataArray
        From `ShapeAutoencoder.transform`, of shapes from `lvdask.extract_shapes`.
    n : int, optional
        The number of blocks. By default, the fewest (up to 8) that leave a quarter of the variance.
    source : str, optional
        Which volume, if the codes are from several.

    Returns
    -------
    xarray.DataArray
        Cosines on (level, other_level), for the levels that have shapes. Along ``level`` lie
        ``shapes``, their number; ``block``; and ``representative``, which marks the level nearest
        to each block's mean, and the lowest if several tie.

    Examples
    --------
    >>> x = xr.DataArray(np.linspace(-1, 1, 24), dims="x")
    >>> ring = -np.hypot(np.hypot(x, x.rename(x="y")) - 0.3, x.rename(x="z"))
    >>> shapes = lv.extract_shapes(ring, levels=[-0.6, -0.55, -0.5, -0.14, -0.12], min_points=1)
    >>> codes = lv.ShapeAutoencoder(depth=4, max_steps=0).fit(shapes).transform(shapes)
    >>> matrix = lv.isosurface_similarity(codes)
    >>> matrix["block"].values, int(matrix["representative"].sum())
    (array([0, 0, 0, 1, 1]), 2)
    """
    rows, table, _ = read_codes(codes)
    if not {"level", "points"} <= set(table) or table["level"].isna().all():
        raise InputError("these codes have no levels: transform shapes from lv.extract_shapes")
    table = disambiguate_sources(table)
    if source is not None:
        table = table.iloc[find_source_rows(table, source)]
    if (table := table[table["level"].notna()]).empty:
        raise InputError(f"the shapes of {source!r} are external meshes, and have no levels")
    sources = table["source"].unique() if "source" in table else [""]
    if len(sources) > 1:
        raise InputError(
            f"the codes are from several volumes: choose source= {format_names(sources)}"
        )
    levels, level_indices, counts = np.unique(
        table["level"], return_inverse=True, return_counts=True
    )
    if len(levels) > MAX_SIMILARITY_LEVELS:
        raise InputError(
            f"codes must have at most {MAX_SIMILARITY_LEVELS:,} levels, not {len(levels):,}"
        )
    if n is not None and check_count("n", n) > min(len(levels), MAX_SEGMENT_COUNT):
        raise InputError(f"n is {n}, but must be at most {min(len(levels), MAX_SEGMENT_COUNT)}")

    vectors = np.zeros((len(levels), rows.shape[1]))
    np.add.at(vectors, level_indices, rows[table.index] * table["points"].to_numpy(float)[:, None])
    vectors = normalise_rows(vectors)
    boundaries = _partition_levels(vectors, n)
    logging.getLogger(__name__).info("%d blocks of levels", len(boundaries) - 1)
    representative = np.zeros(len(levels), bool)
    for start, stop in itertools.pairwise(boundaries):
        block = vectors[start:stop]
        scores = block @ block.mean(axis=0)
        # The levels of a block of two always tie, and rounding error must not select one.
        representative[start + (scores >= scores.max() - _TIE_TOLERANCE).argmax()] = True
    coords: dict[str, Any] = {"level": levels, "other_level": levels, "shapes": ("level", counts)}
    coords["block"] = "level", np.arange(len(boundaries) - 1).repeat(np.diff(boundaries))
    coords["representative"] = "level", representative
    cosines = to_device(
        (vectors @ vectors.T).clip(-1, 1), "gpu" if is_on_gpu(codes.data) else "cpu"
    )
    attrs = {"source": str(sources[0])}
    return xr.DataArray(cosines, coords, ("level", "other_level"), "similarity", attrs)


def _partition_levels(vectors: np.ndarray, n: int | None) -> np.ndarray:
    """Return the boundaries of the contiguous blocks of `vectors` with the least variance."""
    partitions = list(
        itertools.islice(
            find_optimal_segmentations(vectors, np.ones(len(vectors))), n or _MAX_DEFAULT_BLOCKS
        )
    )
    # The absolute threshold keeps nearly identical levels in one block.
    max_residual = max(partitions[0][1] / 4, 0.05 * len(vectors))
    for boundaries, residual in partitions:
        if n is None and residual <= max_residual:
            return boundaries
    return partitions[-1][0]
