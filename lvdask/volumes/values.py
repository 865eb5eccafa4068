"""Representative values and transfer functions of a single-variable model."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd

from lvdask.core.errors import InputError, check_count
from lvdask.latent.segmentation import MAX_SEGMENT_COUNT, find_optimal_segmentations
from lvdask.storage.atomic import SIGNATURE, PathLike, check_file_replaceable, write_atomically
from lvdask.volumes.clustering import normalise_rows
from lvdask.volumes.vocabulary import Vocabulary

_MAX_OPACITY = 0.8


def find_representative_values(vocabulary: Vocabulary, n: int) -> pd.DataFrame:
    """Return the result of `lvdask.Voxel2Vec.representative_values`."""
    ranges = _partition_symbols(vocabulary, n)
    low, centres, high = vocabulary.get_bins(0)
    return pd.DataFrame(
        [
            (centres[representative], low[a], high[b - 1], vocabulary.table.voxels[a:b].sum())
            for a, b, representative in ranges
        ],
        columns=["value", "low", "high", "voxels"],
    ).rename_axis("range")


def create_transfer_function(vocabulary: Vocabulary, n: int) -> pd.DataFrame:
    """Return the result of `lvdask.Voxel2Vec.transfer_function`."""
    from matplotlib import colormaps

    ranges, directions = _partition_symbols(vocabulary, n), normalise_rows(vocabulary.vectors)
    sizes, parts = vocabulary.sizes, []
    colours = colormaps["plasma"](np.linspace(0.15, 0.95, len(ranges)))
    for (a, b, representative), colour in zip(ranges, colours, strict=True):
        similarity = (directions[a:b] @ directions[representative]).clip(0, 1).astype(np.float64)
        # Frequent values get a low opacity, so that they do not occlude the others.
        rarity = (1 - sizes[a:b] / sizes.max()) * (1 - sizes[a:b].sum() / sizes.sum() / 1.1)
        columns = dict(zip(("red", "green", "blue"), colour, strict=False))
        opacity = _MAX_OPACITY * similarity**2 * rarity
        parts.append(
            pd.DataFrame({"value": vocabulary.get_bins(0)[1][a:b], **columns, "opacity": opacity})
        )
    return pd.concat(parts, ignore_index=True)


def check_preset_path(path: PathLike) -> Path:
    """Return `path` resolved, after checking that a preset can be written to it."""
    target = check_file_replaceable(path)
    if target.suffix.lower() != ".json":
        raise InputError(f"{path}: ParaView imports presets from files that end in .json")
    return target


def write_preset(function: pd.DataFrame, vocabulary: Vocabulary, path: PathLike) -> None:
    """Write a transfer function as one of ParaView's colour map presets."""
    # ParaView rescales a preset to the data range, so the preset must span that range.
    ends = function.iloc[[0, -1]].assign(value=vocabulary.edges[0][[0, -1]])
    function = pd.concat([ends[:1], function, ends[1:]]).drop_duplicates("value")
    # This midpoint and sharpness give linear interpolation between opacity points.
    opacity = function.assign(midpoint=0.5, sharpness=0.0)
    preset = {
        "Creator": SIGNATURE,
        "Name": f"lvdask {vocabulary.names[0]}",
        "ColorSpace": "RGB",
        "RGBPoints": function[["value", "red", "green", "blue"]].to_numpy().ravel().tolist(),
        "Points": opacity[["value", "opacity", "midpoint", "sharpness"]]
        .to_numpy()
        .ravel()
        .tolist(),
    }
    with write_atomically(check_preset_path(path)) as temporary_path:
        temporary_path.write_text(json.dumps([preset], indent=1), encoding="utf-8")


def _partition_symbols(vocabulary: Vocabulary, n: int) -> list[tuple[int, int, int]]:
    """Return (start, stop, representative) of the `n` symbol ranges with minimum variance."""
    if len(vocabulary.names) > 1:
        raise InputError("ranges of values need a model of one variable; for several, use classify")
    directions = normalise_rows(vocabulary.vectors).astype(np.float64)
    if check_count("n", n) > (limit := min(len(directions), MAX_SEGMENT_COUNT)):
        raise InputError(f"n is {n}, but the model supports at most {limit} ranges")
    # Log weights limit the influence of both a background and values that occur once.
    weights = np.log1p(vocabulary.table.voxels)
    ends, _ = next(itertools.islice(find_optimal_segmentations(directions, weights), n - 1, None))
    return [
        (a, b, a + int((directions[a:b] @ (weights[a:b] @ directions[a:b])).argmax()))
        for a, b in itertools.pairwise(ends.tolist())
    ]
