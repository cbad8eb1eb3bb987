package explain

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

// Every object of these dumps was last changed at nine, and the dumps were taken at ten.
const (
	nine = "'2030-01-01T09:00:00Z'"
	ten  = "'2030-01-01T10:00:00Z'"

	creating = "phase: Pending, startTime: " + nine + ", containerStatuses: [{name: c, state: {waiting: {reason: ContainerCreating}}}]"
	serving  = "phase: Running, conditions: [{type: Ready, status: 'True', lastTransitionTime: " + nine + "}], " +
		"containerStatuses: [{name: c, ready: true, state: {running: {startedAt: " + nine + "}}}]"
	twoMounts = "containers: [{name: c, image: none, volumeMounts: [{name: v, mountPath: /v}, {name: w, mountPath: /w}]}]"
)

func deletedWith(finalizers string) string {
	return "deletionTimestamp: " + nine + ", finalizers: [" + finalizers + "], "
}

func machine(name, ready, status string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Node,
  metadata: {name: %s, uid: node, labels: {scene: x, kubernetes.io/hostname: %[1]s, stowage.local/node: %[1]s}},
  status: {conditions: [{type: Ready, status: '%s', lastHeartbeatTime: %s}], %s}}`, name, ready, ten, status)
}

// disk is a claim and the volume pv-NAME that it is bound to.
func disk(name, metadata, volumeSpec string) string {
	ref := "claimRef: {namespace: default, name: " + name + ", uid: u}, "
	return dumped(claim(name, "volumeName: pv-"+name), completed+metadata, "phase: Bound, capacity: {storage: 1Gi}") + "\n---\n" +
		dumped(volume("pv-"+name, ref+flow("csi: {driver: csi.x, volumeHandle: "+name+"}", volumeSpec)), "", "phase: Bound")
}

func warning(kind, name, reason, message string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Event, metadata: {name: %s-%d}, type: Warning, reason: %[1]s, message: %[3]q,
  lastTimestamp: %s, involvedObject: {kind: %s, namespace: default, name: %s}}`, reason, len(message), message, ten, kind, name)
}

func placed(spec, metadata, status string) string {
	return dumped(pod("web", "nodeName: a, "+spec), metadata, status)
}

func turnedDown(spec, verdict string) string {
	return dumped(pod("web", spec),
		"", fmt.Sprintf("phase: Pending, conditions: [{type: PodScheduled, status: 'False', message: %q}]", verdict))
}

func crashing(words string) string {
	return placed("", "", fmt.Sprintf("phase: Running, containerStatuses: [{name: c, state: {waiting: {reason: CrashLoopBackOff}}, "+
		"lastState: {terminated: {exitCode: 1, message: %q}}}]", words))
}

func wantsMemory(size string) string {
	return "containers: [{name: c, image: none, resources: {requests: {memory: " + size + "}}, volumeMounts: [{name: v, mountPath: /v}]}]"
}

func twoClaims(second string) string {
	return twoMounts + ", volumes: [{name: v, persistentVolumeClaim: {claimName: data}}, {name: w, persistentVolumeClaim: {claimName: " +
		second + "}}]"
}

func snapshotOf(metadata, status string) string {
	return dumped("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: nightly}, "+
		"spec: {source: {persistentVolumeClaimName: data}}}", "uid: s, "+metadata, status)
}

func contentOf(metadata, status string) string {
	return dumped("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {name: kept}, spec: {driver: csi.x, "+
		"deletionPolicy: Delete, source: {volumeHandle: h}, volumeSnapshotRef: {namespace: default, name: nightly, uid: s}}}",
		"annotations: {snapshot.storage.kubernetes.io/volumesnapshot-being-deleted: 'yes'}, "+metadata, "snapshotHandle: h, "+status)
}

func attachmentTo(node, metadata, status string) string {
	return dumped("{apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: {name: va}, "+
		"spec: {attacher: csi.x, nodeName: "+node+", source: {persistentVolumeName: pv-data}}}", metadata, status)
}

func registered(node, fields string) string {
	return "{apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: " + node +
		", uid: c}, spec: {drivers: [{name: csi.x, nodeID: i, " + fields + "}]}}"
}

