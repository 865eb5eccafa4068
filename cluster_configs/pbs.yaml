# PBS, in dask-jobqueue's configuration format. --workers is the number of jobs.
#   lvdask particles snap.hdf5 -o out.zarr --scheduler cluster_configs/pbs.yaml --workers 4
# The command encrypts all traffic with TLS, using keys that it generates for the run.
jobqueue:
  pbs:
    name: lvdask
    queue: null  # set to your queue
    account: null  # set to your account
    cores: 32
    processes: 8
    memory: 128GB
    walltime: "02:00:00"
    interface: null  # the network interface, such as ib0
    local-directory: $TMPDIR  # spill directory, on a node-local disk
    worker-extra-args: ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler-options:
      dashboard_address: 127.0.0.1:0
