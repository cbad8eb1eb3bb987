{{- $namespace := .Release.Namespace }}
{{- $serving := list }}

{{- if .Values.driver.enabled }}
{{- $accounts := list "stowage-driver" }}
{{- $serving = concat $serving $accounts }}
{{- include "stowage.account" (list . "stowage-driver") }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "driver") }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "driver-records" "namespace" $namespace) }}
{{- /* The definitions outlive moves.enabled, and a controller that sees them must be able to watch. */}}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "driver-moves") }}
{{- end }}

{{- if include "stowage.controllers" . }}
{{- $accounts := list "stowage-controller" }}
{{- $serving = concat $serving $accounts }}
{{- include "stowage.account" (list . "stowage-controller") }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "lease" "namespace" $namespace) }}
{{- if .Values.controller.enabled }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "volume-controllers") }}
{{- end }}
{{- if and .Values.controller.enabled .Values.controller.recycle }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "recycler" "namespace" "default") }}
{{- end }}
{{- if and .Values.snapshots.enabled .Values.snapshots.controller }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "snapshot-controller") }}
{{- end }}
{{- if include "stowage.moves" . }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "move-controller") }}
{{- end }}
{{- end }}

{{- with .Values.agents }}
{{- include "stowage.grant" (dict "root" $ "nodes" . "role" "agent") }}
{{- end }}

{{- if and .Values.monitoring.enabled $serving }}
{{- include "stowage.grant" (dict "root" . "accounts" $serving "role" "metrics-server") }}
{{- include "stowage.account" (list . "stowage-metrics-reader") }}
{{- include "stowage.grant" (dict "root" . "accounts" (list "stowage-metrics-reader") "role" "metrics-reader") }}
{{- end }}
