# The Go type is in internal/api, whose test holds the two together.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumemoves.stowage.local
  # Deleting the definition would cancel moves with no controller left to put their PVs back.
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: stowage.local
  names: {kind: VolumeMove, listKind: VolumeMoveList, plural: volumemoves, singular: volumemove}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: From, type: string, jsonPath: .status.fromNode}
        - {name: To, type: string, jsonPath: .status.toNode}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Moves the volume of a claim, once. Deleting it before the copy is in use leaves the volume where it was.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name == self.spec.claim.name
              message: a VolumeMove must have the name of its claim, which has one at a time
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [claim]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: the spec of a VolumeMove cannot change}
                - {rule: "!has(self.toClass) || !has(self.toPool)", message: the class of an import chooses its pool}
                - {rule: "has(self.toClass) || !has(self.sizeBytes)", message: only an import takes a size}
                - rule: "!has(self.fromStandby) || !self.fromStandby || !(has(self.toNode) || has(self.toPool) || has(self.toClass))"
                  message: a standby is used where it is
              properties:
                claim:
                  description: The PersistentVolumeClaim whose volume is moved.
                  type: object
                  required: [name, uid]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
                    uid: {type: string, minLength: 1, maxLength: 128}
                toNode: {type: string, maxLength: 253, description: Without it the controller picks a node.}
                toPool:
                  description: Without toNode, the volume stays on its node.
                  type: string
                  maxLength: 63
                  pattern: "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"
                toClass: {type: string, maxLength: 253, description: Imports a hostPath or local volume into this StorageClass.}
                sizeBytes: {type: integer, format: int64, minimum: 0, description: "What an imported claim asks for, if more than before."}
                fromStandby: {type: boolean, description: "Starts from the standby, and gives up what was written since its last refresh."}
                force: {type: boolean, description: Evicts even a pod that nothing would recreate.}
                bytesPerSecond: {type: integer, format: int64, minimum: 0, description: Limits the copy while the application runs.}
            status:
              type: object
              properties:
                phase:
                  description: Failed means that the claim has the volume that it had.
                  type: string
                  enum: [Pending, Copying, Switching, Undoing, Succeeded, Failed]
                message: {type: string, description: "What the move does or waits for, or why it has failed."}
                transfer: {type: string, description: The VolumeTransfer that does the work.}
                fromNode: {type: string}
                toNode: {type: string}
                doneBytes: {type: integer, format: int64}
                totalBytes: {type: integer, format: int64}
                sentBytes: {type: integer, format: int64, description: What has crossed the network.}
