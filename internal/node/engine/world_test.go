package engine_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// place is a volume name of a pod.
type place struct {
	pod  types.UID
	name string
}

func placeOf(m podvolumes.Mount) place { return place{m.Pod, m.Name} }

// world is the machine and the cluster of the model. It outlives the engines that run on it, and fails
// the test when it is asked for something that could harm a real volume.
type world struct {
	fatalf func(format string, args ...any)
	// around runs an operation's effect, or does not, and may let anything else happen meanwhile.
	around func(operation string, effect func()) error
	// needs reports whether the running engine has been told that a pod needs a place.
	needs func(place) bool

	// On the disk.
	records     map[place]podvolumes.Mount
	finished    map[place]bool
	directories map[types.UID]bool
	names       map[string]types.UID
	// In the kernel.
	staged    map[podvolumes.VolumeID]bool
	published map[place]podvolumes.Mount
	content   map[place]string
	running   map[types.UID]bool
	connected bool

	// In the API server.
	pods     map[string]*corev1.Pod
	claims   map[string]*corev1.PersistentVolumeClaim
	volumes  map[string]*corev1.PersistentVolume
	config   *corev1.ConfigMap
	inUse    []corev1.UniqueVolumeName
	progress map[types.UID]podvolumes.Progress
	removed  func(*corev1.Pod)
	// In the agent's cache.
	cachedClaims map[string]*corev1.PersistentVolumeClaim
}

// empty makes it a world with nothing in it.
func (w *world) empty() {
	w.records, w.finished = map[place]podvolumes.Mount{}, map[place]bool{}
	w.directories, w.names = map[types.UID]bool{}, map[string]types.UID{}
	w.staged, w.published = map[podvolumes.VolumeID]bool{}, map[place]podvolumes.Mount{}
	w.content, w.running = map[place]string{}, map[types.UID]bool{}
	w.pods, w.progress, w.config = map[string]*corev1.Pod{}, map[types.UID]podvolumes.Progress{}, &corev1.ConfigMap{}
	w.claims, w.volumes = map[string]*corev1.PersistentVolumeClaim{}, map[string]*corev1.PersistentVolume{}
}

func (w *world) require(holds bool, format string, args ...any) {
	if !holds {
		w.fatalf(format, args...)
	}
}

func (w *world) Connected(string) bool { return w.connected }

func (w *world) PreparePod(pod types.UID, _ podvolumes.Access) error {
	return w.around("prepare", func() { w.directories[pod] = true })
}

func (w *world) NamePod(pod types.UID, _, name string) error {
	taken := false
	err := w.around("name", func() {
		taken = w.names[name] != "" && w.names[name] != pod
		if !taken {
			w.names[name] = pod
		}
	})
	if taken {
		return podvolumes.Waiting("the name is taken")
	}
	return err
}

func (w *world) unname(pod types.UID) {
	maps.DeleteFunc(w.names, func(_ string, holder types.UID) bool { return holder == pod })
}

func (w *world) RemovePod(pod types.UID, _, _ string) error {
	return w.around("remove", func() {
		w.require(!w.has(pod), "the directory of %s was removed with a volume in it", pod)
		w.unname(pod)
		delete(w.directories, pod)
	})
}

func (w *world) has(pod types.UID) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(w.records)), func(p place) bool { return p.pod == pod })
}

func (w *world) CheckEnded(pod types.UID) error {
	if w.running[pod] {
		return errors.New("the workload is running")
	}
	return w.around("check", func() {})
}

// Record fails only before its effect: a real one takes its file back if it cannot finish.
func (w *world) Record(m podvolumes.Mount) error {
	_, taken := w.records[placeOf(m)]
	w.require(!taken, "%v was recorded twice", placeOf(m))
	err := w.around("record", func() { w.records[placeOf(m)] = m })
	if err != nil {
		delete(w.records, placeOf(m))
	}
	return err
}

func (w *world) Forget(m podvolumes.Mount) error {
	return w.around("forget", func() {
		delete(w.records, placeOf(m))
		w.require(w.published[placeOf(m)].Volume == "", "%v was forgotten while published", placeOf(m))
	})
}

func (w *world) checkSetup(want *podvolumes.Want) {
	w.require(w.records[placeOf(want.Mount)].Same(want.Mount), "%v was set up with no record of it", placeOf(want.Mount))
	w.require(w.directories[want.Pod], "%v was set up with no directory", placeOf(want.Mount))
	w.require(!want.Attached || slices.Contains(w.inUse, want.UniqueName()), "%s was set up while not in use", want.Handle)
}

