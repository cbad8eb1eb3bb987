{{- if include "stowage.moves" . }}
{{ .Files.Get "files/definitions/volumemoves.yaml" }}
---
{{ .Files.Get "files/definitions/volumetransfers.yaml" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stowage-move
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- include "stowage.labels" . | nindent 4 }}
rules:
  - apiGroups: [stowage.local]
    resources: [volumemoves]
    verbs: [get, list, watch, create, delete]
---
# A role that grants all of a group, or all custom resources, must not thereby grant every claim's data.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: stowage-move
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [stowage.local], apiVersions: ["*"], operations: [CREATE], resources: [volumemoves]}
      - apiGroups: [stowage.local]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [volumetransfers, volumetransfers/status]
  validations:
    - reason: Forbidden
      message: only a user who may update a claim may move it
      expression: >-
        request.resource.resource != 'volumemoves' ||
        authorizer.group('').resource('persistentvolumeclaims').namespace(request.namespace)
          .name(object.spec.claim.name).check('update').allowed()
    # The controller creates the PVs that a transfer holds.
    - reason: Forbidden
      message: only a user who may create PersistentVolumes may write a transfer
      expression: >-
        request.resource.resource != 'volumetransfers' ||
        authorizer.group('').resource('persistentvolumes').check('create').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: stowage-move
  labels: {{- include "stowage.labels" . | nindent 4 }}
spec:
  policyName: stowage-move
  validationActions: [Deny]
{{- end }}
