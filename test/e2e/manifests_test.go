//go:build linux

package e2e

import (
	"fmt"
	"strings"
)

// waits is the part of a claim that picks the class which the chart ships.
const waits = "storageClassName: stowage-wait"

func claim(name, extra string) string {
	return fmt.Sprintf(`
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %s}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}, %s}
`, name, extra)
}

// podSpec mounts a claim as the volume "data".
func podSpec(claim string) string {
	return `containers: [{name: c, image: none, volumeMounts: [{name: data, mountPath: /data}]}], ` +
		`volumes: [{name: data, persistentVolumeClaim: {claimName: ` + claim + `}}]`
}

func pod(name, claim string) string {
	return fmt.Sprintf("\n---\napiVersion: v1\nkind: Pod\nmetadata: {name: %s}\nspec: {%s}\n", name, podSpec(claim))
}

func sizedClaim(name, size, extra string) string {
	return strings.Replace(claim(name, extra), "32Mi", size, 1)
}

// podOn is a pod that the scheduler must put on one node.
func podOn(node, name, claim string) string {
	return strings.Replace(pod(name, claim), "spec: {", "spec: {nodeSelector: {kubernetes.io/hostname: "+node+"}, ", 1)
}

func snapshot(name, claim string) string {
	return fmt.Sprintf(`
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: %s}
spec: {source: {persistentVolumeClaimName: %s}}
`, name, claim)
}

// fromSnapshot and fromClaim are the parts of a claim that name its source.
func fromSnapshot(name string) string {
	return "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: " + name + "}"
}

func fromClaim(name string) string {
	return "dataSource: {kind: PersistentVolumeClaim, name: " + name + "}"
}

// class is stowage-wait with parameters.
func class(name, parameters string) string {
	return fmt.Sprintf(`
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: %s}
provisioner: stowage.local
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
parameters: {%s}
`, name, parameters)
}