// dump is some objects, a target, and the phrases that their report has. One after "!" it must not have.
type dump struct {
	objects []string
	target  string
	phrases []string
}

func (d dump) check(t *testing.T) {
	query := Query{Namespace: "default", AllNamespaces: true}
	if d.target != "" {
		query.Target = must.Get(ParseTarget(d.target))(t)
	}
	result := must.Get(offlineFor(query, d.objects...))(t)
	drawn := text(result)
	for _, phrase := range append(d.phrases, "!get pods -A") {
		if phrase, unwanted := strings.CutPrefix(phrase, "!"); strings.Contains(drawn, phrase) == unwanted {
			t.Errorf("the phrase %q should be there: %v\n%s", phrase, !unwanted, drawn)
		}
	}
	for _, finding := range result.Findings {
		assertBounded(t, finding)
		stripped := false
		for _, fix := range finding.Fixes {
			strips := strings.Contains(fix.Description, "remove the finalizer")
			if stripped && !strips {
				t.Errorf("%q comes after a finalizer is stripped", fix.Description)
			}
			stripped = strips
		}
	}
}

var (
	nodeA, dataDisk = machine("a", "True", ""), disk("data", "", "")
	onLostNode      = "csi: {driver: stowage.local, volumeHandle: h}, nodeAffinity: " + affinity("stowage.local/node", "b")
	onA             = "nodeAffinity: " + affinity("kubernetes.io/hostname", "a")
)

func TestTroublesThatUsersHaveReported(t *testing.T) {
	for name, d := range map[string]dump{
		"two volumes have one handle": {
			[]string{nodeA, dataDisk, disk("logs", "", "csi: {driver: csi.x, volumeHandle: data}"),
				placed(twoClaims("logs"), "", creating)},
			"pod/web", []string{"claims data and logs have the same volumeHandle", "Retain first"}},
		"a pod stays Terminating after its containers have ended": {
			[]string{nodeA, dataDisk, placed("", "deletionTimestamp: "+nine+", deletionGracePeriodSeconds: 30, ", "phase: Running")},
			"pod/web", []string{"cannot unmount", "fuser"}},
		"a disk cannot be detached from a deleted node": {
			[]string{nodeA, dataDisk, placed("", "", creating),
				attachmentTo("b", deletedWith("external-attacher/csi-x"), "attached: true, detachError: {message: no such machine}")},
			"pod/web", []string{"node b, which no longer exists", "no such machine", "finalizer external-attacher/csi-x", "corrupt"}},
		"an attachment that never succeeded holds a deleted volume": {
			[]string{nodeA, attachmentTo("a", "", "attached: false, attachError: {message: refused}"),
				dumped(volume("pv-data", "csi: {driver: csi.x, volumeHandle: h}"), deletedWith("external-attacher/csi-x"),
					"phase: Released")},
			"pv/pv-data", []string{"nothing has asked to detach", "kubectl delete volumeattachment/va", "!remove the finalizer"}},
		"fsGroup is applied to millions of files": {
			[]string{nodeA, dataDisk, placed("securityContext: {fsGroup: 2000}", "", creating),
				warning("Pod", "web", "VolumePermissionChangeInProgress",
					"Setting volume ownership for /pv-data/mount, processed 900000 files.")},
			"pod/web", []string{"900000 files", "fsGroupChangePolicy OnRootMismatch"}},
		"a subPath cannot be made on NFS": {
			[]string{nodeA, dataDisk, placed("", "", "phase: Pending, containerStatuses: [{name: c, state: {waiting: "+
				`{reason: CreateContainerConfigError, message: 'failed to prepare subPath for volumeMount "v" of container "c"'}}}]`)},
			"pvc/data", []string{"(MountFailed)", "root_squash"}},
		"a content outlasts its snapshot and its namespace": {
			[]string{nodeA, dataDisk, contentOf(deletedWith("snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"), "")},
			"", []string{"volumesnapshotcontent/kept", "the snapshotter of driver csi.x", "Remove the finalizer"}},
		"a superblock is unreadable after an outage": {
			[]string{nodeA, dataDisk, placed("", "", creating),
				warning("Pod", "web",
					"FailedMount", `MountVolume.MountDevice failed for volume "pv-data" : can't read superblock on /dev/sdc`),
				warning("Pod", "web", "FailedMount",
					"Unable to attach or mount volumes: unmounted volumes=[v]: timed out waiting for the condition")},
			"pod/web", []string{"filesystem is damaged", "e2fsck", "!tries again by itself"}},
		"one pod has more disks than any node takes": {
			[]string{nodeA, registered("a", "allocatable: {count: 1}"), dataDisk, disk("logs", "", ""),
				turnedDown(twoClaims("logs"), "0/1 nodes are available: 1 node(s) exceed max volume count.")},
			"pod/web", []string{"allows 1 volume, 0 are in use, and the pod needs 2 more"}},
		"a StatefulSet's template makes invalid claims": {
			[]string{dataDisk, dumped(database("accessModes: []"), "", ""), warning("StatefulSet", "db", "FailedCreate",
				`failed to create PVC v-db-0: PersistentVolumeClaim "v-db-0" is invalid: spec.accessModes: Required value`)},
			"statefulset/db", []string{"spec.accessModes", "--cascade=orphan"}},
		"a filesystem is read-only after a reboot": {
			[]string{nodeA, dataDisk, crashing(`cannot write "journal/17": Read-only file system`)},
			"pvc/data", []string{"(VolumeUnhealthy)", "mount", "e2fsck"}},
		"a claim and its unfinished snapshot hold each other": {
			[]string{disk("data", deletedWith("snapshot.storage.kubernetes.io/pvc-as-source-protection"), ""),
				snapshotOf("", "readyToUse: false")},
			"pvc/data", []string{"In turn, for volumesnapshot/nightly", "kubectl delete volumesnapshot/nightly"}},
	} {
		t.Run(name, d.check)
	}
}

