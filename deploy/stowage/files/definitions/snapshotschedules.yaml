# The Go type is in internal/api, whose test holds the two together.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: snapshotschedules.stowage.local
spec:
  group: stowage.local
  names: {kind: SnapshotSchedule, listKind: SnapshotScheduleList, plural: snapshotschedules, singular: snapshotschedule}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Schedule, type: string, jsonPath: .spec.schedule}
        - {name: Class, type: string, jsonPath: .spec.volumeSnapshotClassName}
        - {name: Last success, type: date, jsonPath: .status.lastSuccessfulTime}
        - {name: Next, type: string, jsonPath: .status.nextScheduleTime}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Takes VolumeSnapshots of the PVCs of its namespace, and deletes the expired ones. Deleting it deletes none.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [selector, schedule]
              properties:
                selector:
                  description: Picks PVCs by their labels. An empty selector picks all.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                volumeSnapshotClassName:
                  description: Without it, each PVC gets the default class of its driver.
                  type: string
                  maxLength: 253
                schedule: {type: string, minLength: 1, maxLength: 256, description: "When to run, as in a CronJob."}
                timeZone: {type: string, maxLength: 64, description: "Such as Europe/Oslo. The default is UTC."}
                keep:
                  description: >-
                    For each PVC, the newest snapshot of each of so many hours, days, weeks and months stays, and the last few.
                    With no count, all stay.
                  type: object
                  properties:
                    last: {type: integer, format: int32, minimum: 0}
                    hourly: {type: integer, format: int32, minimum: 0}
                    daily: {type: integer, format: int32, minimum: 0}
                    weekly: {type: integer, format: int32, minimum: 0}
                    monthly: {type: integer, format: int32, minimum: 0}
                maxAge:
                  description: Such as 36h or 90d. An older snapshot goes whatever keep says, unless it is its PVC's last good one.
                  type: string
                  pattern: ^[1-9][0-9]{0,4}[mhd]$
                suspend: {type: boolean, description: Takes and deletes nothing while it is true.}
            status:
              type: object
              properties:
                lastScheduleTime: {type: string, format: date-time, description: When the last run was due.}
                nextScheduleTime: {type: string, format: date-time}
                lastSuccessfulTime: {type: string, format: date-time, description: The last run since which every PVC has a ready snapshot.}
                message: {type: string, description: What is wrong.}
