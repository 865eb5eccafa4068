import numpy as np
import pytest
import xarray as xr

import lvdask as lv


def fit_model(values, **settings):
    return lv.Voxel2Vec(steps=1, **settings).fit(
        xr.DataArray(values, dims=["z", "y", "x"], name="v")
    )


@pytest.fixture
def uniform():
    return np.random.default_rng(0).random((40, 40, 40))


def test_even_bins_span_the_range(uniform):
    edges = fit_model(uniform).edges_["v"]
    np.testing.assert_allclose(edges, np.linspace(uniform.min(), uniform.max(), 257))


@pytest.mark.parametrize("outliers", [[1.2345e30], [-1.2345e9], [-50, 8.7654e36]])
@pytest.mark.parametrize("background", [0, 0.999])
def test_outliers_get_their_own_bins(uniform, outliers, background):
    values = np.where(uniform[::-1] < background, 0, uniform)
    values[3, 3, : len(outliers)] = outliers
    voxels = fit_model(values, bins=64).vectors_["voxels"].values
    assert len(voxels) > (60 if background == 0 else 30)
    assert voxels.sum() == values.size


TAILS = {
    "density": lambda g: np.exp(3 * g),
    "rain": lambda g: (g - 0.5).clip(0) ** 4,
    "vorticity": lambda g: np.sinh(2 * g),
    "deficit": lambda g: 1e6 - np.exp(2 * g),
    "counts": lambda g: np.rint(30 * np.exp(2 * g)),
    "with a sentinel": lambda g: np.where(g > 1.5, 1.2345e20, np.exp(-2 * g)),
}


@pytest.mark.parametrize("kind", TAILS)
def test_heavy_tails_are_spread_over_the_bins(kind):
    values = TAILS[kind](np.random.default_rng(0).normal(size=(40, 40, 40)))
    model = fit_model(values)
    voxels, edges = np.sort(model.vectors_["voxels"]), model.edges_["v"]
    assert voxels.sum() == values.size
    assert len(edges) <= 257
    assert voxels[-2] < 0.05 * voxels[:-1].sum()
    # The largest bin may be a single value, such as no rain.
    mode_count = np.unique(values, return_counts=True)[1].max()
    assert voxels[-1] <= max(1.01 * mode_count, 0.05 * values.size)
    assert fit_model(values, binning="even").vectors_["voxels"].max() > 0.5 * values.size


@pytest.mark.parametrize(("factor", "shift"), [(1e-30, 0), (1e50, 0), (1, 1e6)])
def test_graded_bins_are_equivariant_to_scale_and_offset(factor, shift):
    values = np.random.default_rng(0).lognormal(0, 2, (40, 40, 40))
    actual = (fit_model(values * factor + shift).edges_["v"] - shift) / factor
    np.testing.assert_allclose(actual, fit_model(values).edges_["v"], rtol=1e-5)


@pytest.mark.parametrize("bins", [2, 3])
def test_an_outlier_does_not_unbalance_few_bins(uniform, bins):
    uniform[0, 0, 0] = 1e20
    voxels = fit_model(uniform, bins=bins).vectors_["voxels"]
    np.testing.assert_allclose(voxels, uniform.size / bins, rtol=0.05)


def test_quantile_bins_have_equal_counts(uniform):
    voxels = fit_model(uniform**8, bins=16, binning="quantile").vectors_["voxels"]
    np.testing.assert_allclose(voxels, uniform.size / 16, rtol=0.1)


def test_a_background_occupies_one_quantile_bin(uniform):
    values = np.where(uniform < 0.7, 0, uniform)
    voxels = fit_model(values, bins=20, binning="quantile").vectors_["voxels"]
    assert abs(voxels[0] - (values == 0).sum()) < 10


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
def test_small_integers_keep_their_values(uniform, dtype):
    values = (uniform[:9, :9, :9] ** 4 * 250).astype("u1").astype(dtype)
    symbols = fit_model(values).vectors_
    np.testing.assert_array_equal(
        [symbols["v"], symbols["voxels"]], np.unique(values, return_counts=True)
    )


def test_explicit_edges_exclude_values_outside_them(uniform):
    voxels = fit_model(uniform, bins=[0.1, 0.2, 0.7]).vectors_["voxels"]
    np.testing.assert_array_equal(voxels, np.histogram(uniform, [0.1, 0.2, 0.7])[0])


@pytest.mark.parametrize("n", [2, 4, 6])
def test_default_bins_leave_each_combination_enough_voxels(n):
    values = np.random.default_rng(0).random((n, 32, 32, 32))
    volume = xr.Dataset({f"v{k}": (("z", "y", "x"), values[k]) for k in range(n)})
    assert 50 <= lv.Voxel2Vec(steps=1).fit(volume).vectors_["voxels"].mean() < 600


def test_default_bins_of_a_volume_that_is_mostly_missing():
    values = np.full((3, 128, 128, 128), np.nan, np.float32)
    values[:, :12, :12, :12] = np.random.default_rng(0).random((3, 12, 12, 12))
    volume = xr.Dataset({f"v{k}": (("z", "y", "x"), values[k]) for k in range(3)})
    assert lv.Voxel2Vec(steps=1).fit(volume).vectors_["voxels"].mean() >= 50


def test_each_variable_can_have_its_own_bins(ocean):
    model = lv.Voxel2Vec({"temperature": 5, "salinity": [30, 34.5, 40]}, steps=1).fit(ocean)
    assert [len(edges) for edges in model.edges_.values()] == [6, 3]


@pytest.mark.parametrize("bins", [1, 2.5, "many", [1, 3, 2], [0, 1], {"other": 4}, 10**6])
def test_invalid_bins_raise(uniform, bins):
    with pytest.raises(lv.InputError, match="bins"):
        fit_model(uniform, bins=bins)
