"""The main jobs as functions of their input, which may be on either device."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

import lvdask as lv
from benchmarks.harness import SkipBenchmark
from benchmarks.particle_data import create_particles, load_abacus, sample_uniform_particles
from lvdask.volumes.tables import count_block


@dataclasses.dataclass(frozen=True)
class Job:
    """A call, its input on the host, and how closely the results of both devices must agree.

    Attributes
    ----------
    run
        Computes the result from `data`, or from a copy of it on the GPU.
    get_values
        Turns that result into the array to compare. It is not timed.
    tolerance
        The largest accepted difference, as a fraction of the range of the CPU's values.
    """

    description: str
    data: Any
    run: Callable[[Any], Any]
    get_values: Callable[[Any], Any] = lv.to_cpu
    tolerance: float = 0.0
    target_milliseconds: float | None = None


@functools.cache
def create_uniform_particles() -> tuple[xr.Dataset, float]:
    return sample_uniform_particles(2_000_000)


@functools.cache
def create_clustered_particles() -> tuple[str, xr.Dataset]:
    """Return 144 periodic copies of 262,144 particles: Abacus if it is present, else synthetic."""
    try:
        source, ds = "Abacus", load_abacus()
    except SkipBenchmark:
        source, ds = "synthetic", lv.datasets.halos(2**18)
    side = ds.attrs["box_max"] - ds.attrs["box_min"]
    position = (np.column_stack([ds[axis] for axis in "xyz"]) - ds.attrs["box_min"]) % side
    shifts = np.array(list(itertools.product(range(4), range(6), range(6)))) * side
    position = (position.astype(np.float32) + shifts[:, None].astype(np.float32)).reshape(-1, 3)
    box = 0, side * (4, 6, 6)
    return source, create_particles(position, box, True)


@functools.cache
def create_latent_vectors() -> xr.DataArray:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((2_000_000, 16), np.float32)
    vectors += 2 * rng.standard_normal((8, 16), np.float32)[rng.integers(8, size=len(vectors))]
    return xr.DataArray(vectors, dims=("particle", "latent"))


@functools.cache
def create_gyroid(side: int) -> xr.DataArray:
    line = np.linspace(0, 4 * np.pi, side, dtype=np.float32)
    z, y, x = line[:, None, None], line[:, None], line
    values = np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)
    return xr.DataArray(values, dims=("z", "y", "x"), name="gyroid")


@functools.cache
def create_materials() -> tuple[xr.DataArray, lv.Voxel2Vec]:
    """Return 256³ noisy voxels of three materials, and a model fitted to them."""
    volume = lv.datasets.materials(256)
    return volume, lv.Voxel2Vec().fit(volume)


def create_encode_job() -> Job:
    ds, radius = create_uniform_particles()
    model = lv.PatchAutoencoder(radius=radius, max_steps=10).fit(ds)
    return Job(
        "2M particles of 100 neighbours",
        ds,
        lambda ds: model.transform(ds).compute(),
        tolerance=1e-4,
        target_milliseconds=20,
    )


def create_fit_job() -> Job:
    ds, radius = create_uniform_particles()
    return Job(
        "2M particles, 200 steps",
        ds,
        lambda ds: lv.PatchAutoencoder(radius=radius, max_steps=200).fit(ds),
        lambda model: np.r_[0, model.losses_],
        tolerance=1e-2,
    )


def create_kmeans_fit_job() -> Job:
    return Job(
        "2M x 16, 8 clusters",
        create_latent_vectors(),
        lambda z: lv.KMeans(8).fit(z),
        lambda model: model.cluster_centers_,
        tolerance=1e-6,
    )


def create_kmeans_predict_job() -> Job:
    z = create_latent_vectors()
    return Job("2M x 16, 8 clusters", z, lv.KMeans(8).fit(z).predict, target_milliseconds=2)


def find_halos(ds: xr.Dataset) -> xr.DataArray:
    return lv.separate(ds, linking_length=0.168, min_size=20).compute()


def create_friends_of_friends_job() -> Job:
    source, ds = create_clustered_particles()
    return Job(f"37.7M particles ({source})", ds, find_halos, target_milliseconds=150)


def create_measure_job() -> Job:
    source, ds = create_clustered_particles()
    return Job(
        f"the groups of 37.7M particles ({source})",
        ds.assign(group=lv.to_cpu(find_halos(lv.to_gpu(ds)))),
        lambda ds: lv.measure(ds, ds["group"]),
        lambda table: table / table.abs().max(),
        tolerance=1e-9,
    )


def create_count_job() -> Job:
    edges = [np.linspace(-1.5, 1.5, 257)]
    return Job(
        "512^3 into 256 bins, 26 neighbours",
        create_gyroid(512),
        lambda volume: count_block([volume.data], edges, (1, 1, 1)),
        lambda table: table.pairs.toarray(),
        target_milliseconds=10,
    )


def create_voxel2vec_fit_job() -> Job:
    return Job(
        "512^3",
        create_gyroid(512),
        lambda volume: lv.Voxel2Vec().fit(volume),
        lambda model: model.vectors_,
    )


def create_classify_job() -> Job:
    volume, model = create_materials()
    return Job("256^3", volume, lambda volume: model.classify(volume)["label"].compute())


def create_predict_job() -> Job:
    volume, model = create_materials()
    return Job("256^3", volume, lambda volume: model.predict(volume).compute())


def get_mesh_values(mesh: xr.Dataset) -> np.ndarray:
    mesh = lv.to_cpu(mesh)
    arrays = mesh["vertices"], mesh["normals"], mesh["faces"] % 512
    return np.concatenate([np.ravel(array) for array in arrays])


def create_isosurface_job() -> Job:
    z, y, x = np.ix_(*[np.linspace(-1, 1, 512, dtype=np.float32)] * 3)
    return Job(
        "a 512^3 sphere",
        xr.DataArray(0.8 - np.sqrt(x * x + y * y + z * z), dims=("z", "y", "x")),
        lambda volume: lv.isosurface(volume, 0).compute(),
        get_mesh_values,
        tolerance=1e-8,
        target_milliseconds=2.5,
    )


def create_sweep_job() -> Job:
    return Job(
        "32 levels of 256^3",
        create_gyroid(256),
        lambda volume: lv.extract_shapes(volume, 32),
        lambda shapes: np.log(np.sort(shapes.table[["area", "points", "triangles"]], axis=0)),
        tolerance=1e-9,
    )


def create_shape_training_job() -> Job:
    shapes = lv.datasets.solids(4)

    def train(marker: Any) -> lv.ShapeAutoencoder:
        device = "cpu" if isinstance(marker, np.ndarray) else "gpu"
        return lv.ShapeAutoencoder(max_steps=20).fit(shapes, device=device)

    return Job(
        f"{len(shapes)} solids, 20 steps",
        np.zeros(1),
        train,
        lambda model: np.r_[0, model.loss_],
        tolerance=0.05,
    )


JOBS: dict[str, Callable[[], Job]] = {
    "encode": create_encode_job,
    "patch_fit": create_fit_job,
    "kmeans_fit": create_kmeans_fit_job,
    "kmeans_predict": create_kmeans_predict_job,
    "friends_of_friends": create_friends_of_friends_job,
    "measure": create_measure_job,
    "bin_and_count": create_count_job,
    "voxel2vec_fit": create_voxel2vec_fit_job,
    "voxel2vec_classify": create_classify_job,
    "voxel2vec_predict": create_predict_job,
    "isosurface": create_isosurface_job,
    "sweep": create_sweep_job,
    "shape_training": create_shape_training_job,
}
