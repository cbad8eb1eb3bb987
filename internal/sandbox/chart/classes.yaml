apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: stowage
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
provisioner: stowage.local
allowVolumeExpansion: true
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: stowage-wait
provisioner: stowage.local
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: stowage-thin
provisioner: stowage.local
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
parameters:
  thin: "true"
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: stowage
  annotations:
    snapshot.storage.kubernetes.io/is-default-class: "true"
driver: stowage.local
deletionPolicy: Delete
---
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: stowage
  annotations:
    groupsnapshot.storage.kubernetes.io/is-default-class: "true"
driver: stowage.local
deletionPolicy: Delete
