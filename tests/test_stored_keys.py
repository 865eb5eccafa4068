"""The keys that each kind of result writes. Renaming an identifier must not change them."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import lvdask as lv
from lvdask.insitu import state
from lvdask.insitu.regression import MODEL_KEYS, Model
from lvdask.latent.optics import ORDERING_KEYS, Ordering
from lvdask.learning.training import TrainingCheckpoint, minimize_loss
from lvdask.objects.measure.meshes import CoordinateSystem
from lvdask.shapes.collection import SPACE_KEYS
from lvdask.storage import format

FIXTURES = Path(__file__).parent / "fixtures"
VECTORS = np.random.default_rng(0).random((64, 2))
VOLUME = xr.DataArray(np.pad(np.ones((3, 3, 3)), 2), dims=("z", "y", "x"), name="heat")

SHAPE_COLUMNS = (
    "area cavity level points triangles volume wraps x x_max x_min y y_max y_min z z_max z_min"
)
# For each kind: the parameters, the variables and the attributes.
STORED_KEYS = {
    "Autoencoder": (
        "dim hidden latent_dim max_steps sample seed window",
        "bias_0 bias_1 bias_2 bias_3 loss low span weight_0 weight_1 weight_2 weight_3",
        "columns depth",
    ),
    "ClusterTree": ("sample seed", "center name node parent size", "columns next_node"),
    "KMeans": ("k sample seed", "center inertia size", "columns"),
    "ParameterStudy": (
        "limits metric min_size notes rows seed",
        "algorithm border core eps inertia k kmeans_count level min_samples n_clusters noise order "
        "owner pca reachability row silhouette spacing valley vector",
        "columns",
    ),
    "PatchAutoencoder": (
        "attributes latent_dim max_steps n_patches radius relative seed",
        "center direct_weight hidden_bias hidden_weight knee latent_bias latent_weight loss mean "
        "radius relative scale spread_bias spread_weight value_bias value_weight",
        "schema variables",
    ),
    "Probe": (
        "numbers scalar settings variables",
        "locations peaks_0_height peaks_0_opening peaks_0_rise peaks_0_slope peaks_0_top "
        "peaks_0_top_time record_0_clock record_0_count record_0_high record_0_low record_0_total "
        "regression_0_recent regression_0_space regression_0_time verdict_0_promise "
        "verdict_0_radii",
        "",
    ),
    "ShapeAutoencoder": (
        "batch_size bottleneck depth kl_weight latent_dim max_steps seed width",
        "centre held_out loss reduction score weight",
        "name",
    ),
    "ShapeIndex": ("columns exact name seed", "code", ""),
    "Shapes": (
        "columns sources spaces",
        f"axis faces fingerprint normals source space vertices {SHAPE_COLUMNS}",
        "",
    ),
    "Voxel2Vec": (
        "adaptive binning bins latent_dim negatives penalty periodic seed self_paced spatial_dims "
        "steps subsample window",
        "code context_vector edges n_edges pair_count pair_starts pair_symbol size vector voxels",
        "field_units names window_xyz",
    ),
}


def create_tree():
    tree = lv.ClusterTree().fit(VECTORS)
    tree.split(tree.root)
    return tree


def create_probe():
    probe = lv.insitu.Probe(np.sqrt, locations=range(10), thresholds=[0.1])
    probe.end(time=0.5)
    return probe


def create_shape_autoencoder():
    shapes = lv.extract_shapes(VOLUME, levels=[0.3, 0.6], min_points=1)
    return lv.ShapeAutoencoder(8, depth=4, width=4, max_steps=1, batch_size=2).fit(shapes)


FACTORIES = {
    "Autoencoder": lambda: lv.Autoencoder([4], 2, max_steps=1).fit(VECTORS),
    "ClusterTree": create_tree,
    "KMeans": lambda: lv.KMeans(2).fit(VECTORS),
    "ParameterStudy": lambda: lv.study_parameters(VECTORS, embeddings=[]),
    "PatchAutoencoder": lambda: lv.PatchAutoencoder(radius=9.0, n_patches=64, max_steps=1).fit(
        lv.datasets.halos(500)
    ),
    "Probe": create_probe,
    "ShapeAutoencoder": create_shape_autoencoder,
    "ShapeIndex": lambda: lv.ShapeIndex(np.eye(3)),
    "Shapes": lambda: lv.extract_shapes(VOLUME, levels=[0.5], min_points=1),
    "Voxel2Vec": lambda: lv.Voxel2Vec(steps=1).fit(VOLUME),
}


def save_and_read(obj, directory):
    lv.save(obj, directory / "result.zarr")
    return format.read_result(directory / "result.zarr")


def test_every_storable_class_is_listed():
    classes = [getattr(module, name) for module in (lv, lv.insitu) for name in module.__all__]
    assert {cls.__name__ for cls in classes if hasattr(cls, "_to_stored")} == set(STORED_KEYS)


@pytest.mark.parametrize("kind", STORED_KEYS)
def test_kind_writes_its_keys(kind, tmp_path):
    stored_kind, params, data = save_and_read(FACTORIES[kind](), tmp_path)
    assert stored_kind == kind
    assert [set(params), set(data.variables), set(data.attrs)] == [
        set(keys.split()) for keys in STORED_KEYS[kind]
    ]
    assert type(lv.load(tmp_path / "result.zarr")).__name__ == kind


def test_header_keys(tmp_path):
    lv.save(VOLUME, tmp_path / "result.zarr")
    header = format.read_header(tmp_path / "result.zarr")
    assert set(header) == {"format", "kind", "params", "version", "entries", "schema"}
    assert set(header["schema"]) == {"variables", "coords", "indexes", "attrs"}
    assert set(header["schema"]["variables"]["heat"]) == {"kind", "cf_attrs", "steps", "attrs"}


def test_nested_keys_of_probe(tmp_path):
    params = save_and_read(create_probe(), tmp_path)[1]
    expected_numbers = (
        "iteration skipped converged samples time named attrs gaps_0 record_0_samples "
        "record_0_stride peaks_0_samples peaks_0_start peaks_0_now peaks_0_rest peaks_0_noise "
        "regression_0_samples regression_0_origin verdict_0_converged verdict_0_points "
        "verdict_0_samples"
    )
    expected_settings = "range thresholds watch end_time tolerance order lag batch history"
    assert set(params["numbers"]) == set(expected_numbers.split())
    assert set(params["settings"]) == set(expected_settings.split())


def test_nested_keys_of_shapes(tmp_path):
    (space,) = save_and_read(FACTORIES["Shapes"](), tmp_path)[1]["spaces"]
    assert set(space) == {"names", "units", "unit", "factors", "spherical", "down"}


def test_key_maps_cover_every_field():
    probe = create_probe()
    (analysis,), (verdict,) = probe._analyses.values(), probe._monitors.values()
    for component, keys in [
        (analysis.record, state.RECORD_KEYS),
        (analysis.peaks, state.PEAKS_KEYS),
        (analysis.regression, state.REGRESSION_KEYS),
        (verdict, state.CONVERGENCE_KEYS),
    ]:
        assert {name for name in vars(component) if not name.startswith("_")} == set(keys)
    assert set(MODEL_KEYS) == set(Model._fields)
    assert set(MODEL_KEYS.values()) == {"lag", "intercept", "upstream", "own", "error"}
    assert set(ORDERING_KEYS) == set(Ordering._fields)
    assert set(SPACE_KEYS) == {field.name for field in dataclasses.fields(CoordinateSystem)}


def test_training_checkpoint_layout(tmp_path):
    parameter = torch.tensor([1.0], requires_grad=True)
    minimize_loss(
        [parameter],
        lambda step: 2 * parameter.sum(),
        learning_rate=0.25,
        max_steps=1,
        validate=parameter.sum,
        checkpoint=TrainingCheckpoint(tmp_path / "state.zarr", "key"),
    )
    stored = lv.load(tmp_path / "state.zarr")
    assert (set(stored), set(stored.attrs)) == (
        {"tensors", "step", "slowdowns", "score"},
        {"training"},
    )
    # The parameter, Adam's mean and mean square, the step count, and the best parameter.
    np.testing.assert_allclose(stored["tensors"], [0.75, 0.2, 0.04, 1, 0.75], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "volume_view_format_1.zarr",
            {
                "levels": [12, 5],
                "n_blocks": 2,
                "selected": [0, 1],
                "min_share": 0.05,
                "pair": [2, 1],
                "position": {"time": 2, "x": 3, "y": 3, "z": 3},
            },
        ),
        (
            "particle_view_format_1.zarr",
            {"node": 2, "color": "cluster (tree)", "box": [[1, 2, 3], 4], "lassoed": [3, 5]},
        ),
    ],
)
def test_saved_view_is_restored_and_saved_with_the_same_keys(tmp_path, name, expected):
    lv.explore(FIXTURES / name).save(tmp_path / "view.zarr")
    assert json.loads(lv.load(tmp_path / "view.zarr").attrs["lvdask_view"]) == expected
