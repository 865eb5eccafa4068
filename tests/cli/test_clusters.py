import importlib.util
import inspect
import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from distributed import LocalCluster
from distributed.diagnostics import nvml

import lvdask as lv
from lvdask.cli.clusters import read_settings, start_cluster, use_scheduler
from lvdask.parallel.chunking import choose_particle_chunks
from lvdask.parallel.scheduling import get_active_client, get_task_slot_count

CONFIGS = Path(__file__).parents[2] / "cluster_configs"


def test_the_local_cluster_starts_on_loopback_only():
    import psutil

    with use_scheduler(str(CONFIGS / "local.yaml"), workers=1):
        assert get_task_slot_count() == 1
        assert lv.separate(lv.datasets.halos(500), eps=3.0).values.max() > 0
        processes = [psutil.Process(), psutil.Process(*get_active_client().run(os.getpid).values())]
        sockets = [c for process in processes for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
    assert get_active_client() is None


def test_a_scheduler_file_and_chunks_that_follow_memory(tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with LocalCluster(n_workers=1, memory_limit="1GB", **options) as cluster:
        (tmp_path / "s.json").write_text(json.dumps({"address": cluster.scheduler_address}))
        with use_scheduler(str(tmp_path / "s.json")):
            assert 100_000 < max(choose_particle_chunks(10**7)) <= 125_000


@pytest.mark.parametrize(
    ("queue", "directive"), [("slurm", "#SBATCH --cpus-per-task=32"), ("pbs", "ncpus=32")]
)
def test_job_scripts_render_with_tls(queue, directive, tmp_path, monkeypatch):
    jobqueue = pytest.importorskip("dask_jobqueue")
    job_counts = []
    monkeypatch.setattr(
        jobqueue.JobQueueCluster, "scale", lambda self, n=None, jobs=0: job_counts.append(jobs)
    )
    settings = read_settings(CONFIGS / f"{queue}.yaml")
    import dask

    assert set(settings["jobqueue"][queue]) <= set(dask.config.get(f"jobqueue.{queue}"))
    settings["jobqueue"][queue]["shared-temp-directory"] = str(tmp_path)
    settings["jobqueue"][queue]["scheduler-options"]["host"] = "127.0.0.1"
    with start_cluster(settings, 3) as cluster:
        script = cluster.job_script()
        assert len(list(tmp_path.glob(".dask-jobqueue.*"))) == 3
    assert list(tmp_path.glob(".dask-jobqueue.*")) == []
    assert 3 in job_counts
    assert all(
        part in script for part in (directive, "tls://127.0.0.1", "--tls-key", "--nworkers 8")
    )


def test_the_kubernetes_resource_matches_the_operator_schema():
    jsonschema = pytest.importorskip("jsonschema")
    if (package := importlib.util.find_spec("dask_kubernetes")) is None:
        pytest.skip("dask-kubernetes is not installed")
    directory = (
        Path(package.origin).parent / "operator/deployment/helm/dask-kubernetes-operator/crds"
    )
    definition = yaml.safe_load((directory / "daskcluster.yaml").read_text())["spec"]
    (version,) = definition["versions"]
    resource = read_settings(CONFIGS / "kubernetes.yaml")
    assert resource["apiVersion"] == f"{definition['group']}/{version['name']}"
    jsonschema.validate(resource, version["schema"]["openAPIV3Schema"])
    resource["spec"]["worker"]["replicas"] = "many"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(resource, version["schema"]["openAPIV3Schema"])


def test_dask_cuda_accepts_every_option():
    cluster_class = pytest.importorskip("dask_cuda").LocalCUDACluster
    settings = read_settings(CONFIGS / "cuda.yaml")
    assert settings["cls"] == f"dask_cuda.{cluster_class.__name__}"
    parameter_names = {
        *inspect.signature(cluster_class).parameters,
        *inspect.signature(LocalCluster).parameters,
    }
    assert set(settings["opts"]) <= parameter_names


@pytest.mark.gpu
def test_dask_cuda_starts():
    pytest.importorskip("dask_cuda")
    if nvml.device_get_count() == 0:  # as under the GPU emulator
        pytest.skip("dask-cuda needs a GPU that NVML reports")
    ds = lv.datasets.halos(5000)
    expected = lv.separate(ds, eps=2.0).values
    with use_scheduler(str(CONFIGS / "cuda.yaml")):
        actual = lv.separate(lv.to_gpu(ds.chunk(particle=2000)), eps=2.0)
        assert (lv.to_cpu(actual).values == expected).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "cannot be read"),
        ("a: 1", "neither"),
        ("cls: os.system", "'cls' must be"),
        ("jobqueue: {lsf: {}}", "slurm, pbs"),
    ],
)
def test_other_files_are_rejected(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(lv.InputError, match=message), use_scheduler(str(tmp_path / "c.yaml")):
        pass


def test_missing_dask_cuda_error_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    with pytest.raises(ImportError, match="pip install dask-cuda"):
        use_scheduler(str(CONFIGS / "cuda.yaml")).__enter__()
