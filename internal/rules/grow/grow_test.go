package grow_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/grow"
	"github.com/stowage/stowage/internal/testkit/must"
)

var noon = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

func storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

func filled(percent, total int64) amount.Fill {
	return amount.Fill{Total: total, Used: total / 100 * percent, Available: total / 100 * (100 - percent)}
}

// filling is a claim of 1Gi that is 85% full, whose class lets it grow to 2Gi.
func filling() grow.Facts {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "claim", Annotations: map[string]string{}}}
	claim.Spec.VolumeName, claim.Spec.Resources.Requests = "disk", storage("1Gi")
	claim.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, Capacity: storage("1Gi")}
	volume := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "disk", UID: "volume"}}
	volume.Spec.ClaimRef = &corev1.ObjectReference{UID: claim.UID}
	class := &storagev1.StorageClass{
		ObjectMeta:           metav1.ObjectMeta{Name: "fast", Annotations: map[string]string{grow.LimitAnnotation: "2Gi"}},
		AllowVolumeExpansion: new(true),
	}
	reading := grow.Reading{Bytes: filled(85, 1e9), Time: noon.Add(time.Minute)}
	return grow.Facts{Claim: claim, Volume: volume, Class: class, Since: noon, Kubelet: reading}
}

func annotated(key, value string) func(*grow.Facts) {
	return func(f *grow.Facts) { f.Claim.Annotations[key] = value }
}

func expect(t *testing.T, f grow.Facts, step grow.Step, reason string) grow.Plan {
	t.Helper()
	plan := grow.Decide(f)
	if plan.Step != step || !strings.Contains(plan.Reason, reason) {
		t.Errorf("got %s (%s), want %s (%s)", plan.Step, plan.Reason, step, reason)
	}
	return plan
}

func TestTheNextStep(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*grow.Facts)
		step   grow.Step
		reason string
	}{
		"defaults":            {func(*grow.Facts) {}, grow.Grow, "from 1Gi to 1280Mi, since 85% of the bytes"},
		"at the threshold":    {annotated(grow.AtAnnotation, "85%"), grow.Grow, ""},
		"below the threshold": {annotated(grow.AtAnnotation, "85.1%"), grow.Watch, ""},
		"a step in bytes":     {annotated(grow.ByAnnotation, "100M"), grow.Grow, "to 1120Mi"},
		"a tiny step":         {annotated(grow.ByAnnotation, "1e-30%"), grow.Grow, "to 1025Mi"},
		"a vast step":         {annotated(grow.ByAnnotation, "1e300%"), grow.Grow, "to 2Gi"},
		"the claim's ceiling": {annotated(grow.LimitAnnotation, "1100M"), grow.Grow, "to 1100M"},
		"at the ceiling":      {annotated(grow.LimitAnnotation, "1Gi"), grow.AtLimit, "limit of 1Gi"},
		"past the ceiling":    {annotated(grow.LimitAnnotation, "10Mi"), grow.AtLimit, ""},
		"exempt":              {annotated(grow.AtAnnotation, "off"), grow.Ignore, ""},
		"a limit in the spec": {func(f *grow.Facts) { f.Claim.Spec.Resources.Limits = storage("1100Mi") }, grow.Grow, "to 1100Mi"},
		"more than it asked":  {func(f *grow.Facts) { f.Claim.Spec.Resources.Requests = storage("1Mi") }, grow.Grow, "to 1280Mi"},
		"inodes": {
			func(f *grow.Facts) { f.Kubelet.Bytes, f.Kubelet.Inodes = filled(1, 1e9), filled(90, 1000) }, grow.Grow, "90% of the inodes"},
		"no policy":       {func(f *grow.Facts) { f.Class.Annotations = nil }, grow.Ignore, ""},
		"being deleted":   {func(f *grow.Facts) { f.Claim.DeletionTimestamp = &metav1.Time{} }, grow.Ignore, ""},
		"another's disk":  {func(f *grow.Facts) { f.Volume.Spec.ClaimRef.UID = "other" }, grow.Ignore, ""},
		"already growing": {func(f *grow.Facts) { f.Claim.Spec.Resources.Requests = storage("1100Mi") }, grow.Watch, ""},
		"an old reading":  {func(f *grow.Facts) { f.Since = noon.Add(time.Hour) }, grow.Watch, ""},
		"a fixed class":   {func(f *grow.Facts) { f.Class.AllowVolumeExpansion = nil }, grow.Unsupported, "StorageClass fast"},
		"no class":        {func(f *grow.Facts) { f.Claim.Annotations, f.Class = f.Class.Annotations, nil }, grow.Unsupported, "has none"},
		"raw block":       {func(f *grow.Facts) { f.Claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock) }, grow.Unsupported, "block"},
		"briefly unread":  {func(f *grow.Facts) { f.Kubelet, f.Unread = grow.Reading{}, errors.New("down") }, grow.Watch, ""},
		"long unread":     {func(f *grow.Facts) { f.Unread, f.UnreadFor = errors.New("down"), time.Hour }, grow.Failed, "down"},
		"no ceiling": {
			func(f *grow.Facts) { f.Class.Annotations = map[string]string{grow.AtAnnotation: "80%"} },
			grow.Invalid, "limit is missing"},
		"a class's mistake": {
			func(f *grow.Facts) { f.Class.Annotations[grow.ByAnnotation] = "x" }, grow.Invalid, "grow-by of StorageClass fast"},
	} {
		t.Run(name, func(t *testing.T) {
			f := filling()
			c.change(&f)
			expect(t, f, c.step, c.reason)
		})
	}
}

