{{- if and .Values.snapshots.enabled .Values.snapshots.definitions }}
{{- range $path, $_ := .Files.Glob "files/definitions/volume*snapshot*.yaml" }}
{{- if or $.Values.snapshots.groups (not (contains "volumegroup" $path)) }}
{{- $definition := $.Files.Get $path | fromYaml }}
{{- /* Deleting a definition would delete every snapshot with it. */}}
{{- $_ := set $definition.metadata.annotations "helm.sh/resource-policy" "keep" }}
---
{{ toYaml $definition }}
{{- end }}
{{- end }}
{{- end }}
