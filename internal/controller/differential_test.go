package controller_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	gocmp "github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

var (
	differentialCases = flag.Int("differential.cases", casesPerCluster, "scenarios to play under both controllers")
	differentialSeed  = flag.Uint64("differential.seed", 1, "seed of the first scenario")
)

const (
	casesPerCluster = 200
	stages          = 7
	// In this stage a default class appears, and no scenario does anything else.
	defaultClassStage = 4
)

// The scenarios advance together, one change each at a stage, and after each stage
// the two clusters must come to the same state.
func TestStowageDoesWhatKubeControllerManagerDoes(t *testing.T) {
	t.Parallel()
	for first := 0; first < *differentialCases; first += casesPerCluster {
		seed := *differentialSeed + uint64(first)
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { playSideBySide(t, seed, min(casesPerCluster, *differentialCases-first)) })
	}
}

func playSideBySide(t *testing.T, seed uint64, cases int) {
	ours, theirs := newSide(t), newSide(t)
	ours.RunController(ours.recording, controller.Options{SyncPeriod: never})
	theirs.StartControllerManager(t, "--kubeconfig="+theirs.WriteKubeconfig(t, theirs.recording),
		"--kube-api-qps=10000", "--kube-api-burst=10000", "--pvclaimbinder-sync-period=1s",
		"--controllers=persistentvolume-binder,persistentvolume-expander,pvc-protection,pv-protection,ephemeral-volume")

	tmp := ours.UnderTmp()
	scenarios := make([]*scenario, cases)
	for i := range scenarios {
		seed := seed + uint64(i)
		scenarios[i] = &scenario{id: fmt.Sprint("s", seed), random: rand.New(rand.NewPCG(seed, 0)), tmp: tmp}
	}
	var now snapshot
	causes := map[binding.Cause]int{}
	for stage := range stages {
		var changes []change
		for _, s := range scenarios {
			switch stage {
			case 0:
				changes = append(changes, s.begin()...)
			case defaultClassStage:
			default:
				changes = append(changes, s.next(now))
			}
		}
		if stage == defaultClassStage {
			changes = []change{create(&storagev1.StorageClass{
				ObjectMeta: metav1.ObjectMeta{
					Name: defaultClass, Annotations: map[string]string{"storageclass.kubernetes.io/is-default-class": "true"},
				},
				Provisioner: "disks.example.com",
			})}
		}
		ours.apply(changes)
		theirs.apply(changes)
		if stage == stages-1 {
			theirs.awaitResync()
		}
		now = awaitSameState(t, ours, theirs, scenarios)
		t.Logf("stage %d: agreed on %d claims and %d volumes", stage, len(now.claims.Items), len(now.volumes.Items))
		now.steps(func(_ client.Object, step binding.Step) { causes[step.Cause]++ })
	}

	testenv.Eventually(t, "the same kinds of event", func() error { return ours.events.sameKindsAs(theirs.events) })
	t.Logf("objects came to rest as %v, with events %v", causes, ours.events.kinds())
	if silenced := sets.New(ours.events.kinds()...).Delete(theirs.events.kinds()...); len(silenced) > 0 {
		t.Logf("kube-controller-manager's spam filter dropped every %v", sets.List(silenced))
	}
	if cases == casesPerCluster && len(causes) < 17 {
		t.Errorf("the scenarios reach only %d states", len(causes))
	}
}

// side is one of the two clusters.
type side struct {
	*testworld.World
	// recording is the controller's way in. Events end there, to spare the API server.
	recording *rest.Config
	events    *eventLog
}

func newSide(t *testing.T) *side {
	// Without this plugin, it is up to the controllers to add the finalizers.
	c := testcluster.Start(t, testcluster.Options{APIServerArgs: []string{"--disable-admission-plugins=StorageObjectInUseProtection"}})
	s := &side{World: &testworld.World{T: t, Cluster: c, ID: "pacing"}, events: newEventLog()}
	s.Create(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.ID}})
	s.recording = s.Through(s.events.intercept)
	return s
}

func (s *side) apply(changes []change) {
	var group errgroup.Group
	group.SetLimit(16)
	for _, c := range changes {
		group.Go(func() error { return c.apply(s.Context(), s.Client) })
	}
	must.Do(s, group.Wait())
}

// awaitResync returns when kube-controller-manager has looked at every claim again,
// since only then does it give a late volume to one that waits.
func (s *side) awaitResync() {
	for _, name := range []string{"first", "second"} {
		claim, volume := s.NewClaim(name), s.NewVolume(name)
		s.Create(claim)
		s.Until(claim, "a change of the claim", func() bool { return len(claim.Finalizers) > 0 })
		s.Create(volume)
		s.InPhase(claim, "Bound")
	}
}

type snapshot struct {
	claims  corev1.PersistentVolumeClaimList
	volumes corev1.PersistentVolumeList
	classes storagev1.StorageClassList
	pods    corev1.PodList
}

func (s *side) snapshot(ctx context.Context) (now snapshot, err error) {
	for _, list := range []client.ObjectList{&now.classes, &now.pods, &now.claims, &now.volumes} {
		err = errors.Join(err, s.Client.List(ctx, list, client.InNamespace(metav1.NamespaceDefault)))
	}
	now.volumes.Items = slices.DeleteFunc(now.volumes.Items, func(v pv) bool { return strings.HasPrefix(v.Name, s.ID) })
	return now, err
}

