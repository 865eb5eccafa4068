"""A fully connected autoencoder, for tables and for sliding windows of a time series."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from lvdask.core.devices import Array, get_array_module, is_lazy
from lvdask.core.errors import InputError, check_count
from lvdask.latent.rows import (
    ChunkedVectors,
    get_column_names,
    get_table_values,
    match_fitted_columns,
)
from lvdask.latent.windows import create_sliding_windows
from lvdask.learning.estimator import Estimator
from lvdask.parallel.graph import delay_function
from lvdask.parallel.scheduling import compute_with_progress, one_blas_thread

if TYPE_CHECKING:
    import torch

type Layers[T] = list[tuple[T, T]]
"""The weight matrix and bias of each layer."""

_TRAINING_BATCH_SIZE = 100
_MAX_VALIDATION_ROWS = 2000
_CLIPPED_FRACTION = 0.001
_ACTIVATIONS_PER_BATCH = 2**19


class Autoencoder(Estimator):
    """A fully connected ReLU encoder, and a symmetric decoder with a sigmoid output.

    Each column is scaled to [0, 1]. Adam minimises the mean squared error on batches of 100 rows,
    until the validation loss stops improving.

    Parameters
    ----------
    hidden : list of int
        The widths of the encoder's hidden layers.
    latent_dim : int
    window : int, optional
        Treat the data as a time series, and encode the window of this many steps that ends at each
        step. The variables of a Dataset, or the columns of a table or array, are encoded together;
        the other dimensions of an xarray object index separate series.
    dim : str, optional
        The dimension that the window slides along; by default ``time``, or else the first.
    max_steps : int
    sample : int
        The approximate number of training rows.
    seed : int

    Examples
    --------
    >>> wave = xr.DataArray(np.sin(np.arange(500) / 7), dims="time")
    >>> model = lv.Autoencoder([16, 8], 3, window=10, max_steps=50).fit(wave)
    >>> z = model.transform(wave)
    >>> z.dims, int(z.isnull().any("latent").sum())
    (('time', 'latent'), 9)
    """

    def __init__(
        self,
        hidden: Sequence[int] = (400,),
        latent_dim: int = 8,
        *,
        window: int | None = None,
        dim: str | None = None,
        max_steps: int = 20_000,
        sample: int = 2**16,
        seed: int = 0,
    ) -> None:
        self.hidden = hidden
        self.latent_dim = latent_dim
        self.window = window
        self.dim = dim
        self.max_steps = max_steps
        self.sample = sample
        self.seed = seed

    @property
    def loss_(self) -> float:
        """The mean squared error on the validation rows, with each column scaled to [0, 1]."""
        return float(self._state["loss"].min())

    def fit(self, data: Any, y: Any = None) -> Self:
        """Train on a sample of the rows or windows that have no NaN; lazy data is read once.

        Parameters
        ----------
        data : DataArray, Dataset, dataframe or array
            Without `window`, the rows of a DataArray or array lie along its last dimension.
        y : optional
            Ignored, as in scikit-learn.
        """
        hidden = [check_count("each of hidden", n) for n in np.atleast_1d(self.hidden).tolist()]
        latent_dim, seed = check_count("latent_dim", self.latent_dim), self.seed
        max_steps = check_count("max_steps", self.max_steps)
        rows = ChunkedVectors.from_input(self._prepare_inputs(data))
        sample_size = check_count("sample", self.sample)
        values = rows.draw_sample(sample_size, check_count("seed", seed, 0)).vectors
        if len(values) < 2:
            row_kind = "rows" if self.window is None else f"windows of {self.window} steps"
            raise InputError(
                f"training needs two {row_kind} with no NaN, and there are {len(values)}"
            )
        low, span = _compute_robust_ranges(values)
        scaled = ((values - low) / np.where(span > 0, span, np.inf)).clip(0, 1).astype(np.float32)
        layers, losses = _train_layers(
            scaled, [rows.vector_length, *hidden, latent_dim], max_steps, seed
        )
        state = {"low": ("input", low), "span": ("input", span), "loss": ("check", losses)}
        for k, (weight, bias) in enumerate(layers):
            state[f"weight_{k}"] = (f"width_{k}", f"width_{k + 1}"), weight  # type: ignore[assignment]
            state[f"bias_{k}"] = f"width_{k + 1}", bias
        names = (
            [str(name) for name in data]
            if isinstance(data, xr.Dataset)
            else self._get_columns(data)
        )
        self._fitted = xr.Dataset(state, attrs={"columns": names, "depth": len(hidden) + 1})
        return self

    def transform(self, data: Any) -> Any:
        """Return the latent vector of each row, or of the window that ends at each step.

        The result is lazy if `data` is, on its device, and in the same container type. It is NaN
        where the row or window has a NaN, as it is for the steps before the first whole window.
        """
        state, data = self._state, self._match_columns(data)
        depth, span = state.attrs["depth"], state["span"].values
        encode = functools.partial(
            _encode_rows,
            low=state["low"].values,
            gain=1 / np.where(span > 0, span, np.inf),
            layers=[(state[f"weight_{k}"].values, state[f"bias_{k}"].values) for k in range(depth)],
        )
        latent_dim = state.sizes[f"width_{depth}"]
        names, is_table = [f"latent_{k}" for k in range(latent_dim)], hasattr(type(data), "iloc")
        if is_table and is_lazy(data) and self.window is None:
            shared = delay_function(encode)
            meta = pd.DataFrame(columns=names, dtype=np.float32)
            return data.map_partitions(_encode_partition, shared, names, meta=meta)
        rows = ChunkedVectors.from_input(self._prepare_inputs(data))
        if rows.vector_length != len(span):
            raise InputError(
                f"the rows have {rows.vector_length} values; expected {len(span)}, as in the fit"
            )
        latent = rows.map_rows("encoding", encode, np.float32, latent_dim)
        if not is_lazy(data) and is_lazy(latent):  # sliding windows are always lazy
            (latent,) = compute_with_progress("encoding", latent)
        if isinstance(data, xr.DataArray | xr.Dataset):
            dims = rows.source.dims[:-1]
            return xr.DataArray(latent, rows.get_row_coords(), (*dims, "latent"), "latent_vector")
        if is_table and is_lazy(latent):
            lengths = tuple(data.map_partitions(len).compute())
            return latent.rechunk((lengths, -1)).to_dask_dataframe(names, data.index)
        return pd.DataFrame(latent, data.index, names) if is_table else latent

    def fit_transform(self, data: Any, y: Any = None) -> Any:
        """Return ``fit(data).transform(data)``."""
        return self.fit(data).transform(data)

    def _prepare_inputs(self, data: Any) -> Any:
        if self.window is not None:
            return create_sliding_windows(data, check_count("window", self.window), self.dim)
        if self.dim is not None:
            raise InputError(f"dim={self.dim!r} requires window=")
        return data.to_dataarray("latent") if isinstance(data, xr.Dataset) else data

    def _get_columns(self, data: Any) -> list[str]:
        # With a window, each dimension of a DataArray holds separate series.
        is_series = self.window is not None and isinstance(data, xr.DataArray)
        return [] if is_series else get_column_names(data)

    def _match_columns(self, data: Any) -> Any:
        """Return `data` with the fitted columns or variables, in their order."""
        columns: list[Hashable] = self._state.attrs["columns"]
        if isinstance(data, xr.Dataset) and columns:
            if missing := [name for name in columns if name not in data]:
                raise InputError(f"the Dataset lacks the variable {missing[0]!r}, which was fitted")
            return data[columns]
        if hasattr(type(data), "to_frame"):
            data = data.to_frame()
        if not self._get_columns(data):
            return data
        width = self._state.sizes["input"] // (self.window or 1)
        template = xr.Dataset(coords={"latent": range(width)}, attrs={"columns": columns})
        return match_fitted_columns(data, template)


def _compute_robust_ranges(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's lower bound and span, from quantiles unless those coincide."""
    values = np.sort(values, axis=0)
    clipped_count = int(_CLIPPED_FRACTION * len(values))
    ranks = [0, clipped_count, -1 - clipped_count, -1]
    minimum, low, high, maximum = values[ranks].astype(np.float64)
    return np.where(low < high, low, minimum), np.where(low < high, high - low, maximum - minimum)


