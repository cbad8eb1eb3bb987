package controller_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/testworld"
)

const (
	defaultClass = "default"
	// liveUID in a new volume's claimRef stands for the UID that the claim has in each cluster.
	liveUID = "live"
)

// change is something that a user does, in a form that works on either cluster.
type change struct {
	text  string
	apply func(context.Context, client.Client) error
}

func create(object client.Object) change {
	text, _ := json.Marshal(object)
	return change{"create " + string(text), func(ctx context.Context, c client.Client) error {
		object := object.DeepCopyObject().(client.Object)
		if volume, ok := object.(*pv); ok && volume.Spec.ClaimRef != nil && volume.Spec.ClaimRef.UID == liveUID {
			var claim pvc
			if err := c.Get(ctx, client.ObjectKey{Namespace: metav1.NamespaceDefault, Name: volume.Spec.ClaimRef.Name},
				&claim); err != nil {
				return err
			}
			volume.Spec.ClaimRef.UID = claim.UID
		}
		return c.Create(ctx, object)
	}}
}

func remove(object client.Object) change {
	return change{"delete " + object.GetName(), func(ctx context.Context, c client.Client) error { return c.Delete(ctx, object) }}
}

func edit(object client.Object, patch string) change {
	return change{"patch " + object.GetName() + " " + patch, func(ctx context.Context, c client.Client) error {
		return c.Patch(ctx, object.DeepCopyObject().(client.Object), client.RawPatch(types.MergePatchType, []byte(patch)))
	}}
}

// scenario makes up one small story. It stays clear of the choices that
// kube-controller-manager makes at random: no two of its volumes have one size,
// their access modes nest, and it never lets two claims race for one volume, or two
// reservations for one claim.
type scenario struct {
	id     string
	random *rand.Rand
	tmp    string
	made   int
	story  []string
	// recycles keeps pods out. With one, kube-controller-manager waits before it says
	// that a volume cannot be recycled, and we do not.
	recycles bool

	claims  []*pvc
	volumes []*pv
	pods    []*corev1.Pod
	class   *storagev1.StorageClass
}

func pick[T any](s *scenario, choices ...T) T { return choices[s.random.IntN(len(choices))] }

func (s *scenario) oneIn(n int) bool      { return s.random.IntN(n) == 0 }
func (s *scenario) owns(name string) bool { return strings.HasPrefix(name, s.id+"-") }
func (s *scenario) className() string     { return s.id + "-class" }
func (s *scenario) claimName() string {
	return s.id + pick(s, "-a-data", "-a-data", "-b-data", "-c-data")
}
func (s *scenario) volumeName() string { return s.id + pick(s, "-v", "-v", "-w", "-x", "-y") }

func owned[T any, P interface {
	*T
	client.Object
}](s *scenario, items []T) (own []P) {
	for i := range items {
		if object := P(&items[i]); s.owns(object.GetName()) {
			own = append(own, object)
		}
	}
	return own
}

func named[P client.Object](objects []P, name string) (none P) {
	if i := slices.IndexFunc(objects, func(o P) bool { return o.GetName() == name }); i >= 0 {
		return objects[i]
	}
	return none
}

func (s *scenario) begin() (changes []change) {
	if !s.oneIn(3) {
		changes = append(changes, *s.createClass())
	}
	for range 1 + s.random.IntN(4) {
		if c := s.createVolume(); c != nil {
			changes = append(changes, *c)
		}
	}
	for _, c := range changes {
		s.story = append(s.story, c.text)
	}
	return changes
}

func (s *scenario) next(now snapshot) change {
	s.claims, s.volumes, s.pods = owned(s, now.claims.Items), owned(s, now.volumes.Items), owned(s, now.pods.Items)
	for {
		move := pick(s, s.createClaim, s.createVolume, s.createVolume, s.createClass,
			s.deleteClaim, s.deleteClaim, s.deleteVolume, s.deleteVolume,
			s.editVolume, s.editVolume, s.editClaim, s.editClaim, s.togglePod)
		if len(s.claims) == 0 && !s.oneIn(4) {
			move = s.createClaim
		}
		if c := move(); c != nil {
			s.story = append(s.story, c.text)
			return *c
		}
	}
}

