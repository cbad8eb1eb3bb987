package binding_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"pgregory.net/rapid"

	"github.com/stowage/stowage/internal/rules/binding"
)

// server models what the rules rely on in the API server: a write succeeds only on
// the version that it names, and watches replay each kind's changes in order.
type server struct {
	objects map[binding.Key]metav1.Object
	// history has the changes of claims, then of volumes. A nil object is a deletion.
	history [2][]change
	version int
}

type change struct {
	key    binding.Key
	object metav1.Object
}

func (s *server) commit(key binding.Key, object metav1.Object) {
	s.version++
	if object == nil {
		delete(s.objects, key)
	} else {
		object.SetResourceVersion(strconv.Itoa(s.version))
		s.objects[key] = object
	}
	kind := 0
	if key.Namespace == "" {
		kind = 1
	}
	s.history[kind] = append(s.history[kind], change{key, object})
}

func (s *server) claim(key binding.Key) *pvc { c, _ := s.objects[key].(*pvc); return c }
func (s *server) volume(name string) *pv     { v, _ := s.objects[binding.Key{Name: name}].(*pv); return v }

func (s *server) claimOf(v *pv) *pvc {
	return s.claim(binding.Key{Namespace: v.Spec.ClaimRef.Namespace, Name: v.Spec.ClaimRef.Name})
}

// replica models one controller. It has no resync, so a wake that the rules forget
// leaves a claim unbound for good.
type replica struct {
	server   *server
	state    *binding.State
	read     [2]int
	queue    []binding.Key
	inFlight []flight
	offered  map[binding.Key][]binding.Key
}

type flight struct {
	key    binding.Key
	step   binding.Step
	object metav1.Object
}

func (r *replica) restart() {
	*r = replica{server: r.server, state: stateOf(), offered: map[binding.Key][]binding.Key{}}
	for kind := range r.read {
		for r.watch(kind) {
		}
	}
}

func (r *replica) wake(keys ...binding.Key) {
	for _, key := range keys {
		if !slices.Contains(r.queue, key) {
			r.queue = append(r.queue, key)
		}
	}
}

func (r *replica) watch(kind int) bool {
	if r.read[kind] == len(r.server.history[kind]) {
		return false
	}
	switch c := r.server.history[kind][r.read[kind]]; {
	case c.object != nil:
		r.wake(put(r.state, c.object)...)
	case kind == 0:
		r.wake(r.state.DeleteClaim(c.key)...)
	default:
		r.wake(r.state.DeleteVolume(c.key.Name)...)
	}
	r.read[kind]++
	return true
}

func (r *replica) decide(i int) {
	key := r.queue[i]
	if slices.ContainsFunc(r.inFlight, func(f flight) bool { return f.key == key }) {
		return
	}
	r.queue = slices.Delete(r.queue, i, i+1)
	f := flight{key: key}
	if c := r.state.Claim(key); c != nil {
		r.state.Unpark(key)
		f.step = r.state.ForClaim(c)
		if f.step.Park {
			r.state.Park(c)
		}
	} else if v := r.state.Volume(key.Name); v != nil && key.Namespace == "" {
		f.step = r.state.ForVolume(v)
	}
	switch f.step.Action {
	case binding.Offer:
		to := binding.KeyOf(f.step.Claim)
		r.state.Unpark(to)
		r.offered[to] = append(r.offered[to], key)
		r.wake(to)
	case binding.SaveClaim, binding.SaveClaimStatus:
		f.object = f.step.Claim
	case binding.SaveVolume, binding.SaveVolumeStatus:
		f.object = f.step.Volume
		r.state.Hold(f.object.GetName())
	}
	if f.object == nil {
		r.wake(r.offered[key]...)
		delete(r.offered, key)
		return
	}
	r.inFlight = append(r.inFlight, f)
}

// land ends a write, which may never reach the server, or whose answer may be lost.
func (r *replica) land(i int, reaches, answered bool) {
	f := r.inFlight[i]
	r.inFlight = slices.Delete(r.inFlight, i, i+1)
	target := binding.KeyOf(f.object)
	stored := r.server.objects[target]
	if reaches && stored != nil && stored.GetResourceVersion() == f.object.GetResourceVersion() && r.proven(f) {
		r.server.commit(target, f.object)
		if answered {
			r.wake(put(r.state, f.object)...)
		}
	}
	if target.Namespace == "" {
		r.wake(r.state.Unhold(target.Name)...)
	}
	r.wake(f.key)
}

func (r *replica) proven(f flight) bool {
	switch {
	case !f.step.NeedsProof:
		return true
	case f.key.Namespace == "":
		return binding.IsAbandoned(f.step.Volume, r.server.claimOf(f.step.Volume))
	}
	return binding.IsLost(f.step.Claim, r.server.volume(f.step.Claim.Spec.VolumeName))
}

// settle runs without faults until the replica has nothing to do.
func (r *replica) settle(t *rapid.T) {
	for range 10_000 {
		switch {
		case r.watch(0) || r.watch(1):
		case len(r.inFlight) > 0:
			r.land(0, true, true)
		case len(r.queue) > 0:
			r.decide(0)
		default:
			return
		}
		r.server.checkSafety(t)
	}
	t.Fatal("the rules never come to rest")
}

