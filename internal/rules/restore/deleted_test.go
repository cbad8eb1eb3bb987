package restore

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

func released(uid string, age time.Duration) *corev1.PersistentVolume {
	_, volume := pair(uid)
	volume.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumeReleased, LastPhaseTransitionTime: new(ago(age))}
	return volume
}

func TestChoose(t *testing.T) {
	type volume = corev1.PersistentVolume
	with := func(v *volume, change func(*volume)) *volume { change(v); return v }
	retain := func(v *volume) { v.Spec.PersistentVolumeReclaimPolicy, v.Spec.CSI.VolumeAttributes = "Retain", nil }
	reserve := Scene{Name: claimName}.reserve
	claim, present := pair("now")
	leaving := claim.DeepCopy()
	leaving.DeletionTimestamp = new(ago(0))
	broughtBack := with(present.DeepCopy(), func(v *volume) { v.Annotations = map[string]string{restoredAnnotation: "0"} })
	older, newer := released("older", time.Hour), released("newer", time.Minute)
	_, justDeleted := pair("just")

	for name, c := range map[string]struct {
		volumes       []*volume
		claim         *corev1.PersistentVolumeClaim
		named         string
		want, refusal string
	}{
		"the newest":              {volumes: []*volume{older, newer, present}, claim: claim, want: "pv-newer"},
		"the named":               {volumes: []*volume{older, newer}, named: "pv-older", want: "pv-older"},
		"one not yet Released":    {volumes: []*volume{newer, justDeleted}, want: "pv-just"},
		"a retained one":          {volumes: []*volume{with(released("r", 0), retain)}, want: "pv-r"},
		"an earlier run's":        {volumes: []*volume{newer, with(released("begun", time.Hour), reserve)}, want: "pv-begun"},
		"a finished run's":        {volumes: []*volume{newer, broughtBack}, claim: claim, want: "pv-now"},
		"another after a run":     {volumes: []*volume{newer, broughtBack}, claim: claim, named: "pv-newer", want: "pv-newer"},
		"not two at once":         {volumes: []*volume{newer, with(released("b", 0), reserve)}, named: "pv-newer", refusal: "not finished"},
		"not a stranger":          {volumes: []*volume{newer}, named: "pv-other", refusal: "choose from pv-newer"},
		"not while it is leaving": {volumes: []*volume{older, present}, claim: leaving, refusal: "stop its pods"},
		"not one that will go": {
			volumes: []*volume{with(present.DeepCopy(), func(v *volume) { v.Spec.CSI.VolumeAttributes = nil })},
			claim:   leaving, refusal: "will NOT be kept",
		},
		"none that is not kept": {refusal: "no volume of a deleted claim shop/data is kept", volumes: []*volume{
			with(released("expired", 0), func(v *volume) { keep.Mark(v, keep.Now) }),
			with(released("plain", 0), func(v *volume) { v.Spec.CSI.VolumeAttributes = nil }),
			with(released("foreign", 0), func(v *volume) { v.Spec.ClaimRef.Namespace = "bank" }),
			with(released("reserved", 0), func(v *volume) { v.Spec.ClaimRef.UID = "" }),
			with(released("free", 0), func(v *volume) { v.Spec.ClaimRef = nil }),
			with(released("going", 0), func(v *volume) { retain(v); v.DeletionTimestamp = new(ago(0)) }),
		}},
	} {
		t.Run(name, func(t *testing.T) {
			var volumes []volume
			for _, v := range c.volumes {
				volumes = append(volumes, *v)
			}
			choice, err := Choose(claimName, volumes, c.claim, c.named)
			if c.refusal != "" {
				refused(t, err, c.refusal)
			} else if err != nil || choice.Volume.Name != c.want {
				t.Errorf("got %+v, %v; want %s", choice.Volume, err, c.want)
			}
		})
	}
}

