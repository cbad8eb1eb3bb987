# Stowage's rendering of the standard snapshot API. go test ./internal/snapshotcrd compares the two.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, Stowage's rendering of the standard snapshot
      API
  name: volumesnapshotcontents.snapshot.storage.k8s.io
spec:
  group: snapshot.storage.k8s.io
  names:
    kind: VolumeSnapshotContent
    listKind: VolumeSnapshotContentList
    plural: volumesnapshotcontents
    shortNames:
    - vsc
    - vscs
    singular: volumesnapshotcontent
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.readyToUse
      name: ReadyToUse
      type: boolean
    - jsonPath: .status.restoreSize
      name: RestoreSize
      type: integer
    - jsonPath: .spec.deletionPolicy
      name: DeletionPolicy
      type: string
    - jsonPath: .spec.driver
      name: Driver
      type: string
    - jsonPath: .spec.volumeSnapshotClassName
      name: VolumeSnapshotClass
      type: string
    - jsonPath: .spec.volumeSnapshotRef.name
      name: VolumeSnapshot
      type: string
    - jsonPath: .spec.volumeSnapshotRef.namespace
      name: VolumeSnapshotNamespace
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A copy of a volume in a storage system.
        properties:
          apiVersion:
            description: The group and version of this object.
            type: string
          kind:
            description: Always VolumeSnapshotContent.
            type: string
          metadata:
            type: object
          spec:
            description: Which copy this is, and whose.
            properties:
              deletionPolicy:
                description: Whether the copy goes with its VolumeSnapshot (Delete)
                  or outlives it (Retain).
                enum:
                - Delete
                - Retain
                type: string
              driver:
                description: The CSI driver that keeps the copy.
                type: string
              source:
                description: What the driver is to copy, or has copied.
                properties:
                  snapshotHandle:
                    description: The driver's ID of an existing copy.
                    type: string
                    x-kubernetes-validations:
                    - message: it is immutable
                      rule: oldSelf == self
                  volumeHandle:
                    description: The driver's ID of the volume to copy.
                    type: string
                    x-kubernetes-validations:
                    - message: it is immutable
                      rule: oldSelf == self
                type: object
                x-kubernetes-validations:
                - message: set either volumeHandle or snapshotHandle
                  rule: has(self.volumeHandle) != has(self.snapshotHandle)
                - message: volumeHandle is immutable, and cannot be removed
                  rule: has(self.volumeHandle) || !has(oldSelf.volumeHandle)
                - message: snapshotHandle is immutable, and cannot be removed
                  rule: has(self.snapshotHandle) || !has(oldSelf.snapshotHandle)
              sourceVolumeMode:
                description: 'Filesystem or Block: the mode of the volume that was
                  copied.'
                type: string
                x-kubernetes-validations:
                - message: it is immutable
                  rule: oldSelf == self
              volumeSnapshotClassName:
                description: The class that it was taken with.
                type: string
              volumeSnapshotRef:
                description: The one VolumeSnapshot that may use this content.
                properties:
                  apiVersion:
                    description: Its group and version.
                    type: string
                  fieldPath:
                    description: Not used.
                    type: string
                  kind:
                    description: Its kind.
                    type: string
                  name:
                    description: Its name.
                    type: string
                  namespace:
                    description: Its namespace.
                    type: string
                  resourceVersion:
                    description: Its version when the reference was made.
                    type: string
                  uid:
                    description: Its UID, filled in when the two are bound.
                    type: string
                type: object
                x-kubernetes-map-type: atomic
                x-kubernetes-validations:
                - message: give the snapshot's namespace and name
                  rule: has(self.__namespace__) && has(self.name)
            required:
            - deletionPolicy
            - driver
            - source
            - volumeSnapshotRef
            type: object
            x-kubernetes-validations:
            - message: sourceVolumeMode is immutable, and cannot be removed
              rule: has(self.sourceVolumeMode) || !has(oldSelf.sourceVolumeMode)
          status:
            description: What the driver last said of the copy.
            properties:
              creationTime:
                description: The moment that the copy shows, in nanoseconds since
                  1970.
                format: int64
                type: integer
              error:
                description: The latest failure. It is cleared on success.
                properties:
                  message:
                    description: What went wrong.
                    type: string
                  time:
                    description: When it happened.
                    format: date-time
                    type: string
                type: object
              readyToUse:
                description: Whether a claim can be restored from it.
                type: boolean
              restoreSize:
                description: The least that a restored claim must request, in bytes.
                format: int64
                minimum: 0
                type: integer
              snapshotHandle:
                description: The driver's ID of the copy.
                type: string
              volumeGroupSnapshotHandle:
                description: The driver's ID of the group snapshot that this one is
                  part of, if any.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
