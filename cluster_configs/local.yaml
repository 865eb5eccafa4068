# Worker processes on this machine, in Dask's specification format: a class and its options.
#   lvdask particles snap.hdf5 -o out.zarr --scheduler cluster_configs/local.yaml --workers 8
cls: distributed.LocalCluster
opts:
  threads_per_worker: 1
  memory_limit: auto  # divided equally; or a size, such as 4GB
  host: 127.0.0.1
  dashboard_address: 127.0.0.1:0  # any free port
