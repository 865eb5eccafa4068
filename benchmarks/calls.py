"""One call of each public function, on synthetic data that no default was tuned on."""

import dataclasses
import functools
from pathlib import Path

import dask
import numpy as np
import xarray as xr

import lvdask as lv

SIZES = {"small": (30_000, 48), "large": (1_500_000, 288)}
"""The particle count, and the side length of the volume."""

_SEED = 11
_TRAINING_STEPS = 20  # for the networks whose default training takes minutes


@dataclasses.dataclass
class Inputs:
    """The calls' inputs: in memory or, if `lazy`, chunked from files in `directory`."""

    size: str
    directory: Path
    lazy: bool = False

    def _load_or_create(self, name, create):
        path = self.get_path(name)
        if not path.exists():
            lv.save(create(), path)
        loaded = lv.load(path)
        if not isinstance(loaded, xr.DataArray | xr.Dataset):
            return loaded
        return loaded.unify_chunks() if self.lazy else loaded.compute()

    def get_path(self, name):
        return self.directory / f"{self.size}_{name}.zarr"

    @functools.cached_property
    def ds(self):
        particle_count = SIZES[self.size][0]
        return self._load_or_create(
            "ds", lambda: lv.datasets.halos(particle_count, _SEED).chunk(particle=400_000)
        )

    @functools.cached_property
    def series(self):
        return [self.ds.assign_coords(x=(self.ds["x"] + step) % 100) for step in range(3)]

    @functools.cached_property
    def patch_model(self):
        return self._load_or_create("patch_model", lambda: lv.PatchAutoencoder().fit(self.ds))

    @functools.cached_property
    def z(self):
        return self._load_or_create(
            "z", lambda: self.patch_model.transform(self.ds.chunk(particle=400_000))
        )

    @functools.cached_property
    def kmeans(self):
        return self._load_or_create("kmeans", lambda: lv.KMeans(2).fit(self.z))

    @functools.cached_property
    def groups(self):
        def label_groups():
            return lv.separate(self.ds, linking_length=0.2, min_size=50).chunk(particle=400_000)

        return self._load_or_create("groups", label_groups)

    @functools.cached_property
    def table(self):
        return self._load_or_create("table", lambda: lv.measure(self.ds, self.groups))

    @functools.cached_property
    def volume(self):
        side = SIZES[self.size][1]
        return self._load_or_create(
            "volume", lambda: lv.datasets.materials(side, 4, 0.05, _SEED).chunk(144)
        )

    @functools.cached_property
    def steps(self):
        side = SIZES[self.size][1]
        return self.volume.coarsen(z=side // 4).construct(z=("time", "z"))

    @functools.cached_property
    def volume_model(self):
        return self._load_or_create("volume_model", lambda: lv.Voxel2Vec().fit(self.volume))

    @functools.cached_property
    def solids(self):
        side = SIZES[self.size][1] // 60 + 2
        return self._load_or_create(
            "solids", lambda: lv.datasets.scattered_solids(side, seed=_SEED).chunk(96)
        )

    @functools.cached_property
    def shapes(self):
        def extract_shapes():
            return lv.extract_shapes(self.solids, levels=[0.5], min_points=100)

        return self._load_or_create("shapes", extract_shapes) if self.lazy else extract_shapes()

    @functools.cached_property
    def shape_model(self):
        return self._load_or_create(
            "shape_model", lambda: lv.ShapeAutoencoder(max_steps=_TRAINING_STEPS).fit(self.shapes)
        )

    @functools.cached_property
    def codes(self):
        return self._load_or_create(
            "codes", lambda: self.shape_model.transform(self.shapes)
        ).compute()

    @functools.cached_property
    def wave(self):
        time = xr.DataArray(np.linspace(0, 0.4, 200), dims="time")
        radius = xr.DataArray(np.arange(60), dims="radius")
        length = xr.DataArray(np.linspace(6, 10, SIZES[self.size][1] ** 2 // 1000), dims="member")
        speed = np.exp(-radius / length - (radius - 50 * time) ** 2 / 4).assign_coords(time=time)
        return self._load_or_create("wave", lambda: speed.rename("speed").chunk(member=16))

    def create_all(self):
        """Create all inputs, so that no call's time includes their creation."""
        for name, attribute in vars(Inputs).items():
            if isinstance(attribute, functools.cached_property):
                getattr(self, name)


def _compute_result(result):
    """Compute a lazy result on its workers, and transfer only a reduction of it."""
    if dask.is_dask_collection(result):
        (result.count() if isinstance(result, xr.Dataset) else result.max()).compute()


CALLS = {
    "open_particles, read": lambda data: lv.open_particles(data.get_path("ds"))["x"],
    "as_particles": lambda data: lv.as_particles(data.ds)["x"],
    "to_dataframe": lambda data: lv.to_dataframe(data.ds)["x"],
    "tile": lambda data: lv.tile(data.ds)["x"],
    "PatchAutoencoder.fit": lambda data: lv.PatchAutoencoder().fit(data.ds),
    "PatchAutoencoder.transform": lambda data: data.patch_model.transform(data.ds),
    "PatchAutoencoder.reconstruct": lambda data: data.patch_model.reconstruct(data.ds),
    "PatchAutoencoder.psnr": lambda data: data.patch_model.psnr(data.ds),
    "KMeans.fit": lambda data: lv.KMeans(6).fit(data.z),
    "KMeans.predict": lambda data: data.kmeans.predict(data.z),
    "ClusterTree.fit, split": lambda data: lv.ClusterTree().fit(data.z).split(0, 3),
    "project, pca": lambda data: lv.project(data.z, "pca"),
    "KMeans.fit, auto": lambda data: lv.KMeans("auto").fit(data.z),
    "study_parameters, no embeddings": lambda data: lv.study_parameters(data.z, embeddings=[]),
    "Autoencoder, 20 steps, encode": lambda data: lv.Autoencoder(
        max_steps=_TRAINING_STEPS
    ).fit_transform(data.z),
    "separate": lambda data: lv.separate(data.ds, linking_length=0.2, min_size=50),
    "measure": lambda data: lv.measure(data.ds, data.groups),
    "track": lambda data: lv.track(data.series, data.patch_model, data.table[:3], 8),
    "count_features": lambda data: lv.count_features(
        data.series[:1], data.patch_model, data.kmeans, 1, linking_length=0.2
    ),
    "encode_grid": lambda data: lv.encode_grid(data.ds, data.patch_model, spacing=1.5),
    "cluster_surface": lambda data: lv.cluster_surface(
        data.ds, data.patch_model, data.kmeans, 1, 1.5
    ).compute(),
    "open_volume, read": lambda data: lv.open_volume(data.get_path("volume")),
    "Voxel2Vec.fit": lambda data: lv.Voxel2Vec().fit(data.volume),
    "Voxel2Vec.classify": lambda data: data.volume_model.classify(data.volume)["label"],
    "Voxel2Vec.transform, 8 planes": lambda data: data.volume_model.transform(data.volume[:8]),
    "Voxel2Vec.predict": lambda data: data.volume_model.predict(data.volume),
    "association": lambda data: lv.association(data.steps),
    "rank_variables": lambda data: lv.rank_variables(
        xr.Dataset({"a": data.volume, "b": -data.volume})
    ),
    "isosurface": lambda data: lv.isosurface(data.volume, 1.5).compute(),
    "isosurface, to_zarr": lambda data: lv.isosurface(data.volume, 1.5).to_zarr(
        data.get_path("out")
    ),
    "extract_shapes": lambda data: lv.extract_shapes(data.volume, levels=[0.5, 1.5, 2.5]),
    "ShapeAutoencoder.fit, 20 steps": lambda data: lv.ShapeAutoencoder(
        max_steps=_TRAINING_STEPS
    ).fit(data.shapes),
    "ShapeAutoencoder.transform": lambda data: data.shape_model.transform(data.shapes),
    "isosurface_similarity": lambda data: lv.isosurface_similarity(data.codes),
    "ShapeIndex, query": lambda data: lv.ShapeIndex(data.codes).query(0),
    "insitu.break_point": lambda data: lv.insitu.break_point(data.wave, [0.01], end_time=1.0)[
        "radius"
    ],
    "insitu.events": lambda data: lv.insitu.events(data.wave.isel(radius=5)),
    "insitu.delay_time": lambda data: lv.insitu.delay_time(data.wave.isel(radius=5).cumsum("time")),
    "save": lambda data: lv.save(data.ds, data.get_path("out")),
    "export": lambda data: lv.export(data.ds, data.directory / "out.vtp"),
    "plot.clusters": lambda data: lv.plot.clusters(data.ds, data.groups),
}


def run_call(name, inputs):
    """Run the entry `name` of `CALLS`, and compute its result."""
    _compute_result(CALLS[name](inputs))


COMMANDS = (
    "info snap_0.nc",
    "particles snap_0.nc snap_1.nc snap_2.nc -o halos.zarr",
    "separate halos.zarr --cluster 1 --linking-length 0.2 -o groups.zarr",
    "track snap_0.nc snap_1.nc snap_2.nc --groups groups.zarr --largest 3 -o paths.zarr",
    "export groups.zarr -o groups.parquet",
    "study halos.zarr --embeddings",
    "volume volume.nc -o features.zarr",
    "isosurface volume.nc --level 1.5",
    f"shapes build solids.nc --levels 0.5 --min-points 100 "
    f"--max-steps {_TRAINING_STEPS} -o index.zarr",
    "shapes query index.zarr 0",
    "insitu wave.nc --thresholds 0.01 --end-time 1 -o radii.zarr",
)
"""In dependency order: a command may read the output of an earlier one."""
