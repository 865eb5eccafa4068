"""Particle features: friends-of-friends, the cluster tree and tracking."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage
from scipy.spatial import KDTree
from sklearn.cluster import DBSCAN

import lvdask as lv
from benchmarks import baselines
from benchmarks.harness import (
    Peer,
    compare_with_peer,
    get_data_path,
    measure_median_time,
    report_result,
    start_two_workers,
    time_call,
)
from benchmarks.particle_data import (
    compute_best_f1,
    create_particles,
    get_positions,
    label_with_scipy,
    load_abacus,
    sample_salt_particles,
)
from lvdask.datamodel.box import Box


def compare_labelling(name, ds, eps, target=None, repeats=3):
    position, side = get_positions(ds)
    peer = Peer(
        "SciPy query_pairs and connected_components",
        lambda: label_with_scipy(position, side, eps),
        "the same groups",
        is_serial=True,
    )
    compare_with_peer(name, lambda: lv.separate(ds, eps=eps).compute(), peer, target, repeats)


def bench_friends_of_friends():
    ds = load_abacus()
    compare_labelling("Abacus at 0.1", ds, 0.1, target=4, repeats=7)
    counts = {
        int(lv.separate(ds.chunk(particle=size), eps=0.1, min_size=20).max().compute()) + 1
        for size in (-1, 50_000, 7000)
    }
    report_result(
        "groups of 20 or more, in three chunkings",
        f"{counts}; SciPy {(np.bincount(label_with_scipy(*get_positions(ds), 0.1)) >= 20).sum()}",
    )
    compare_labelling(
        "2M, synthetic halos, 0.2 spacings", lv.datasets.halos(2_000_000), 0.16, repeats=1
    )
    compare_labelling(
        "20k, synthetic halos, 0.2 spacings", lv.datasets.halos(20_000), 0.74, repeats=9
    )


def bench_dbscan_and_measure():
    ds = lv.as_particles(load_abacus(), periodic=False)
    position = get_positions(ds)[0]
    compare_with_peer(
        "DBSCAN, Abacus, min_samples=10",
        lambda: lv.separate(ds, eps=0.1, min_samples=10).compute(),
        Peer(
            "scikit-learn DBSCAN",
            lambda: DBSCAN(0.1, min_samples=10, n_jobs=-1).fit(position),
            "expands the clusters on 1 core",
            is_serial=False,
        ),
        repeats=1,
    )
    ds = lv.datasets.halos(2_000_000)
    groups = lv.separate(ds, eps=0.16).compute()
    table = lv.to_dataframe(ds).compute().drop(columns=["id", "in_halo"])

    def aggregate_with_pandas():
        is_member = groups.values >= 0
        return table[is_member].groupby(groups.values[is_member]).agg(["mean", "std", "min", "max"])

    compare_with_peer(
        "measure 2M",
        lambda: lv.measure(ds, groups),
        Peer(
            "pandas groupby",
            aggregate_with_pandas,
            "no periodic unwrapping or radius",
            is_serial=True,
        ),
    )
    with start_two_workers():
        lazy = ds.chunk(particle=500_000).persist()
        elapsed = measure_median_time(lambda: lv.separate(lazy, eps=0.16).data.max().compute())
        report_result("friends-of-friends 2M, 2 worker processes", f"{elapsed:.3g} s")


def bench_tree_split():
    ds = lv.datasets.halos(2_000_000)
    z = lv.PatchAutoencoder(radius=0.5).fit(ds).transform(ds).compute()
    tree, node = lv.ClusterTree().fit(z), 0
    for name in ("the root of 2M x 16", "its largest child", "its largest grandchild"):
        elapsed = measure_median_time(lambda node=node: (tree.split(node, 2), tree.revoke(node)))
        report_result(f"split {name}", f"{elapsed:.3g} s", elapsed, at_most=0.5)
        node = tree.split(node, 2)[0]


def create_moving_halos(steps=11):
    """Return Abacus advected by a shear flow, its halos' true centres by step, and their radii.

    The flow moves a particle up to 0.26 per step. Each step adds a random walk of 0.01 per axis to
    the positions and 10% to the velocities, drops 5% of the particles and shuffles the rest.
    """
    ds, rng = load_abacus(), np.random.default_rng(0)
    halos = pd.read_csv(get_data_path("particles/abacus_mini_halos.csv"))
    position, side = get_positions(ds)
    centres = (halos[["x", "y", "z"]].to_numpy() + 16) % side
    tree = KDTree(position, boxsize=side)
    radii = np.array(
        [tree.query(c, [n])[0][0] for c, n in zip(centres, halos.iloc[:, -1], strict=True)]
    )
    velocity = np.column_stack([ds[name] for name in ("vx", "vy", "vz")])

    def advect(points):
        return points + 0.15 * np.sin(2 * np.pi / side * np.roll(points, 1, axis=1))

    series, truth = [], []
    for _ in range(steps):
        rows = rng.permutation(len(position))[: int(0.95 * len(position))]
        columns = dict(zip(("vx", "vy", "vz"), velocity[rows].T.copy(), strict=True))
        series.append(create_particles(position[rows] % side, (0, side), True, **columns))
        truth.append(centres)
        position, centres = (
            advect(position) + rng.normal(0, 0.01, position.shape),
            advect(centres),
        )
        velocity = velocity + 0.1 * velocity.std() * rng.standard_normal(velocity.shape, np.float32)
    return series, np.stack(truth, axis=1), radii


def bench_tracking_halos():
    series, truth, radii = create_moving_halos()
    model, box = lv.PatchAutoencoder().fit(series[0]), Box.from_attrs(series[0].attrs, 3)
    centres, widths = truth[:, 0], 3 * radii

    def report_error(name, tracked, target=None):
        errors = np.linalg.norm(box.to_minimum_image(tracked - truth)[:, -1], axis=1) / radii
        errors = np.nan_to_num(errors, nan=np.inf)
        text = f"median {np.median(errors):.3f} radii; {(errors < 0.5).mean():.0%} within 0.5"
        report_result(
            name, f"{text}; {np.isinf(errors).mean():.0%} lost", np.median(errors), at_most=target
        )

    report_error(
        f"{len(radii)} halos after ten steps",
        lv.track(series, model, centres, widths)["center"].values,
        0.5,
    )
    report_error(
        "  on raw attributes",
        baselines.track_raw_attributes(series, model.attributes_, centres, widths),
    )
    milliseconds = (
        1e3 * time_call(lambda: lv.track(series, model, centres, widths)) / truth[..., 0].size
    )
    report_result(
        "per feature and step, all in one call", f"{milliseconds:.2f} ms", milliseconds, at_most=10
    )
    single_times = [
        time_call(lambda k=k: lv.track(series, model, centres[k], widths[k]))
        for k in range(0, len(radii), 20)
    ]
    milliseconds = 1e3 * np.median(single_times) / len(series)
    report_result(
        "per feature and step, one call each (median)",
        f"{milliseconds:.2f} ms",
        milliseconds,
        at_most=10,
    )


def bench_fingers():
    """The fingers are defined as a concentration above 10 below the source layer."""
    ds, radius = sample_salt_particles(25), 0.05 * 63
    truth = (ds["concentration"] > 10) & (ds["z"] < 55)
    model = lv.PatchAutoencoder(radius=radius).fit(ds)
    descriptors = {
        "latent vectors": model.transform(ds).values,
        "neighbourhood mean": baselines.compute_neighbourhood_mean(ds, "concentration", radius),
        "patch PCA": baselines.compute_patch_pca(ds, "concentration", radius),
    }
    for name, z in descriptors.items():
        tree = lv.ClusterTree().fit(z)
        for node in tree.split(tree.root, 2):
            tree.split(node, 2)
        score = compute_best_f1(tree.predict(z).clip(min=3) - 3, truth)
        report_result(name, {"F1": f"{score:.2f}"})


def bench_finger_tracking():
    series = [sample_salt_particles(step) for step in range(25, 46)]
    ds, model = series[0], lv.PatchAutoencoder(radius=0.05 * 63).fit(series[::5])
    z = model.transform(ds).compute()
    tree = lv.ClusterTree().fit(z)
    water = tree.split(tree.root, 2)[0]
    # The fingers are connected by the source layer, so they separate only below it.
    fingers = tree.mask(z, tree.split(water, 2)[1]) & (ds["z"] < 46)
    table = lv.measure(ds, lv.separate(ds, fingers, eps=1.3, min_size=10))
    with xr.open_dataset(get_data_path("volumes/salt_fingers.nc")) as volume:
        field = volume["concentration"].sel(time=25, z=slice(None, 46)).values
    component_sizes = np.bincount(ndimage.label(field > 10)[0].ravel())[1:]
    report_result(
        "fingers below z = 46",
        f"{len(table)}; on the grid, {(component_sizes >= 10).sum()} above 10",
    )
    path = lv.track(series, model, table, width=10.0)
    depths = path["z"].isel(step=-1).values
    report_result(
        "tracked from step 25 to 45",
        f"{np.isfinite(depths).sum()} of {len(table)}, to z = {np.sort(depths).round()}",
    )
