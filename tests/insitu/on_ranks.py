"""The program that each rank of the MPI test runs; it writes its results to a JSON file."""

import json
import sys
from pathlib import Path

import numpy as np

import lvdask as lv
from tests.insitu.waves import THRESHOLDS, create_pulse


def main(comm, output_directory):
    t, values = create_pulse(power=0.3)
    options = {"thresholds": THRESHOLDS, "end_time": 1.0, "comm": comm}

    def sample_values(at):
        return values[probe.iteration, at]

    def sample_owned_values(at):
        """Return NaN outside this rank's domain, whose boundary moves over time."""
        return np.where((at < probe.iteration // 7) == comm.rank, sample_values(at), np.nan)

    def run_until(until=600):
        while not probe.converged and probe.iteration < until:
            with probe.step(time=t[probe.iteration]):
                pass
            if comm.rank == 1 and probe.iteration == 70:
                probe.break_point()  # a query on one rank must not block
        return {
            "iteration": probe.iteration,
            "front": probe.front,
            "radius": probe.break_point()["radius"].values.tolist(),
            "forecast": probe.forecast(3)["value"].values.tolist(),
        }

    def capture_error(call):
        try:
            call()
        except lv.LvdaskError as error:
            return str(error)

    results = {}
    for name, owned in (
        ("all on one", [range(60), []]),
        ("shared edge", [range(31), range(30, 60)]),
        ("blocks", [range(8), range(8, 60)]),
    ):
        probe = lv.insitu.Probe(sample_values, owned[comm.rank], **options)
        results[name] = run_until()
    front_rank = probe.front_rank
    probe = lv.insitu.Probe(sample_owned_values, range(60), **options)
    results["moving"] = run_until()

    probe = lv.insitu.Probe(sample_values, range(30 * comm.rank, 30 * comm.rank + 30), **options)
    run_until(until=101)
    probe.save(output_directory / "probe.zarr")
    probe = lv.load(output_directory / "probe.zarr").resume(
        sample_values, range(comm.rank, 60, 2), comm=comm
    )
    results["restored"] = run_until()

    errors = [
        capture_error(lambda: probe.save(output_directory)),
        capture_error(lambda: lv.insitu.Probe(sample_values, [0, comm.rank], comm=comm)),
        capture_error(
            lambda: lv.insitu.Probe(sample_values, [comm.rank], batch=8 + comm.rank, comm=comm)
        ),
    ]
    (output_directory / f"rank_{comm.rank}.json").write_text(
        json.dumps([results, front_rank, errors])
    )


if __name__ == "__main__":
    from mpi4py import MPI

    main(MPI.COMM_WORLD, Path(sys.argv[1]))
