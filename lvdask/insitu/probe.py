"""The probe that a simulation calls at each iteration."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xarray as xr

from lvdask.core.errors import InputError, check_count, check_positive
from lvdask.insitu import arguments, ranks, state
from lvdask.insitu.forecast.analysis import VariableAnalysis
from lvdask.insitu.forecast.convergence import ConvergenceMonitor
from lvdask.insitu.queries import ProbeQueries
from lvdask.insitu.record import choose_block_count
from lvdask.storage import format
from lvdask.storage.atomic import PathLike

type Provider = Callable[..., Any] | Mapping[str, Callable[..., Any]]


class Probe(ProbeQueries):
    """Forecast the extent of a wave, and detect change points, inside a running simulation.

    Parameters
    ----------
    provider : callable, or dict of callables by variable
        ``provider(locations)`` returns the values there, as a NumPy or CuPy array or a list. NaN
        is missing. With no `locations`, ``provider()`` returns one number.
    locations : sequence of numbers, optional
        Indices or distances along the wave's path. It is assumed to travel towards higher
        values, unless they are in descending order. Under MPI, those that this rank owns.
    iterations : range or sequence of int, optional
        The steps to sample, counted from 0. By default all.
    thresholds, end_time : optional
        The defaults of `break_point`. `converged` then tests only these radii.
    tolerance : float
        The error in a radius that `converged` allows, as a fraction of the locations' span. The
        relative tolerance of a delay time is a tenth of this.
    watch : name or sequence of names, optional
        The variables that decide `converged` and `front`. By default all.
    order, lag : int, optional
        Of the auto-regression; the lag counts samples. By default they are chosen from the data.
    batch : int
        The samples in a mini-batch. MPI messages and `converged` happen once a batch.
    history : int, optional
        The rows of the record from which events are found; a longer run is averaged to fit. By
        default 1,024, or fewer with over 4,096 locations.
    comm : mpi4py communicator, optional
        All its ranks must then construct, step, `flush` and `save` together.

    Attributes
    ----------
    converged : bool
        The signal to stop: whether the previous forecast matched later samples, and the current one
        is within `tolerance`. With under 8 locations and no `thresholds`, whether each has a
        stable change point.
    iteration : int
        The steps so far.
    skipped : int
        The number of samples dropped because their time was NaN or not increasing.

    Examples
    --------
    >>> x = np.arange(60)
    >>> wave = lambda at: np.exp(-at / 8 - (at - 50 * t) ** 2 / 4)
    >>> probe = lv.insitu.Probe(wave, locations=x)
    >>> for t in np.linspace(0, 1, 1000):
    ...     with probe.step(time=t):
    ...         pass  # advance the simulation here
    ...     if probe.converged:
    ...         break
    >>> probe.iteration < 400
    True
    >>> probe.break_point([0.01, 0.05], end_time=1.0)["radius"].values
    array([36., 23.])
    """

    def __init__(
        self,
        provider: Provider,
        locations: Any = None,
        iterations: Any = None,
        *,
        thresholds: Any = None,
        end_time: float | None = None,
        tolerance: float = 0.1,
        watch: str | Sequence[str] | None = None,
        order: int | None = None,
        lag: int | None = None,
        batch: int = 32,
        history: int | None = None,
        comm: Any = None,
    ) -> None:
        self._has_variable_dim = isinstance(provider, Mapping)
        names = list(arguments.check_providers(provider))
        self._iterations = sampled = arguments.check_iterations(iterations)
        self._last_iteration = sampled[-1] if isinstance(sampled, range) else max(sampled)
        self._thresholds = (
            np.zeros(0) if thresholds is None else arguments.check_thresholds(thresholds)
        )
        self._end_time = arguments.check_time("end_time", end_time)
        self._tolerance = check_positive("tolerance", tolerance)
        if self._tolerance >= 1:
            raise InputError(f"tolerance must be a fraction of the span, below 1, not {tolerance}")
        self._batch = check_count("batch", batch)
        self._history = None if history is None else check_count("history", history, 32) // 2 * 2
        self._order, self._lag = arguments.check_order_and_lag(order, lag)
        watched = names if watch is None else [watch] if isinstance(watch, str) else list(watch)
        if not watched or not set(watched) <= set(names):
            raise InputError(f"watch must name some of the variables {names}, not {watch!r}")
        self._monitors = {name: ConvergenceMonitor() for name in watched}
        self._scalar = locations is None
        self._attrs = {}
        self.iteration = self.skipped = self._sample_count = 0
        self.converged, self._time = False, -math.inf
        self.locations, self._sign = arguments.order_locations(
            self._attach_provider(provider, locations, comm)
        )
        x = self._sign * self.locations.astype(float)
        size = self._history or choose_block_count(len(x))
        self._analyses = {n: VariableAnalysis(x, size, self._order, self._lag) for n in names}
        self._locate_columns()

    def _attach_provider(self, provider: Provider, locations: Any, comm: Any) -> list[np.ndarray]:
        """Store the provider and allocate its buffers; return every rank's locations."""
        providers = arguments.check_providers(provider)
        signature = repr((list(providers), self._get_settings(), self.iteration))
        gathered = ranks.gather_results(
            comm, lambda: (arguments.check_locations([0] if self._scalar else locations), signature)
        )
        if any(other != signature for _, other in gathered):
            raise InputError(
                "all ranks must pass the same arguments, except provider and locations"
            )
        self._comm, self._rank_locations = comm, [rank_locations for rank_locations, _ in gathered]
        local_locations = self._rank_locations[comm.rank if comm is not None else 0]
        self._shape, self._provider_args = (
            local_locations.shape,
            () if self._scalar else (local_locations.copy(),),
        )
        self._rows = {name: np.empty((self._batch, len(local_locations))) for name in providers}
        self._sources = [
            (providers[n], rows, n) for n, rows in self._rows.items() if len(local_locations)
        ]
        self._clock: list[float] = []  # interleaved times and iterations of `_rows`
        self._batch_remaining = self._batch - self._sample_count % self._batch
        self._in_step: bool | None = False
        self._step_time: Any = None
        return self._rank_locations

    def _locate_columns(self) -> None:
        """Find the indices of this rank's locations among all locations."""
        local_locations = self._rank_locations[self._comm.rank if self._comm is not None else 0]
        x = self._sign * self.locations.astype(float)
        self._columns = np.searchsorted(x, self._sign * local_locations.astype(float))

    def step(self, time: float | Callable[[], float] | None = None) -> Self:
        """Return a context for one iteration, at whose end the provider is sampled.

        Parameters
        ----------
        time : float or callable, optional
            The time of the values at the end of the block, or a callable that returns it, such
            as ``lambda: sim.t``. By default the iteration's number.
        """
        if self._in_step is None:
            self._in_step = False
            raise InputError("step() returns a context manager: write 'with probe.step(time=t):'")
        self._in_step, self._step_time = None, time
        return self

    def __enter__(self) -> Self:
        self._in_step = True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        if kind is None:
            self.end()
        else:  # do not sample a failed step
            self._in_step, self._step_time = False, None

    def begin(self, time: float | Callable[[], float] | None = None) -> None:
        """Start an iteration, where a ``with`` block does not fit. `time` is as for `step`."""
        self._in_step, self._step_time = True, time

    def end(self, time: float | Callable[[], float] | None = None) -> None:
        """Finish an iteration, and sample the provider. It needs no `begin`."""
        iteration = self.iteration
        if time is None:
            time = self._step_time
        self._in_step, self._step_time = False, None
        if iteration not in self._iterations:
            self.iteration += 1
            return
        clock = self._clock
        row = len(clock) >> 1
        for provider, rows, name in self._sources:
            values = provider(*self._provider_args)
            is_exact_array = type(values) is np.ndarray and values.shape == self._shape
            if is_exact_array and values.dtype.kind == "f":
                rows[row] = values
            elif self._scalar and isinstance(values, float):
                rows[row, 0] = values
            else:
                rows[row] = arguments.to_row(values, self._shape[0], name)
        if not isinstance(time, float):
            time = arguments.to_time(iteration if time is None else time)
        clock += time, iteration
        self.iteration += 1
        if row + 1 == self._batch_remaining or iteration == self._last_iteration:
            self.flush()

    def flush(self) -> None:
        """Process the samples of an incomplete batch.

        This is needed only under MPI, where queries reflect the samples up to the last batch, the
        last of `iterations`, or the last flush.
        """
        count = len(self._clock) // 2
        if count == 0:
            return
        location_count = len(self.locations)
        table = np.full((count, 2 + len(self._rows) * location_count), np.nan)
        table[:, :2] = np.array(self._clock).reshape(count, 2)
        for k, rows in enumerate(self._rows.values()):
            table[:, 2 + k * location_count + self._columns] = rows[:count]
        self._clock.clear()
        if self._comm is not None:
            ranks.allreduce_max(self._comm, table)
        self._process_samples(table[:, :2], table[:, 2:].reshape(count, -1, location_count))

    def _replay_samples(self, clock: np.ndarray, values: np.ndarray) -> None:
        """Process stored samples, batch by batch."""
        while len(clock):
            count = self._batch_remaining
            self._process_samples(clock[:count], values[:count])
            clock, values = clock[count:], values[count:]
        self.iteration = self._sample_count

    def _process_samples(self, clock: np.ndarray, values: np.ndarray) -> None:
        """Add `values` (samples, variables, locations); test convergence after a full batch."""
        self._sample_count += len(clock)
        self._batch_remaining = self._batch - self._sample_count % self._batch
        is_batch_end = self._batch_remaining == self._batch or clock[-1, 1] == self._last_iteration
        with np.errstate(all="ignore"):
            time = clock[:, 0]
            if not (self._time < time[0] and (time[:-1] < time[1:]).all() and time[-1] < math.inf):
                time = np.where(np.isfinite(time), time, -np.inf)
                is_increasing = time > np.maximum.accumulate(np.append(self._time, time))[:-1]
                clock, values = clock[is_increasing], values[is_increasing]
                self.skipped += len(is_increasing) - len(clock)
            if len(clock):
                self._time = float(clock[-1, 0])
                for k, analysis in enumerate(self._analyses.values()):
                    analysis.add_rows(clock, values[:, k])
                    # Flush eagerly, so that a query on one rank cannot change its rounding.
                    if self._comm is not None:
                        analysis.flush_pending()
            if not is_batch_end:
                return
            for name, monitor in self._monitors.items():
                monitor.update(
                    self._analyses[name], self._thresholds, self._end_time, self._tolerance
                )
        self.converged = all(monitor.converged for monitor in self._monitors.values())
        # Ranks may round differently, but must stop at the same iteration.
        if self._comm is not None:
            self.converged = self._comm.bcast(self.converged)

    def _get_analyses(self) -> dict[str, VariableAnalysis]:
        if self._comm is None:
            self.flush()
        return self._analyses

    @property
    def variables(self) -> list[str]:
        """The names of the variables; that of a single provider is "value"."""
        return list(self._analyses)

    @property
    def thresholds(self) -> list[float] | None:
        """The thresholds that the probe was given."""
        return self._thresholds.tolist() or None

    @property
    def front(self) -> float:
        """The furthest location that the wave has reached, or NaN before there is one."""
        analyses = self._get_analyses()
        with np.errstate(all="ignore"):
            index = max(analyses[name].find_front_index() for name in self._monitors)
        return self.locations[index].item() if index >= 0 else math.nan

    @property
    def front_rank(self) -> int | None:
        """The MPI rank that owns the `front`, or None before there is one."""
        front = self.front
        return next(
            (
                rank
                for rank, local_locations in enumerate(self._rank_locations)
                if front in local_locations
            ),
            None,
        )

    def __repr__(self) -> str:
        skipped = f", {self.skipped} skipped for non-increasing time" if self.skipped else ""
        return (
            f"<Probe of {', '.join(self._analyses)} at {len(self.locations)} locations: "
            f"{self.iteration} iterations{skipped}, {'' if self.converged else 'not '}converged>"
        )

    def save(self, path: PathLike) -> None:
        """Save the state beside a simulation's checkpoint; `lvdask.load` and `resume` restore it.

        Under MPI all ranks call this, and rank 0 writes.
        """
        self.flush()
        is_writer = self._comm is None or self._comm.rank == 0
        ranks.gather_results(self._comm, lambda: format.save(self, path) if is_writer else None)

    def resume(self, provider: Provider, locations: Any = None, *, comm: Any = None) -> Self:
        """Attach a provider to a loaded probe, to continue from the saved iteration.

        Under MPI `locations` are again those of this rank. They may be redistributed among any
        number of ranks, for example after load balancing.

        Examples
        --------
        >>> probe = lv.insitu.Probe(np.sqrt, locations=range(10))
        >>> probe.end(time=0.5)
        >>> probe.save(directory / "probe.zarr")
        >>> lv.load(directory / "probe.zarr").resume(np.sqrt).iteration
        1
        """
        self.flush()
        providers = arguments.check_providers(provider)
        if set(providers) != set(self._analyses):
            raise InputError(f"provider must be a dict of the variables {list(self._analyses)}")
        if locations is None and comm is not None and not self._scalar:
            raise InputError("under MPI, pass the locations that this rank owns")
        locations = self._get_input_locations() if locations is None else locations
        parts = ranks.gather_results(comm, lambda: arguments.check_locations(locations))
        if not np.array_equal(np.unique(np.concatenate(parts)), np.sort(self.locations)):
            raise InputError(
                "locations must be those that the probe was saved with, over all ranks"
            )
        self._attach_provider({name: providers[name] for name in self._analyses}, locations, comm)
        self._locate_columns()
        return self

    def _get_input_locations(self) -> np.ndarray:
        # A provider may depend on the original order of its locations.
        return self._rank_locations[0] if len(self._rank_locations) == 1 else self.locations

    def _get_settings(self) -> dict[str, Any]:
        sampled = self._iterations
        is_range = isinstance(sampled, range)
        return {
            "range" if is_range else "iterations": (
                [sampled.start, sampled.stop, sampled.step]
                if isinstance(sampled, range)
                else sorted(sampled)
            ),
            "thresholds": self.thresholds,
            "watch": list(self._monitors),
            "end_time": self._end_time,
            "tolerance": self._tolerance,
            "order": self._order,
            "lag": self._lag,
            "batch": self._batch,
            "history": self._history,
        }

    def _to_stored(self) -> tuple[dict[str, Any], xr.Dataset]:
        analyses = self._get_analyses()
        if self._clock:
            raise InputError("under MPI, call probe.save(path) on all ranks")
        numbers, data = state.serialize_state(self)
        data["locations"] = "location", self._get_input_locations()
        params = {"variables": list(analyses), "scalar": self._scalar, "numbers": numbers}
        return params | {"settings": self._get_settings()}, data

    @classmethod
    def _from_stored(cls, params: dict[str, Any], data: xr.Dataset) -> Self:
        data, settings = data.compute(scheduler="synchronous"), dict(params["settings"])
        if "range" in settings:
            settings["iterations"] = range(*settings.pop("range"))
        locations = None if params["scalar"] else data["locations"].values
        probe = cls(
            dict.fromkeys(params["variables"], raise_missing_provider), locations, **settings
        )
        state.restore_state(probe, params["numbers"], data)
        return probe


def raise_missing_provider(*locations: Any) -> None:
    """The placeholder provider of a loaded or replayed probe."""
    raise InputError("this probe has no provider: call probe.resume(provider) first")
