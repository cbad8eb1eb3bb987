# The Go type is in internal/api, whose test holds the two together.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumerestores.stowage.local
spec:
  group: stowage.local
  names: {kind: VolumeRestore, listKind: VolumeRestoreList, plural: volumerestores, singular: volumerestore}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Snapshot, type: string, jsonPath: .spec.snapshot.name}
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Replaces the data of a claim with that of a snapshot, once. Deleting it before it succeeds leaves the data as it is.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name == self.spec.claim.name
              message: a VolumeRestore must have the name of its claim, which has one at a time
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [claim, snapshot, nodeName]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: the spec of a VolumeRestore cannot change}
              properties:
                claim:
                  description: The PersistentVolumeClaim whose data is replaced.
                  type: object
                  required: [name, uid]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
                    uid: {type: string, minLength: 1, maxLength: 128}
                snapshot:
                  description: A ready VolumeSnapshot of the same namespace and node.
                  type: object
                  required: [name, uid]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
                    uid: {type: string, minLength: 1, maxLength: 128}
                nodeName:
                  description: The node of the claim's volume.
                  type: string
                  minLength: 1
                  maxLength: 253
                waitForPodsSeconds:
                  description: >-
                    How long new pods are kept from the volume, once the copy is whole, while somebody stops its present pods.
                    Without it, the restore fails if a pod has the volume.
                  type: integer
                  format: int32
                  minimum: 0
                  maximum: 3600
            status:
              type: object
              properties:
                phase:
                  description: Failed means that the claim's data is as it was.
                  type: string
                  enum: [Copying, WaitingForPods, Succeeded, Failed]
                message: {type: string, description: Why the restore waits or has failed.}
                doneBytes: {type: integer, format: int64}
                totalBytes: {type: integer, format: int64}
                volumeHandle: {type: string, description: The driver's ID of the volume.}
                snapshotHandle: {type: string, description: The driver's ID of the snapshot.}
                heartbeatTime: {type: string, format: date-time, description: When the driver last answered.}
                waitingSince: {type: string, format: date-time, description: When the restore first waited for pods.}
