"""Shape codes: retrieval, reconstruction, similar levels, and the speed of each stage."""

import tempfile
import time

import numpy as np
from scipy.spatial.transform import Rotation

import lvdask as lv
from benchmarks.harness import (
    get_data_path,
    measure_median_time,
    measure_peak_memory,
    report_result,
    time_call,
)

PARTS = ("both", "statistics", "learned", "bottleneck")


def load_psb(seed):
    """Return the labelled meshes, each randomly rotated, and their class indices."""
    data = np.load(get_data_path("shapes/labeled_psb_half.npz"))
    vertices, faces = (
        np.split(data[name], np.cumsum(data[f"n_{name}"])[:-1]) for name in ("vertices", "faces")
    )
    rotations = Rotation.from_quat(np.random.default_rng(seed).normal(size=(len(faces), 4)))
    meshes = zip(map(np.matmul, vertices, rotations.as_matrix()), faces, strict=True)
    return lv.Shapes.from_meshes(meshes), np.unique(data["label"], return_inverse=True)[1]


def load_head():
    (volume,) = lv.open_volume(get_data_path("volumes/headsq/quarter.nhdr")).values()
    return volume.compute()


def compute_precision(codes, labels, k=5):
    """Return each shape's precision at `k`: the percentage of its top matches in its own class."""
    index = lv.ShapeIndex(codes)
    matches = [index.query(row, k, distinct=False).index for row in range(len(labels))]
    return 100 * (labels[np.array(matches)] == labels[:, None]).mean(axis=1)


def compute_point_pair_histograms(shapes, seed=0):
    """Return baseline descriptors: histograms of distance and three angles of point pairs."""
    rng, rows = np.random.default_rng(seed), []
    for mesh in shapes:
        corners = mesh["vertices"].values[mesh["faces"].values]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        areas = np.linalg.norm(normals, axis=1)
        chosen = rng.choice(len(areas), 4096, p=areas / areas.sum())
        points = np.einsum("ij,ijk->ik", rng.dirichlet([1, 1, 1], 4096), corners[chosen])
        normals, (a, b) = normals[chosen] / areas[chosen, None], rng.integers(4096, size=(2, 10**5))
        lengths = np.linalg.norm(steps := points[a] - points[b], axis=1)
        steps /= lengths[:, None].clip(1e-300)
        pairs = (steps, normals[a]), (steps, normals[b]), (normals[a], normals[b])
        values = [(lengths / lengths.mean()).clip(max=2.5), *(np.vecdot(*pair) for pair in pairs)]
        ranges = [(0, 2.5), *[(-1 - 1e-9, 1 + 1e-9)] * 3]
        rows.append(np.sqrt(np.histogramdd(values, (10, 5, 5, 5), ranges)[0].ravel()))
    return np.array(rows)


def fit_and_report(shapes, seed=0, **options):
    model, start = lv.ShapeAutoencoder(seed=seed, **options), time.process_time()
    elapsed = time_call(lambda: model.fit(shapes))
    text = f"{elapsed:.0f} s; {time.process_time() - start:.0f} s of CPU"
    report_result(f"training on {len(shapes):,} shapes", text, elapsed, at_most=600)
    return model


def report_accuracy(name, table):
    mean = table.mean()
    text = f"{mean['accuracy']:.3f}; all occupied {mean['all_occupied']:.3f}"
    report_result(f"{name}: held-out accuracy", text, mean["accuracy"], at_least=0.85)
    for column in table:
        report_result(f"  {column}, by depth", " ".join(f"{value:.3f}" for value in table[column]))


def report_precision_by_part(name, model, shapes, labels):
    scores = {
        part: compute_precision(model.transform(shapes, part=part), labels).mean()
        for part in PARTS[:3]
    }
    scores["point pairs"] = compute_precision(compute_point_pair_histograms(shapes), labels).mean()
    report_result(name, {part: f"{score:.1f}%" for part, score in scores.items()})


