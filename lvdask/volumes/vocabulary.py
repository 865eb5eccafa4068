"""The state of a fitted `lvdask.Voxel2Vec`, and its serialisation as a Dataset."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import xarray as xr

from lvdask.volumes.bins import compute_bin_centres
from lvdask.volumes.symbols import decode_bins
from lvdask.volumes.tables import CooccurrenceTable


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The bins, the counts and the vectors of a model.

    Attributes
    ----------
    names, units, edges : list
        Of each variable.
    window_radius : dict
        The context radius by ``"x"``, ``"y"`` and ``"z"``, independent of the dimension order.
    table : CooccurrenceTable
    vectors, context_vectors : (symbol, latent) float32
    sizes : (symbol,) array
        The summed cell size of each symbol, in mean cells; its voxel count on a uniform grid.
    """

    names: list[str]
    units: list[str]
    edges: list[np.ndarray]
    window_radius: dict[str, int]
    table: CooccurrenceTable
    vectors: np.ndarray
    context_vectors: np.ndarray
    sizes: np.ndarray

    def get_bins(self, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lower edge, the centre and the upper edge of each symbol in variable `k`."""
        edges, digit = self.edges[k], decode_bins(self.table.codes, self.edges)[k]
        return edges[digit], compute_bin_centres(edges)[digit], edges[digit + 1]

    def get_attrs(self, k: int) -> dict[str, Any]:
        """Return the attributes for values of variable `k`."""
        return {"units": self.units[k]} if self.units[k] else {}

    def to_dataset(self) -> xr.Dataset:
        """Return the saved layout. Every later release must read it."""
        pairs = self.table.pairs
        return xr.Dataset(
            {
                "code": ("symbol", self.table.codes),
                "voxels": ("symbol", self.table.voxels),
                "size": ("symbol", self.sizes),
                "vector": (("symbol", "latent"), self.vectors),
                "context_vector": (("symbol", "latent"), self.context_vectors),
                "edges": ("edge", np.concatenate(self.edges)),
                "n_edges": ("field", [len(e) for e in self.edges]),
                "pair_starts": ("symbol_end", pairs.indptr),
                "pair_symbol": ("pair", pairs.indices),
                "pair_count": ("pair", pairs.data),
            },
            attrs={
                "names": self.names,
                "field_units": self.units,
                "window_xyz": [self.window_radius.get(axis, 0) for axis in "xyz"],
            },
        )

    @classmethod
    def from_dataset(cls, data: xr.Dataset) -> Self:
        """Deserialise the result of `to_dataset`."""
        arrays = {name: variable.to_numpy() for name, variable in data.variables.items()}
        entries = arrays["pair_count"], arrays["pair_symbol"], arrays["pair_starts"]
        pairs = sp.csr_array(entries, (data.sizes["symbol"],) * 2)
        return cls(
            names=list(data.attrs["names"]),
            units=list(data.attrs["field_units"]),
            edges=np.split(arrays["edges"], arrays["n_edges"].cumsum()[:-1]),
            window_radius=dict(zip("xyz", data.attrs["window_xyz"], strict=True)),
            table=CooccurrenceTable(arrays["code"], arrays["voxels"], pairs),
            vectors=arrays["vector"],
            context_vectors=arrays["context_vector"],
            sizes=arrays.get("size", arrays["voxels"]),
        )
