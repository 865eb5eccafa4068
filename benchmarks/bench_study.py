"""The parameter study: its sweep compared with scikit-learn's OPTICS, and its accuracy."""

import numpy as np
import pandas as pd
from sklearn.cluster import DBSCAN, OPTICS, KMeans, cluster_optics_dbscan
from sklearn.metrics import adjusted_rand_score

import lvdask as lv
from benchmarks import study_data
from benchmarks.bench_kmeans import create_blobs
from benchmarks.harness import (
    Peer,
    compare_with_peer,
    get_data_path,
    measure_median_time,
    report_result,
    time_call,
)
from lvdask.latent import optics

# Not used for tuning. Of the seeds of `create_single_cluster`, those below 132 were.
TEST_SEEDS = range(100, 120)


def bench_sweeps():
    rows, min_samples = create_blobs(20_000, 2).astype(np.float64), [4, 6, 10, 16, 25, 40, 64, 100]
    results = {}

    def run_sweep(rows=rows):
        orderings = optics.compute_orderings(optics.build_neighbour_graph(rows, 100), min_samples)
        results.update(orderings=orderings, eps=optics.create_eps_grid(orderings, 50))
        optics.sweep_eps(orderings, results["eps"], 1)

    run_sweep(rows[:500])
    peer_model = OPTICS(min_samples=16)
    difference = "one min_samples, and no eps sweep"
    peer = Peer("scikit-learn OPTICS", lambda: peer_model.fit(rows), difference, is_serial=True)
    compare_with_peer(
        "8 min_samples x 50 eps, 20k x 16", run_sweep, peer, 2, repeats=1, warm_up=False
    )
    ordering, match_count = results["orderings"][3], 0
    for eps in results["eps"]:
        expected = cluster_optics_dbscan(
            reachability=peer_model.reachability_,
            core_distances=peer_model.core_distances_,
            ordering=peer_model.ordering_,
            eps=eps,
        )
        core = peer_model.core_distances_ <= eps
        match_count += (
            adjusted_rand_score(
                expected[core], optics.extract_clusters(ordering, eps, "dbscan")[core]
            )
            == 1
        )
    report_result(
        "the same clusters on core points", f"at {match_count} of 50 eps", match_count, at_least=50
    )


def report_family(family, seeds=TEST_SEEDS):
    covered_count, widths, rand_indices, exact_count = 0, [], [], 0
    for seed in seeds:
        z, truth = family(seed)
        study, k = lv.study_parameters(z), truth.max() + 1
        exact_count += lv.KMeans("auto").fit(z).k_ == k
        low, high = study.n_clusters or (0, 0)
        covered_count += low <= k <= high
        if not low <= k <= high:
            report_result(f"  seed {seed}, {k} clusters", f"{study.n_clusters or study.status}")
        if study.n_clusters:
            widths.append(high - low)
            rand_indices.append(
                adjusted_rand_score(truth[truth >= 0], study.predict(z)[truth >= 0])
            )
    name, seed_count = family.__name__.removeprefix("create_"), len(seeds)
    report_result(
        f"{name}: the range contains the true count",
        f"in {covered_count} of {seed_count}",
        covered_count,
        at_least=0.9 * seed_count,
    )
    report_result("  mean width", f"{np.mean(widths):.2f}", np.mean(widths), at_most=3.5)
    report_result("  mean adjusted Rand index", f"{np.mean(rand_indices):.3f}")
    report_result('  k="auto" is exact', f"in {exact_count} of {seed_count}")


def bench_counts():
    report_family(study_data.create_mixed)
    for family in (study_data.create_solids, study_data.create_warped, study_data.create_crowded):
        report_family(family, TEST_SEEDS[:10])