def bench_retrieval(seeds=(0, 1, 2)):
    scores, tables = {}, []
    for seed in seeds:
        shapes, labels = load_psb(seed)
        model = fit_and_report(shapes, seed)
        untrained = lv.ShapeAutoencoder(max_steps=0, seed=seed).fit(shapes)
        codes = {part: model.transform(shapes, part=part) for part in PARTS}
        codes["learned, untrained"] = untrained.transform(shapes, part="learned")
        codes["point pairs"] = compute_point_pair_histograms(shapes, seed)
        for name, vectors in codes.items():
            precisions = compute_precision(vectors, labels)
            # The hyperparameters were tuned only on the queries of even classes.
            groups = slice(None), labels % 2 == 0, labels % 2 == 1, model.held_out_
            scores.setdefault(name, []).append([precisions[rows].mean() for rows in groups])
        tables.append(model.accuracy_)
    for name, rows in scores.items():
        mean, even, odd, held_out = np.mean(rows, axis=0)
        by_seed = " ".join(f"{row[0]:.1f}" for row in rows)
        cells = {
            "Mean": f"{mean:.1f}%",
            "Seeds": by_seed,
            "Even": f"{even:.1f}",
            "Odd": f"{odd:.1f}",
            "Held out": f"{held_out:.1f}",
        }
        report_result(f"top 5: {name}", cells, mean, at_least=85 if name == "both" else None)
    gain = np.mean(np.subtract(scores["learned"], scores["learned, untrained"])[:, 0])
    report_result("gain of the learned part from training", f"{gain:.1f} points", gain, at_least=10)
    report_accuracy("PSB", sum(tables) / len(tables))
    report_precision_by_part("synthetic solids, by the last PSB model", model, *create_solids())


def bench_unseen():
    """Train on every second mesh, and score the queries of the others."""
    shapes, labels = load_psb(0)
    model = fit_and_report(shapes[::2])
    codes = {part: model.transform(shapes, part=part).values for part in PARTS[:3]}
    for name, vectors in (codes | {"point pairs": compute_point_pair_histograms(shapes)}).items():
        # Among themselves, a query has only 4 others of its class.
        among_all, among_unseen = (
            compute_precision(vectors, labels)[1::2],
            compute_precision(vectors[1::2], labels[1::2], 4),
        )
        text = (
            f"{among_all.mean():.1f}% among all; {among_unseen.mean():.1f}% of 4 among themselves"
        )
        report_result(f"unseen queries: {name}", text)


def create_solids(size=32):
    return lv.datasets.solids(10, size=size), np.arange(10).repeat(10)


def bench_synthetic():
    shapes, labels = create_solids()
    model = fit_and_report(shapes)
    report_precision_by_part("synthetic solids", model, shapes, labels)
    report_accuracy("synthetic solids", model.accuracy_)
    report_precision_by_part("PSB, by that model", model, *load_psb(0))
    codes, finer = model.transform(shapes), model.transform(create_solids(56)[0])
    cosines = codes.values @ finer.values.T
    text = f"cosine {cosines.diagonal().mean():.3f}, minimum {cosines.diagonal().min():.3f}; "
    text += f"itself first {(cosines.argmax(axis=0) == np.arange(100)).mean():.0%}"
    report_result("meshed on 56³ and not 32³", text)


def bench_head():
    shapes = lv.extract_shapes(volume := load_head())
    model = fit_and_report(shapes)
    report_accuracy("head CT", model.accuracy_)
    matrix = lv.isosurface_similarity(codes := model.transform(shapes))
    skin, bone = slice(400, 900), slice(1150, 1600)
    within = [float(matrix.loc[part, part].mean()) for part in (skin, bone)]
    between = float(matrix.loc[skin, bone].mean())
    text = f"skin {within[0]:.2f}, bone {within[1]:.2f}, between {between:.2f}"
    report_result("mean similarity", text, min(within) - between, at_least=0.5)
    blocks = matrix["level"].groupby("block")
    ends = zip(blocks.min().values, blocks.max().values, strict=True)
    report_result("blocks", ", ".join(f"{low:.0f} to {high:.0f}" for low, high in ends))

    # Negated, so that normals face inwards; with noise; and with its axes swapped.
    other = -(volume + np.random.default_rng(0).normal(0, 20, volume.shape))
    other = other.rename(dict(zip(other.dims, np.roll(other.dims, 1), strict=True)))
    other = other.assign_coords({dim: other[dim].values for dim in other.dims})
    query_shapes = lv.extract_shapes(other, levels=-np.arange(300, 2200, 50))
    query_shapes = query_shapes[query_shapes.table.groupby("level")["points"].idxmax().to_numpy()]
    matches = lv.ShapeIndex(codes).query(model.transform(query_shapes), k=1)
    errors = np.abs(matches["level"].to_numpy() + query_shapes.table["level"].to_numpy())
    text = f"median {np.median(errors):.0f}, maximum {errors.max():.0f}; cosine "
    report_result("noisy, negated: error in level", text + f"{matches['similarity'].median():.2f}")


