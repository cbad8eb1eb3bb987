{{- $snapshots := .Values.snapshots }}
{{- if and .Values.driver.enabled $snapshots.enabled $snapshots.groups $snapshots.className }}
{{- /* A cluster that has its own snapshot definitions may lack those of groups, or have only the older version. */}}
{{- $version := "" }}
{{- if or $snapshots.definitions (.Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1") }}
{{- $version = "v1" }}
{{- else if .Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1beta2" }}
{{- $version = "v1beta2" }}
{{- end }}
{{- if $version }}
apiVersion: groupsnapshot.storage.k8s.io/{{ $version }}
kind: VolumeGroupSnapshotClass
metadata:
  name: {{ $snapshots.className | quote }}
  labels: {{- include "stowage.labels" . | nindent 4 }}
  annotations:
    groupsnapshot.storage.kubernetes.io/is-default-class: "true"
    # Helm cannot make an object in the same step as the definition of its kind.
    helm.sh/hook: post-install,post-upgrade,post-rollback
driver: stowage.local
deletionPolicy: {{ $snapshots.deletionPolicy }}
{{- end }}
{{- end }}