// checkSafety holds at every moment, since the user in this model deletes only
// claims and free volumes.
func (s *server) checkSafety(t *rapid.T) {
	for _, object := range s.objects {
		switch object := object.(type) {
		case *pvc:
			if _, ok := object.Annotations[storagehelpers.AnnBindCompleted]; !ok {
				continue
			}
			// A volume has one claimRef, so this is also: no volume serves two claims.
			v := s.volume(object.Spec.VolumeName)
			if v == nil || v.Spec.ClaimRef == nil || v.Spec.ClaimRef.UID != object.UID ||
				v.Status.Phase != corev1.VolumeBound || object.Status.Phase == corev1.ClaimLost {
				t.Fatalf("claim %s (%s) does not have its volume: %v", object.Name, object.Status.Phase, v)
			}
		case *pv:
			if object.Status.Phase != corev1.VolumeReleased || object.Spec.ClaimRef == nil {
				continue
			}
			if c := s.claimOf(object); c != nil && c.UID == object.Spec.ClaimRef.UID {
				t.Fatalf("volume %s is released though claim %s lives", object.Name, c.Name)
			}
		}
	}
}

func (s *server) checkRest(t *rapid.T) {
	for _, object := range s.objects {
		v, ok := object.(*pv)
		if !ok {
			continue
		}
		want := corev1.VolumeAvailable
		if ref := v.Spec.ClaimRef; ref != nil && ref.UID != "" {
			want = corev1.VolumeReleased
			if c := s.claimOf(v); c != nil && c.UID == ref.UID {
				want = corev1.VolumeBound
				if c.Spec.VolumeName != v.Name || c.Status.Phase != corev1.ClaimBound {
					t.Fatalf("volume %s is left half bound to claim %s", v.Name, c.Name)
				}
			}
		}
		if v.Status.Phase != want {
			t.Fatalf("volume %s rests in phase %s, want %s", v.Name, v.Status.Phase, want)
		}
		for _, object := range s.objects {
			if c, ok := object.(*pvc); ok && c.Status.Phase != corev1.ClaimBound && couldBind(t, c, v) {
				t.Fatalf("claim %s could bind to volume %s, and does not", c.Name, v.Name)
			}
		}
	}
}

func couldBind(t *rapid.T, c *pvc, v *pv) bool {
	if c.Spec.VolumeName == "" {
		return schedulerAccepts(t, c, v)
	}
	unselective := c.DeepCopy()
	unselective.Spec.Selector = nil
	return c.Spec.VolumeName == v.Name && (storagehelpers.IsVolumeBoundToClaim(v, c) || schedulerAccepts(t, unselective, v))
}

func (s *server) userActs(t *rapid.T) {
	claimKey := binding.Key{Namespace: "ns", Name: fmt.Sprint("c", rapid.IntRange(0, 3).Draw(t, "claim"))}
	volumeKey := binding.Key{Name: fmt.Sprint("v", rapid.IntRange(0, 2).Draw(t, "volume"))}
	uid := types.UID(fmt.Sprint("uid-", s.version))
	plain, linked := rapid.Bool().Draw(t, "plain"), rapid.IntRange(0, 3).Draw(t, "linked") == 3
	switch c, v, onClaim := s.claim(claimKey), s.volume(volumeKey.Name), rapid.Bool().Draw(t, "on claim"); {
	case onClaim && c != nil:
		s.commit(claimKey, nil)
	case onClaim:
		c = claim(claimKey.Name, "1G")
		if !plain {
			c = drawClaim(t, claimKey.Name)
		}
		c.UID = uid
		if linked {
			c.Spec.VolumeName = volumeKey.Name
		}
		s.commit(claimKey, c)
	case v == nil:
		v = volume(volumeKey.Name, "2Gi")
		if !plain {
			v = drawVolume(t, volumeKey.Name)
		}
		v.UID, v.Status.Phase = uid, corev1.VolumePending
		if linked {
			pointsAt(claimKey.Name, "")(v)
		}
		s.commit(volumeKey, v)
	case v.Status.Phase == corev1.VolumeReleased:
		v = v.DeepCopy()
		v.Spec.ClaimRef = nil
		s.commit(volumeKey, v)
	case v.Spec.ClaimRef == nil:
		s.commit(volumeKey, nil)
	}
}

func TestTwoReplicasStaySafeUnderStaleCachesLostWritesAndCrashes(t *testing.T) {
	moves := strings.Fields("decide decide decide decide decide land land land land land " +
		"watch watch watch watch watch user user lose-request lose-answer crash")
	bound := 0
	rapid.Check(t, func(t *rapid.T) {
		s := &server{objects: map[binding.Key]metav1.Object{}}
		for range 5 {
			s.userActs(t)
		}
		replicas := []*replica{{server: s}, {server: s}}
		for _, r := range replicas {
			r.restart()
		}
		for range rapid.IntRange(50, 400).Draw(t, "moves") {
			// rapid favours small numbers, and the moves should be even.
			n := int(rapid.Uint32().Draw(t, "move") * 2654435761 >> 8)
			r, move, pick := replicas[n%2], moves[n/2%len(moves)], n/2/len(moves)
			switch {
			case move == "user":
				s.userActs(t)
			case move == "watch":
				r.watch(pick % 2)
			case move == "crash":
				if pick%4 == 0 {
					r.restart()
				}
			case move == "decide" && len(r.queue) > 0:
				r.decide(pick % len(r.queue))
			case move != "decide" && len(r.inFlight) > 0:
				r.land(pick%len(r.inFlight), move != "lose-request", move == "land")
			}
			s.checkSafety(t)
		}
		// One replica is gone for good, and the other must finish whatever is left.
		replicas[0].settle(t)
		s.checkRest(t)
		for _, object := range s.objects {
			if c, ok := object.(*pvc); ok && c.Status.Phase == corev1.ClaimBound {
				bound++
			}
		}
	})
	if bound == 0 {
		t.Error("no run ended with a bound claim, so the properties were never at stake")
	}
}
