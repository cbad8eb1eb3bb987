{{- /* All nodes share one service account, but each pod's token names its node. */}}
{{- if and .Values.driver.enabled .Values.driver.confine }}
{{- range $name, $policy := .Files.Get "files/confinement.yaml" | fromYaml }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stowage-driver-{{ $name }}
  labels: {{- include "stowage.labels" $ | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ $policy.group | quote }}]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: {{ toJson $policy.resources }}
  matchConditions:
    - name: from-a-driver
      expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:stowage-driver'
  variables:
    - name: node
      expression: request.userInfo.extra['authentication.kubernetes.io/node-name'][0]
    - name: versions
      expression: "[dyn(object), dyn(oldObject)].filter(o, o != null)"
    {{- with $policy.variables }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  validations:
    {{- range $policy.validations }}
    - reason: Forbidden
      message: {{ .message | quote }}
      expression: {{ .expression | quote }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stowage-driver-{{ $name }}
  labels: {{- include "stowage.labels" $ | nindent 4 }}
spec:
  policyName: stowage-driver-{{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