def bench_large():
    volume = lv.datasets.scattered_solids(10, size=24)
    with tempfile.TemporaryDirectory() as directory:
        levels = np.linspace(0.15, 0.7, 16)
        lv.extract_shapes(volume, levels=levels, min_points=100)[:15_000].save(
            f"{directory}/s.zarr"
        )
        shapes, results = lv.load(f"{directory}/s.zarr"), {}
        peak = measure_peak_memory(lambda: results.update(model=fit_and_report(shapes)))
        report_result("  its memory", f"{peak / 1e6:.0f} MB")
        start = time.process_time()
        peak = measure_peak_memory(lambda: results.update(codes=results["model"].transform(shapes)))
        text = f"{time.process_time() - start:.0f} s of CPU; {peak / 1e6:.0f} MB"
        report_result(f"encoding {len(shapes):,} saved shapes", text)
    report_query_times(results["codes"])


def report_query_times(codes):
    import faiss

    rng = np.random.default_rng(0)
    # The larger collection is the same codes, each many times with noise of length 0.3.
    replicated = np.tile(codes.values, (20, 1))
    replicated += rng.standard_normal(replicated.shape, np.float32) * np.float32(
        0.3 / replicated.shape[1] ** 0.5
    )
    for collection in (codes, replicated):
        rows = rng.choice(
            len(collection), 200 if collection is codes else 40, replace=False
        ).tolist()
        hashed, exact = (lv.ShapeIndex(collection, exact=exact) for exact in (False, True))
        for distinct in (True, False) if collection is codes else (False,):
            answers = {}
            for name, index in (("exact", exact), ("hashed", hashed)):

                def run_query(row, index=index, distinct=distinct):
                    return index.query(row, 10, distinct=distinct).index

                milliseconds, answers[name] = _time_queries(run_query, rows)
                pairs = zip(answers[name], answers["exact"], strict=True)
                recall = np.mean([matches.isin(expected).mean() for matches, expected in pairs])
                title = f"{len(collection):,} shapes, {name}, distinct={distinct}"
                report_result(
                    title,
                    f"{milliseconds:.2f} ms",
                    milliseconds,
                    at_most=1 if collection is codes else None,
                )
            report_result("  recall in the top 10", f"{recall:.3f}", recall, at_least=0.95)
        flat, vectors = faiss.IndexFlatIP(collection.shape[1]), exact.codes.values
        flat.add(vectors)
        milliseconds = _time_queries(
            lambda k, flat=flat, v=vectors: flat.search(v[k : k + 1], 11), rows
        )[0]
        report_result("  faiss.IndexFlatIP, indices only", f"{milliseconds:.2f} ms")


def _time_queries(run_query, rows):
    run_query(rows[0])
    times, answers = [], []
    for row in rows:
        start = time.perf_counter()
        answers.append(run_query(row))
        times.append(time.perf_counter() - start)
    return 1e3 * np.median(times), answers


def bench_speed():
    import torch

    from lvdask.objects.measure.meshes import CoordinateSystem
    from lvdask.shapes import layers
    from lvdask.shapes.network import build_batch
    from lvdask.shapes.point_clouds import sample_point_cloud

    shapes = load_psb(0)[0]
    model = lv.ShapeAutoencoder(max_steps=1).fit(shapes)
    # The baselines compute different results, so their times are reported without a ratio.
    for name, function in {
        "encoding 190 meshes": lambda: model.transform(shapes),
        "  another descriptor: point pairs, NumPy, 1 core": lambda: compute_point_pair_histograms(
            shapes
        ),
    }.items():
        report_result(name, f"{measure_median_time(function, 1):.3g} s")

    clouds = [
        sample_point_cloud(mesh, CoordinateSystem(), 6).points
        for mesh in shapes[::24]._read_meshes(slice(None))
    ]
    level = build_batch(clouds, np.tile(np.eye(3), (8, 1, 1)), 6, False).levels[6]
    sparse, weight, dense, dense_weight = (
        torch.ones(size, requires_grad=True)
        for size in ((len(level.slots), 16), (27 * 16, 16), (8, 16, 64, 64, 64), (16, 16, 3, 3, 3))
    )
    for name, function in {
        f"convolution and gradients, {len(sparse):,} octree nodes": lambda: (
            layers.convolve(sparse, weight, level).sum().backward()
        ),
        f"  torch conv3d, all {8 * 64**3:,} cells": lambda: (
            torch.nn.functional.conv3d(dense, dense_weight, padding=1).sum().backward()
        ),
    }.items():
        report_result(name, f"{1e3 * measure_median_time(function):.3g} ms")
