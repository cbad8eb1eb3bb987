# Stowage's rendering of the standard group snapshot API. go test ./internal/snapshotcrd compares the two.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, Stowage's rendering of the standard group snapshot API
  name: volumegroupsnapshotcontents.groupsnapshot.storage.k8s.io
spec:
  group: groupsnapshot.storage.k8s.io
  names:
    kind: VolumeGroupSnapshotContent
    listKind: VolumeGroupSnapshotContentList
    plural: volumegroupsnapshotcontents
    shortNames: [vgsc, vgscs]
    singular: volumegroupsnapshotcontent
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: &columns
        - {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
        - {name: DeletionPolicy, type: string, jsonPath: .spec.deletionPolicy}
        - {name: Driver, type: string, jsonPath: .spec.driver}
        - {name: VolumeGroupSnapshotClass, type: string, jsonPath: .spec.volumeGroupSnapshotClassName}
        - {name: VolumeGroupSnapshotNamespace, type: string, jsonPath: .spec.volumeGroupSnapshotRef.namespace}
        - {name: VolumeGroupSnapshot, type: string, jsonPath: .spec.volumeGroupSnapshotRef.name}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          description: A group snapshot as its CSI driver knows it.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [deletionPolicy, driver, source, volumeGroupSnapshotRef]
              properties:
                deletionPolicy:
                  description: Whether the copies go with their VolumeGroupSnapshot (Delete) or outlive it (Retain).
                  type: string
                  enum: [Delete, Retain]
                driver:
                  description: The CSI driver that has the copies.
                  type: string
                  x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                source:
                  description: What to copy, or which copies exist.
                  type: object
                  x-kubernetes-validations:
                    - message: set either volumeHandles or groupSnapshotHandles
                      rule: has(self.volumeHandles) != has(self.groupSnapshotHandles)
                    - message: the kind of source is immutable
                      rule: has(self.volumeHandles) == has(oldSelf.volumeHandles)
                  properties:
                    volumeHandles:
                      description: The driver's IDs of the volumes to copy.
                      type: array
                      items: {type: string}
                      x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                    groupSnapshotHandles:
                      description: The driver's IDs of a group that exists, and of its snapshots.
                      type: object
                      required: [volumeGroupSnapshotHandle, volumeSnapshotHandles]
                      x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                      properties:
                        volumeGroupSnapshotHandle: {type: string}
                        volumeSnapshotHandles: {type: array, items: {type: string}}
                volumeGroupSnapshotClassName:
                  description: The class that the group was taken with.
                  type: string
                  x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                volumeGroupSnapshotRef:
                  description: The VolumeGroupSnapshot that may use this content.
                  type: object
                  x-kubernetes-map-type: atomic
                  x-kubernetes-validations:
                    - message: give both a name and a namespace
                      rule: has(self.__namespace__) && has(self.name)
                    - message: the name and the namespace are immutable
                      rule: oldSelf.__namespace__ == self.__namespace__ && oldSelf.name == self.name
                    - message: the uid is immutable, and cannot be removed
                      rule: "has(oldSelf.uid) ? has(self.uid) && oldSelf.uid == self.uid : true"
                  properties:
                    apiVersion: {type: string}
                    fieldPath: {type: string}
                    kind: {type: string}
                    name: {type: string}
                    namespace: {type: string}
                    resourceVersion: {type: string}
                    uid: {type: string}
            status:
              type: object
              properties:
                volumeGroupSnapshotHandle:
                  description: The driver's ID of the group.
                  type: string
                  x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                volumeSnapshotInfoList:
                  description: The driver's account of each volume's copy.
                  type: array
                  items:
                    type: object
                    properties:
                      volumeHandle: {type: string}
                      snapshotHandle: {type: string}
                      creationTime: {description: Nanoseconds since 1970., type: integer, format: int64}
                      readyToUse: {type: boolean}
                      restoreSize: {description: Bytes., type: integer, format: int64}
                creationTime: {description: The instant that the copies show., type: string, format: date-time}
                readyToUse: {description: Whether claims can be restored from all of them., type: boolean}
                error:
                  description: The latest failure. It is cleared on success.
                  type: object
                  properties:
                    message: {type: string}
                    time: {type: string, format: date-time}
    # Sidecars before 8.6 know only this version. The standard definitions store it too, so they can replace these.
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns: *columns
      schema: *schema
