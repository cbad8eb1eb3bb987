# Stowage's rendering of the standard snapshot API. go test ./internal/snapshotcrd compares the two.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, Stowage's rendering of the standard snapshot
      API
  name: volumesnapshotclasses.snapshot.storage.k8s.io
spec:
  group: snapshot.storage.k8s.io
  names:
    kind: VolumeSnapshotClass
    listKind: VolumeSnapshotClassList
    plural: volumesnapshotclasses
    shortNames:
    - vsclass
    - vsclasses
    singular: volumesnapshotclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .driver
      name: Driver
      type: string
    - jsonPath: .deletionPolicy
      name: DeletionPolicy
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A way of taking snapshots with one CSI driver.
        properties:
          apiVersion:
            description: The group and version of this object.
            type: string
          deletionPolicy:
            description: Whether the copy goes with its VolumeSnapshot (Delete) or
              outlives it (Retain).
            enum:
            - Delete
            - Retain
            type: string
          driver:
            description: The CSI driver that takes them.
            type: string
          kind:
            description: Always VolumeSnapshotClass.
            type: string
          metadata:
            type: object
          parameters:
            additionalProperties:
              type: string
            description: Settings that are passed to the driver.
            type: object
        required:
        - deletionPolicy
        - driver
        type: object
    served: true
    storage: true
    subresources: {}
