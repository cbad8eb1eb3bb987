# Stowage's rendering of the standard snapshot API. go test ./internal/snapshotcrd compares the two.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, Stowage's rendering of the standard snapshot
      API
  name: volumesnapshots.snapshot.storage.k8s.io
spec:
  group: snapshot.storage.k8s.io
  names:
    kind: VolumeSnapshot
    listKind: VolumeSnapshotList
    plural: volumesnapshots
    shortNames:
    - vs
    singular: volumesnapshot
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.readyToUse
      name: ReadyToUse
      type: boolean
    - jsonPath: .spec.source.persistentVolumeClaimName
      name: SourcePVC
      type: string
    - jsonPath: .spec.source.volumeSnapshotContentName
      name: SourceSnapshotContent
      type: string
    - jsonPath: .status.restoreSize
      name: RestoreSize
      type: string
    - jsonPath: .spec.volumeSnapshotClassName
      name: SnapshotClass
      type: string
    - jsonPath: .status.boundVolumeSnapshotContentName
      name: SnapshotContent
      type: string
    - jsonPath: .status.creationTime
      name: CreationTime
      type: date
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: A request for a copy of a claim's data at one moment, or for
          the use of a copy that exists.
        properties:
          apiVersion:
            description: The group and version of this object.
            type: string
          kind:
            description: Always VolumeSnapshot.
            type: string
          metadata:
            type: object
          spec:
            description: What to copy, and how.
            properties:
              source:
                description: Where the snapshot comes from.
                properties:
                  persistentVolumeClaimName:
                    description: The claim to copy, in the snapshot's namespace.
                    type: string
                    x-kubernetes-validations:
                    - message: it is immutable
                      rule: oldSelf == self
                  volumeSnapshotContentName:
                    description: The content that stands for an existing copy. It
                      must name this snapshot in turn.
                    type: string
                    x-kubernetes-validations:
                    - message: it is immutable
                      rule: oldSelf == self
                type: object
                x-kubernetes-validations:
                - message: set either persistentVolumeClaimName or volumeSnapshotContentName
                  rule: has(self.persistentVolumeClaimName) != has(self.volumeSnapshotContentName)
                - message: persistentVolumeClaimName is immutable, and cannot be removed
                  rule: has(self.persistentVolumeClaimName) || !has(oldSelf.persistentVolumeClaimName)
                - message: volumeSnapshotContentName is immutable, and cannot be removed
                  rule: has(self.volumeSnapshotContentName) || !has(oldSelf.volumeSnapshotContentName)
              volumeSnapshotClassName:
                description: The class to use. Leave it out for the default class
                  of the volume's driver.
                type: string
                x-kubernetes-validations:
                - message: name a class, or leave the field out
                  rule: self != ''
            required:
            - source
            type: object
          status:
            description: How far the snapshot has come.
            properties:
              boundVolumeSnapshotContentName:
                description: The content that holds the copy. Trust it only if that
                  content names this snapshot too.
                type: string
              creationTime:
                description: The moment that the copy shows.
                format: date-time
                type: string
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
                description: The least that a restored claim must request.
                pattern: ^\+?[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$
                type: string
                x-kubernetes-int-or-string: true
              volumeGroupSnapshotName:
                description: The group snapshot that this one is part of, if any.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
