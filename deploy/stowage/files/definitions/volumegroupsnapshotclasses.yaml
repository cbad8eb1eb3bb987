# Stowage's rendering of the standard group snapshot API. go test ./internal/snapshotcrd compares the two.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, Stowage's rendering of the standard group snapshot API
  name: volumegroupsnapshotclasses.groupsnapshot.storage.k8s.io
spec:
  group: groupsnapshot.storage.k8s.io
  names:
    kind: VolumeGroupSnapshotClass
    listKind: VolumeGroupSnapshotClassList
    plural: volumegroupsnapshotclasses
    shortNames: [vgsclass, vgsclasses]
    singular: volumegroupsnapshotclass
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: false
      subresources: {}
      additionalPrinterColumns: &columns
        - {name: Driver, type: string, jsonPath: .driver}
        - {name: DeletionPolicy, type: string, jsonPath: .deletionPolicy}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          description: A way of taking group snapshots with one CSI driver.
          type: object
          required: [deletionPolicy, driver]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            deletionPolicy:
              description: Whether the copies go with their VolumeGroupSnapshot (Delete) or outlive it (Retain).
              type: string
              enum: [Delete, Retain]
              x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
            driver:
              description: The CSI driver that takes them.
              type: string
              x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
            parameters:
              description: Settings that are passed to the driver.
              type: object
              additionalProperties: {type: string}
              x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
    # Sidecars before 8.6 know only this version. The standard definitions store it too, so they can replace these.
    - name: v1beta2
      served: true
      storage: true
      subresources: {}
      additionalPrinterColumns: *columns
      schema: *schema
