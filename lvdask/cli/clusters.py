"""The values of ``--scheduler``: a local scheduler, a running cluster or a configuration file."""

import contextlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lvdask.core.errors import InputError, MissingExtraError, check_count, import_extra

_LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
_LOCAL_CLUSTER_CLASSES = ("distributed.LocalCluster", "dask_cuda.LocalCUDACluster")
_JOBQUEUE_CLASSES = {"slurm": "SLURMCluster", "pbs": "PBSCluster"}


@contextlib.contextmanager
def use_scheduler(name: str, workers: int | None = None) -> Iterator[None]:
    """Run a block on the scheduler `name`, and stop any cluster that was started for it."""
    import dask

    if workers is not None:
        check_count("--workers", workers)
    if name in ("threads", "synchronous"):
        with dask.config.set(scheduler=name, num_workers=workers):
            yield
        return
    from distributed import Client

    path = Path(name).expanduser()
    if name == "local":
        settings = {"cls": "distributed.LocalCluster"}
    elif path.is_file():
        settings = read_settings(path)
    elif ":" in name:
        settings = {"address": name}
    else:
        raise InputError(
            "--scheduler must be threads, synchronous, local, an address such as tcp://host:8786, "
            f"a scheduler file or a cluster configuration; there is no file {name!r}"
        )
    with contextlib.ExitStack() as stack:
        if "address" in settings:
            source = {"scheduler_file": str(path)} if path.is_file() else {"address": name}
            client = stack.enter_context(Client(**source))
        else:
            cluster = stack.enter_context(start_cluster(settings, workers))
            client = stack.enter_context(Client(cluster))
        # Chunk sizes depend on worker memory, so at least one worker must be running.
        client.wait_for_workers(1)
        yield


def read_settings(path: Path) -> dict[str, Any]:
    """Read a cluster's settings in YAML, or the JSON file that a scheduler wrote."""
    import yaml

    try:
        content = path.read_bytes()
        settings = json.loads(content) if path.suffix == ".json" else yaml.safe_load(content)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict) or not {"address", "cls", "jobqueue", "kind"} & set(settings):
        raise InputError(f"{path} is neither a scheduler file nor like those in cluster_configs/")
    for key in ("opts", "jobqueue"):
        if not isinstance(settings.get(key) or {}, dict):
            raise InputError(f"{path}: {key!r} must be a mapping, got {settings[key]!r}")
    return settings


@contextlib.contextmanager
def start_cluster(settings: dict[str, Any], workers: int | None) -> Iterator[Any]:
    """Start the cluster that `settings` describe, with `workers` workers or queue jobs."""
    import dask

    if "jobqueue" in settings:
        queues = [name for name in settings["jobqueue"] or () if name in _JOBQUEUE_CLASSES]
        if len(queues) != 1:
            raise InputError(f"'jobqueue' must have exactly one of: {', '.join(_JOBQUEUE_CLASSES)}")
        (queue,) = queues
        cluster_class = getattr(import_extra("dask_jobqueue", "cluster"), _JOBQUEUE_CLASSES[queue])
        merged = dask.config.merge({"jobqueue": dask.config.get("jobqueue")}, settings)
        # Workers read the TLS keys from private files in a directory that all nodes share.
        key_directory = merged["jobqueue"][queue].get("shared-temp-directory") or str(Path.home())
        tls_options = {"security": True, "shared_temp_directory": key_directory}
        with (
            dask.config.set(jobqueue=merged["jobqueue"]),
            contextlib.ExitStack() as key_files,
            cluster_class(**tls_options) as cluster,
        ):
            # dask-jobqueue leaves the deletion of these temporary files to the garbage collector.
            for name in ("_job_ca_file", "_job_cert", "_job_key"):
                if hasattr(cluster, name):
                    key_files.callback(getattr(cluster, name).close)
            cluster.scale(jobs=workers or 1)
            yield cluster
    elif settings.get("kind") == "DaskCluster":
        operator = import_extra("dask_kubernetes.operator", "cluster")
        with operator.KubeCluster(custom_cluster_spec=settings) as cluster:
            if workers is not None:
                cluster.scale(workers)
            yield cluster
    elif settings.get("cls") in _LOCAL_CLUSTER_CLASSES:
        module, _, name = settings["cls"].partition(".")
        options = (
            _LOOPBACK_OPTIONS
            | (settings.get("opts") or {})
            | ({"n_workers": workers} if workers else {})
        )
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                "dask-cuda is required, and is not in an extra because it pins the Dask version: "
                "pip install dask-cuda"
            )
        with getattr(importlib.import_module(module), name)(**options) as cluster:
            yield cluster
    else:
        raise InputError(
            f"'cls' must be {' or '.join(_LOCAL_CLUSTER_CLASSES)}, or 'kind' DaskCluster"
        )
