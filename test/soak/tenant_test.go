//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/testhost"
)

const (
	maxVolumes   = 3
	maxSnapshots = 2
	growth       = 16 << 20
)

// tenant is a user with a namespace, who takes one random step at a time and
// remembers what each volume and snapshot must hold.
type tenant struct {
	*world
	namespace string
	random    *rand.Rand
	volumes   []*volume
	snapshots []*snapshot
	made      int
}

type volume struct {
	contents
	claim *corev1.PersistentVolumeClaim
	pod   *corev1.Pod
	node  *node
}

type snapshot struct {
	contents
	object *snapshotv1.VolumeSnapshot
}

func newTenant(t *testing.T, w *world, random *rand.Rand) *tenant {
	return &tenant{world: w, namespace: w.Namespace(t), random: random}
}

func (t *tenant) work(ctx context.Context, stop <-chan struct{}) error {
	for {
		select {
		case <-stop:
			return t.leave(ctx)
		default:
		}
		name, step := t.choose()
		if err := step(ctx); err != nil {
			return fmt.Errorf("%s: %s: %w", t.namespace, name, err)
		}
		t.counts.add(name, 1)
	}
}

func (t *tenant) choose() (string, func(context.Context) error) {
	if len(t.volumes) == 0 {
		return "claims provisioned", t.provision
	}
	v := t.volumes[t.random.IntN(len(t.volumes))]
	on := func(step func(context.Context, *volume) error) func(context.Context) error {
		return func(ctx context.Context) error { return step(ctx, v) }
	}
	room := len(t.volumes) < maxVolumes
	switch roll := t.random.IntN(10); {
	case roll == 0 && room:
		return "claims provisioned", t.provision
	case roll == 1 && room:
		return "claims cloned", on(t.clone)
	case roll == 2 && room && len(t.snapshots) > 0:
		return "snapshots restored", t.restore
	case roll <= 2:
		return "claims deleted", on(t.discard)
	case roll <= 4 && len(t.snapshots) < maxSnapshots:
		return "snapshots taken", on(t.takeSnapshot)
	case roll <= 4:
		return "snapshots deleted", t.dropSnapshot
	case roll == 5:
		return "claims expanded", on(t.expand)
	case roll == 6:
		return "pods replaced", on(t.replacePod)
	case roll == 7:
		return "claims and snapshots deleted while being made", on(t.abandon)
	default:
		return "appends", on(t.write)
	}
}

func (t *tenant) leave(ctx context.Context) (err error) {
	for err == nil && len(t.snapshots) > 0 {
		err = t.restore(ctx)
		if err == nil {
			err = t.dropSnapshot(ctx)
		}
	}
	for err == nil && len(t.volumes) > 0 {
		err = t.replacePod(ctx, t.volumes[0])
		if err == nil {
			err = t.discard(ctx, t.volumes[0])
		}
	}
	if err != nil {
		return fmt.Errorf("%s: the last reading: %w", t.namespace, err)
	}
	return nil
}

// newClaim takes the first free name, so that names come back with other UIDs.
func (t *tenant) newClaim(c contents, source *corev1.TypedLocalObjectReference) *corev1.PersistentVolumeClaim {
	for i := 0; ; i++ {
		name := fmt.Sprint("claim-", i)
		if slices.ContainsFunc(t.volumes, func(v *volume) bool { return v.claim.Name == name }) {
			continue
		}
		claim := testhost.Claim(t.namespace, name, c.class.name, c.size)
		claim.Spec.DataSource = source
		if c.class.block {
			claim.Spec.VolumeMode = ptr.To(corev1.PersistentVolumeBlock)
		}
		return claim
	}
}

func (t *tenant) newSnapshot(v *volume) *snapshotv1.VolumeSnapshot {
	t.made++
	return testhost.Snapshot(fmt.Sprint("snapshot-", t.made), v.claim)
}

func (t *tenant) provision(ctx context.Context) error {
	class := t.classes[t.random.IntN(len(t.classes))]
	return t.open(ctx, contents{class: class, size: class.bytes}, nil)
}

func (t *tenant) clone(ctx context.Context, v *volume) error {
	return t.open(ctx, v.contents, testhost.FromClaim(v.claim.Name))
}

func (t *tenant) restore(ctx context.Context) error {
	return t.open(ctx, t.snapshots[0].contents, testhost.FromSnapshot(t.snapshots[0].object.Name))
}