func (w *world) Stage(_ context.Context, want *podvolumes.Want) error {
	return w.around("stage", func() {
		w.checkSetup(want)
		w.staged[want.Volume] = true
	})
}

func (w *world) Publish(_ context.Context, want *podvolumes.Want) error {
	at := placeOf(want.Mount)
	err := w.around("publish", func() {
		w.checkSetup(want)
		w.require(!want.Stages() || w.staged[want.Volume], "%s was published without being staged", want.Handle)
		for other, m := range w.published {
			w.require(other != at || m.Same(want.Mount), "%v was published over another volume", at)
			w.require(!want.Exclusive || m.Volume != want.Volume || m.Pod == want.Pod,
				"%s was shared by %s and %s", m.Handle, m.Pod, want.Pod)
		}
		w.published[at], w.content[at] = want.Mount, want.Content
	})
	w.finished[at] = err == nil
	return err
}

func (w *world) Refresh(want *podvolumes.Want) error {
	return w.around("refresh", func() { w.content[placeOf(want.Mount)] = want.Content })
}

func (w *world) Expand(context.Context, *podvolumes.Want) error {
	w.fatalf("a volume that has not grown was expanded")
	return nil
}

func (w *world) Unpublish(_ context.Context, m podvolumes.Mount) error {
	at := placeOf(m)
	w.require(!w.running[m.Pod], "%v was torn down under its workload", at)
	// A mount whose claim was replaced during its setup gives way, since no workload can have seen it.
	claim := w.cachedClaims[m.Claim]
	overtaken := w.names[m.PodName] != m.Pod && m.Claim != "" && (claim == nil || claim.UID != m.ClaimUID)
	w.require(!w.finished[at] || !w.needs(at) || overtaken, "%v was torn down while its pod needs it", at)
	delete(w.finished, at)
	return w.around("unpublish", func() {
		delete(w.published, at)
		w.unnameIfBare(m.Pod)
	})
}

func (w *world) unnameIfBare(pod types.UID) {
	if !slices.ContainsFunc(slices.Collect(maps.Keys(w.published)), func(p place) bool { return p.pod == pod }) {
		w.unname(pod)
	}
}

func (w *world) Unstage(_ context.Context, m podvolumes.Mount) error {
	return w.around("unstage", func() {
		for at, other := range w.published {
			w.require(other.Volume != m.Volume, "%s was unstaged while published at %v", m.Handle, at)
		}
		delete(w.staged, m.Volume)
	})
}

func (w *world) Observe(_ types.UID, read func(podvolumes.Objects)) { read(w) }

func (w *world) Confirm(_ context.Context, want *podvolumes.Want) error {
	var verdict error
	err := w.around("confirm", func() {
		if claim := w.claims[want.Claim]; claim != nil {
			verdict = podvolumes.Confirm(want, claim)
		} else if want.Claim != "" {
			verdict = fmt.Errorf("claim %s not found", want.Claim)
		}
	})
	return errors.Join(err, verdict)
}

func (w *world) Report(_ context.Context, pod *corev1.Pod, progress podvolumes.Progress) error {
	return w.around("report", func() {
		w.progress[pod.UID] = progress
		stored := w.pods[pod.Name]
		if progress == podvolumes.Released && pod.DeletionTimestamp != nil && stored != nil && stored.UID == pod.UID {
			w.require(!w.has(pod.UID) && !w.directories[pod.UID], "%s was removed from the cluster before it left the node", pod.UID)
			w.removed(stored)
		}
	})
}

func (w *world) Warn(*corev1.Pod, string, string)                       {}
func (w *world) WarnIfLasting(*corev1.Pod, string, string, func() bool) {}

func (w *world) Claim(_, name string) (*corev1.PersistentVolumeClaim, error) {
	if w.cachedClaims == nil {
		return nil, podvolumes.Waiting("loading")
	}
	return w.cachedClaims[name], nil
}

func (w *world) Volume(name string) (*corev1.PersistentVolume, error) { return w.volumes[name], nil }

func (w *world) Driver(name string) (*storagev1.CSIDriver, error) {
	return &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{AttachRequired: ptr.To(name == "attached")}}, nil
}

func (w *world) Attachment(string) (*storagev1.VolumeAttachment, error) {
	return &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{Attached: true}}, nil
}

func (w *world) ConfigMap(_, _ string) (*corev1.ConfigMap, error) { return w.config, nil }
func (w *world) Node() (*corev1.Node, error)                      { return &corev1.Node{}, nil }
func (w *world) Secret(_, _ string) (*corev1.Secret, error)       { return nil, nil }

func (w *world) Token(*corev1.Pod, *corev1.ServiceAccountTokenProjection) (string, error) {
	return "", errors.ErrUnsupported
}
