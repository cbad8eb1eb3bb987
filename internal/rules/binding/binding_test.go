package binding_test

import (
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/protection"
)

type objects = []metav1.Object

func TestAClaimGetsItsVolumeOrItsReason(t *testing.T) {
	late := class("late", "example.com/disk", storagev1.VolumeBindingWaitForFirstConsumer)
	inLate := func(v *pv) { v.Spec.StorageClassName = "late" }
	for name, tc := range map[string]struct {
		claim  *pvc
		others objects
		cause  binding.Cause
		volume string
	}{
		"the smallest, across units": {claim("c", "1G"), objects{volume("a", "1Gi"), volume("b", "1001M"), volume("d", "953Mi")},
			binding.Binding, "b"},
		"fewest modes before size": {claim("c", "1Gi"), objects{volume("a", "1Gi", offering(rwo, rwx)), volume("b", "9Gi")},
			binding.Binding, "b"},
		"ties go by name": {claim("c", "1Gi"), objects{volume("b", "1024Mi"), volume("a", "1Gi")}, binding.Binding, "a"},
		"a reservation beats size and class": {
			claim("c", "1Gi"), objects{volume("a", "1Gi"), volume("b", "9Gi", pointsAt("c", ""), inLate)}, binding.Binding, "b"},
		"but not fewer modes": {
			claim("c", "1Gi"), objects{volume("a", "9Gi"), volume("b", "1Gi", pointsAt("c", ""), offering(rwo, rox))},
			binding.Binding, "a"},
		"a bind that has begun is finished": {claim("c", "1Gi"),
			objects{volume("a", "1Gi"), volume("b", "1Gi", pointsAt("c", "uid-c"), offering(rwo, rox),
				func(v *pv) { v.Annotations[storagehelpers.AnnBoundByController] = "yes" })}, binding.Binding, "b"},
		"a stale UID reserves nothing": {claim("c", "1Gi"),
			objects{volume("a", "1Gi", pointsAt("c", "old"))}, binding.NoClassAndNoFit, ""},
		"a pair binds unchecked": {claim("c", "9Gi", names("a")),
			objects{volume("a", "1Gi", pointsAt("c", ""))}, binding.Binding, "a"},
		"a named volume is checked": {claim("c", "9Gi", names("a")),
			objects{volume("a", "1Gi")}, binding.NamedVolumeMismatched, ""},
		"a named volume is waited for": {claim("c", "1Gi", names("a")),
			objects{volume("b", "1Gi")}, binding.NamedVolumeMissing, ""},
		"a named volume may be taken": {claim("c", "1Gi", names("a")),
			objects{volume("a", "1Gi", pointsAt("d", ""))}, binding.NamedVolumeTaken, ""},
		"a cleared claimRef is bound again": {claim("c", "1Gi", boundTo("a")), objects{volume("a", "1Gi")}, binding.Binding, "a"},
		"and goes to no claim that waits": {claim("c", "1Gi"), objects{volume("a", "1Gi"), claim("owner", "1Gi", boundTo("a"))},
			binding.NoClassAndNoFit, ""},
		"nor to one that names it": {claim("c", "1Gi", names("a")),
			objects{volume("a", "1Gi"), claim("owner", "1Gi", boundTo("a"))}, binding.NamedVolumeTaken, ""},
		"a bound claim without its volume": {claim("c", "1Gi", boundTo("a")), nil, binding.LostVolume, ""},
		"a bound claim whose volume strayed": {claim("c", "1Gi", boundTo("a")),
			objects{volume("a", "1Gi", pointsAt("d", "uid-d"))}, binding.Misbound, ""},
		"the scheduler chooses a free volume": {claim("c", "1Gi", ofClass("late")),
			objects{late, volume("a", "1Gi", inLate)}, binding.WaitsForConsumer, ""},
		"and its reservation is taken": {claim("c", "1Gi", ofClass("late")),
			objects{late, volume("a", "1Gi", inLate, pointsAt("c", "uid-c"))}, binding.Binding, "a"},
		"a class that does not exist": {claim("c", "1Gi", ofClass("x")), nil, binding.ClassMissing, ""},
		"a class that cannot provision": {claim("c", "1Gi", ofClass("x")),
			objects{class("x", "kubernetes.io/no-provisioner", "")}, binding.NoProvisioner, ""},
		"a class that is migrated to a driver": {claim("c", "1Gi", ofClass("x")),
			objects{class("x", "kubernetes.io/aws-ebs", "")}, binding.WaitsForProvisioner, ""},
	} {
		t.Run(name, func(t *testing.T) {
			step := stateOf(append(tc.others, tc.claim)...).ForClaim(tc.claim)
			var got string
			if step.Volume != nil {
				got = step.Volume.Name
			}
			if step.Cause != tc.cause || got != tc.volume || step.Message == "" {
				t.Errorf("got %s with volume %q (%s), want %s with %q", step.Cause, got, step.Message, tc.cause, tc.volume)
			}
		})
	}
}

