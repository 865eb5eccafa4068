# One worker for each GPU of this machine. Install dask-cuda first; it pins its own Dask version.
#   lvdask particles snap.hdf5 -o out.zarr --scheduler cluster_configs/cuda.yaml --device gpu
cls: dask_cuda.LocalCUDACluster
opts:
  threads_per_worker: 1
  device_memory_limit: 0.7  # above this fraction of GPU memory, idle chunks spill to the host
  host: 127.0.0.1
  dashboard_address: 127.0.0.1:0