func (s *scenario) createClass() *change {
	if s.class != nil {
		return nil
	}
	s.class = &storagev1.StorageClass{
		ObjectMeta:  metav1.ObjectMeta{Name: s.className()},
		Provisioner: pick(s, "disks.example.com", "disks.example.com", "kubernetes.io/aws-ebs", "kubernetes.io/no-provisioner"),
		VolumeBindingMode: new(pick(s, storagev1.VolumeBindingImmediate, storagev1.VolumeBindingImmediate,
			storagev1.VolumeBindingWaitForFirstConsumer)),
		AllowVolumeExpansion: new(true),
	}
	// kube-controller-manager looks a class up twice in one sync. If it appears in between, a claim that should wait is provisioned.
	if slices.ContainsFunc(s.claims, func(c *pvc) bool { return c.Status.Phase == corev1.ClaimPending }) {
		s.class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate)
	}
	return new(create(s.class))
}

// contested reports whether more than one claim might want a volume that became free.
func (s *scenario) contested(volume string) bool {
	return len(slices.DeleteFunc(slices.Clone(s.claims), func(c *pvc) bool {
		return c.Status.Phase == corev1.ClaimBound && c.Spec.VolumeName != volume
	})) > 1
}

func (s *scenario) reserved(claim, except string) bool {
	return slices.ContainsFunc(s.volumes, func(v *pv) bool {
		ref := v.Spec.ClaimRef
		return v.Name != except && ref != nil && ref.Name == claim && (ref.UID == "" || v.Status.Phase == corev1.VolumePending)
	})
}

func (s *scenario) createVolume() *change {
	v := testworld.Volume(s.volumeName(), pick(s, s.className(), s.className(), s.className(), s.className(), "", defaultClass))
	if named(s.volumes, v.Name) != nil || s.contested(v.Name) {
		return nil
	}
	s.made++
	v.Labels, v.Annotations = map[string]string{"scenario": s.id, "tier": pick(s, "gold", "gold", "iron")}, map[string]string{}
	if v.Spec.StorageClassName != s.className() || s.oneIn(10) {
		v.Annotations[corev1.BetaStorageClassAnnotation], v.Spec.StorageClassName = v.Spec.StorageClassName,
			pick(s, "", v.Spec.StorageClassName)
	}
	v.Spec.Capacity = testworld.Storage(fmt.Sprintf(pick(s, "100%dM", "102%dMi", "200%dM", "300%d000Ki", "2%de8"), (s.made+3)%10))
	v.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce,
		corev1.ReadOnlyMany, corev1.ReadWriteMany}[:pick(s, 1, 1, 2, 3)]
	v.Spec.PersistentVolumeReclaimPolicy = pick(s, corev1.PersistentVolumeReclaimRetain, corev1.PersistentVolumeReclaimDelete)
	if s.oneIn(8) {
		v.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if s.oneIn(12) {
		v.Annotations["volume.alpha.kubernetes.io/pre-resize-capacity"] = "1G"
	}
	s.chooseSource(v)
	if name := s.claimName(); s.oneIn(3) && !s.reserved(name, "") {
		v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: metav1.NamespaceDefault, Name: name, UID: pick[types.UID](s, "", "", "stale")}
		if named(s.claims, name) != nil && !s.oneIn(4) {
			v.Spec.ClaimRef.UID = liveUID
		}
		if v.Spec.ClaimRef.UID != "" && s.oneIn(2) {
			v.Annotations[storagehelpers.AnnBoundByController] = "yes"
		}
	}
	s.volumes = append(s.volumes, v)
	return new(create(v))
}

func (s *scenario) chooseSource(v *pv) {
	var provisioner string
	switch s.random.IntN(6) {
	case 0:
		v.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
			HostPath: &corev1.HostPathVolumeSource{Path: pick(s, s.tmp, "/nowhere") + "/" + v.Name},
		}
		provisioner = pick(s, "kubernetes.io/host-path", "paths.example.com")
	case 1:
		v.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{Server: "nfs.invalid", Path: "/"}}
		provisioner = pick(s, "kubernetes.io/retired", "shares.example.com")
	case 2:
		v.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{
			AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"},
		}
		provisioner = "kubernetes.io/aws-ebs"
	default:
		provisioner = v.Spec.CSI.Driver
		if s.oneIn(8) {
			v.Spec.VolumeAttributesClassName = new("fast")
		}
		if s.oneIn(8) && len(s.pods) == 0 {
			v.Spec.PersistentVolumeReclaimPolicy, s.recycles = corev1.PersistentVolumeReclaimRecycle, true
		}
	}
	if s.oneIn(2) {
		v.Annotations[storagehelpers.AnnDynamicallyProvisioned] = provisioner
		v.Finalizers = pick(s, nil, nil, []string{storagehelpers.PVDeletionProtectionFinalizer}, []string{
			storagehelpers.PVDeletionInTreeProtectionFinalizer,
		})
	}
}