func TestABindIsFourWritesThatCarryTheFinalizers(t *testing.T) {
	s := binding.NewState(binding.Options{ProtectClaims: true, ProtectVolumes: true})
	c := claim("c", "1Gi")
	s.PutClaim(c)
	s.PutVolume(volume("v", "2Gi", func(v *pv) {
		v.Status.Phase = corev1.VolumePending
		v.Annotations["volume.alpha.kubernetes.io/pre-resize-capacity"] = "1500Mi"
	}))
	var actions []binding.Action
	for step := s.ForClaim(c); step.Action != binding.None && len(actions) < 9; step = s.ForClaim(c) {
		actions, c = append(actions, step.Action), step.Claim
		s.PutClaim(c)
		s.PutVolume(step.Volume)
	}
	if diff := cmp.Diff([]binding.Action{binding.SaveVolume, binding.SaveVolumeStatus, binding.SaveClaim, binding.SaveClaimStatus},
		actions); diff != "" {
		t.Error(diff)
	}
	if !slices.Contains(c.Finalizers, protection.ClaimFinalizer) || !slices.Contains(s.Volume("v").Finalizers, protection.VolumeFinalizer) {
		t.Errorf("finalizers are %v and %v", c.Finalizers, s.Volume("v").Finalizers)
	}
	if got := c.Status.Capacity.Storage().String(); got != "1500Mi" {
		t.Errorf("the claim's capacity is %s, want the size of the filesystem that has yet to grow", got)
	}
}

func TestEveryMismatchIsListed(t *testing.T) {
	c := claim("c", "2Gi", ofClass("fast"), func(c *pvc) {
		c.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"tier": "gold"}}
	})
	v := volume("v", "1Gi", offering(rox), pointsAt("other", ""), func(v *pv) {
		v.DeletionTimestamp, v.Spec.VolumeMode, v.Spec.VolumeAttributesClassName = &metav1.Time{},
			new(corev1.PersistentVolumeBlock), new("iops")
	})
	want := []binding.Mismatch{
		{Check: binding.CheckTaken, Message: "is reserved for claim ns/other"},
		{Check: binding.CheckDeleting, Message: "is being deleted"},
		{Check: binding.CheckSize, Message: "offers 1Gi, the claim asks for 2Gi"},
		{Check: binding.CheckAccessModes, Message: "offers access modes [ReadOnlyMany], the claim asks for [ReadWriteOnce]"},
		{Check: binding.CheckVolumeMode, Message: "has volume mode Block, the claim asks for Filesystem"},
		{Check: binding.CheckAttributesClass, Message: `has attributes class "iops", the claim asks for ""`},
		{Check: binding.CheckClass, Message: `has storage class "", the claim asks for "fast"`},
		{Check: binding.CheckSelector, Message: "has labels {}, which the claim's selector {tier=gold} does not match"},
	}
	if diff := cmp.Diff(want, binding.Mismatches(c, v)); diff != "" {
		t.Error(diff)
	}
}

func TestTheNewestDefaultClassGoesToAClaimWithNone(t *testing.T) {
	marked := func(name string, day int) *storagev1.StorageClass {
		c := class(name, "example.com/disk", "")
		c.Annotations = map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}
		c.CreationTimestamp = metav1.Date(2026, 1, day, 0, 0, 0, 0, time.UTC)
		return c
	}
	s := stateOf(marked("a", 1), marked("z", 2), marked("m", 2))
	if step := s.ForClaim(claim("c", "1Gi")); step.Cause != binding.GetsDefaultClass || *step.Claim.Spec.StorageClassName != "m" {
		t.Errorf("got %s: %s", step.Cause, step.Message)
	}
	if step := s.ForClaim(claim("c", "1Gi", ofClass(""))); step.Cause != binding.NoClassAndNoFit {
		t.Errorf("a claim for the empty class got %s", step.Cause)
	}
}

func TestAHostPathIsDeletedOnlyInsideTmp(t *testing.T) {
	for path, want := range map[string]binding.Cause{
		"/tmp/a": binding.Deleting, "/tmp//a/b/": binding.Deleting,
		"/tmp": binding.CannotDelete, "/tmp/": binding.CannotDelete, "/tmp/.": binding.CannotDelete, "/tmp//": binding.CannotDelete,
		"/tmp/../etc": binding.CannotDelete, "/tmpfs/a": binding.CannotDelete,
		"/var/tmp/a": binding.CannotDelete, "tmp/a": binding.CannotDelete,
	} {
		step := stateOf().ForVolume(volume("v", "1Gi", pointsAt("gone", "uid"), func(v *pv) {
			v.Status.Phase, v.Spec.PersistentVolumeReclaimPolicy = corev1.VolumeReleased, corev1.PersistentVolumeReclaimDelete
			v.Spec.HostPath = &corev1.HostPathVolumeSource{Path: path}
		}))
		if step.Cause != want || (step.Action == binding.DeleteHostPath) != (want == binding.Deleting) {
			t.Errorf("%s: got %s, action %d, want %s", path, step.Cause, step.Action, want)
		}
	}
}

func TestAnOlderVersionIsIgnored(t *testing.T) {
	at := func(version string) *pv { return volume("v", "1Gi", func(v *pv) { v.ResourceVersion = version }) }
	s := stateOf(at("10"))
	if wake := s.PutVolume(at("9")); len(wake) > 0 || s.Volume("v").ResourceVersion != "10" {
		t.Errorf("version 9 woke %v and left version %s", wake, s.Volume("v").ResourceVersion)
	}
}

func TestANewVolumeIsOfferedToOneParkedClaimThatItFits(t *testing.T) {
	s := stateOf()
	for _, c := range []*pvc{claim("small", "1Gi"), claim("fits", "2Gi"), claim("large", "3Gi"), claim("other", "2Gi", ofClass("x"))} {
		s.PutClaim(c)
		s.Park(c)
	}
	v := volume("v", "2Gi")
	s.PutVolume(v)
	var offered []string
	for step := s.ForVolume(v); step.Action == binding.Offer; step = s.ForVolume(v) {
		offered = append(offered, step.Claim.Name)
		s.Unpark(binding.KeyOf(step.Claim))
	}
	if diff := cmp.Diff([]string{"fits", "small"}, offered); diff != "" {
		t.Error(diff)
	}
}