func TestWhatCanBeForeseenIsRefusedBeforeTheFirstWrite(t *testing.T) {
	for reason, change := range map[string]func(*Scene){
		"no longer kept":             func(s *Scene) { keep.Mark(s.Volume, keep.Now) },
		"no longer names claim":      func(s *Scene) { s.Volume.Spec.ClaimRef = nil },
		"nothing would recreate":     func(s *Scene) { s.Pods = []corev1.Pod{podOf("")} },
		"could not be kept":          func(s *Scene) { s.Present.DeletionTimestamp = new(ago(0)) },
		"the claim asks for 2Gi, an": func(s *Scene) { s.Claim.Spec.Resources.Requests = size("2Gi") },
	} {
		s := Scene{Name: claimName, Volume: released("old", time.Hour), Pods: []corev1.Pod{podOf("StatefulSet")}}
		s.Claim, s.Present = pair("new")
		change(&s)
		_, err := Next(s)
		refused(t, err, reason)
	}
}

func TestTheNextClaimIsLikeTheOneThatItDisplaces(t *testing.T) {
	s := Scene{Name: claimName, Volume: released("old", time.Hour)}
	s.Volume.Spec.Capacity = size("4Gi")
	alone, err := nextClaim(claimName, s.Volume)
	if err != nil || alone.Spec.Resources.Requests.Storage().String() != "4Gi" || alone.Spec.StorageClassName == nil {
		t.Errorf("with no claim to follow: %+v, %v", alone, err)
	}

	s.Claim, s.Present = pair("new")
	s.Claim.Labels, s.Claim.OwnerReferences = map[string]string{"app": "db"}, podOf("StatefulSet").OwnerReferences
	s.Claim.Annotations = map[string]string{"team": "a", storagehelpers.AnnBindCompleted: "yes", storagehelpers.AnnSelectedNode: "b"}
	s.reserve(s.Volume)
	next, err := nextClaim(claimName, s.Volume)
	if err != nil || next.Labels["app"] != "db" || next.Spec.VolumeName != "pv-old" || len(next.OwnerReferences) > 0 ||
		next.Spec.Resources.Requests.Storage().String() != "1Gi" ||
		!maps.Equal(next.Annotations, map[string]string{"team": "a", storagehelpers.AnnSelectedNode: "a"}) {
		t.Errorf("got %+v, %v", next, err)
	}
}

// model is a cluster in which a StatefulSet, a binder and a provisioner act in any order.
type model struct {
	volumes map[string]*corev1.PersistentVolume
	claim   *corev1.PersistentVolumeClaim
	pods    []corev1.Pod
	made    int
	// deleting has the volume whose disk the provisioner has decided to delete.
	deleting string
	lost     map[string]bool
}

func (m *model) list() (volumes []corev1.PersistentVolume) {
	for _, name := range slices.Sorted(maps.Keys(m.volumes)) {
		volumes = append(volumes, *m.volumes[name].DeepCopy())
	}
	return volumes
}

func (m *model) create(claim *corev1.PersistentVolumeClaim) {
	m.made++
	m.claim = claim
	claim.UID, claim.Status.Phase = types.UID(fmt.Sprint(m.made)), corev1.ClaimPending
}

func (m *model) statefulSet() {
	switch {
	case m.claim == nil:
		claim, _ := pair("")
		claim.Spec.VolumeName = ""
		m.create(claim)
	case m.claim.DeletionTimestamp != nil && len(m.pods) == 0:
		m.claim = nil
	case m.claim.DeletionTimestamp == nil && m.claim.Status.Phase == corev1.ClaimBound:
		m.pods = []corev1.Pod{podOf("StatefulSet")}
	}
}