def bench_no_structure():
    for offset, name in enumerate(("Gaussian", "stretched", "box", "heavy tails", "skewed", "arc")):
        sets = [study_data.create_single_cluster(seed) for seed in range(120 + offset, 144, 6)]
        statuses = [lv.study_parameters(z).status for z in sets]
        correct_count, single_cluster_count = (
            statuses.count("no structure"),
            sum(lv.KMeans("auto").fit(z).k_ == 1 for z in sets),
        )
        cells = {
            '"no structure"': f"{correct_count} of {len(sets)}",
            'k="auto" gives 1': f"{single_cluster_count} of {len(sets)}",
        }
        report_result(f"one cluster: {name}", cells, correct_count, at_least=len(sets))


def bench_mnist():
    table = pd.read_csv(get_data_path("latent/mnist_5k.csv.gz"), header=None).to_numpy()
    pixels, digits = table[:, :-1], table[:, -1]
    for seed in (3, 4):  # seeds 0 to 2 were used for tuning
        model = lv.Autoencoder([400], 8, seed=seed).fit(pixels)
        z = model.transform(pixels)
        study = lv.study_parameters(z, seed=seed)
        report_result(f"seed {seed}: held-out error", f"{model.loss_:.4f}; the paper 0.0216")
        report_result(
            "  clusters", f"{study.n_clusters or study.status}; the paper 11 to 18; true count 10"
        )
        peers = {
            "OPTICS": OPTICS(min_samples=20, eps=1.85, cluster_method="dbscan"),
            "DBSCAN": DBSCAN(2.0, min_samples=20),
            "k-means": KMeans(11, init="random", n_init=20, random_state=0),
        }
        peer_scores = {
            method: adjusted_rand_score(digits, peer.fit_predict(z))
            for method, peer in peers.items()
        }
        # The paper's eps are in the units of its own latent space, so the best eps is reported too.
        peer_scores["DBSCAN at its best eps"] = max(
            adjusted_rand_score(
                digits, study.labels("dbscan", eps=eps, min_samples=20).sortby("row")
            )
            for eps in study.sweeps["eps"].values[::2]
        )
        rand_index = adjusted_rand_score(digits, study.predict(z)) if study.recommended else 0
        text = f"{rand_index:.3f} by {next(iter(study.recommended), None)}; "
        text += ", ".join(f"{name} {value:.3f}" for name, value in peer_scores.items())
        report_result(
            "  adjusted Rand index", text, rand_index / max(peer_scores.values()), at_least=1
        )


def bench_real_latents():
    ds = lv.open_particles(get_data_path("particles/abacus_mini.nc"))
    z = lv.PatchAutoencoder(["vx", "vy", "vz"], radius=0.32).fit(ds).transform(ds).compute()
    study = lv.study_parameters(z)
    print(study)
    for method in study.recommended:
        index = adjusted_rand_score(ds["in_group"], study.predict(z, method))
        report_result(
            f"Abacus patches, {method}", f"adjusted Rand index to halo members {index:.2f}"
        )
    report_result('  k="auto"', lv.KMeans("auto").fit(z).k_)
    (head,) = lv.open_volume(get_data_path("volumes/headsq/quarter.nhdr")).data_vars.values()
    symbols = lv.Voxel2Vec().fit(head).vectors_
    print(study := lv.study_parameters(symbols, metric="cosine"))
    if study.recommended:
        values = symbols[head.name].to_series().groupby(study.predict(symbols).values)
        report_result("head CT symbols", values.agg(["min", "max"]).to_numpy().tolist())


def bench_times():
    z = create_blobs(2_000_000, 2)
    study = lv.study_parameters(z, embeddings=[])
    for name, run in {
        "a study of 2M x 16, without embeddings": lambda: lv.study_parameters(z, embeddings=[]),
        "  narrowing eps": lambda: study.narrow(eps=study.ranges["dbscan"]["eps"]),
        "  labelling 200k rows by valleys": lambda: study.predict(z[:200_000], "valleys"),
    }.items():
        report_result(name, f"{measure_median_time(run, 1):.3g} s")
    report_result(
        "  with t-SNE", f"{time_call(lambda: lv.study_parameters(z, embeddings=['tsne'])):.3g} s"
    )
