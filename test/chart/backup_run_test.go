//go:build linux

package chart

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// prepareBackups makes the Secret and a directory that every node has, and returns the values that name them.
func (s *site) prepareBackups(t *testing.T) string {
	const repository = "/mnt/backups"
	shared := s.owner.TempDir()
	for _, node := range nodes {
		must.Do(t, os.MkdirAll(filepath.Dir(s.onNode(node, repository)), 0o755))
		must.Do(t, os.Symlink(shared, s.onNode(node, repository)))
	}
	s.create(t, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "backup-keys"},
		StringData: map[string]string{"STOWAGE_BACKUP_PASSWORD": "a password for tests"},
	})
	return "backup.secretName=backup-keys,backup.repository=" + repository
}

// secretFiles lays a Secret out as a kubelet does.
func (s *site) secretFiles(t *testing.T, name string) string {
	var secret corev1.Secret
	must.Do(t, s.Client.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: name}, &secret))
	dir := s.owner.TempDir()
	for key, value := range secret.Data {
		must.Do(t, os.WriteFile(filepath.Join(dir, key), value, 0o400))
	}
	return dir
}

func (s *site) exerciseBackup(t *testing.T, source *workload) {
	backup := testhost.Snapshot("nightly", source.claim)
	backup.Spec.VolumeSnapshotClassName = new(api.BackupClass)
	s.create(t, backup)
	s.await(t, backup, "be ready", func() bool { return backup.Status != nil && ptr.Deref(backup.Status.ReadyToUse, false) })

	restored := &workload{claim: testhost.Claim(backup.Namespace, "from-backup", "stowage", size)}
	restored.claim.Spec.DataSource = testhost.FromSnapshot(backup.Name)
	s.create(t, restored.claim)
	s.mount(t, restored, luredFrom(source, testhost.Pod(restored.claim)))
	if restored.pod.Spec.NodeName == source.pod.Spec.NodeName {
		t.Error("the backup drew its pod to the node that took it")
	}
	restored.require(t, "precious")
	s.discard(t, restored)

	local := s.snapshot(t, "local", source)
	s.checkWhoFinishesADeletion(t, otherThan(source.pod.Spec.NodeName), contentOf(backup), contentOf(local))
	s.remove(t, backup, local)
}

// checkWhoFinishesADeletion has a node try, as dry runs, to write the contents of a backup and a snapshot that another node took.
func (s *site) checkWhoFinishesADeletion(t *testing.T, node string, backup, local *snapshotv1.VolumeSnapshotContent) {
	stranger := client.NewDryRunClient(must.Get(client.New(s.drivers[node].config, client.Options{Scheme: kube.Scheme}))(t))
	merge := func(body string) client.Patch { return client.RawPatch(types.MergePatchType, []byte(body)) }
	patch := func(c *snapshotv1.VolumeSnapshotContent, body string) error {
		return stranger.Patch(t.Context(), c.DeepCopy(), merge(body))
	}
	const release = `{"metadata":{"finalizers":null}}`
	tried := map[string]error{"release a backup that is not deleted": patch(backup, release)}

	// A content stays, deleted, for as long as its snapshot is bound to it.
	for _, content := range []*snapshotv1.VolumeSnapshotContent{backup, local} {
		must.Do(t, s.Client.Delete(t.Context(), content))
	}
	must.Do(t, patch(backup, release))
	tried["release a deleted local snapshot"] = patch(local, release)
	tried["label a deleted backup"] = patch(backup, `{"metadata":{"labels":{"a":"b"}}}`)
	tried["annotate a deleted backup"] = patch(backup, `{"metadata":{"annotations":{"a":"b"}}}`)
	tried["have a retained backup destroyed"] = patch(backup, `{"spec":{"deletionPolicy":"Delete"}}`)
	tried["aim a deletion at another backup"] = stranger.Status().Patch(t.Context(), backup.DeepCopy(),
		merge(`{"status":{"snapshotHandle":"backup/default/other"}}`))
	for what, err := range tried {
		if !apierrors.IsForbidden(err) || !strings.Contains(err.Error(), "no other node serves") {
			t.Fatalf("a node tried to %s, and got %v", what, err)
		}
	}
	var logged []string
	testenv.Eventually(t, "the audit log", func() error {
		if logged = append(logged, s.refusals(t)...); len(logged) != len(tried) {
			return fmt.Errorf("it has %d refusals, want %d:\n%s", len(logged), len(tried), strings.Join(logged, ""))
		}
		return nil
	})
}
