{{- if include "stowage.autoGrow" . }}
{{- $accounts := list "stowage-controller" }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "grow-controller") }}
{{- if dig "otherDrivers" false (.Values.autoGrow | default dict) }}
{{- include "stowage.grant" (dict "root" . "accounts" $accounts "role" "grow-kubelets") }}
{{- end }}
{{- end }}
