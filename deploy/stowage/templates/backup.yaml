{{- if include "stowage.repository" . }}
{{- if not .Values.snapshots.enabled }}
{{- fail "backup.repository needs snapshots.enabled=true, since a backup is a VolumeSnapshot" }}
{{- end }}
{{- if not .Values.backup.secretName }}
{{- fail "backup.repository needs backup.secretName, a Secret with the key STOWAGE_BACKUP_PASSWORD: there is no default password" }}
{{- end }}
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: stowage-backup
  labels: {{- include "stowage.labels" . | nindent 4 }}
  annotations:
    # Helm cannot make an object in the same step as the definition of its kind.
    helm.sh/hook: post-install,post-upgrade,post-rollback
driver: stowage.local
deletionPolicy: {{ .Values.backup.deletionPolicy | default "Retain" }}
parameters: {repository: default}
{{- end }}
