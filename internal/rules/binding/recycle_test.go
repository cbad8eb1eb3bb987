package binding_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/binding"
)

func releasedHostPath() *corev1.PersistentVolume {
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "data", UID: "volume"},
		Spec: corev1.PersistentVolumeSpec{
			ClaimRef:               &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: "claim"},
			PersistentVolumeSource: corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/srv/data"}},
		},
		Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeReleased},
	}
}

func TestAVolumeIsFreedOnlyByThePodThatScrubbedThisRelease(t *testing.T) {
	now := time.Now()
	type change = func(*corev1.PersistentVolume, *corev1.Pod)
	failed := func(ago time.Duration) change {
		return func(v *corev1.PersistentVolume, p *corev1.Pod) {
			v.Status.Phase, p.Status.Phase, p.CreationTimestamp.Time = corev1.VolumeFailed, corev1.PodFailed, now.Add(-ago)
		}
	}
	for name, test := range map[string]struct {
		change change
		want   binding.Scrub
	}{
		"it succeeded": {func(*corev1.PersistentVolume, *corev1.Pod) {}, binding.Scrubbed},
		"it still runs": {func(_ *corev1.PersistentVolume, p *corev1.Pod) {
			p.Status.Phase = corev1.PodRunning
		}, binding.AwaitPod},
		"it scrubbed an earlier release": {func(v *corev1.PersistentVolume, _ *corev1.Pod) {
			v.Spec.ClaimRef.UID = "later"
		}, binding.DeletePod},
		"it never mounted the volume": {func(_ *corev1.PersistentVolume, p *corev1.Pod) { p.Spec.Volumes = nil }, binding.DeletePod},
		"it scrubbed another path": {func(v *corev1.PersistentVolume, _ *corev1.Pod) {
			v.Spec.HostPath.Path = "/srv/other"
		}, binding.DeletePod},
		"it has just failed": {func(_ *corev1.PersistentVolume, p *corev1.Pod) {
			p.Status.Phase = corev1.PodFailed
		}, binding.ScrubFailed},
		"its failure is recorded": {failed(time.Second), binding.AwaitRetry},
		"its failure is old":      {failed(binding.ScrubRetry), binding.DeletePod},
	} {
		volume := releasedHostPath()
		pod := binding.RecyclerPod(volume, "image")
		pod.Status.Phase = corev1.PodSucceeded
		test.change(volume, pod)
		if got := binding.ForScrub(volume, pod, now); got != test.want {
			t.Errorf("%s: the step is %d, want %d", name, got, test.want)
		}
	}
}

func TestTheRecyclersCommandEmptiesItsDirectoryAndNoOther(t *testing.T) {
	container := binding.RecyclerPod(releasedHostPath(), "image").Spec.Containers[0]
	command, mount := container.Command, container.VolumeMounts[0].MountPath
	if command[len(command)-1] != mount {
		t.Fatalf("%q does not end with the mount %s", command, mount)
	}
	scrub := func(dir string) error {
		command[len(command)-1] = dir
		return exec.Command(command[0], command[1:]...).Run()
	}
	dir, outside := t.TempDir(), t.TempDir()
	for _, err := range []error{
		os.MkdirAll(filepath.Join(dir, ".hidden", "-rf"), 0o700),
		os.WriteFile(filepath.Join(dir, "..two\nlines"), nil, 0),
		os.WriteFile(filepath.Join(outside, "precious"), nil, 0o600),
		os.Symlink(outside, filepath.Join(dir, "link")),
		scrub(dir),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	for path, want := range map[string]int{dir: 0, outside: 1} {
		if entries, err := os.ReadDir(path); err != nil || len(entries) != want {
			t.Errorf("%s holds %v, want %d entries (error: %v)", path, entries, want, err)
		}
	}
	if scrub(filepath.Join(dir, "missing")) == nil {
		t.Error("a directory that could not be read counts as scrubbed")
	}
}

func TestAFailedScrubQuotesItsFirstError(t *testing.T) {
	pod := binding.RecyclerPod(releasedHostPath(), "image")
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{
		Terminated: &corev1.ContainerStateTerminated{Message: "find: read-only file system\nfind: and another\n"}}}}
	const want = "pod default/recycler-for-data could not scrub the volume: find: read-only file system"
	if got := binding.ScrubFailure(pod); got != want {
		t.Errorf("got %q", got)
	}
}
