# By default the chart installs the local driver and the controller that moves its
# volumes, beside the cluster's own volume controllers. See docs/install.md.

image:
  repository: ghcr.io/stowage/stowage
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

logs:
  # json or text.
  format: json
  # 4 shows each step.
  verbosity: 0

# The CSI driver stowage.local on each node, with a controller that serves it.
driver:
  enabled: true
  # The back end of classes that name none: loop (image) or directory.
  mode: loop
  # The directory of each node's default pool.
  store: /var/lib/stowage
  # What volumes never get of each pool's disk: a share or a size. The kubelet
  # evicts pods once its own disk has under 10 to 15% free. On a disk that holds
  # nothing else, 0 is safe.
  reserve: 20%
  # More pools, for classes with the parameter pool: NAME. For example
  #   fast: {path: /mnt/nvme/stowage, reserve: 1Gi}
  # Every node gets every pool, so mount the disks first.
  pools: {}
  # The kubelet's --root-dir. k0s has /var/lib/k0s/kubelet, and MicroK8s
  # /var/snap/microk8s/common/var/lib/kubelet.
  kubeletDir: /var/lib/kubelet
  # The largest volume that a pod may declare inline.
  inlineLimit: 1Gi
  # Installs admission policies that keep each node's credentials to that node's
  # volumes. Without them one node can reach any Secret: see docs/security.md.
  confine: true
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  # A node needs its driver to unmount, whatever taints it has.
  tolerations:
    - operator: Exists
  # There is no memory limit, because the page cache of loop devices and a check
  # of a large filesystem can be charged to the driver.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  controllerResources:
    requests: {cpu: 10m, memory: 64Mi}
  # The SELinux type of privileged containers, which the controller needs to reach
  # the driver's socket. It gains no capability. Empty leaves it to the runtime.
  controllerSELinuxType: spc_t

# Classes for the driver, by name. Set one to null to leave it out.
storageClasses:
  stowage:
    default: false
    reclaimPolicy: Delete
    volumeBindingMode: WaitForFirstConsumer
    # For example backend: directory, pool: fast, keepDeleted: 24h, thin: "true",
    # or csi.storage.k8s.io/fstype: xfs.
    parameters: {}
    mountOptions: []

# Stowage in place of kube-controller-manager's volume controllers. Turn those
# off first.
controller:
  enabled: false
  controllers:
    - persistentvolume-binder-controller
    - persistentvolume-attach-detach-controller
    - persistentvolume-expander-controller
    - persistentvolume-protection-controller
    - persistentvolumeclaim-protection-controller
    - volumeattributesclass-protection-controller
    - ephemeral-volume-controller
  # The reclaim policy Recycle needs the right to run pods in the namespace
  # default, and such a pod can mount any host path.
  recycle: false
  extraArgs: []
  # From here on the values also apply when only moves, auto-grow or snapshots need the Deployment.
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: CriticalAddonsOnly, operator: Exists}
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# Moves between nodes and pools, imports and standbys. See docs/move.md.
moves:
  enabled: true
  # Each driver takes volumes from the others on this port of its pod, over TLS.
  port: 8092
  # The directories of each host that `stowage move --to-class` may read. With none,
  # imports are off. local-path-provisioner uses /opt/local-path-provisioner, and
  # under k3s /var/lib/rancher/k3s/storage.
  importPaths: []

# Grows the claims that have a stowage.local/grow-limit, of any driver. See docs/usage.md.
autoGrow:
  enabled: true
  # Other drivers' volumes are measured by their kubelets. This gives the controller the
  # right to get nodes/proxy, which can also run commands in any pod. The volumes of
  # stowage.local grow without it.
  otherDrivers: false

snapshots:
  enabled: false
  # Set these two to false on a cluster that has them already.
  controller: true
  definitions: true
  # The default VolumeSnapshotClass of the driver. Empty means none.
  className: stowage
  deletionPolicy: Delete
  # The definitions of VolumeGroupSnapshots, and a class like that one for them.
  groups: true
  # SnapshotSchedule and its controller, for any CSI driver.
  schedules: true

# The VolumeSnapshotClass stowage-backup. It needs snapshots.enabled. See docs/backup.md.
backup:
  # s3://BUCKET/PREFIX?endpoint=URL&region=REGION, or a directory that all nodes share.
  repository: ""
  # A Secret in the release's namespace, which must exist first. It has STOWAGE_BACKUP_PASSWORD,
  # and for S3 AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secretName: ""
  # With Delete, deleting a VolumeSnapshot or its namespace deletes the backup.
  deletionPolicy: Retain

# Names of hosts that run `stowage node` in place of a kubelet, as the user
# system:node:NAME. They get the few rights that the agent needs beyond a kubelet's.
agents: []

monitoring:
  # Serves metrics on the pods' addresses, over TLS, to authorized callers.
  # Otherwise they are on each pod's loopback.
  enabled: false
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  operator: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # Labels for those three, by which Prometheus and Grafana select them.
  labels: {}
