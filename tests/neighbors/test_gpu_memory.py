"""Particles that exceed the GPU's memory are shuffled on the host."""

import dask
import numpy as np
import pytest

import lvdask as lv
from lvdask.core.devices import is_on_gpu
from lvdask.neighbors import chunked_particles
from lvdask.parallel import chunking

pytestmark = pytest.mark.gpu


def check_against_cpu(ds, radius, eps):
    model = lv.PatchAutoencoder(radius=radius, n_patches=512, max_steps=10).fit(ds)
    on_device = lv.to_gpu(ds)
    assert chunked_particles.ChunkedParticles.from_dataset(on_device).exceeds_gpu_memory
    latent, groups = model.transform(on_device), lv.separate(on_device, eps=eps)
    assert is_on_gpu(latent.data.blocks[0].compute())
    assert is_on_gpu(groups.data.blocks[0].compute())
    np.testing.assert_allclose(lv.to_cpu(latent), model.transform(ds), atol=1e-4)
    np.testing.assert_array_equal(lv.to_cpu(groups), lv.separate(ds, eps=eps))


def test_host_shuffle_gives_cpu_result_on_gpu(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 1000)
    monkeypatch.setattr(chunking, "get_gpu_memory", lambda: 1000)
    check_against_cpu(lv.datasets.halos(3000).chunk(particle=800), radius=5.0, eps=2.0)


def test_chunks_together_may_exceed_memory_pool_limit(request):
    if request.config.pluginmanager.hasplugin("gpu_emulator"):
        pytest.skip("the memory pool is not emulated")
    import cupy

    ds = lv.datasets.halos(4_000_000).chunk(particle=2**16)  # 256 MB of latent vectors
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 200 * 2**20)
    try:
        with dask.config.set(num_workers=2):
            check_against_cpu(ds, radius=0.4, eps=0.1)
    finally:
        pool.set_limit(0)