func TestPodsThatDoNotStart(t *testing.T) {
	const noAffinity = "0/2 nodes are available: 2 node(s) didn't match PersistentVolume's node affinity."
	sameTwice := placed(twoClaims("data"), "", creating)
	failedMount := warning("Pod", "web", "FailedMount", `MountVolume.SetUp failed for volume "pv-data" : device is gone`)
	for name, d := range map[string]dump{
		"one claim has two names": {
			[]string{nodeA, dataDisk, sameTwice}, "pod/web", []string{"Volumes v and w are the same claim", "one volume, v, with a mount"}},
		"a newer kubelet takes two names": {
			[]string{machine("a", "True", "nodeInfo: {kubeletVersion: v1.37.2}"), dataDisk, sameTwice}, "", []string{"!SameVolumeTwice"}},
		"the agent takes two names": {
			[]string{machine("a", "True", "nodeInfo: {containerRuntimeVersion: 'stowage://x'}"), dataDisk, sameTwice},
			"", []string{"!SameVolumeTwice"}},
		"a second name that nothing mounts is harmless": {
			[]string{nodeA, dataDisk, strings.Replace(sameTwice, ", {name: w, mountPath: /w}", "", 1)}, "", []string{"!SameVolumeTwice"}},
		"a manifest has two names": {[]string{volume("a", ""), claim("data", ""), pod("web", twoClaims("data"))},
			"", []string{"In the manifest"}},
		"a kubelet is silent": {[]string{nodeA, dataDisk, placed("", "", creating)}, "", []string{"(PodNotStarting)", "for 60m"}},
		"a kubelet has only just begun": {
			[]string{nodeA, dataDisk, placed("", "", strings.Replace(creating, nine, ten, 1))}, "",
			[]string{"Not checked: the mounts of pod/web", "!✓", "!✗"}},
		"the network is at fault": {
			[]string{nodeA, dataDisk, placed("", "", creating), warning("Pod", "web", "FailedCreatePodSandBox", "no address")}, "",
			[]string{"Not checked: the start of pod/web", "!✗"}},
		"a mount fails after a restart": {[]string{nodeA, dataDisk, placed("", "", serving), failedMount}, "", []string{"device is gone"}},
		"a mount failed before the pod started": {
			[]string{nodeA, dataDisk, placed("", "", strings.ReplaceAll(serving, nine, ten)), failedMount}, "", []string{"!✗"}},
		"a ConfigMap of a ready pod is not refreshed": {
			[]string{nodeA, dataDisk, placed("", "", serving), warning("Pod", "web", "FailedMount", `for volume "settings" : no cache`)},
			"",
			[]string{"!✗"}},
		"the scheduler blames no volume": {
			[]string{nodeA, dataDisk, turnedDown("", "0/1 nodes are available: 1 node(s) didn't have free ports")},
			"", []string{"free ports"}},
		"the volume's node has too little memory": {
			[]string{machine("a", "True", "allocatable: {memory: 4Gi}"), machine("b", "True", "allocatable: {memory: 64Gi}"),
				disk("data", "", onA),
				dumped(pod("hog", "nodeName: a, volumes: [], "+wantsMemory("3Gi")), "", serving),
				turnedDown(wantsMemory("2Gi"), "1 Insufficient memory")},
			"pod/web", []string{"only on node a", "requests 2Gi of memory", "request 3Gi of the node's 4Gi", "a request of 1Gi"}},
		"the pods that fill the node are out of view": {
			[]string{machine("a", "True", "allocatable: {pods: 30}"), disk("data", "", onA), turnedDown("", "1 Too many pods")},
			"pod/web", []string{"limit is 30 pods", "in view"}},
		"the volume's node is gone": {
			[]string{nodeA, disk("data", "", onLostNode), turnedDown("", noAffinity)}, "pod/web",
			[]string{"node b no longer exists", "Bring that node back", "standby", "backup", "Start empty", "loses its data"}},
		"the volume's node is down": {
			[]string{machine("b", "Unknown", ""), disk("data", "", onLostNode)},
			"node/b", []string{"(NodeDown)", "is not Ready", "Start empty"}},
		"a node that is gone is still named": {[]string{nodeA, disk("data", "", onLostNode)}, "node/b", []string{"no longer exists"}},
		"another node's trouble is left out": {[]string{nodeA, disk("data", "", onLostNode)}, "node/a", []string{"!✗"}},
		"a zone with no node is no outage": {
			[]string{nodeA, disk("data", "", "nodeAffinity: "+affinity("topology.kubernetes.io/zone", "east"))}, "", []string{"!✗"}},
		"a Deployment is known by its pods": {
			[]string{nodeA, dataDisk, strings.Replace(sameTwice, "metadata: {", "metadata: {labels: {pod-template-hash: h}, "+
				"ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: site-h, controller: true}], ", 1)},
			"deploy/site", []string{"kubectl patch deployment/site"}},
		"a Job has no pod": {
			[]string{dataDisk, dumped(workload("Job", misspeltClaim, ""), "", "")}, "job/db", []string{"would use claim dtaa"}},
		"a DaemonSet is a manifest": {[]string{dataDisk, workload("DaemonSet", misspeltClaim, "")},
			"ds/db", []string{"did you mean data?"}},
	} {
		t.Run(name, d.check)
	}
}

