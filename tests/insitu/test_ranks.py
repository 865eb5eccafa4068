import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.insitu.waves import THRESHOLDS, create_pulse, run_probe


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Open MPI and mpi4py")
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--timeout", "200", "-n", "2"]
    # Use shared memory only, and yield when idle instead of busy-waiting.
    for setting in ("pml ob1", "btl self,vader", "oob_tcp_if_include lo", "mpi_yield_when_idle 1"):
        command += ["--mca", *setting.split()]
    command += [sys.executable, "-Werror", "-m", "mpi4py", "-m", "tests.insitu.on_ranks", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])

    first, second = (json.loads((tmp_path / f"rank_{k}.json").read_text()) for k in range(2))
    assert first == second
    results, front_rank, errors = first
    serial = run_probe(*create_pulse(power=0.3), stop=True, thresholds=THRESHOLDS, end_time=1.0)
    assert 101 < serial.iteration < 400
    assert len(results) == 5
    for run in results.values():
        assert (run["iteration"], run["front"]) == (serial.iteration, serial.front)
        assert run["radius"] == serial.break_point()["radius"].values.tolist()
        np.testing.assert_allclose(run["forecast"], serial.forecast(3)["value"], atol=1e-6)
    assert front_rank == 1
    for message, part in zip(errors, ("not replaced", "twice", "the same"), strict=True):
        assert part in message
