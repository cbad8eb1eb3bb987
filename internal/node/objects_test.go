//go:build linux

package node_test

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

func (r *rig) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: r.ns, Name: name}
}

func (r *rig) nodeObject() *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: r.node}}
}

func (r *rig) create(objects ...client.Object) {
	r.Helper()
	for _, object := range objects {
		must.Do(r, r.cluster.Client.Create(r.Context(), object))
	}
}

func (r *rig) get(object client.Object) {
	r.Helper()
	must.Do(r, r.cluster.Client.Get(r.Context(), client.ObjectKeyFromObject(object), object))
}

func (r *rig) patch(object client.Object, patch string) {
	r.Helper()
	must.Do(r, r.cluster.Client.Patch(r.Context(), object, client.RawPatch(types.MergePatchType, []byte(patch))))
}

func (r *rig) patchStatus(object client.Object, patch string) {
	r.Helper()
	must.Do(r, r.cluster.Client.Status().Patch(r.Context(), object, client.RawPatch(types.MergePatchType, []byte(`{"status":`+patch+`}`))))
}

func (r *rig) delete(object client.Object, options ...client.DeleteOption) {
	r.Helper()
	must.Do(r, r.cluster.Client.Delete(r.Context(), object, options...))
}

func (r *rig) exists(object client.Object) bool {
	err := r.cluster.Client.Get(r.Context(), client.ObjectKeyFromObject(object), object.DeepCopyObject().(client.Object))
	if !apierrors.IsNotFound(err) {
		must.Do(r, err)
	}
	return err == nil
}

func (r *rig) gone(object client.Object) {
	r.Helper()
	r.eventually(object.GetName()+" is gone", func() error { return expect(!r.exists(object), "it exists: %+v", r.fetch()) })
}

// podOf returns a pod on the node with a spec in YAML. Without containers, it gets one that mounts every volume.
func (r *rig) podOf(name, spec string, args ...any) *corev1.Pod {
	r.Helper()
	pod := &corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: r.meta(name)}
	must.Do(r, yaml.UnmarshalStrict(fmt.Appendf(nil, spec, args...), &pod.Spec))
	pod.Spec.NodeName = r.node
	if len(pod.Spec.Containers) == 0 {
		container := corev1.Container{Name: "app"}
		for _, volume := range pod.Spec.Volumes {
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: volume.Name, MountPath: "/" + volume.Name})
		}
		pod.Spec.Containers = []corev1.Container{container}
	}
	pod.Spec.Containers[0].Image = "none"
	return pod
}

func (r *rig) pod(name, spec string, args ...any) *corev1.Pod {
	r.Helper()
	pod := r.podOf(name, spec, args...)
	r.create(pod)
	return pod
}

// podWith creates a pod whose volume "data" is a claim.
func (r *rig) podWith(name, claim string) *corev1.Pod {
	r.Helper()
	return r.pod(name, `volumes: [{name: data, persistentVolumeClaim: {claimName: %s}}]`, claim)
}

// pair is a claim and its volume.
type pair struct {
	claim  *corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
}

func (p pair) id() string { return p.volume.Spec.CSI.VolumeHandle }

// bind creates a claim and a volume with a spec in YAML, bound to each other.
func (r *rig) bind(name, spec string, args ...any) pair {
	r.Helper()
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("16Mi")}
	volume := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: "pv-" + strings.ToLower(rand.Text())},
		Spec:       corev1.PersistentVolumeSpec{Capacity: size, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}},
	}
	must.Do(r, yaml.UnmarshalStrict(fmt.Appendf(nil, spec, args...), &volume.Spec))
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: r.meta(name), Spec: corev1.PersistentVolumeClaimSpec{
		VolumeName: volume.Name, VolumeMode: volume.Spec.VolumeMode, AccessModes: volume.Spec.AccessModes,
		Resources: corev1.VolumeResourceRequirements{Requests: size},
	}}
	r.create(claim)
	volume.Spec.ClaimRef = &corev1.ObjectReference{Namespace: r.ns, Name: name, UID: claim.UID}
	r.create(volume)
	r.patchStatus(claim, `{"phase":"Bound","capacity":{"storage":"16Mi"}}`)
	return pair{claim, volume}
}

// disk binds a claim to a new volume of the real driver. More lines of the volume's spec may follow.
func (r *rig) disk(name string, spec ...string) pair {
	r.Helper()
	lines := strings.Join(spec, "\n")
	capability, err := r.csi.NodeCapability(csiclient.Use{Block: strings.Contains(lines, "Block")})
	must.Do(r, err)
	var made *csi.CreateVolumeResponse
	request := &csi.CreateVolumeRequest{
		Name: name + "-" + strings.ToLower(rand.Text()), CapacityRange: &csi.CapacityRange{RequiredBytes: 16 << 20},
		VolumeCapabilities: []*csi.VolumeCapability{capability},
	}
	r.eventually("the driver makes a disk", func() error {
		made, err = r.csi.CreateVolume(r.Context(), request)
		return err
	})
	return r.bind(name, "csi: {driver: %s, volumeHandle: %s}\n%s", driver.Name, made.GetVolume().GetVolumeId(), lines)
}

// drop removes a claim whatever protects it.
func (r *rig) drop(claim *corev1.PersistentVolumeClaim) {
	r.Helper()
	r.patch(claim, `{"metadata":{"finalizers":null}}`)
	r.delete(claim)
}

func (r *rig) event(pod, reason, text string) {
	r.Helper()
	r.eventually(fmt.Sprintf("%s has an event %s with %q", pod, reason, text), func() error {
		var events corev1.EventList
		must.Do(r, r.cluster.Client.List(r.Context(), &events, client.InNamespace(r.ns),
			client.MatchingFields{"involvedObject.name": pod, "reason": reason}))
		var messages []string
		for _, event := range events.Items {
			messages = append(messages, event.Message)
		}
		return expect(strings.Contains(strings.Join(messages, "\n"), text), "it has %q", messages)
	})
}

// fill writes a megabyte of random data through to the disk, and returns a check that a file holds it.
func (r *rig) fill(path string) (verify func(path string)) {
	r.Helper()
	data := make([]byte, 1<<20)
	_, _ = rand.Read(data)
	must.Do(r, writeThrough(path, data))
	sum := sha256.Sum256(data)
	return func(path string) {
		r.Helper()
		file, err := os.Open(path)
		must.Do(r, err)
		_, err = file.ReadAt(data, 0)
		must.Do(r, errors.Join(err, file.Close()))
		r.check(sha256.Sum256(data) == sum, "%s does not have the checksum of what was written", path)
	}
}

func writeThrough(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}

func (r *rig) holds(path, text string) {
	r.Helper()
	r.eventually(fmt.Sprintf("%s holds %q", path, text), func() error {
		got, err := os.ReadFile(path)
		return errors.Join(err, expect(string(got) == text, "it holds %q", got))
	})
}

func (r *rig) absent(path string) {
	r.Helper()
	_, err := os.Lstat(path)
	r.check(errors.Is(err, os.ErrNotExist), "%s should not exist: %v", path, err)
}

func (r *rig) await(done <-chan struct{}) {
	r.Helper()
	select {
	case <-done:
	case <-time.After(testenv.Patience):
		r.Fatalf("the step never came: %+v", r.fetch())
	}
}