func (m *model) binder() {
	for _, v := range m.volumes {
		if v.Spec.ClaimRef.UID == "" {
			v.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumeAvailable}
		} else if !belongsTo(v, m.claim) && v.Status.Phase != corev1.VolumeReleased {
			v.Status = released("", 0).Status
		}
	}
	if m.claim == nil || m.claim.Status.Phase == corev1.ClaimBound {
		return
	}
	volume := m.volumes[m.claim.Spec.VolumeName]
	for _, v := range m.volumes {
		if volume == nil && v.Spec.ClaimRef.UID == "" {
			volume = v
		}
	}
	if volume == nil {
		_, volume = pair(string(m.claim.UID))
		m.volumes[volume.Name] = volume
	}
	volume.Spec.ClaimRef.UID, volume.Status.Phase = m.claim.UID, corev1.VolumeBound
	m.claim.Spec.VolumeName, m.claim.Status.Phase = volume.Name, corev1.ClaimBound
}

// provisioner lives in a time when every volume's keeping is over, and is slow to act on what it has read.
func (m *model) provisioner() {
	if v := m.volumes[m.deleting]; v != nil {
		m.lost[v.Spec.CSI.VolumeHandle] = true
		delete(m.volumes, v.Name)
	}
	for _, v := range m.list() {
		switch step, _ := provisioning.ForVolume(&v, provisioning.Users{Claim: m.claim}); step {
		case provisioning.Delete:
			m.deleting = v.Name
		case provisioning.Postpone:
			if until := keep.Next(&v, now.Add(1000*time.Hour)); until != "" {
				keep.Mark(m.volumes[v.Name], until)
			}
		}
	}
}

// command is a run that is killed after one move.
func (m *model) command() (Action, error) {
	choice, err := Choose(claimName, m.list(), m.claim, "")
	if err != nil {
		return "", err
	}
	s := Scene{Name: claimName, Volume: choice.Volume, Replaced: m.volumes[Replaces(choice.Volume)], Claim: m.claim, Pods: m.pods}
	if m.claim != nil {
		s.Present = m.volumes[m.claim.Spec.VolumeName]
	}
	move, err := Next(s)
	switch move.Action {
	case SaveVolume, CreateVolume:
		m.volumes[move.Volume.Name] = move.Volume
		if move.Volume.DeletionTimestamp != nil && len(move.Volume.Finalizers) == 0 {
			delete(m.volumes, move.Volume.Name)
		}
	case SaveClaim:
		m.claim = move.Claim
	case CreateClaim:
		m.create(move.Claim)
	case DeleteClaim:
		m.claim.DeletionTimestamp = new(ago(0))
	case EvictPods:
		m.pods = nil
	}
	return move.Action, err
}

func TestAVolumeComesBackWhateverHappensBetweenTwoMoves(t *testing.T) {
	outcomes := map[string]int{}
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		old := released("old", time.Hour)
		if seed%3 == 0 {
			old.DeletionTimestamp = new(ago(0))
		}
		m := &model{volumes: map[string]*corev1.PersistentVolume{old.Name: old}, lost: map[string]bool{}}
		var action Action
		var err error
		begun := false
		for step := 0; action != Finished && err == nil; step++ {
			if step > 1000 {
				t.Fatalf("seed %d: no end, at %s", seed, action)
			}
			if actor := random.IntN(7); actor < 5 {
				[]func(){m.statefulSet, m.statefulSet, m.binder, m.binder, m.provisioner}[actor]()
			} else if action, err = m.command(); err == nil {
				begun = true
			}
		}
		if err != nil && !begun {
			outcomes["expired first"]++
			continue
		}
		for range 3 {
			m.binder()
			m.provisioner()
		}
		if err != nil || len(m.lost) > 0 || m.volumes[m.claim.Spec.VolumeName].Spec.CSI.VolumeHandle != "disk-old" {
			t.Fatalf("seed %d: ended with %v, the disks %v lost, and the claim %+v", seed, err, m.lost, m.claim)
		}
		if again, err := m.command(); again != Finished || len(m.volumes) > 2 {
			t.Fatalf("seed %d: one more run gave %s, %v, with %d volumes", seed, again, err, len(m.volumes))
		}
		outcomes[fmt.Sprint(len(m.volumes)-1, " displaced")]++
	}
	if len(outcomes) != 3 {
		t.Errorf("the outcomes are %v, want each of three", outcomes)
	}
}
