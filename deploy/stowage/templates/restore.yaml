{{- if .Values.driver.enabled }}
{{ .Files.Get "files/definitions/volumerestores.yaml" }}
---
# Whoever may edit a namespace may change its claims' data already, and fill a claim from any of its snapshots.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-restore
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- include "stowage.labels" . | nindent 4 }}
rules:
  - apiGroups: [stowage.local]
    resources: [volumerestores]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get]
---
# A role that grants all of a group, or all custom resources, must not thereby grant every claim's data.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stowage-restore
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [stowage.local], apiVersions: ["*"], operations: [CREATE], resources: [volumerestores]}
  validations:
    - reason: Forbidden
      message: only a user who may update a claim may restore it
      expression: >-
        authorizer.group('').resource('persistentvolumeclaims').namespace(request.namespace)
          .name(object.spec.claim.name).check('update').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stowage-restore
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  policyName: stowage-restore
  validationActions: [Deny]
{{- end }}