func TestAMalformedAnnotationIsNamed(t *testing.T) {
	for key, values := range map[string][]string{
		grow.AtAnnotation:         {"", "80", "0%", "100%", "-5%", "NaN%", "eighty%", "1Gi"},
		grow.ByAnnotation:         {"", "25", "0%", "-1Gi", "Inf%", "200m", "10GB"},
		grow.LimitAnnotation:      {"", "100", "50%", "0", "-1Gi", "1e999999999", "1e25"},
		"stowage.local/grow-limt": {"1Gi"},
	} {
		for _, value := range values {
			f := filling()
			annotated(key, value)(&f)
			expect(t, f, grow.Invalid, key+` of the PVC is "`+value+`"`)
		}
	}
}

func TestAKubeletsReadingIsSpentOnceEvenIfItsClockIsAhead(t *testing.T) {
	f := filling()
	f.Kubelet.Time = noon.Add(24 * time.Hour)
	expect(t, f, grow.Grow, "").Apply(f.Claim)
	expect(t, f, grow.Watch, "")
	f.Claim.Status.Capacity = f.Claim.Spec.Resources.Requests.DeepCopy()
	expect(t, f, grow.Failed, "no more room")

	other := f
	other.Volume = f.Volume.DeepCopy()
	other.Volume.UID = "restored"
	expect(t, other, grow.Grow, "")

	f.Kubelet.Bytes = filled(85, 1.25e9)
	expect(t, f, grow.Grow, "to 1600Mi")
}

func TestANodesReadingHoldsOnlyForTheSizeThatItWasTakenAt(t *testing.T) {
	f := filling()
	f.Volume.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "stowage.local"}
	post := func(percent int64) string {
		must.Get(grow.PolicyOf(f.Claim, f.Class))(t).Post(f.Claim, f.Volume, grow.Reading{Bytes: filled(percent, 1e9)})
		return f.Volume.Annotations[grow.FillingAnnotation]
	}
	expect(t, f, grow.Watch, "")
	if first := post(81); post(95) != first {
		t.Error("a volume that stays full is written again")
	}
	annotated(grow.AtAnnotation, "90%")(&f)
	expect(t, f, grow.Watch, "")
	post(95)
	expect(t, f, grow.Grow, "95%").Apply(f.Claim)
	f.Claim.Status.Capacity = f.Claim.Spec.Resources.Requests.DeepCopy()
	expect(t, f, grow.Watch, "")
	post(91)
	expect(t, f, grow.Grow, "91%")
	if left := post(50); left != "" {
		t.Errorf("a volume with room keeps %s", left)
	}
}

func TestAVolumeIsMeasuredMoreOftenAsItNearsItsThreshold(t *testing.T) {
	f := filling()
	policy := must.Get(grow.PolicyOf(f.Claim, f.Class))(t)
	for want, reading := range map[time.Duration]grow.Reading{
		30 * time.Second:       {Bytes: filled(10, 1e12)},
		2 * time.Second:        {Bytes: filled(30, 8e8)},
		500 * time.Millisecond: {Bytes: filled(10, 1e12), Inodes: filled(79, 1e5)},
	} {
		if got := policy.Pause(reading); got != want {
			t.Errorf("%+v: got %s, want %s", reading, got, want)
		}
	}
}
