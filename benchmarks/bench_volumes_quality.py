"""Voxel2Vec on data with a known ground truth, compared with distances between values."""

import contextlib
import functools
import itertools

import numpy as np
import xarray as xr
from scipy import ndimage
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import adjusted_rand_score, confusion_matrix

import lvdask as lv
from benchmarks.harness import get_data_path, report_result
from lvdask.volumes.clustering import cluster_symbols


def count_correct_items(distances, truth):
    """Return the number of items that average linkage assigns to their true group."""
    groups = fcluster(linkage(distances, "average"), len(set(truth)), "maxclust")
    table = confusion_matrix(np.unique(truth, return_inverse=True)[1], groups - 1)
    return table[linear_sum_assignment(table, maximize=True)].sum()


def bench_head():
    model = lv.Voxel2Vec().fit(lv.open_volume(get_data_path("volumes/headsq/quarter.nhdr")))
    rows = model.representative_values(3).itertuples()
    report_result(
        "head CT, 3 values", ", ".join(f"{r.value:.0f} ({r.low:g} to {r.high:g})" for r in rows)
    )


def bench_isabel():
    speed = lv.open_volume(get_data_path("volumes/isabel_speed.nc"))["speed"].load()
    phase, counts = speed["phase"].values, {"distance": [], "from hit rates": []}
    for bins in (24, 32, 48, 64, 96, 128, "auto"):
        pairs = lv.association(speed.drop_vars("phase"), bins=bins)
        hit_rates = pairs["association"].values
        hit_rate_distances = (
            (hit_rates.diagonal() + hit_rates.diagonal()[:, None]) / 2 - hit_rates
        ).clip(0)
        counts["distance"].append(int(count_correct_items(squareform(pairs["distance"]), phase)))
        counts["from hit rates"].append(
            int(count_correct_items(squareform(hit_rate_distances), phase))
        )
    for name, row in counts.items():
        target = 12 if name == "distance" else None
        report_result(f"Isabel, 24 to 256 bins, {name}", row, min(row), at_least=target)


def bench_textures():
    rng = np.random.default_rng(0)
    fields = [
        ndimage.gaussian_filter(rng.normal(size=(48,) * 3), w, mode="wrap") for w in (1, 2, 3)
    ]
    ordered = np.sort(fields[0], axis=None)
    fields = [ordered[f.ravel().argsort().argsort()].reshape(f.shape) for f in fields]
    copies = np.array([np.roll(f, shift, (0, 1, 2)) for f in fields for shift in (0, 9, 19, 31)])
    truth = np.repeat(range(3), 4)
    pairs = lv.association(xr.DataArray(copies, dims=["time", "z", "y", "x"]))
    correct_count = count_correct_items(squareform(pairs["distance"]), truth)
    euclidean_count = count_correct_items(pdist(copies.reshape(12, -1)), truth)
    report_result(
        "3 textures of one histogram, 4 shifts",
        f"{correct_count} of 12 correct; Euclidean {euclidean_count}",
        correct_count,
        12,
    )


def score_methods(volume, truth):
    """Return (adjusted Rand index, cluster count) of three methods.

    These are `classify`, the same clustering on values, and DBSCAN on values at its best eps.
    """
    model = lv.Voxel2Vec().fit(volume)
    symbols, names = model.vectors_, list(model.edges_)
    values = np.column_stack([symbols[name] / np.ptp(model.edges_[name]) for name in names])
    cluster_values = functools.partial(
        cluster_symbols, values, symbols["voxels"].values, model.counts_
    )
    bins = [len(edges) - 1 for edges in model.edges_.values()]

    def compute_codes(source):
        digits = [np.searchsorted(e[1:-1], source[k], "right") for k, e in model.edges_.items()]
        return np.ravel_multi_index(digits, bins, order="F").ravel()

    rows = np.searchsorted(compute_codes(symbols), compute_codes(volume))

    def score_labels(labels):
        return adjusted_rand_score(truth.values.ravel(), labels), labels.max() + 1

    dbscan_scores = []
    for eps in np.geomspace(0.003, 0.3, 12):
        with contextlib.suppress(lv.InputError):  # every symbol is noise at this eps
            dbscan_scores.append(score_labels(cluster_values(eps).labels[rows]))
    classify_score = score_labels(model.classify(volume)["label"].values.ravel())
    return [classify_score, score_labels(cluster_values().labels[rows]), max(dbscan_scores)]


def bench_materials():
    for material_count, noise, variable_count in [
        (3, 0.3, 1),
        (3, 0.5, 1),
        (5, 0.45, 1),
        (3, 0.6, 2),
    ]:
        rows = []
        for seed in range(10, 18):
            volume = lv.datasets.materials(64, material_count, noise, seed).to_dataset()
            if variable_count == 2:
                perturbation = np.random.default_rng(seed).normal(
                    0, noise, volume["material"].shape
                )
                volume["second"] = (volume["material"] == 1) + perturbation
            rows.append(score_methods(volume, volume["material"]))
        rows = np.array(rows)
        summary = rows[..., 0].mean(axis=0), (rows[..., 1] == material_count).sum(axis=0)
        parts = zip(("classify", "by value", "DBSCAN alone"), *summary, strict=True)
        cells = {name: f"{index:.2f}, {correct_count} of 8" for name, index, correct_count in parts}
        report_result(
            f"{material_count} materials, noise {noise}, {variable_count} variables", cells
        )


def bench_arctic():
    ocean = lv.open_volume(get_data_path("volumes/Arctic20_1to5Feb_2016.nc"))[
        ["temperature", "salinity"]
    ]
    runs = [lv.Voxel2Vec(seed=k).fit(ocean).classify(ocean)["label"].values for k in range(8)]
    labels = runs[0]
    sizes = [
        np.bincount(ndimage.label(step == k, np.ones((3, 3, 3)))[0].ravel(), minlength=2)[1:]
        for step in labels
        for k in range(labels.max() + 1)
    ]
    water_voxel_count = (labels >= 0).sum()
    largest, in_large_components = (
        sum(s.max() for s in sizes),
        sum(s[s >= 100].sum() for s in sizes),
    )
    text = f"{largest / water_voxel_count:.0%} in the largest component of each, "
    text += f"{in_large_components / water_voxel_count:.0%} in components of 100 voxels or more"
    report_result(f"Arctic, {labels.max() + 1} water masses", text)
    pairs = itertools.combinations([run[labels >= 0] for run in runs], 2)
    agreement = np.mean([adjusted_rand_score(a, b) for a, b in pairs])
    counts = [int(run.max()) + 1 for run in runs]
    report_result(
        "Arctic, 8 seeds", f"{counts} masses; adjusted Rand index between them {agreement:.2f}"
    )


def bench_heavy_tails():
    volume = lv.datasets.materials(64, 3, 0.2)
    density = 100**volume
    for binning in ("auto", "even"):
        labels = lv.Voxel2Vec(binning=binning).fit(density).classify(density)["label"]
        index = adjusted_rand_score(volume["material"].values.ravel(), labels.values.ravel())
        report_result(f"3 log-normal phases, binning {binning}", f"{index:.2f}")
