package testworld

import (
	"os"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// GiB is the size of every claim and volume that a test does not change.
const GiB = 1 << 30

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
)

// Storage returns a request or a capacity.
func Storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

// Claim returns a claim for one writer.
func Claim(namespace, name, class string) *corev1.PersistentVolumeClaim {
	return testhost.Claim(namespace, name, class, GiB)
}

// Volume returns a volume for one writer, of a driver that does not run.
func Volume(name, class string) *corev1.PersistentVolume {
	return &volume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{
		StorageClassName: class, Capacity: testhost.Size(GiB), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{
			CSI: &corev1.CSIPersistentVolumeSource{Driver: "disks.example.com", VolumeHandle: name},
		},
	}}
}

// Pod returns a pod with one volume. It is left to the scheduler if node is empty.
func Pod(namespace, name, node string, source corev1.VolumeSource) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: corev1.PodSpec{
		NodeName: node, TerminationGracePeriodSeconds: new(int64(0)),
		Containers: []corev1.Container{{Name: "app", Image: "app"}},
		Volumes:    []corev1.Volume{{Name: "data", VolumeSource: source}},
	}}
}

// Using returns the source of a pod's volume that is a claim.
func Using(claim string) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
}

// Affinity ties a volume to the nodes that have a label.
func Affinity(key, value string) *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{value}}},
	}}}}
}

// Local returns the metadata of an object in the world's namespace.
func (w *World) Local(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: w.ID, Name: name}
}

// Global returns the metadata of the world's one object of a kind that has no namespace.
func (w *World) Global() metav1.ObjectMeta { return metav1.ObjectMeta{Name: w.ID} }

// NewClaim returns a claim of the world's class, and does not create it.
func (w *World) NewClaim(name string) *corev1.PersistentVolumeClaim { return Claim(w.ID, name, w.ID) }

// NewVolume returns a volume of the world's class, and does not create it.
func (w *World) NewVolume(name string) *corev1.PersistentVolume { return Volume(w.ID+"-"+name, w.ID) }

// AddClaim creates a claim of the world's class.
func (w *World) AddClaim(name string, changes ...func(*corev1.PersistentVolumeClaim)) *corev1.PersistentVolumeClaim {
	w.Helper()
	return Add(w, w.NewClaim(name), changes...)
}

// On selects a node for a claim, as the scheduler does.
func On(node *corev1.Node) func(*corev1.PersistentVolumeClaim) {
	return func(c *claim) { metav1.SetMetaDataAnnotation(&c.ObjectMeta, storagehelpers.AnnSelectedNode, node.Name) }
}

// AddClass creates the world's class, for its driver.
func (w *World) AddClass(changes ...func(*storagev1.StorageClass)) *storagev1.StorageClass {
	w.Helper()
	return Add(w, &storagev1.StorageClass{ObjectMeta: w.Global(), Provisioner: w.Driver.Name}, changes...)
}

// Late makes a class wait for a claim's first consumer.
func Late(class *storagev1.StorageClass) {
	class.VolumeBindingMode = new(storagev1.VolumeBindingWaitForFirstConsumer)
}

// AddNode registers a healthy node, whose ID for the driver is its zone.
func (w *World) AddNode(zone string) *corev1.Node {
	w.Helper()
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:        w.ID + "-" + zone,
			Labels:      map[string]string{faultdriver.TopologyKey: zone, "world": w.ID},
			Annotations: map[string]string{attachment.ManagedAnnotation: "true"},
		},
		Status: corev1.NodeStatus{
			Capacity:   corev1.ResourceList{corev1.ResourcePods: resource.MustParse("100")},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	}
	w.Create(node)
	w.Create(&storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: node.Name}, Spec: storagev1.CSINodeSpec{
		Drivers: []storagev1.CSINodeDriver{{Name: w.Driver.Name, NodeID: zone, TopologyKeys: []string{faultdriver.TopologyKey}}},
	}})
	return node
}

// AddPod creates a pod that uses a claim. It is left to the scheduler if node is nil.
func (w *World) AddPod(c *corev1.PersistentVolumeClaim, node *corev1.Node) *corev1.Pod {
	w.Helper()
	return w.AddPodWith(Using(c.Name), node)
}

// AddPodWith is AddPod for any volume.
func (w *World) AddPodWith(source corev1.VolumeSource, node *corev1.Node) *corev1.Pod {
	w.Helper()
	pod := Pod(w.ID, "", "", source)
	pod.GenerateName, pod.Spec.NodeSelector = "pod-", map[string]string{"world": w.ID}
	if node != nil {
		pod.Spec.NodeName = node.Name
	}
	return Add(w, pod)
}

// AddSecret creates the secret "key", whose token is "sesame".
func (w *World) AddSecret() *corev1.SecretReference {
	w.Helper()
	w.Create(&corev1.Secret{ObjectMeta: w.Local("key"), StringData: map[string]string{"token": "sesame"}})
	return &corev1.SecretReference{Namespace: w.ID, Name: "key"}
}

// Bound waits until a claim is bound, and returns its volume.
func (w *World) Bound(c *corev1.PersistentVolumeClaim) *corev1.PersistentVolume {
	w.Helper()
	w.InPhase(c, "Bound")
	return Read(w, &volume{ObjectMeta: metav1.ObjectMeta{Name: c.Spec.VolumeName}})
}

// BindPair binds a new claim to a new volume, which also shows that the binder has seen
// everything of those kinds that was created before.
func (w *World) BindPair(name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	w.Helper()
	c, v := w.NewClaim(name), w.NewVolume(name)
	c.Spec.StorageClassName, v.Spec.StorageClassName = new(v.Name), v.Name
	w.Create(v, c)
	w.InPhase(c, "Bound")
	return c, v
}

// UnderTmp returns a directory in the one place where the binder deletes hostPath volumes.
func (w *World) UnderTmp() string {
	w.Helper()
	dir := must.Get(os.MkdirTemp("/tmp", "stowage-test-"))(w)
	w.Cleanup(func() { must.Do(w, os.RemoveAll(dir)) })
	return dir
}
