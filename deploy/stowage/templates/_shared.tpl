{{/* Names are fixed: the driver's name allows one release in a cluster. */}}

{{- define "stowage.labels" -}}
app.kubernetes.io/name: stowage
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "stowage.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "stowage.logArgs" -}}
- --log-format={{ .Values.logs.format }}
- --v={{ .Values.logs.verbosity }}
{{- end }}

{{/* Not empty if moves are on. An upgrade with --reuse-values from a release without them has no such values. */}}
{{- define "stowage.moves" -}}
{{- if and .Values.driver.enabled (dig "enabled" true (.Values.moves | default dict)) }}on{{ end }}
{{- end }}

{{- define "stowage.autoGrow" -}}
{{- if dig "enabled" true (.Values.autoGrow | default dict) }}on{{ end }}
{{- end }}

{{/* The controllers of the Deployment, with commas. Empty means no Deployment. */}}
{{- define "stowage.controllers" -}}
{{- $names := ternary .Values.controller.controllers list .Values.controller.enabled }}
{{- if include "stowage.schedules" . }}
{{- $names = append $names "snapshot-schedule-controller" }}
{{- end }}
{{- if and .Values.snapshots.enabled .Values.snapshots.controller }}
{{- $names = append $names "snapshot-controller" }}
{{- end }}
{{- if include "stowage.moves" . }}
{{- $names = append $names "volume-move-controller" }}
{{- end }}
{{- if include "stowage.autoGrow" . }}
{{- $names = append $names "volume-grow-controller" }}
{{- end }}
{{- join "," $names }}
{{- end }}

{{/* An upgrade with --reuse-values from an older release has neither of the next two values. */}}
{{- define "stowage.schedules" -}}
{{- if and .Values.snapshots.enabled (dig "schedules" true .Values.snapshots) }}on{{ end }}
{{- end }}

{{/* The backup repository's directory or URL, if there is one. */}}
{{- define "stowage.repository" -}}
{{- if .Values.driver.enabled }}{{ dig "repository" "" (.Values.backup | default dict) }}{{ end }}
{{- end }}

{{/* Takes the root and the values of one component. It ends inside affinity. */}}
{{- define "stowage.placement" -}}
{{- $root := index . 0 }}{{ $part := index . 1 -}}
priorityClassName: {{ $part.priorityClassName | default "" | quote }}
nodeSelector: {{ $part.nodeSelector | default dict | toJson }}
tolerations: {{ $part.tolerations | default list | toJson }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
affinity:
  # A host that has `stowage node` in place of a kubelet runs no containers.
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: stowage.local/agent, operator: DoesNotExist}]
{{- end }}

{{/* The rest of a container that runs `stowage controller`, from the end of its arguments. */}}
{{- define "stowage.controllerEndpoints" -}}
{{ "  " }}- --health-address=:8081
  - --metrics-address={{ ternary ":8443" "127.0.0.1:8080" .Values.monitoring.enabled }}
ports:
  - {name: health, containerPort: 8081}
  {{- if .Values.monitoring.enabled }}
  - {name: metrics, containerPort: 8443}
  {{- end }}
{{ include "stowage.probes" "health" }}
{{- end }}

{{/*
Takes a port's name. All containers get the same ten minutes to start, because a
controller answers no probe until the driver beside it does.
*/}}
{{- define "stowage.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  timeoutSeconds: 5
  periodSeconds: 2
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  timeoutSeconds: 5
  periodSeconds: 5
{{- end }}

{{- define "stowage.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/*
Grants the rules in files/permissions/ROLE.yaml. Takes root, role, accounts or
nodes, and a namespace unless the rules are for the whole cluster.
*/}}
{{- define "stowage.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "stowage.grantMetadata" . }}
rules:
  {{- .root.Files.Get (printf "files/permissions/%s.yaml" .role) | required (printf "no rules for %s" .role) | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "stowage.grantMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: stowage-{{ .role }}}
subjects:
  {{- range .accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.root.Release.Namespace | quote }}}
  {{- end }}
  {{- range .nodes }}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: {{ print "system:node:" . | quote }}}
  {{- end }}
{{- end }}

{{- define "stowage.grantMetadata" -}}
metadata:
  name: stowage-{{ .role }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "stowage.labels" .root | nindent 4 }}
{{- end }}

{{/* Takes the root and a name. */}}
{{- define "stowage.account" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ index . 1 }}
  namespace: {{ (index . 0).Release.Namespace | quote }}
  labels: {{- include "stowage.labels" (index . 0) | nindent 4 }}
{{- end }}