func TestFinalizersAreFollowedToTheirRoot(t *testing.T) {
	const (
		restoring = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
		ofVolume  = "external-provisioner.volume.kubernetes.io/finalizer"
		provided  = "annotations: {pv.kubernetes.io/provisioned-by: csi.x}, "
	)
	namespace := dumped("{apiVersion: v1, kind: Namespace, metadata: {name: default}}", deletedWith(""),
		"conditions: [{type: NamespaceDeletionDiscoveryFailure, status: 'True', message: an API does not answer}]")
	held := snapshotOf(deletedWith(restoring), "readyToUse: true, boundVolumeSnapshotContentName: kept")
	released := func(metadata, spec string) string {
		return dumped(volume("old", "persistentVolumeReclaimPolicy: Delete, claimRef: {namespace: default, name: gone, uid: g}, "+
			flow("csi: {driver: csi.x, volumeHandle: h}", spec)), metadata, "phase: Released")
	}
	dumps := map[string]dump{
		"a restore still waits for its class": {
			[]string{namespace, held, defaultClass, dumped(claim("copy", fmt.Sprintf(fromSnapshot, "nightly")), "", "phase: Pending")},
			"ns/default",
			[]string{"claim copy to be restored", `In turn, for pvc/copy`, `class "x" does not exist`, "!emove the finalizer"}},
		"a driver cannot delete a snapshot's data": {
			[]string{snapshotOf(deletedWith("snapshot.storage.kubernetes.io/volumesnapshot-bound-protection"),
				"boundVolumeSnapshotContentName: kept"),
				contentOf(deletedWith("snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"),
					"error: {message: it has clones}")},
			"vs/nightly", []string{"it has clones", "patch volumesnapshotcontent/kept", "!patch volumesnapshot/"}},
		"a pod on a dead node holds a claim": {
			[]string{namespace, machine("a", "Unknown", ""), disk("data", deletedWith("kubernetes.io/pvc-protection"), ""),
				placed("", "deletionTimestamp: "+nine+", ", serving)},
			"namespace/default", []string{"In turn, for pvc/data", "In turn, for pod/web", "out-of-service", "!take it back"}},
		"a process holds an unmount": {
			[]string{nodeA, dataDisk, placed("", "deletionTimestamp: "+ten+", ", serving),
				warning("Pod", "web", "FailedUnmount", "target is busy; held by process 41 (tail)")},
			"pvc/data", []string{"process 41 (tail)"}},
		"something else holds a namespace": {[]string{namespace, dataDisk},
			"ns/default", []string{"an API does not answer", "Do not remove"}},
		"a member waits for its group": {
			[]string{snapshotOf(deletedWith("snapshot.storage.kubernetes.io/volumesnapshot-in-group-protection"),
				"volumeGroupSnapshotName: all")},
			"", []string{"VolumeGroupSnapshot all to be deleted", "!emove the finalizer"}},
		"a clone is long gone": {
			[]string{disk("data", deletedWith("provisioner.storage.kubernetes.io/cloning-protection"), "")}, "",
			[]string{"no claim is being cloned from it"}},
		"a volume's node is gone": {[]string{nodeA, released("finalizers: ["+ofVolume+"], ", onLostNode)},
			"pv/old", []string{"will ever delete it"}},

		"a volume's driver is uninstalled": {
			[]string{strings.Replace(registered("a", ""), "csi.x", "other", 1), released(provided+deletedWith(ofVolume), "")}, "pv/old",
			[]string{"csi.x is not installed"}},
		"a volume's driver is only slow": {[]string{registered("a", ""), released(provided, "")}, "pv/old", []string{"!will ever"}},
	}
	for _, target := range []string{"", "volumesnapshot/nightly", "namespace/default"} {
		dumps["an abandoned restore, asked of "+target] = dump{[]string{namespace, held}, target,
			[]string{restoring, "no claim is being restored from it",
				"the driver's provisioner", `"remove","path":"/metadata/finalizers/0"`}}
	}
	for name, d := range dumps {
		t.Run(name, d.check)
	}
}