func (s *scenario) createClaim() *change {
	c := testworld.Claim(metav1.NamespaceDefault, s.claimName(), s.className())
	if named(s.claims, c.Name) != nil {
		return nil
	}
	c.Spec.Resources.Requests = testworld.Storage(pick(s, "1G", "1G", "1Gi", "1000Mi", "1.5Gi", "2500M"))
	c.Spec.AccessModes[0] = pick(s, corev1.ReadWriteOnce, corev1.ReadWriteOnce,
		corev1.ReadWriteOnce, corev1.ReadOnlyMany, corev1.ReadWriteMany)
	switch s.random.IntN(8) {
	case 0:
		c.Annotations, c.Spec.StorageClassName = map[string]string{corev1.BetaStorageClassAnnotation: s.className()}, nil
	case 1, 2:
		// These classes are shared by all scenarios.
		c.Spec.StorageClassName = pick(s, nil, nil, new(""))
		c.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"scenario": s.id}}
	case 3:
		c.Spec.Selector = &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{
			{Key: "tier", Operator: pick(s, metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn), Values: []string{"gold"}}}}
	case 4:
		c.Annotations = map[string]string{
			pick(s, storagehelpers.AnnStorageProvisioner, storagehelpers.AnnBetaStorageProvisioner): "kubernetes.io/aws-ebs",
		}
	}
	if s.oneIn(8) {
		c.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if s.oneIn(12) {
		c.Spec.VolumeAttributesClassName = new("fast")
	}
	if s.oneIn(4) {
		c.Spec.VolumeName = s.volumeName()
	}
	if pod := strings.TrimSuffix(c.Name, "-data"); s.oneIn(8) && named(s.pods, pod) == nil && !s.recycles {
		template := &corev1.PersistentVolumeClaimTemplate{ObjectMeta: metav1.ObjectMeta{Annotations: c.Annotations}, Spec: c.Spec}
		return new(create(testworld.Pod(c.Namespace, pod, "node", corev1.VolumeSource{
			Ephemeral: &corev1.EphemeralVolumeSource{VolumeClaimTemplate: template},
		})))
	}
	return new(create(c))
}

func (s *scenario) deleteClaim() *change {
	if c := named(s.claims, s.claimName()); c != nil && len(c.OwnerReferences) == 0 {
		return new(remove(c))
	}
	return nil
}

func (s *scenario) deleteVolume() *change {
	v := named(s.volumes, s.volumeName())
	switch {
	case v == nil:
		return nil
	case v.Status.Phase == corev1.VolumeBound && s.oneIn(2):
		return &change{"delete by force " + v.Name, func(ctx context.Context, c client.Client) error {
			return errors.Join(remove(v).apply(ctx, c), edit(v, `{"metadata":{"finalizers":null}}`).apply(ctx, c))
		}}
	}
	return new(remove(v))
}

func (s *scenario) editVolume() *change {
	switch v := named(s.volumes, s.volumeName()); {
	case v == nil || v.DeletionTimestamp != nil:
	case s.oneIn(3):
		return new(edit(v, fmt.Sprintf(`{"spec":{"persistentVolumeReclaimPolicy":%q}}`, pick(s, "Retain", "Delete"))))
	case v.Spec.ClaimRef == nil || s.contested(v.Name):
	case s.oneIn(2):
		return new(edit(v, `{"spec":{"claimRef":null}}`))
	case !s.reserved(v.Spec.ClaimRef.Name, v.Name):
		return new(edit(v, `{"spec":{"claimRef":{"uid":null}}}`))
	}
	return nil
}

func (s *scenario) editClaim() *change {
	switch c := named(s.claims, s.claimName()); {
	case c == nil || s.class == nil || storagehelpers.GetPersistentVolumeClaimClass(c) != s.className():
	case c.Status.Phase == corev1.ClaimBound:
		return new(edit(c, `{"spec":{"resources":{"requests":{"storage":"9Gi"}}}}`))
	case c.Status.Phase == corev1.ClaimPending:
		return new(edit(c, `{"metadata":{"annotations":{"`+storagehelpers.AnnSelectedNode+`":"node"}}}`))
	}
	return nil
}

func (s *scenario) togglePod() *change {
	if len(s.pods) > 0 {
		return new(remove(s.pods[0]))
	}
	if c := named(s.claims, s.claimName()); c != nil && !s.recycles {
		return new(create(testworld.Pod(c.Namespace, s.id+"-user", pick(s, "node", "node", ""), testworld.Using(c.Name))))
	}
	return nil
}