// open makes a claim that must turn out to hold c, and gives it data of its own.
func (t *tenant) open(ctx context.Context, c contents, source *corev1.TypedLocalObjectReference) (err error) {
	c.data = slices.Clone(c.data)
	v := &volume{contents: c, claim: t.newClaim(c, source)}
	if err := t.create(ctx, v.claim); err != nil {
		return err
	}
	v.node, err = t.awaitBinding(ctx, v.claim)
	if err != nil {
		return err
	}
	t.volumes = append(t.volumes, v)
	if err := t.startPod(ctx, v); err != nil {
		return err
	}
	return t.write(ctx, v)
}

func (t *tenant) startPod(ctx context.Context, v *volume) error {
	v.pod = testhost.Pod(v.claim)
	v.pod.Spec.NodeName = v.node.name
	if err := t.create(ctx, v.pod); err != nil {
		return err
	}
	return t.verify(ctx, v)
}

func (t *tenant) replacePod(ctx context.Context, v *volume) error {
	if err := t.remove(ctx, v.pod); err != nil {
		return err
	}
	return t.startPod(ctx, v)
}

func (t *tenant) takeSnapshot(ctx context.Context, v *volume) error {
	s := &snapshot{contents: v.contents, object: t.newSnapshot(v)}
	s.data = slices.Clone(v.data)
	if err := t.create(ctx, s.object); err != nil {
		return err
	}
	// This write may meet the filesystem frozen, perhaps by a driver that is dead.
	if err := t.write(ctx, v); err != nil {
		return err
	}
	s.raced = slices.Clone(v.data[len(s.data):])
	t.snapshots = append(t.snapshots, s)
	return t.await(ctx, s.object, "be ready", func() bool { return s.object.Status != nil && ptr.Deref(s.object.Status.ReadyToUse, false) })
}

func (t *tenant) dropSnapshot(ctx context.Context) error {
	oldest := t.snapshots[0]
	t.snapshots = t.snapshots[1:]
	return t.remove(ctx, oldest.object)
}

func (t *tenant) expand(ctx context.Context, v *volume) error {
	size, before := v.size+growth, v.usable
	v.size = size
	patch := fmt.Appendf(nil, `{"spec":{"resources":{"requests":{"storage":"%d"}}}}`, size)
	if err := t.patch(ctx, v.claim, patch); err != nil {
		return err
	}
	if !v.class.growsMounted {
		err := t.await(ctx, v.claim, "reach the node", func() bool {
			state := v.claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
			return v.claim.Status.Capacity.Storage().Value() >= size ||
				state == corev1.PersistentVolumeClaimNodeResizePending || state == corev1.PersistentVolumeClaimNodeResizeInProgress
		})
		if err == nil {
			err = t.replacePod(ctx, v)
		}
		if err != nil {
			return err
		}
	}
	if err := t.await(ctx, v.claim, "grow", func() bool { return v.claim.Status.Capacity.Storage().Value() >= size }); err != nil {
		return err
	}
	v.usable = before + growth/2
	return t.verify(ctx, v)
}

// discard deletes a volume's pod, claim and perhaps the volume object, in any order.
func (t *tenant) discard(ctx context.Context, v *volume) error {
	t.volumes = slices.DeleteFunc(t.volumes, func(other *volume) bool { return other == v })
	objects := []client.Object{v.pod, v.claim}
	if t.random.IntN(3) == 0 {
		persistent := &corev1.PersistentVolume{}
		persistent.Name = v.claim.Spec.VolumeName
		if err := t.await(ctx, persistent, "be read", func() bool { return true }); err != nil {
			return err
		}
		objects = append(objects, persistent)
	}
	t.random.Shuffle(len(objects), func(i, j int) { objects[i], objects[j] = objects[j], objects[i] })
	// Until the pod is deleted its data must stay, whatever else is.
	for _, object := range objects[:slices.Index(objects, client.Object(v.pod))] {
		if err := t.delete(ctx, object); err != nil {
			return err
		}
	}
	return errors.Join(t.verify(ctx, v), t.remove(ctx, objects...))
}

// abandon deletes something at a random moment of its making.
func (t *tenant) abandon(ctx context.Context, v *volume) error {
	object := []client.Object{
		t.newClaim(v.contents, nil), t.newClaim(v.contents, testhost.FromClaim(v.claim.Name)), t.newSnapshot(v),
	}[t.random.IntN(3)]
	if err := t.create(ctx, object); err != nil {
		return err
	}
	sleep(ctx, time.Duration(t.random.IntN(300))*time.Millisecond)
	return t.remove(ctx, object)
}