func (now snapshot) steps(visit func(client.Object, binding.Step)) {
	state := binding.NewState(binding.Options{ProtectClaims: true, ProtectVolumes: true})
	for i := range now.classes.Items {
		state.PutClass(&now.classes.Items[i])
	}
	for i := range now.volumes.Items {
		state.PutVolume(&now.volumes.Items[i])
	}
	for i := range now.claims.Items {
		state.PutClaim(&now.claims.Items[i])
	}
	for claim := range state.Claims() {
		visit(claim, state.ForClaim(claim))
	}
	for volume := range state.Volumes() {
		visit(volume, state.ForVolume(volume))
	}
}

// unfinished tells a state on the way from one at rest, so that two clusters in
// which nothing has happened yet do not pass for equal.
func (now snapshot) unfinished() (err error) {
	claims := sets.New[string]()
	now.steps(func(object client.Object, step binding.Step) {
		owed := step.Action != binding.None
		switch object := object.(type) {
		case *pv:
			owed = owed || (object.DeletionTimestamp != nil && slices.Contains(object.Finalizers, protection.VolumeFinalizer) &&
				!protection.VolumeInUse(object))
		case *pvc:
			claims.Insert(object.Name)
			owed = owed || (object.DeletionTimestamp != nil &&
				!slices.ContainsFunc(now.pods.Items, func(p corev1.Pod) bool { return protection.Holds(&p, object) }))
		}
		if owed {
			err = fmt.Errorf("%s is not at rest: %s", object.GetName(), step.Message)
		}
	})
	for _, pod := range now.pods.Items {
		if pod.Spec.Volumes[0].Ephemeral != nil && !claims.Has(pod.Name+"-data") {
			err = fmt.Errorf("pod %s has no claim", pod.Name)
		}
	}
	return err
}

// outcomes gives the objects without what differs between any two clusters.
func (now snapshot) outcomes() map[string]client.Object {
	outcomes, uids := map[string]client.Object{}, map[types.UID]types.UID{"": ""}
	meta := func(m metav1.ObjectMeta) metav1.ObjectMeta {
		kept := metav1.ObjectMeta{Labels: m.Labels, Annotations: m.Annotations, Finalizers: slices.Sorted(slices.Values(m.Finalizers))}
		if m.DeletionTimestamp != nil {
			kept.DeletionTimestamp = &metav1.Time{}
		}
		for _, owner := range m.OwnerReferences {
			owner.UID = ""
			kept.OwnerReferences = append(kept.OwnerReferences, owner)
		}
		return kept
	}
	for _, claim := range now.claims.Items {
		uids[claim.UID] = "live"
		status := claim.Status.DeepCopy()
		for i, c := range status.Conditions {
			status.Conditions[i] = corev1.PersistentVolumeClaimCondition{Type: c.Type, Status: c.Status, Reason: c.Reason}
		}
		outcomes[claim.Name] = &pvc{ObjectMeta: meta(claim.ObjectMeta), Spec: claim.Spec, Status: *status}
	}
	for _, volume := range now.volumes.Items {
		spec := volume.Spec.DeepCopy()
		if ref := spec.ClaimRef; ref != nil && ref.UID != "" {
			ref.UID = cmp.Or(uids[ref.UID], "gone")
		}
		if ref := spec.ClaimRef; ref != nil {
			ref.ResourceVersion = ""
		}
		outcomes[volume.Name] = &pv{
			ObjectMeta: meta(volume.ObjectMeta), Spec: *spec, Status: corev1.PersistentVolumeStatus{Phase: volume.Status.Phase},
		}
	}
	return outcomes
}

func awaitSameState(t *testing.T, ours, theirs *side, scenarios []*scenario) (now snapshot) {
	t.Helper()
	var got, want map[string]client.Object
	differing := func() []string {
		names := sets.List(sets.KeySet(got).Union(sets.KeySet(want)))
		return slices.DeleteFunc(names, func(name string) bool { return equality.Semantic.DeepEqual(got[name], want[name]) })
	}
	defer func() {
		if names := differing(); t.Failed() {
			for _, name := range names[:min(len(names), 5)] {
				s := scenarios[slices.IndexFunc(scenarios, func(s *scenario) bool { return s.owns(name) })]
				t.Logf("%s (-kube-controller-manager +stowage):\n%s\nafter:\n%s", name,
					gocmp.Diff(want[name], got[name]), strings.Join(s.story, "\n"))
			}
		}
	}()
	testenv.Eventually(t, "the two clusters to agree", func() error {
		time.Sleep(250 * time.Millisecond) // Listing takes the CPU from the controllers.
		other, err := theirs.snapshot(t.Context())
		if err != nil {
			return err
		}
		if now, err = ours.snapshot(t.Context()); err != nil {
			return err
		}
		got, want = now.outcomes(), other.outcomes()
		if names := differing(); len(names) > 0 {
			return fmt.Errorf("they differ in %v", names)
		}
		return now.unfinished()
	})
	return now
}
