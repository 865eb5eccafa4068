"""`VolumeExplorer`: the state and actions of the volume views."""

import functools
import json
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

import lvdask as lv
from lvdask.core.errors import InputError, check_count
from lvdask.dashboard.explorer import Explorer, action
from lvdask.dashboard.figures import detect_fill_values
from lvdask.dashboard.volumes.previews import VolumeAxes, VolumePreview
from lvdask.datamodel.grid import get_field_variables
from lvdask.datamodel.missing import mask_values
from lvdask.storage.atomic import PathLike
from lvdask.storage.format import get_stored_fields

# ``{attribute: stored_key}`` of a saved view.
_VIEW_KEYS = {
    "levels": "levels",
    "n_blocks": "n_blocks",
    "selected": "selected",
    "min_share": "min_share",
    "pair": "pair",
    "position": "position",
}


class VolumeExplorer(Explorer):
    """The values, features and steps of a volume, created by `lvdask.explore`.

    Attributes
    ----------
    volume : xarray.Dataset or None
        None if a saved result's source files were not found.
    model, features, association
        The displayed results, or None.
    variable : str
    position : dict
        The index of the step, or of the slice, along each dimension.
    levels : list of float
        The values whose isosurfaces are shown.
    selected : list of int
        The selected features.
    min_share : float
        Features with a smaller fraction of the voxels are hidden.
    pair : list of int
        The indices of the two steps that are compared.
    """

    def __init__(self, volume: Any, parts: dict[str, Any], seed: int) -> None:
        super().__init__(seed)
        self.model: Any = parts.get("model")
        self.association: Any = parts.get("association")
        self.features: Any = parts.get("features")
        names = None if self.model is None else list(self.model.edges_)
        if names is None and self.features is not None:
            names = np.atleast_1d(self.features.attrs["variables"]).tolist()
        self.volume: Any = None if volume is None else _select_variables(volume, names)
        if self.features is None and self.model is not None and self.volume is not None:
            self.features = self.model.classify(volume)
        if self.volume is None and self.features is None:
            raise InputError("there is nothing to show without the volume: pass it as source=")
        self.variable = (names or list(self.volume))[0]
        template = self.features["label"] if self.volume is None else self.volume[self.variable]
        if (
            self.features is not None
            and (sizes := dict(self.features["label"].sizes)) != template.sizes
        ):
            raise InputError(
                f"the features are of a volume shaped {sizes}, not {dict(template.sizes)}"
            )
        self._axes = axes = VolumeAxes(template, getattr(self.model, "spatial_dims", None))
        self.position = dict.fromkeys(axes.nonspatial_dims, 0)
        self.position |= {dim: axes.sizes[dim] // 2 for dim in axes.dims}
        self.selected, self.min_share = [0], 0.001
        self.levels: list[float] = []
        self.pair, self.n_blocks = [0, 0], 0
        if self.association is not None:
            self.association = lv.to_cpu(self.association).compute()
            distance = np.nan_to_num(self.association["distance"].to_numpy())
            self.pair = [int(k) for k in np.unravel_index(distance.argmax(), distance.shape)]
            if len(distance) != template.sizes.get(self._comparison_dim):
                raise InputError(
                    f"the association is of other steps along {self._comparison_dim!r}"
                )
        if self.features is not None:
            self._table = lv.to_cpu(self.features.drop_dims(template.dims)).compute()
            # The largest feature is often the background; that of the highest values seldom is.
            medians = self._table[f"{self.variable}_median"].sel(feature=self.kept or [0])
            self.selected = [int(medians.fillna(-np.inf).idxmax())]
        if self.model is not None and len(self.model.edges_) == 1:
            self.n_blocks = min(3, len(self.model.vectors_))
            self.levels = [float(self.blocks["value"].iloc[self.n_blocks // 2])]
        self._attrs: dict[str, Any] = {}
        self._get_preview = functools.lru_cache(4)(self._load_preview)

    @classmethod
    def from_saved(cls, saved: xr.Dataset, volume: Any, parts: dict[str, Any], seed: int) -> Self:
        """Restore a saved result; without its `volume`, only the features can be drawn in space."""
        app = cls(volume, ({"features": saved} if "label" in saved else {}) | parts, seed)
        if volume is None:
            app.notes.append("isosurfaces need the volume itself: name it with --source or source=")
        app._attrs = {k: saved.attrs[k] for k in ("lvdask_source",) if k in saved.attrs}
        view = json.loads(saved.attrs.get("lvdask_view", "{}"))
        for attribute, key in _VIEW_KEYS.items():
            if key in view:
                setattr(app, attribute, view[key])
        return app

    @property
    def blocks(self) -> pd.DataFrame:
        """The blocks of the similarity map, as from `Voxel2Vec.representative_values`."""
        return self._require_attribute(
            "n_blocks", "a model of one variable"
        ).model.representative_values(self.n_blocks)

    @property
    def surfaces(self) -> list[Any]:
        """A `LazyMesh` for each of `levels`, at the current step and at full resolution."""
        field = self._require_attribute("volume", "the volume").volume[self.variable]
        position = {
            dim: self.position.get(dim, 0) for dim in field.dims if dim not in self._axes.dims
        }
        dims = self._axes.dims
        return [
            lv.isosurface(field.isel(position), level, spatial_dims=dims) for level in self.levels
        ]

    @property
    def mask(self) -> xr.DataArray:
        """Whether each voxel, at every step, belongs to a selected feature."""
        return self._require_attribute("features", "features").features["label"].isin(self.selected)

    @property
    def kept(self) -> list[int]:
        """The features that are large enough to be shown."""
        voxels = self._require_attribute("features", "features")._table["voxels"]
        return voxels["feature"][voxels >= self.min_share * voxels.sum()].to_numpy().tolist()

    @property
    def compared(self) -> xr.Dataset:
        """The volume at the two steps of `pair`."""
        self._require_attribute("association", "an association")
        return self._require_attribute("volume", "the volume").volume.isel(
            {self._comparison_dim: self.pair}
        )

    @action
    def set_levels(self, *levels: float) -> None:
        """Show the isosurfaces of these values."""
        if not np.isfinite(levels).all():
            raise InputError(f"levels must be finite numbers, not {levels}")
        self.levels = list(dict.fromkeys(map(float, levels)))

    @action
    def set_blocks(self, n: int) -> None:
        """Cut the similarity map into `n` blocks."""
        self._require_attribute("n_blocks", "a model of one variable").model.representative_values(
            n
        )
        self.n_blocks = int(n)

    @action
    def select(self, features: int | Sequence[int]) -> None:
        """Select one feature or several."""
        count = self._require_attribute("features", "features")._table.sizes["feature"]
        indices = [check_count("feature", k, 0) for k in np.atleast_1d(features).tolist()]
        if max(indices, default=0) >= count:
            raise InputError(f"there is no feature {max(indices)}; the range is 0 to {count - 1}")
        self.selected = sorted(set(indices))

    @action
    def hide_below(self, share: float) -> None:
        """Hide the features that hold less than this fraction of the voxels, from 0 to 1."""
        if not 0 <= share <= 1:
            raise InputError(f"share must be from 0 to 1, not {share!r}")
        self.min_share = float(share)

    @action
    def compare(self, first: int, second: int) -> None:
        """Show two steps side by side, by index."""
        self._require_attribute("association", "an association")
        self.pair = [self._check_index(self._comparison_dim, k) for k in (first, second)]

    @action
    def go_to(self, indices: dict[Hashable, int] | None = None, **named: int) -> None:
        """Move to a step or to slices, by index, as in ``go_to(time=3, depth=0)``."""
        requested: dict[Any, int] = {**(indices or {}), **named}
        self.position = self.position | {
            dim: self._check_index(dim, k) for dim, k in requested.items()
        }

    @action
    def show_variable(self, name: str) -> None:
        """Draw another of the model's variables."""
        if name not in (names := list(self._require_attribute("volume", "the volume").volume)):
            raise InputError(f"there is no variable {name!r}; choose among: {names}")
        if name != self.variable:
            self.variable, self.levels = name, []

    def save(self, path: PathLike) -> None:
        """Save the features, the model and the selection; `lvdask.explore` reopens it.

        The volume is not copied. The directory also holds ``mask``, the selected voxels.
        """
        super().save(path)

    def __repr__(self) -> str:
        return f"<VolumeExplorer of {self.variable} {self._axes.sizes}>"

    @property
    def _comparison_dim(self) -> Hashable:
        return self.association["distance"].dims[0]

    def _require_attribute(self, attribute: str, description: str) -> Any:
        if (value := getattr(self, attribute)) is None or (attribute == "n_blocks" and not value):
            raise InputError(f"this needs {description}, which lv.explore was not given")
        return self

    def _check_index(self, dim: Hashable, index: int) -> int:
        if dim not in self.position:
            raise InputError(f"there is no dimension {dim!r} among {list(self.position)}")
        if check_count(str(dim), index, 0) >= (size := self._axes.sizes[dim]):
            raise InputError(f"{dim} has the indices 0 to {size - 1}, not {index}")
        return int(index)

    def _get_step_key(self, name: str | None, changes: dict[Hashable, int]) -> tuple[Any, ...]:
        """Return the cache key of one step of the variable `name`; None means the labels."""
        position = self.position | changes
        return name, tuple((dim, position[dim]) for dim in self._axes.nonspatial_dims)

    def _select_array(self, name: str | None, position: Any) -> xr.DataArray:
        array = self.features["label"] if name is None else self.volume[name]
        return self._axes.select_step(array, dict(position))

    def _load_preview(self, name: str | None, position: Any) -> VolumePreview:
        preview = self._axes.load_preview(self._select_array(name, position))
        fill_values = [] if name is None else detect_fill_values(preview.values)
        values = mask_values(preview.values, fill_values)
        return preview._replace(values=values, fill_values=fill_values)

    def _to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        view = json.dumps(get_stored_fields(self, _VIEW_KEYS))
        result = xr.Dataset() if self.features is None else self.features
        result = result.assign_attrs(self._attrs, lvdask_job="volume", lvdask_view=view)
        mask = None if self.features is None else self.mask.rename("mask").drop_attrs(deep=False)
        return result, {"model": self.model, "association": self.association, "mask": mask}

    def _build_layout(self, page: Any) -> Any:
        from lvdask.dashboard.volumes.layout import build_layout

        return build_layout(page)


def _select_variables(volume: Any, names: list[str] | None) -> xr.Dataset:
    """Return the variables to show, as a Dataset."""
    if isinstance(volume, xr.DataArray):
        is_single = names is not None and len(names) == 1
        volume = volume.to_dataset(name=names[0] if names and is_single else volume.name or "value")
    if not isinstance(volume, xr.Dataset):
        raise InputError(f"a volume is an xarray DataArray or Dataset, not {type(volume).__name__}")
    if names is None:
        arrays = get_field_variables(volume)
        max_ndim = max(array.ndim for array in arrays)
        names = [str(array.name) for array in arrays if array.ndim == max_ndim]
    if missing := [name for name in names if name not in volume]:
        raise InputError(f"the volume has no {missing[0]!r}, which these results were made from")
    return volume[names]
