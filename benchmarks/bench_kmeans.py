"""k-means compared with scikit-learn's, on the same number of rows and with the same tolerance."""

import functools

import numpy as np
import xarray as xr
from sklearn.cluster import KMeans, kmeans_plusplus

import lvdask as lv
from benchmarks.harness import Peer, compare_with_peer, measure_median_time, report_result

# lvdask's defaults, which the peer is given too.
SAMPLE_SIZE = 2**16
SEEDING_ROW_COUNT = 2**12
TOLERANCE = 1e-3


def create_blobs(row_count, centre_std, seed=0):
    """Return (row_count, 16) float32 rows from 8 Gaussian clusters of unit variance."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(0, centre_std, (8, 16)).astype(np.float32)
    labels = rng.integers(8, size=row_count)
    return centres[labels] + rng.standard_normal((row_count, 16), np.float32)


def sample_rows(rows, size):
    """Return `size` random rows, or all rows if there are no more or `size` is None."""
    if size is None or size >= len(rows):
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), size, replace=False)]


def seed_centroids(rows, k, random_state):
    return kmeans_plusplus(sample_rows(rows, SEEDING_ROW_COUNT), k, random_state=random_state)[0]


def compare_kmeans(name, rows, sample_size, target=None, repeats=3):
    """Compare fitting `sample_size` rows (None: all) and labelling all rows."""
    z = xr.DataArray(rows, dims=["particle", "latent"])
    model = lv.KMeans(8, sample=sample_size)
    peer_model = KMeans(8, init=seed_centroids, n_init=1, tol=TOLERANCE, random_state=0)

    def compute_peer_labels():
        sample = sample_rows(rows, sample_size)
        peer_model.fit(sample)
        return peer_model.labels_ if sample is rows else peer_model.predict(rows)

    difference = "1 initialisation to lvdask's 6"
    peer = Peer("scikit-learn", compute_peer_labels, difference, is_serial=False)
    compare_with_peer(name, lambda: model.fit(z).predict(z), peer, target, repeats)
    # Summed in float64, as scikit-learn's float32 sum loses precision over millions of rows.
    labels = peer_model.predict(rows)
    peer_inertia = np.square(rows - peer_model.cluster_centers_[labels]).sum(dtype=np.float64)
    ratio = model.inertia_ / peer_inertia
    report_result(name, {"Inertia over scikit-learn's": f"{ratio:.4f}"}, ratio, at_most=1.01)


def compare_on_large_inputs(sample_size):
    compare_kmeans("2M x 16, distinct clusters", create_blobs(2_000_000, 4), sample_size, 2)
    compare_kmeans("2M x 16, overlapping clusters", create_blobs(2_000_000, 0.5), sample_size, 2)
    ds = lv.datasets.halos(2_000_000)
    latent = lv.PatchAutoencoder(radius=0.5).fit(ds).transform(ds).values
    compare_kmeans("2M x 16 latent vectors", latent, sample_size, 2)


def bench_fit_all_rows():
    compare_on_large_inputs(None)


def bench_fit_sample():
    compare_on_large_inputs(SAMPLE_SIZE)


def bench_small_inputs():
    for row_count in (2000, 20_000, 60_000, 200_000):
        for kind, centre_std in (("distinct", 4), ("overlapping", 0.5)):
            name = f"{row_count // 1000}k x 16, {kind} clusters"
            compare_kmeans(name, create_blobs(row_count, centre_std), SAMPLE_SIZE, repeats=9)


def bench_automatic_k():
    for row_count in (20_000, 2_000_000):
        rows, model = create_blobs(row_count, 2), lv.KMeans("auto")
        elapsed = measure_median_time(functools.partial(model.fit, rows))
        text = f"{elapsed:.3g} s; {model.k_} of 8 clusters"
        report_result(f'k="auto", {row_count:,} x 16', text, elapsed, at_most=1)


def bench_small_cluster():
    exact_count = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        rows = create_blobs(2_000_000, 0.5, seed)
        members = rng.choice(len(rows), 2000, replace=False)
        rows[members, seed] += 40
        labels = lv.KMeans(8, seed=seed).fit_predict(rows)
        exact_count += np.array_equal(np.flatnonzero(labels == 7), np.sort(members))
    text = f"recovered exactly for {exact_count} of 10 seeds"
    report_result("a cluster of 0.1% of the rows", text, exact_count, at_least=10)