func TestAdvicePointsAtWhatIsWrong(t *testing.T) {
	const pvc = "PersistentVolumeClaim"
	pending := func(spec string) string { return dumped(claim("data", spec), "", "phase: Pending") }
	ours, theirs := dumped(class("x", "stowage.local", "reclaimPolicy: Delete"), "", ""),
		dumped(class("x", "csi.x", "allowVolumeExpansion: true"), "", "")
	inUse := []string{nodeA, dataDisk, theirs, placed("", "", serving)}
	with := func(more ...string) []string { return slices.Concat(inUse, more) }
	grown := strings.Replace(dataDisk, "phase: Bound, capacity: {storage: 1Gi}",
		"phase: Bound, capacity: {storage: 512Mi}, allocatedResourceStatuses: {storage: NodeResizeInProgress}", 1)
	for name, d := range map[string]dump{
		"a populator never fills the claim": {
			[]string{theirs, pending("dataSourceRef: {apiGroup: sync.example, kind: Mirror, name: notes}"),
				warning("Mirror", "notes", "Empty", "no image")},
			"pvc/data", []string{"Mirror notes must fill", "describe -n default -- mirror.sync.example/notes", "no image",
				"!for the provisioner"}},
		"a populator's object is in another namespace": {
			[]string{theirs, pending("dataSourceRef: {apiGroup: sync.example, kind: Mirror, name: notes, namespace: far}")},
			"", []string{"-n far"}},
		"a request has the unit m": {
			[]string{ours, claim("data", "resources: {requests: {storage: 200m}}")},
			"", []string{"a fifth of a byte", "200Mi was probably meant"}},
		"a capacity has no unit": {[]string{volume("a", "capacity: {storage: 5}")}, "", []string{"5Gi was probably meant"}},
		"an emptyDir has the unit m": {
			[]string{pod("web", "volumes: [{name: v, emptyDir: {sizeLimit: 500m}}]")}, "", []string{"500Mi was probably meant"}},
		"a fraction is no slip": {[]string{ours, claim("data", "resources: {requests: {storage: 1.1Gi}}")},
			"pvc/data", []string{"1.1Gi", "!✗"}},
		"our driver is asked to share": {[]string{ours, pending("accessModes: [ReadWriteMany]")},
			"", []string{"✗ → claim", "accessModes ReadWriteOnce"}},
		"another driver is asked to share": {
			[]string{theirs, pending("accessModes: [ReadWriteMany]"),
				warning(pvc, "data", "ProvisioningFailed", "Volume capabilities not supported")},
			"", []string{"✗ → claim", "accessModes ReadWriteOnce", "!parameter"}},
		"a shared claim fails for another reason": {
			[]string{theirs, pending("accessModes: [ReadWriteMany]"), warning(pvc, "data", "ProvisioningFailed", "bad password")},
			"", []string{"!accessModes ReadWriteOnce"}},
		"a class says fsType": {
			[]string{dumped(class("x", "stowage.local", "parameters: {fsType: xfs}"), "", ""), pending("")}, "",
			[]string{"csi.storage.k8s.io/fstype: xfs", "cannot be edited"}},
		"a class that binds late says fsType": {
			[]string{dumped(class("x", "stowage.local", late+", parameters: {fsType: xfs}"), "", ""), pending(""),
				turnedDown("", "no room")},
			"", []string{"csi.storage.k8s.io/fstype: xfs"}},
		"another driver takes fsType": {[]string{class("x", "csi.x", "parameters: {fsType: xfs}"), claim("data", "")}, "", []string{"!✗"}},
		"a driver counts in bytes": {
			[]string{theirs, pending(""),
				warning(pvc, "data", "ProvisioningFailed", "10995116277760 bytes is too much for account 123456789012")},
			"", []string{"10Ti is too much for account 123456789012"}},
		"a mounted ext4 cannot grow": {
			[]string{nodeA, grown, placed("", "", serving),
				warning("Pod", "web", "VolumeResizeFailed", "resize2fs: Permission denied to resize filesystem")},
			"pvc/data", []string{"waiting does not help", "Fix: Delete pod web", "!next pass"}},
		"growth hides no stale copy": {
			[]string{nodeA, grown, placed("", "", serving), "{apiVersion: stowage.local/v1alpha1, kind: VolumeTransfer, " +
				"metadata: {name: t, uid: t}, spec: {purpose: Failover, stage: Retired, namespace: default, claim: {name: data, uid: u}}}"},
			"pvc/data", []string{"(ExpansionWaitsForNode)", "(StaleCopy)"}},
		"a driver saw errors": {with(warning(pvc, "data", "FilesystemReadOnly", "it turned read-only")),
			"", []string{"it turned read-only", "e2fsck"}},
		"a kubelet saw errors": {with(warning("Pod", "web", "VolumeConditionAbnormal", "Volume v: bad sectors")),
			"", []string{"bad sectors"}},
		"a container found no space": {with(crashing("write /v/log: no space left on device")),
			"", []string{"(VolumeFull)", "to 2Gi"}},
		"a container found no space elsewhere": {with(crashing("write /var/log: no space left on device")), "", []string{"!✗"}},
		"a dump cannot vouch for a running volume": {
			inUse, "pvc/data",
			[]string{"Not checked: the free space, inodes and filesystem of pvc/data", "as far as could be checked", "!✓"}},
	} {
		t.Run(name, d.check)
	}
}
