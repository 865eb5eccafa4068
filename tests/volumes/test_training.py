import numpy as np
import pytest

import lvdask as lv
from lvdask.volumes import training
from lvdask.volumes.clustering import normalise_rows
from tests.volumes import reference


@pytest.mark.parametrize(("adaptive", "self_paced"), [(True, True), (False, False)])
def test_the_table_gives_the_similarity_map_of_training_on_voxels(
    create_smooth_field, monkeypatch, adaptive, self_paced
):
    volume = create_smooth_field(2.5, shape=(16, 16, 16))
    model = lv.Voxel2Vec(
        32, binning="quantile", adaptive=adaptive, self_paced=self_paced, periodic=True
    )
    exact = model.fit(volume).similarity().values
    codes = reference.compute_codes([volume.values], [model.edges_["field"]])
    directions = normalise_rows(reference.train_skip_gram(codes, adaptive, self_paced))
    expected = (directions @ directions.T).clip(0)
    monkeypatch.setattr(training, "_MAX_EXACT_SYMBOLS", 0)
    for actual in (exact, model.fit(volume).similarity().values):
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.97
        assert np.abs(actual - expected).mean() < 0.06


def create_objective(model, **settings):
    trainer = training.Trainer(26, 16, 3, 1e-5, seed=0, penalty=0, steps=1, **settings)
    objective = training.Objective(model._get_vocabulary().table, trainer)
    vectors = (
        np.random.default_rng(0)
        .normal(0, 0.4, (2 * len(objective.centre_weights), 16))
        .astype("f4")
    )
    return objective, vectors


@pytest.mark.parametrize("adaptive", [True, False])
def test_the_sampled_gradient_averages_to_the_exact_one(create_smooth_field, adaptive):
    objective, vectors = create_objective(
        lv.Voxel2Vec(24).fit(create_smooth_field()), adaptive=adaptive, self_paced=True
    )
    sampled, exact = (
        training.SampledGradient(objective, np.random.default_rng(0)),
        training.ExactGradient(objective),
    )
    # With a threshold, the estimated softmax changes which negatives are skipped.
    for threshold, tolerance in ((np.inf, 0.01), (0.02, 0.2)):
        expected, total = np.zeros((2, *vectors.shape), np.float32)
        vector_weights = exact(vectors, np.float32(threshold), expected)
        actual = np.mean([sampled(vectors, np.float32(threshold), total) for _ in range(2000)], 0)
        assert np.linalg.norm(total / 2000 - expected) < tolerance * np.linalg.norm(expected)
        assert np.linalg.norm(actual - vector_weights) < tolerance * np.linalg.norm(vector_weights)
    centres, contexts = np.split(vectors, 2)
    assert abs(np.mean(sampled.softmax_sums / np.exp(centres @ contexts.T).sum(axis=1)) - 1) < 0.05


def test_adaptive_negatives_avoid_a_symbol_and_its_context(create_smooth_field):
    model = lv.Voxel2Vec(24).fit(create_smooth_field(3))
    plain, adaptive = (
        training.ExactGradient(create_objective(model, adaptive=flag, self_paced=False)[0]).negative
        for flag in (False, True)
    )
    assert (adaptive.diagonal() == 0).all()
    assert (adaptive.diagonal(1) < 0.2 * plain.diagonal(1)).all()
    np.testing.assert_allclose(adaptive.sum(axis=1), plain.sum(axis=1), rtol=0.05)


@pytest.mark.parametrize(
    "switch", [{"adaptive": False}, {"self_paced": False}, {"subsample": None}, {"penalty": 0}]
)
def test_each_strategy_can_be_disabled(create_smooth_field, switch):
    on, off = (
        lv.Voxel2Vec(32, **given).fit(create_smooth_field()).similarity() for given in ({}, switch)
    )
    assert 1e-3 < np.abs(on - off).max() < 0.9