def _apply_layers[T: (Array, torch.Tensor)](values: T, layers: Layers[T]) -> T:
    """Apply layers to a NumPy, CuPy or torch array; all but the last end in ReLU."""
    for weight, bias in layers[:-1]:
        values = (values @ weight + bias).clip(0)
    return values @ layers[-1][0] + layers[-1][1]


def _train_layers(
    scaled: np.ndarray, widths: list[int], max_steps: int, seed: int
) -> tuple[Layers[np.ndarray], list[float]]:
    import torch

    from lvdask.learning.training import limit_torch_threads, minimize_loss

    rng = np.random.default_rng(seed)
    order = rng.permutation(len(scaled))
    validation_count = min(max(len(scaled) // 10, 1), _MAX_VALIDATION_ROWS)
    values, mean = torch.from_numpy(scaled), scaled.mean(axis=0).clip(0.01, 0.99)
    layers = []
    for shape in itertools.pairwise([*widths, *widths[-2::-1]]):
        weight = torch.tensor(rng.uniform(-1, 1, shape) / np.sqrt(shape[0]), dtype=torch.float32)
        layers.append((weight, torch.full(shape[1:], 0.1)))  # a positive bias avoids dead ReLUs
    layers[-1][1].copy_(torch.from_numpy(np.log(mean / (1 - mean))))
    encoder, decoder = layers[: len(widths) - 1], layers[len(widths) - 1 :]

    def compute_loss(rows: np.ndarray) -> torch.Tensor:
        batch = values[torch.from_numpy(rows)]
        reconstruction = _apply_layers(_apply_layers(batch, encoder), decoder).sigmoid()
        return torch.nn.functional.mse_loss(reconstruction, batch)

    with limit_torch_threads(1):
        losses = minimize_loss(
            [part.requires_grad_() for layer in layers for part in layer],
            lambda step: compute_loss(
                order[rng.integers(validation_count, len(order), size=_TRAINING_BATCH_SIZE)]
            ),
            validate=lambda: compute_loss(order[:validation_count]),
            learning_rate=1e-3,
            max_steps=max_steps,
            check_every=500,
        )

    return [(weight.detach().numpy(), bias.detach().numpy()) for weight, bias in layers], losses


def _encode_rows(
    rows: Array, low: np.ndarray, gain: np.ndarray, layers: Layers[np.ndarray]
) -> Array:
    xp = get_array_module(rows)
    layers = [(xp.asarray(weight), xp.asarray(bias)) for weight, bias in layers]
    low, gain = xp.asarray(low), xp.asarray(gain)
    out = xp.empty((len(rows), len(layers[-1][1])), np.float32)
    batch_size = max(_ACTIVATIONS_PER_BATCH // max(max(weight.shape) for weight, _ in layers), 64)
    with one_blas_thread, np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(rows), batch_size):
            batch = ((rows[start : start + batch_size] - low) * gain).astype(np.float32)
            is_finite = xp.isfinite(batch).all(axis=1, keepdims=True)
            out[start : start + batch_size] = xp.where(
                is_finite, _apply_layers(batch, layers), np.nan
            )
    return out


def _encode_partition(frame: pd.DataFrame, shared: list[Any], names: list[str]) -> pd.DataFrame:
    return pd.DataFrame(shared[0](get_table_values(frame)), frame.index, names)
