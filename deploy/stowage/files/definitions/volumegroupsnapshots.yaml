# Stowage's rendering of the standard group snapshot API. go test ./internal/snapshotcrd compares the two.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: unapproved, Stowage's rendering of the standard group snapshot API
  name: volumegroupsnapshots.groupsnapshot.storage.k8s.io
spec:
  group: groupsnapshot.storage.k8s.io
  names:
    kind: VolumeGroupSnapshot
    listKind: VolumeGroupSnapshotList
    plural: volumegroupsnapshots
    shortNames: [vgs]
    singular: volumegroupsnapshot
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: &columns
        - {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
        - {name: VolumeGroupSnapshotClass, type: string, jsonPath: .spec.volumeGroupSnapshotClassName}
        - {name: VolumeGroupSnapshotContent, type: string, jsonPath: .status.boundVolumeGroupSnapshotContentName}
        - {name: CreationTime, type: date, jsonPath: .status.creationTime}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          description: A request for copies of several claims at one instant, or for the use of such copies that exist.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [source]
              properties:
                source:
                  description: Where the group comes from.
                  type: object
                  x-kubernetes-validations:
                    - message: set either selector or volumeGroupSnapshotContentName
                      rule: has(self.selector) != has(self.volumeGroupSnapshotContentName)
                    - message: the kind of source is immutable
                      rule: has(self.selector) == has(oldSelf.selector)
                  properties:
                    selector:
                      description: The labels of the claims to copy, in the group's namespace.
                      type: object
                      x-kubernetes-map-type: atomic
                      x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                      properties:
                        matchLabels:
                          type: object
                          additionalProperties: {type: string}
                        matchExpressions:
                          type: array
                          x-kubernetes-list-type: atomic
                          items:
                            type: object
                            required: [key, operator]
                            properties:
                              key: {type: string}
                              operator: {type: string}
                              values: {type: array, items: {type: string}, x-kubernetes-list-type: atomic}
                    volumeGroupSnapshotContentName:
                      description: The content that stands for existing copies. It must name this group in turn.
                      type: string
                      x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
                volumeGroupSnapshotClassName:
                  description: The class to use. Leave it out for the default class of the volumes' driver.
                  type: string
                  x-kubernetes-validations:
                    - message: name a class, or leave the field out
                      rule: self != ''
            status:
              type: object
              properties:
                boundVolumeGroupSnapshotContentName:
                  description: The content that holds the copies. Trust it only if that content names this group too.
                  type: string
                  x-kubernetes-validations: [{rule: oldSelf == self, message: it is immutable}]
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
