//go:build linux

package fsck_test

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/fsck"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

var (
	size     = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Mi")}
	readOnce = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
)

func volume(driverName, handle, node string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{GenerateName: "pv-"}, Spec: corev1.PersistentVolumeSpec{
		Capacity: size, AccessModes: readOnce,
		PersistentVolumeSource: corev1.PersistentVolumeSource{
			CSI: &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: handle},
		},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{
				{Key: driver.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{node}},
			},
		}}}},
	}}
}

func content(handle string) *snapshotv1.VolumeSnapshotContent {
	return &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: handle, Labels: map[string]string{"snapshot.storage.kubernetes.io/managed-by": "here"}},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentRetain,
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: "default", Name: handle},
			Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &handle},
		},
	}
}

func TestFsckReportsBothSidesAndDeletesOnlyWhatItIsTold(t *testing.T) {
	cluster, ctx, dir := testcluster.Shared(t), t.Context(), t.TempDir()
	root := filepath.Join(dir, "store")
	run := func(wantExit int, mentions string, args ...string) string {
		t.Helper()
		cmd := exec.Command(testenv.Binary(t), "driver", "fsck", "--store", root, "--kubeconfig", cluster.Kubeconfig)
		cmd.Args = append(cmd.Args, args...)
		output, err := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != wantExit || !strings.Contains(string(output), mentions) {
			t.Fatalf("fsck %q: %v, want exit %d and %q in:\n%s", args, err, wantExit, mentions, output)
		}
		return string(output)
	}
	findings := func() map[string]string {
		t.Helper()
		var report fsck.Report
		must.Do(t, json.Unmarshal([]byte(run(1, "", "-o", "json")), &report))
		found := map[string]string{}
		for _, f := range report.Findings {
			found[f.Kind+" "+f.ID] += f.Problem
		}
		return found
	}
	run(2, "no such file")

	st, err := store.Open(root, store.Options{Mode: store.Directory, Node: "here"})
	must.Do(t, err)
	run(0, "agree") // The cluster has no snapshot API yet.
	cluster.InstallDefinitions(t)

	claim := func(name, volumeName string) string {
		meta := metav1.ObjectMeta{Namespace: "default", Name: name}
		c := &corev1.PersistentVolumeClaim{ObjectMeta: meta, Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: readOnce, Resources: corev1.VolumeResourceRequirements{Requests: size}, VolumeName: volumeName,
		}}
		must.Do(t, cluster.Client.Create(ctx, c))
		return "pvc-" + string(c.UID)
	}
	add := func(kind store.Kind, record store.Record) *store.Entry {
		record.Size, record.Backend = 1<<20, store.DirectoryBackend
		e, err := st.Create(kind, record, func(e *store.Entry) error { return os.Mkdir(e.Tree(), 0o700) })
		must.Do(t, err)
		return e
	}
	lost := claim("lost", "deleted-volume")
	for _, name := range []string{"sound", "moved", "orphan", "second", lost, claim("pending", "")} {
		add(store.Volume, store.Record{Name: name, Claim: "shop/\x1b[2Jorders"})
	}
	add(store.Volume, store.Record{Name: "inline-live", Inline: true, Targets: []store.Target{{Path: dir}}})
	add(store.Volume, store.Record{Name: "inline-left", Inline: true, Targets: []store.Target{{Path: dir + "/gone"}}})
	add(store.Snapshot, store.Record{Name: "kept"})
	add(store.Snapshot, store.Record{Name: "stray"})
	for _, group := range []string{"named", "halved", "leaked"} {
		members := []string{group + "-0", group + "-1"}
		for _, name := range members {
			add(store.Snapshot, store.Record{Name: name, Group: group})
		}
		must.Do(t, st.SaveGroup(store.Group{ID: group, Snapshots: members, Whole: true}))
	}
	must.Do(t, cluster.Client.Create(ctx, &groupv1.VolumeGroupSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: "named"},
		Spec: groupv1.VolumeGroupSnapshotContentSpec{
			Driver: driver.Name, DeletionPolicy: snapshotv1.VolumeSnapshotContentRetain,
			VolumeGroupSnapshotRef: corev1.ObjectReference{Namespace: "default", Name: "named"},
			Source: groupv1.VolumeGroupSnapshotContentSource{
				GroupSnapshotHandles: &groupv1.GroupSnapshotHandles{VolumeGroupSnapshotHandle: "named", VolumeSnapshotHandles: []string{}},
			},
		},
	}))
	must.Do(t, errors.Join(
		os.Remove(add(store.Volume, store.Record{Name: "hollow"}).Tree()),
		os.WriteFile(add(store.Volume, store.Record{Name: "torn"}).Dir+"/record.json", []byte("{"), 0o600),
		st.Close(),
	))
	for handle, node := range map[string]string{
		"sound": "here", "moved": "there", "hollow": "here", "torn": "here", "absent": "here", "remote": "there",
	} {
		must.Do(t, cluster.Client.Create(ctx, volume(driver.Name, handle, node)))
	}
	must.Do(t, cluster.Client.Create(ctx, volume("other.example", "orphan", "here")))
	for _, handle := range []string{"kept", "vanished", "halved-1"} {
		testenv.Eventually(t, "create a content", func() error { return cluster.Client.Create(ctx, content(handle)) })
	}

	want := map[string]string{
		"volume orphan": "NoObject", "volume second": "NoObject", "volume inline-left": "NoObject", "volume " + lost: "ClaimLost",
		"volume absent": "NoDisk", "volume hollow": "DataMissing", "volume torn": "Damaged",
		"snapshot stray": "NoObject", "snapshot vanished": "NoDisk", "snapshot leaked-0": "NoObject", "snapshot leaked-1": "NoObject",
	}
	if text := run(1, "PROBLEM"); strings.Contains(text, "\x1b") {
		t.Errorf("a control character reached the terminal: %q", text)
	}
	for _, id := range []string{"sound", lost, "torn", "../store"} {
		run(2, "nothing was deleted", "--delete", "orphan", "--delete", id)
	}
	if diff := cmp.Diff(want, findings()); diff != "" {
		t.Fatal(diff)
	}

	run(1, "deleted", "--delete", "orphan")
	serve := func(name string) string {
		address := filepath.Join(dir, name+".sock")
		testenv.Start(t, testenv.Binary(t), "driver", "--mode=directory", "--node-name=here",
			"--store", filepath.Join(dir, name), "--csi-address", address)
		testenv.Eventually(t, "the driver listens", func() error {
			_, err := os.Stat(address)
			return err
		})
		return address
	}
	ours, other := serve("store"), serve("other")
	run(2, "--csi-address", "--delete", "second")
	run(2, "does not serve", "--delete", "second", "--csi-address", other)
	run(1, "deleted", "--delete", "second", "--delete", "stray", "--delete", "leaked-0", "--csi-address", ours)
	for _, key := range []string{"volume orphan", "volume second", "snapshot stray", "snapshot leaked-0", "snapshot leaked-1"} {
		delete(want, key)
	}
	if diff := cmp.Diff(want, findings()); diff != "" {
		t.Error(diff)
	}
}
