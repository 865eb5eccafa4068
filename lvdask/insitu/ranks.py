"""MPI collectives. Every rank holds the same analysis of all locations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lvdask.core.errors import InputError, import_extra


def gather_results(comm: Any, function: Callable[[], Any]) -> list[Any]:
    """Return the result of `function` on each rank. An exception on one is raised on all."""
    if comm is None:
        return [function()]
    if not hasattr(comm, "allgather"):
        raise InputError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
    try:
        local_result = function()
    except Exception as error:
        local_result = error
    results = comm.allgather(local_result)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def allreduce_max(comm: Any, table: np.ndarray) -> None:
    """Reduce `table` in place to the maximum over ranks, ignoring NaN."""
    mpi = import_extra("mpi4py.MPI", "mpi")
    table[~np.isfinite(table)] = -np.inf  # MPI leaves the maximum with a NaN undefined
    comm.Allreduce(mpi.IN_PLACE, table, mpi.MAX)
    table[table == -np.inf] = np.nan
