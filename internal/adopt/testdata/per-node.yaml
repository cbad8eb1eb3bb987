# A driver of local disks, whose sidecars run on every node, and no roles.
apiVersion: v1
kind: ServiceAccount
metadata: {name: local-disks, namespace: disk-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: local-disks, namespace: disk-system}
spec:
  selector:
    matchLabels: {app: local-disks}
  template:
    metadata:
      labels: {app: local-disks}
    spec:
      serviceAccountName: local-disks
      containers:
        - name: driver
          image: example.com/local-disks:v1
        - name: provisioner
          image: example.com/csi-provisioner:v6.3.0
          args: [--node-deployment, --strict-topology, --enable-capacity, --capacity-ownerref-level=1]
          env: &node
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: snapshotter
          image: example.com/csi-snapshotter:v8.6.0
          args: [--node-deployment]
          env: *node
        - name: resizer
          image: example.com/csi-resizer:v2.2.1
          args: [--leader-election]
