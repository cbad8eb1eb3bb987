# What the driver's pod on a node may write. Each entry becomes an admission
# policy, in which variables.node is that node and variables.versions holds the
# object before and after the write.

volumes:
  group: ""
  resources: [persistentvolumes]
  # The node as a label spells it: Digest and LabelValue of internal/rules/locality.
  variables: &spelling
    - name: digest
      expression: >-
        [2147483647, 2147483629].map(prime, string(
          variables.node.split('').transformList(i, c, (i * 64 + 'abcdefghijklmnopqrstuvwxyz0123456789-.'.indexOf(c) + 2) * 100003)
            .map(x, (x * x + 1) % prime).map(x, (x * x + 1) % prime).map(x, (x * x + 1) % prime).sum() % prime)).join('-')
    - name: label
      expression: "size(variables.node) <= 63 ? variables.node : variables.node.substring(0, 40) + '_' + variables.digest"
  validations:
    # The driver's label decides, or else the hostname, as in internal/rules/locality.
    - message: a node may write only volumes of stowage.local that are on that node
      expression: >-
        variables.versions.all(v,
          v.spec.?csi.driver.orValue('') == 'stowage.local' &&
          has(v.spec.nodeAffinity) &&
          v.spec.nodeAffinity.required.nodeSelectorTerms.all(term,
            has(term.matchExpressions) &&
            [term.matchExpressions.exists(e, e.key == 'stowage.local/node') ? 'stowage.local/node' : 'kubernetes.io/hostname'].all(key,
              term.matchExpressions.exists(e, e.key == key) &&
              term.matchExpressions.all(e, e.key != key || e.operator == 'In' && e.values == [variables.label]))))
    # A kubelet may read the Secrets that its pods' volumes name.
    - message: a node may not write a volume that names a Secret
      expression: >-
        variables.versions.all(v, !has(v.spec.csi) || !(
          has(v.spec.csi.nodePublishSecretRef) || has(v.spec.csi.nodeStageSecretRef) ||
          has(v.spec.csi.nodeExpandSecretRef) || has(v.spec.csi.controllerPublishSecretRef) ||
          has(v.spec.csi.controllerExpandSecretRef)))

claims:
  group: ""
  resources: [persistentvolumeclaims, persistentvolumeclaims/status]
  variables:
    - name: selected
      expression: variables.versions.map(v, v.metadata.?annotations['volume.kubernetes.io/selected-node'].orValue(''))
    - name: ours
      expression: variables.selected.all(n, n in ['', variables.node])
    # Only the node that has the source of a clone or a restore can make it, and the scheduler does not know that node.
    - name: takesCopy
      expression: >-
        variables.selected[0] == variables.node &&
        object.spec.?dataSourceRef.kind.orValue('') in ['PersistentVolumeClaim', 'VolumeSnapshot']
  validations:
    # A new owner could have the claim collected as garbage.
    - message: a node may change only a claim's selected node, its clone finalizer, its status and its expansion mark
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/cloning-protection') ==
          oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/cloning-protection') &&
        variables.versions.all(v, v.metadata.?annotations.orValue({}).all(key,
          key == 'volume.kubernetes.io/selected-node' ||
          key == 'volume.kubernetes.io/node-expansion-not-required' && variables.ours ||
          object.metadata.?annotations[key] == oldObject.metadata.?annotations[key]))
    - message: a node may select only itself, and only for a pending claim of stowage.local
      expression: >-
        variables.selected[0] == variables.selected[1] ||
        (variables.ours || variables.takesCopy) && object.spec.?volumeName.orValue('') == '' &&
        object.metadata.?annotations['volume.kubernetes.io/storage-provisioner'].orValue('') == 'stowage.local'
    - message: a node may not write the status of a claim of another node or driver
      expression: >-
        object.?status == oldObject.?status || variables.ours &&
        object.metadata.?annotations['volume.kubernetes.io/storage-provisioner'].orValue('stowage.local') == 'stowage.local'

snapshots:
  group: snapshot.storage.k8s.io
  resources: [volumesnapshots]
  validations:
    - message: a node may change only a snapshot's restore finalizer
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection') ==
          oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection')

snapshot-contents:
  group: snapshot.storage.k8s.io
  resources: [volumesnapshotcontents, volumesnapshotcontents/status]
  variables: *spelling
  validations:
    # Any node may finish the deletion of a backup, since the one that took it may be gone.
    - message: a node may write only snapshot contents of stowage.local that no other node serves, and not their spec
      expression: >-
        object.spec == oldObject.spec && object.spec.driver == 'stowage.local' &&
        (variables.versions.all(v,
          v.metadata.?labels['snapshot.storage.kubernetes.io/managed-by'].orValue(variables.label) == variables.label) ||
        has(oldObject.metadata.deletionTimestamp) && oldObject.?status.?snapshotHandle.orValue('').startsWith('backup/') &&
          object.?status.?snapshotHandle == oldObject.?status.?snapshotHandle &&
          object.metadata.?labels == oldObject.metadata.?labels && object.metadata.?annotations == oldObject.metadata.?annotations)

group-contents:
  group: groupsnapshot.storage.k8s.io
  resources: [volumegroupsnapshotcontents, volumegroupsnapshotcontents/status]
  variables: *spelling
  validations:
    - message: a node may write only group snapshot contents of stowage.local that no other node serves, and not their spec
      expression: >-
        object.spec == oldObject.spec && object.spec.driver == 'stowage.local' &&
        variables.versions.all(v,
          v.metadata.?labels['snapshot.storage.kubernetes.io/managed-by'].orValue(variables.label) == variables.label)

restores:
  group: stowage.local
  resources: [volumerestores, volumerestores/status]
  validations:
    - message: a node may write only the status and finalizer of its own volumes' restores
      expression: >-
        object.spec == oldObject.spec && object.spec.nodeName == variables.node &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]).filter(f, f != 'stowage.local/restore') ==
          oldObject.metadata.?finalizers.orValue([]).filter(f, f != 'stowage.local/restore')

# A node sends only to the key in the other end's part, so only that node may write there.
transfers:
  group: stowage.local
  resources: [volumetransfers, volumetransfers/status]
  validations:
    - message: a node may write only its own end of a transfer
      expression: >-
        object.spec == oldObject.spec &&
        (object.?status.source == oldObject.?status.source || object.spec.fromNode == variables.node) &&
        (object.?status.target == oldObject.?status.target || object.spec.toNode == variables.node)

capacities:
  group: storage.k8s.io
  resources: [csistoragecapacities]
  variables: *spelling
  validations:
    - message: a node may report only its own capacity
      expression: >-
        variables.versions.all(v,
          v.?nodeTopology.matchLabels['stowage.local/node'].orValue('') == variables.label)

orders:
  group: ""
  resources: [configmaps]
  variables: *spelling
  validations:
    - message: a node may write only its own record of orders for disks
      expression: >-
        variables.versions.all(v,
          v.metadata.name == 'stowage-orders-stowage.local' + (size(variables.node) <= 224 ? '-' + variables.node : '.' + variables.digest))
