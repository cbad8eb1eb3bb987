{{- if and .Values.snapshots.enabled .Values.snapshots.definitions }}
{{- range $path, $_ := .Files.Glob "files/definitions/volumesnapshot*.yaml" }}
{{- $definition := $.Files.Get $path | fromYaml }}
{{- /* Deleting a definition would delete every snapshot with it. */}}
{{- $_ := set $definition.metadata.annotations "helm.sh/resource-policy" "keep" }}
---
{{ toYaml $definition }}
{{- end }}
{{- end }}
