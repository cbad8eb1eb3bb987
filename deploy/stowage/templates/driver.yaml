{{- if .Values.driver.enabled }}
{{- $repository := include "stowage.repository" . }}
{{- $kubelet := .Values.driver.kubeletDir }}
{{- $sockets := print $kubelet "/plugins/stowage.local" }}
{{- $moves := .Values.moves | default dict }}
{{- $imports := and (include "stowage.moves" .) $moves.importPaths | default list }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: stowage.local
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  storageCapacity: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent, Ephemeral]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stowage-driver
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stowage
      app.kubernetes.io/component: driver
  # Two drivers cannot share a store, so the old pod goes before the new one
  # comes. Mounted volumes stay usable meanwhile.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: driver
        {{- include "stowage.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: driver
    spec:
      serviceAccountName: stowage-driver
      {{- include "stowage.placement" (list . .Values.driver) | nindent 6 }}
      # The driver finishes a filesystem check or growth before it exits.
      terminationGracePeriodSeconds: 300
      containers:
        - name: driver
          {{- include "stowage.image" . | nindent 10 }}
          args:
            - driver
            - --node-name=$(NODE_NAME)
            - --mode={{ .Values.driver.mode }}
            - --store={{ .Values.driver.store }}
            {{- if hasKey .Values.driver "reserve" }}
            - --reserve={{ .Values.driver.reserve }}
            {{- end }}
            {{- range $name, $pool := .Values.driver.pools }}
            - --pool={{ $name }}={{ $pool.path }}
            {{- if hasKey $pool "reserve" }}
            - --reserve={{ $name }}={{ $pool.reserve }}
            {{- end }}
            {{- end }}
            {{- if $repository }}
            - {{ print "--backup-repository=default=" $repository | quote }}
            - --backup-secret=default=/etc/stowage/backup
            {{- end }}
            - --inline-limit={{ .Values.driver.inlineLimit }}
            - --csi-address={{ $sockets }}/csi.sock
            - --registration-dir={{ $kubelet }}/plugins_registry
            {{- if include "stowage.moves" . }}
            # The brackets suit an address of either family.
            - --peer-address=[$(POD_IP)]:{{ $moves.port | default 8092 }}
            {{- end }}
            {{- if $imports }}
            - --import-root=/host
            {{- end }}
            {{- range $imports }}
            - --import-path={{ . }}
            {{- end }}
            {{- include "stowage.logArgs" . | nindent 12 }}
            - --health-address=:8091
            - --metrics-address=127.0.0.1:8090
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: driver-health, containerPort: 8091}
            {{- if include "stowage.moves" . }}
            - {name: peers, containerPort: {{ $moves.port | default 8092 }}}
            {{- end }}
          {{- include "stowage.probes" "driver-health" | nindent 10 }}
          resources: {{ .Values.driver.resources | default dict | toJson }}
          # Kubernetes lets only a privileged container make mounts for the host.
          securityContext: {privileged: true, readOnlyRootFilesystem: true, runAsUser: 0}
          # Each path is the same as on the host, because the kubelet names them to the driver.
          volumeMounts:
            - {name: store, mountPath: {{ .Values.driver.store }}}
            {{- range $name, $pool := .Values.driver.pools }}
            - {name: pool-{{ $name }}, mountPath: {{ $pool.path }}}
            {{- end }}
            {{- if $repository }}
            - {name: backup-secret, mountPath: /etc/stowage/backup, readOnly: true}
            {{- end }}
            {{- if hasPrefix "/" $repository }}
            - {name: backups, mountPath: {{ $repository }}, mountPropagation: HostToContainer}
            {{- end }}
            # The identity of each pool is recorded here too, away from the pools' disks.
            - {name: sockets, mountPath: {{ $sockets }}}
            - {name: registry, mountPath: {{ $kubelet }}/plugins_registry}
            - {name: staging, mountPath: {{ $kubelet }}/plugins/kubernetes.io/csi, mountPropagation: Bidirectional}
            - {name: pods, mountPath: {{ $kubelet }}/pods, mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            - {name: sys, mountPath: /sys}
            {{- range $i, $path := $imports }}
            # A disk that the host mounts there later must not look like an empty directory.
            - {name: import-{{ $i }}, mountPath: /host{{ $path }}, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
        # All of a container's processes die together, so only another can thaw a
        # volume whose driver was killed in the middle of a snapshot.
        - name: guard
          {{- include "stowage.image" . | nindent 10 }}
          args:
            - driver
            - guard
            - --store={{ .Values.driver.store }}
            {{- range .Values.driver.pools }}
            - --store={{ .path }}
            {{- end }}
            {{- include "stowage.logArgs" . | nindent 12 }}
            - --health-address=:8093
          ports:
            - {name: guard-health, containerPort: 8093}
          {{- include "stowage.probes" "guard-health" | nindent 10 }}
          resources: {requests: {cpu: 1m, memory: 16Mi}}
          securityContext: {privileged: true, readOnlyRootFilesystem: true, runAsUser: 0}
          volumeMounts:
            - {name: store, mountPath: {{ .Values.driver.store }}}
            {{- range $name, $pool := .Values.driver.pools }}
            - {name: pool-{{ $name }}, mountPath: {{ $pool.path }}}
            {{- end }}
            - {name: dev, mountPath: /dev}
        - name: controller
          {{- include "stowage.image" . | nindent 10 }}
          args:
            - controller
            - --controllers=
            - --leader-elect=false
            - --node-name=$(NODE_NAME)
            - --csi-address={{ $sockets }}/csi.sock
            - --csi-namespace={{ .Release.Namespace }}
            - --extra-create-metadata
            - --enable-capacity
            {{- include "stowage.logArgs" . | nindent 12 }}
          {{- include "stowage.controllerEndpoints" . | nindent 10 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources: {{ .Values.driver.controllerResources | default dict | toJson }}
          securityContext:
            # Only root may open the driver's socket.
            runAsUser: 0
            {{- with dig "controllerSELinuxType" "spc_t" .Values.driver }}
            # SELinux lets no confined container connect to a privileged one. Nodes without it ignore this.
            seLinuxOptions: {type: {{ . | quote }}}
            {{- end }}
            {{- include "stowage.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: sockets, mountPath: {{ $sockets }}, readOnly: true}
      volumes:
        - name: store
          hostPath: {path: {{ .Values.driver.store }}, type: DirectoryOrCreate}
        {{- range $name, $pool := .Values.driver.pools }}
        - name: pool-{{ $name }}
          hostPath: {path: {{ $pool.path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $repository }}
        - name: backup-secret
          # Without it backups fail, but volumes must still mount.
          secret: {secretName: {{ .Values.backup.secretName | quote }}, defaultMode: 256, optional: true}
        {{- end }}
        {{- if hasPrefix "/" $repository }}
        - name: backups
          hostPath: {path: {{ $repository }}, type: Directory}
        {{- end }}
        - name: sockets
          hostPath: {path: {{ $sockets }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ $kubelet }}/plugins_registry, type: Directory}
        - name: staging
          hostPath: {path: {{ $kubelet }}/plugins/kubernetes.io/csi, type: DirectoryOrCreate}
        - name: pods
          hostPath: {path: {{ $kubelet }}/pods, type: Directory}
        # Loop devices that are made later appear only in the host's /dev.
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # The driver sets limits of its loop devices and of ext4 here. containerd can
        # give a pod with its own network a read-only /sys, privileged or not. If the
        # node's is read-only too, as under kind, the driver mounts its own.
        - name: sys
          hostPath: {path: /sys, type: Directory}
        {{- range $i, $path := $imports }}
        - name: import-{{ $i }}
          hostPath: {path: {{ $path }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
