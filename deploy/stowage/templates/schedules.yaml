{{- if include "stowage.schedules" . }}
{{ .Files.Get "files/definitions/snapshotschedules.yaml" }}
{{- include "stowage.grant" (dict "root" . "accounts" (list "stowage-controller") "role" "schedule-controller") }}
---
# Shortening a schedule's retention deletes its backups, so a namespace's editors may only look.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-schedules-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- include "stowage.labels" . | nindent 4 }}
rules:
  - apiGroups: [stowage.local]
    resources: [snapshotschedules]
    verbs: [get, list, watch]
{{- end }}
