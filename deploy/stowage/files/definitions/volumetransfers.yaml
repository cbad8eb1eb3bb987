# The Go type is in internal/api, whose test holds the two together.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: volumetransfers.stowage.local
  # A transfer may be the only record of a PV, or of a copy on a node.
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: stowage.local
  names: {kind: VolumeTransfer, listKind: VolumeTransferList, plural: volumetransfers, singular: volumetransfer}
  scope: Cluster
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Namespace, type: string, jsonPath: .spec.namespace}
        - {name: Claim, type: string, jsonPath: .spec.claim.name}
        - {name: Purpose, type: string, jsonPath: .spec.purpose}
        - {name: From, type: string, jsonPath: .spec.fromNode}
        - {name: To, type: string, jsonPath: .spec.toNode}
        - {name: Stage, type: string, jsonPath: .spec.stage}
        - {name: Refreshed, type: date, jsonPath: .status.target.asOf}
        - {name: Trouble, type: string, jsonPath: .status.source.trouble, priority: 1}
      schema:
        openAPIV3Schema:
          description: >-
            The controller's order to two nodes, for a move, an import or a standby. Its name is the volume handle of the copy.
            Deleting one in the stage Retired deletes the stale copy on the node that was lost.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [purpose, stage, namespace, claim, volume, fromNode, toNode]
              properties:
                purpose: {type: string, enum: [Move, Import, Standby, Failover]}
                stage:
                  type: string
                  enum: [Copying, Switching, Stopping, HandingOver, Rebinding, Finishing, Finished,
                    Recalling, Returning, Dropping, Dropped, Refreshing, Promoting, Retiring, Retired]
                cause: {type: string, description: Why the transfer is being undone.}
                namespace: {type: string}
                claim: &reference
                  type: object
                  required: [name, uid]
                  properties: {name: {type: string}, uid: {type: string}}
                move: {type: string, description: The UID of the VolumeMove.}
                with: {type: array, items: *reference, description: The VolumeMoves of the claims that share a pod with this one.}
                volume: {type: string, description: The name of the claim's PersistentVolume.}
                handle: {type: string, description: The driver's ID of the source.}
                fromNode: {type: string}
                toNode: {type: string}
                toPool: {type: string}
                base: {type: string, description: A standby that becomes the copy.}
                parameters: {type: object, additionalProperties: {type: string}}
                intervalSeconds: {type: integer, format: int64}
                bytesPerSecond: {type: integer, format: int64}
                force: {type: boolean}
                oldVolume: {type: object, x-kubernetes-preserve-unknown-fields: true}
                newVolume: {type: object, x-kubernetes-preserve-unknown-fields: true}
                oldClaim: {type: object, x-kubernetes-preserve-unknown-fields: true}
                oldVolumeSpec: {type: string, description: The old PV's spec in JSON if it has fields that the controller does not know.}
                oldClaimSpec: {type: string, description: The same for the old claim.}
            status:
              type: object
              properties:
                source: &end
                  type: object
                  properties:
                    address: {type: string, maxLength: 300}
                    key: {type: string, maxLength: 128, description: The SHA-256 of the driver's public key.}
                    step: {type: string, maxLength: 32}
                    phase: {type: string, maxLength: 32}
                    trouble: {type: string}
                    refused: {type: boolean}
                    doneBytes: {type: integer, format: int64}
                    totalBytes: {type: integer, format: int64}
                    sentBytes: {type: integer, format: int64}
                    asOf: {type: string, format: date-time, description: The instant that a standby shows.}
                target: *end
