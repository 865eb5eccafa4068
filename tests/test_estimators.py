"""The estimators follow scikit-learn's conventions."""

import inspect

import numpy as np
import pytest
import sklearn.exceptions
import xarray as xr
from sklearn.base import clone, is_clusterer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

import lvdask as lv
from lvdask.core import errors
from lvdask.learning.estimator import Estimator

ESTIMATOR_NAMES = [name for name in lv.__all__ if hasattr(getattr(lv, name), "fit")]
LABELS = np.tile([0, 1, 0, 2, 0, 1], 10)
VECTORS = np.array([[0, 0], [9, 0], [0, 9]])[LABELS] + np.linspace(0, 0.1, 120).reshape(60, 2)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_unfitted_estimator_raises_the_errors_of_both_libraries(name, tmp_path):
    estimator = getattr(lv, name)()
    with pytest.raises(sklearn.exceptions.NotFittedError):
        check_is_fitted(estimator)
    with pytest.raises(errors.NotFittedError) as error:
        estimator.save(tmp_path / "model.zarr")
    assert isinstance(error.value, sklearn.exceptions.NotFittedError)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_second_parameter_of_fit_is_y(name):
    cls = getattr(lv, name)
    for method in {"fit", "fit_transform", "fit_predict"} & set(dir(cls)):
        assert list(inspect.signature(getattr(cls, method)).parameters)[2] == "y"


def test_pipeline_passes_labels_and_weights():
    steps = StandardScaler(), lv.Autoencoder([8], 4, max_steps=2), lv.KMeans(3)
    pipeline = clone(make_pipeline(*steps))
    pipeline.fit(VECTORS, LABELS, kmeans__weights=np.full(60, 2))
    assert is_clusterer(pipeline)
    assert pipeline[-1].sizes_.sum() == 120
    np.testing.assert_array_equal(pipeline.predict(VECTORS), LABELS)
    pipeline.set_params(kmeans__k=2)
    assert not hasattr(pipeline[-1], "cluster_centers_")


def test_grid_search_finds_the_cluster_count():
    search = GridSearchCV(lv.KMeans(), {"k": [2, 3, 4]}, scoring="adjusted_rand_score", cv=2)
    assert search.fit(VECTORS, LABELS).best_params_ == {"k": 3}


@pytest.mark.parametrize("estimator", [lv.KMeans(2), lv.ClusterTree()])
@pytest.mark.parametrize("weights", [np.ones(60), xr.DataArray(LABELS)])
def test_positional_weights_are_rejected(estimator, weights):
    with pytest.raises(lv.InputError, match="weights=mass"):
        estimator.fit(VECTORS, weights)


def test_variables_are_matched_by_name():
    dataset = xr.Dataset({"u": ("row", VECTORS[:, 0]), "v": ("row", VECTORS[:, 1])})
    kmeans = lv.KMeans(3).fit(dataset.to_dataarray())
    labels = kmeans.predict(dataset[["v", "u"]].to_dataarray())
    assert labels.dims == ("row",)
    np.testing.assert_array_equal(labels, LABELS)
    with pytest.raises(lv.InputError, match="lacks the column 'v'"):
        kmeans.predict(dataset.rename(v="w").to_dataarray())


def test_particles_are_never_vector_components():
    vectors = xr.DataArray(VECTORS.T, dims=("component", "particle"))
    np.testing.assert_array_equal(lv.KMeans(3).fit_predict(vectors), LABELS)


def test_subclass_loads_as_its_base_class(tmp_path):
    class NamedKMeans(lv.KMeans):
        def __init__(self, name="mine"):
            super().__init__(3)
            self.name = name

    NamedKMeans().fit(VECTORS).save(tmp_path / "model.zarr")
    np.testing.assert_array_equal(lv.load(tmp_path / "model.zarr").predict(VECTORS), LABELS)


def test_estimator_without_library_class_is_not_saved(tmp_path):
    class CustomEstimator(Estimator):
        _fitted = xr.Dataset()

    with pytest.raises(lv.InputError, match="cannot save a CustomEstimator"):
        CustomEstimator().save(tmp_path / "model.zarr")
