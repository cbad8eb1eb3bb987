package explain

import (
	"strings"
	"testing"

	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestFixesSpareTheDataThatWasMeant(t *testing.T) {
	const (
		operator = "ownerReferences: [{apiVersion: example.com/v1, kind: Cluster, name: pg, uid: o, controller: true}], "
		ofSet    = "ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: db, uid: s, controller: true}], "
		byBinder = "uid: u, annotations: {pv.kubernetes.io/bind-completed: 'yes', pv.kubernetes.io/bound-by-controller: 'yes'}, "
		deleted  = "deletionTimestamp: '2020-01-01T00:00:00Z', finalizers: [kubernetes.io/pvc-protection], "
		source   = "dataSource: {kind: PersistentVolumeClaim, name: origin}"
		keeps    = "persistentVolumeReclaimPolicy: Delete, " +
			"csi: {driver: stowage.local, volumeHandle: h, volumeAttributes: {keepDeleted: 1h}}"
		restore = "stowage restore pvc/v-db-0 -n default --from deleted --volume=old"
	)
	pending := func(name, metadata, spec string) string { return dumped(claim(name, spec), metadata, "phase: Pending") }
	bound := func(metadata string) string {
		return dumped(claim("v-db-0", "volumeName: new"), metadata, "phase: Bound")
	}
	old := func(spec string) string {
		return dumped(volume("old", "claimRef: {namespace: default, name: v-db-0, uid: earlier}, "+spec), "", "phase: Released")
	}
	var (
		set     = dumped(database(""), "", "")
		managed = dumped(database(""), operator, "")
		replica = dumped(pod("db-0", "nodeName: a, volumes: [{name: v, persistentVolumeClaim: {claimName: v-db-0}}]"),
			ofSet, "phase: Running")
		small = dumped(volume("small", "capacity: {storage: 1M}"), "", "phase: Available")
		fresh = dumped(volume("new", "claimRef: {namespace: default, name: v-db-0, uid: u}, persistentVolumeReclaimPolicy: Delete"),
			"", "phase: Bound")
		waiting  = strings.Replace(replica, "Running", "Pending", 1)
		retained = old("persistentVolumeReclaimPolicy: Retain")
	)
	for name, c := range map[string]struct {
		documents     []string
		want, wantNot string
	}{
		"an operator's claim":       {[]string{small, pending("data", operator, "")}, "Have Cluster pg", "kubectl"},
		"an operator's StatefulSet": {[]string{small, managed, pending("v-db-0", "", "")}, "Have Cluster pg", "kubectl"},
		"a StatefulSet known by a pod": {
			[]string{small, replica, pending("v-db-0", "", "")}, "statefulset/db -n default --cascade=orphan", "--force"},
		"a StatefulSet out of view":    {[]string{small, pending("v-db-0", "", "")}, "StatefulSets in view", "kubectl"},
		"a source and a static volume": {[]string{small, pending("data", "", source)}, "has the claim's source", "kubectl"},
		"a source of another driver": {[]string{
			defaultClass, pending("data", "", "storageClassName: standrad, "+source),
			dumped(claim("origin", "volumeName: a"), completed, "phase: Bound"),
			dumped(volume("a", "csi: {driver: other, volumeHandle: h}, claimRef: {namespace: default, name: origin, uid: u}"),
				"", "phase: Bound"),
		}, "has the claim's source", "kubectl"},
		"a deleted claim of a replica":    {[]string{set, replica, fresh, bound(byBinder + deleted)}, "take it back", "delete pod/"},
		"a fresh claim beside the old PV": {[]string{set, replica, fresh, retained, bound(byBinder)}, "(ClaimReplaced)", "(Released)"},
		"a volume chosen by hand":         {[]string{set, replica, fresh, retained, bound(completed)}, "(Released)", "next claim named"},
		"a fresh start that was meant": {[]string{
			set, replica, fresh, retained, bound(strings.Replace(byBinder, "{", "{"+world.FreshStart+": 'true', ", 1)),
		}, "(Released)", "ClaimReplaced"},
		"a kept volume":                    {[]string{old(keeps)}, "No storage is stuck", "✗"},
		"a kept volume and a fresh claim":  {[]string{set, replica, fresh, old(keeps), bound(byBinder)}, restore, "kubectl"},
		"a kept volume and a waiting pod":  {[]string{waiting, old(keeps), pending("x", "", "volumeName: z")}, restore, "kubectl"},
		"a kept volume and another's need": {[]string{old(keeps), pending("data", "", "")}, "pvc/data", "kubectl"},
	} {
		t.Run(name, func(t *testing.T) {
			result := must.Get(offline(c.documents...))(t)
			if drawn := text(result); !strings.Contains(drawn, c.want) || strings.Contains(drawn, c.wantNot) {
				t.Errorf("want %q and no %q in\n%s", c.want, c.wantNot, drawn)
			}
			for _, finding := range result.Findings {
				assertBounded(t, finding)
			}
		})
	}
}
