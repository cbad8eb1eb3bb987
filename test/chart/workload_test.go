//go:build linux

package chart

import (
	"os"
	"path/filepath"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

const size = 32 << 20

// workload is a claim of the local driver, and a pod that has it mounted at path.
type workload struct {
	claim *corev1.PersistentVolumeClaim
	pod   *corev1.Pod
	path  string
}

func (s *site) deploy(t *testing.T, claim *corev1.PersistentVolumeClaim) *workload {
	t.Helper()
	w := &workload{claim: claim}
	s.create(t, claim)
	s.mount(t, w, testhost.Pod(claim))
	return w
}

func (s *site) mount(t *testing.T, w *workload, pod *corev1.Pod) {
	t.Helper()
	w.pod = pod
	s.create(t, pod)
	s.awaitMount(t, w)
}

func (s *site) awaitMount(t *testing.T, w *workload) {
	t.Helper()
	pod := w.pod
	s.await(t, pod, "be scheduled", func() bool { return pod.Spec.NodeName != "" })
	s.eventually(t, "the mount of "+pod.Name, func() (err error) {
		w.path, err = testhost.Mounted(t.Context(), s.stateDir(pod.Spec.NodeName), pod)
		return err
	})
	s.await(t, w.claim, "be bound", func() bool { return w.claim.Status.Phase == corev1.ClaimBound })
}

func (s *site) restart(t *testing.T, w *workload) {
	t.Helper()
	s.remove(t, w.pod)
	s.mount(t, w, testhost.Pod(w.claim))
}

func (w *workload) volume() *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: w.claim.Spec.VolumeName}}
}

func (s *site) discard(t *testing.T, w *workload) {
	t.Helper()
	disk := s.onNode(w.pod.Spec.NodeName, "/var/lib/stowage/volumes/"+w.claim.Spec.VolumeName)
	_, err := os.Stat(disk)
	must.Do(t, err)
	s.remove(t, w.claim, w.pod)
	s.awaitGone(t, w.volume())
	if _, err := os.Stat(disk); !os.IsNotExist(err) {
		t.Errorf("%s outlived its volume: %v", disk, err)
	}
}

func (w *workload) write(t *testing.T, text string) {
	must.Do(t, os.WriteFile(filepath.Join(w.path, "file"), []byte(text), 0o600))
}

func (w *workload) require(t *testing.T, want string) {
	t.Helper()
	if got, err := os.ReadFile(filepath.Join(w.path, "file")); err != nil || string(got) != want {
		t.Fatalf("claim %s holds %q (%v), want %q", w.claim.Name, got, err, want)
	}
}

func (s *site) exerciseVolume(t *testing.T) {
	w := s.deploy(t, testhost.Claim(s.Namespace(t), "data", "stowage", size))
	w.write(t, "hello")

	before := w.claim.DeepCopy()
	w.claim.Spec.Resources.Requests = testhost.Size(2 * size)
	must.Do(t, s.Client.Patch(t.Context(), w.claim, client.MergeFrom(before)))
	volume := w.volume()
	s.await(t, volume, "grow", func() bool { return volume.Spec.Capacity.Storage().Value() == 2*size })
	// Root may lack the capability to grow ext4 while it is mounted.
	s.restart(t, w)
	s.await(t, w.claim, "grow", func() bool { return w.claim.Status.Capacity.Storage().Value() == 2*size })
	w.require(t, "hello")

	claim := testhost.Claim(w.claim.Namespace, "clone", "stowage", 2*size)
	claim.Spec.DataSource = testhost.FromClaim(w.claim.Name)
	clone := s.deployCopy(t, claim, w)
	clone.require(t, "hello")
	s.discard(t, w)
	s.discard(t, clone)
	s.exerciseAutoGrow(t)
}

func (s *site) snapshot(t *testing.T, name string, w *workload) *snapshotv1.VolumeSnapshot {
	snapshot := testhost.Snapshot(name, w.claim)
	s.create(t, snapshot)
	s.await(t, snapshot, "be ready", func() bool { return snapshot.Status != nil && ptr.Deref(snapshot.Status.ReadyToUse, false) })
	return snapshot
}

func contentOf(snapshot *snapshotv1.VolumeSnapshot) *snapshotv1.VolumeSnapshotContent {
	return &snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: *snapshot.Status.BoundVolumeSnapshotContentName}}
}

func (s *site) exerciseSnapshot(t *testing.T, source *workload) {
	snapshot := s.snapshot(t, "backup", source)
	claim := testhost.Claim(snapshot.Namespace, "restored", "stowage", size)
	claim.Spec.DataSource = testhost.FromSnapshot(snapshot.Name)
	restored := s.deployCopy(t, claim, source)
	restored.require(t, "precious")
	s.discard(t, restored)
	content := contentOf(snapshot)
	s.remove(t, snapshot)
	s.awaitGone(t, content)
}

func (s *site) exerciseEphemeralClaim(t *testing.T) {
	template := testhost.Claim(s.Namespace(t), "job", "stowage", size)
	pod := testhost.Pod(template)
	pod.Spec.Volumes[0].VolumeSource = corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{
		VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: template.Spec},
	}}
	w := &workload{claim: testhost.Claim(pod.Namespace, "job-data", "", 0)}
	s.mount(t, w, pod)
	s.discard(t, w)
}
