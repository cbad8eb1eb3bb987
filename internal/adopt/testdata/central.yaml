# A driver's controller with all four sidecars, and no roles.
apiVersion: v1
kind: ServiceAccount
metadata: {name: disks, namespace: disk-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: disks, namespace: disk-system}
spec:
  replicas: 2
  selector:
    matchLabels: {app: disks}
  template:
    metadata:
      labels: {app: disks}
      annotations:
        container.apparmor.security.beta.kubernetes.io/attach: runtime/default
    spec:
      serviceAccountName: disks
      containers:
        - name: make
          image: example.com/sig-storage/csi-provisioner:v6.3.0
          args:
            - --csi-address=$(SOCKET)
            - --leader-election
            - --timeout
            - 20m
            - --extra-create-metadata
            - --enable-capacity
            - --feature-gates=Topology=true
            - --volume-name-prefix=$(TEAM)
            - --kube-api-qps=200
            - -v=2
          env:
            - {name: DIR, value: /csi}
            - {name: SOCKET, value: $(DIR)/csi.sock}
            - name: TEAM
              valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}
          resources:
            requests: {cpu: 10m, memory: 20Mi}
            limits: {memory: 100Mi}
          volumeMounts: [{name: socket, mountPath: /csi}]
        - name: driver
          image: example.com/disks:v1
          volumeMounts: [{name: socket, mountPath: /csi}]
        - name: attach
          image: example.com/mirrored-csi-attacher:v4.12.0
          args: [-csi-address=unix:///csi/csi.sock, -leader-election=true, -timeout=6m, -v=3, --kube-api-qps=100.5]
          resources:
            requests: {cpu: 10m}
          volumeMounts: [{name: socket, mountPath: /csi}]
        - name: grow
          image: example.com/disks:v1
          command: [/csi-resizer, --csi-address=/csi/csi.sock]
          args: [--leader-election, --leader-election-namespace=$(HOME_NAMESPACE), --workers=50]
          env:
            - name: HOME_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          volumeMounts: [{name: socket, mountPath: /csi}]
        - name: csi-snapshotter
          image: example.com/release@sha256:0000000000000000000000000000000000000000000000000000000000000000
          args: [--csi-address=/run/plugin/csi.sock, --leader-election, --snapshot-name-prefix=snap]
          volumeMounts: [{name: socket, mountPath: /run/plugin}]
      volumes:
        - {name: socket, emptyDir: {}}
