//go:build linux

package e2e

import (
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/testkit/testenv"
)

func init() { onThreeNodes("a group snapshot restores each of its claims", restoreGroup) }

func groupOf(name string) string {
	return `
---
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshot
metadata: {name: ` + name + `}
spec: {source: {selector: {matchLabels: {` + name + `: "yes"}}}}
`
}

func restoreGroup(t *testing.T, b *box) {
	nodes := map[string]string{"group-data": "stowage-2", "group-log": "stowage-2", "group-far": "stowage-3"}
	var objects strings.Builder
	for name, node := range nodes {
		objects.WriteString(claim(name, waits) + podOn(node, name, name))
	}
	b.up(t, objects.String())
	want := map[string][]byte{"group-data": b.fill(t, "group-data"), "group-log": b.fill(t, "group-log")}
	b.kubectl(t, "label", "pvc/group-data", "pvc/group-log", "together=yes")
	b.kubectl(t, "label", "pvc/group-data", "pvc/group-far", "apart=yes")
	b.run(t, groupOf("apart"), "kubectl", "apply", "-f", "-")

	b.awaitField(t, "vgs/apart", ".status.readyToUse", "false")
	contains(t, b.field(t, "vgs/apart", ".status.error.message"), "group-data is on node stowage-2", "group-far on stowage-3")
	b.up(t, groupOf("together"))

	objects.Reset()
	members := b.kubectl(t, "get", "vs", "-o", `jsonpath={range .items[?(@.status.volumeGroupSnapshotName=="together")]}`+
		`{.spec.source.persistentVolumeClaimName}={.metadata.name} {end}`)
	for member := range strings.FieldsSeq(members) {
		source, name, _ := strings.Cut(member, "=")
		b.fill(t, source)
		objects.WriteString(claim(source+"-again", waits+", "+fromSnapshot(name)) + pod(source+"-again", source+"-again"))
	}
	b.up(t, objects.String())
	for source, data := range want {
		b.assertData(t, source+"-again", data)
	}

	b.kubectl(t, "delete", "vgs", "together", "apart", "--timeout="+testenv.Patience.String())
	if left := b.kubectl(t, "get", "vgsc,vs,vsc", "-o", "yaml"); strings.Contains(left, "groupsnapshot") {
		t.Errorf("these are left:\n%s", left)
	}
}
