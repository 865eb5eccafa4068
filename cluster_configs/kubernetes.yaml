# A resource for the Dask Kubernetes operator. Set the image, and a volume claim that holds the
# input and output under the same path as on the machine that runs the command.
#   lvdask particles /data/snap.hdf5 -o /data/out.zarr --scheduler cluster_configs/kubernetes.yaml
# The service is reachable only inside the Kubernetes cluster; docs/clusters.md adds TLS.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: lvdask
spec:
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: &image registry.example/lvdask:0.2.0
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4", --memory-limit, 15GiB]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: lvdask-data}
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: *image
          args: [dask, scheduler]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: lvdask
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
