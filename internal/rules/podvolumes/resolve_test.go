package podvolumes

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"
)

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	value := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), value); err != nil {
		t.Fatal(err)
	}
	return value
}

// objects answers every name with the one object of that kind.
type objects struct {
	claim      *corev1.PersistentVolumeClaim
	volume     *corev1.PersistentVolume
	driver     *storagev1.CSIDriver
	attachment *storagev1.VolumeAttachment
	configMap  *corev1.ConfigMap
	node       *corev1.Node
}

func (o *objects) Node() (*corev1.Node, error)                              { return o.node, nil }
func (o *objects) Claim(_, _ string) (*corev1.PersistentVolumeClaim, error) { return o.claim, nil }
func (o *objects) Volume(string) (*corev1.PersistentVolume, error)          { return o.volume, nil }
func (o *objects) Driver(string) (*storagev1.CSIDriver, error)              { return o.driver, nil }
func (o *objects) Attachment(string) (*storagev1.VolumeAttachment, error)   { return o.attachment, nil }
func (o *objects) ConfigMap(_, _ string) (*corev1.ConfigMap, error)         { return o.configMap, nil }
func (o *objects) Secret(_, _ string) (*corev1.Secret, error)               { return nil, Waiting("loading") }

func (o *objects) Token(*corev1.Pod, *corev1.ServiceAccountTokenProjection) (string, error) {
	return "token", nil
}

func resolver(t *testing.T, volume string) (Resolver, *objects) {
	o := &objects{
		claim: decode[corev1.PersistentVolumeClaim](t, `{metadata: {name: data, uid: one}, spec: {volumeName: pv},
			status: {phase: Bound, capacity: {storage: 1Gi}}}`),
		volume: decode[corev1.PersistentVolume](t, `{metadata: {name: pv}, spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce],
			claimRef: {name: data, uid: one}, csi: {driver: disk.example.com, volumeHandle: h, fsType: ext4}}}`),
		driver:    &storagev1.CSIDriver{Spec: storagev1.CSIDriverSpec{AttachRequired: ptr.To(false)}},
		configMap: &corev1.ConfigMap{Data: map[string]string{"a": "text"}, BinaryData: map[string][]byte{"b": {0}}},
		node:      decode[corev1.Node](t, `status: {allocatable: {cpu: "4"}}`),
	}
	pod := decode[corev1.Pod](t, `{metadata: {name: app, uid: pod, labels: {b: "x\ny", a: z}}, spec: {securityContext: {fsGroup: 7},
		containers: [{name: app, resources: {requests: {cpu: 250m, memory: 1500Ki}}, volumeMounts: [{name: v, mountPath: /v}]}],
		volumes: [{name: v, `+volume+`}]}}`)
	return Resolver{Pod: pod, Objects: o}, o
}

const aClaim = `persistentVolumeClaim: {claimName: data}`

func resolve(r Resolver, have *Have) (*Want, error) { return r.Resolve(Uses(r.Pod)[0], have) }

func TestAClaimIsUsedOnlyIfItIsSoundlyBound(t *testing.T) {
	for text, spoil := range map[string]func(*corev1.Pod, *objects){
		"claim data does not exist": func(_ *corev1.Pod, o *objects) { o.claim = nil },
		"is being deleted":          func(_ *corev1.Pod, o *objects) { o.claim.DeletionTimestamp = &metav1.Time{} },
		"claim data is not bound":   func(_ *corev1.Pod, o *objects) { o.claim.Status.Phase = corev1.ClaimLost },
		"pv of claim data does not": func(_ *corev1.Pod, o *objects) { o.volume = nil },
		"lacks the claim's UID":     func(_ *corev1.Pod, o *objects) { o.volume.Spec.ClaimRef.UID = "" },
		"does not serve iscsi": func(_ *corev1.Pod, o *objects) {
			o.volume.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{ISCSI: &corev1.ISCSIPersistentVolumeSource{}}
		},
		"lists Persistent among": func(_ *corev1.Pod, o *objects) {
			o.driver.Spec.VolumeLifecycleModes = []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral}
		},
		"listed under volumeDevices": func(p *corev1.Pod, _ *objects) {
			p.Spec.InitContainers = []corev1.Container{{VolumeDevices: []corev1.VolumeDevice{{Name: "v"}}}}
		},
	} {
		r, o := resolver(t, aClaim)
		sound, err := resolve(r, nil)
		if err != nil {
			t.Fatal(err)
		}
		spoil(r.Pod, o)
		if want, err := resolve(r, nil); want != nil || !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("want the error %q, got %v", text, err)
		}
		if want, err := resolve(r, &Have{Mount: sound.Mount, Phase: Mounted}); err != nil || !want.Same(sound.Mount) {
			t.Errorf("%s: a mounted volume is not kept: %+v, %v", text, want, err)
		}
	}
}

func TestOnlyVolumesThatAContainerUsesAreSetUp(t *testing.T) {
	pod := decode[corev1.Pod](t, `spec:
  volumes: [{name: unused}, {name: init}, {name: debug}, {name: mixed}]
  initContainers: [{name: a, volumeMounts: [{name: init, mountPath: /a, readOnly: true}, {name: mixed, mountPath: /b}]}]
  containers: [{name: b, volumeMounts: [{name: mixed, mountPath: /b, readOnly: true}]}]
  ephemeralContainers: [{name: c, volumeDevices: [{name: debug, devicePath: /c}]}]`)
	readOnly := map[string]bool{}
	for _, use := range Uses(pod) {
		readOnly[use.Volume.Name] = use.ReadOnly
	}
	if diff := cmp.Diff(map[string]bool{"init": true, "debug": false, "mixed": false}, readOnly); diff != "" {
		t.Error(diff)
	}
}

func TestFSGroupFollowsTheDriversPolicy(t *testing.T) {
	for _, c := range []struct {
		policy  storagev1.FSGroupPolicy
		fsType  string
		mode    corev1.PersistentVolumeAccessMode
		applied bool
	}{
		{storagev1.FileFSGroupPolicy, "", corev1.ReadWriteMany, true},
		{storagev1.NoneFSGroupPolicy, "ext4", corev1.ReadWriteOnce, false},
		{storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, "ext4", corev1.ReadWriteOnce, true},
		{storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, "", corev1.ReadWriteOnce, false},
		{storagev1.ReadWriteOnceWithFSTypeFSGroupPolicy, "ext4", corev1.ReadWriteMany, false},
	} {
		r, o := resolver(t, aClaim)
		o.driver.Spec.FSGroupPolicy, o.volume.Spec.CSI.FSType, o.volume.Spec.AccessModes[0] = &c.policy, c.fsType, c.mode
		if want, err := resolve(r, nil); err != nil || (want.FSGroup != nil) != c.applied {
			t.Errorf("%+v: got %+v, %v", c, want, err)
		}
	}
}

func TestADriverWithNoObjectNeedsAttachment(t *testing.T) {
	for attachment, blocked := range map[string]string{
		`status: {attached: true}`:                                                          "",
		`status: {attached: false, attachError: {message: no!}}`:                            "failed: no!",
		`{metadata: {deletionTimestamp: "2020-01-01T00:00:00Z"}, status: {attached: true}}`: "being deleted",
	} {
		r, o := resolver(t, aClaim)
		o.driver, o.attachment = nil, decode[storagev1.VolumeAttachment](t, attachment)
		want, err := resolve(r, nil)
		if err != nil || !want.Attached || !strings.Contains(want.Blocked, blocked) || (want.Blocked == "") != (blocked == "") {
			t.Errorf("%s: got %+v, %v", attachment, want, err)
		}
	}
}

func TestOnlyAWritableVolumeGrows(t *testing.T) {
	for source, grows := range map[string]bool{aClaim: true, `persistentVolumeClaim: {claimName: data, readOnly: true}`: false} {
		r, o := resolver(t, source)
		o.volume.Spec.Capacity = *decode[corev1.ResourceList](t, `storage: 2Gi`)
		if want, err := resolve(r, nil); err != nil || want.Grow != grows {
			t.Errorf("%s: got %+v, %v", source, want, err)
		}
	}
}

func TestProjectedFiles(t *testing.T) {
	r, _ := resolver(t, `projected: {defaultMode: 0400, sources: [{configMap: {name: c}},
		{configMap: {name: c, optional: true, items: [{key: a, path: x/./y, mode: 0755}, {key: absent, path: z}]}},
		{serviceAccountToken: {path: token}},
		{downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}},
			{path: one, fieldRef: {fieldPath: "metadata.labels['a']"}},
			{path: cpu, resourceFieldRef: {containerName: app, resource: requests.cpu}},
			{path: milli, resourceFieldRef: {containerName: app, resource: limits.cpu, divisor: 1m}},
			{path: memory, resourceFieldRef: {containerName: app, resource: requests.memory, divisor: 1Mi}}]}}]}`)
	want, err := resolve(r, nil)
	if err != nil {
		t.Fatal(err)
	}
	file := func(text string, mode fs.FileMode) File { return File{Data: []byte(text), Mode: mode} }
	if diff := cmp.Diff(map[string]File{
		"a": file("text", 0o440), "b": file("\x00", 0o440), "x/y": file("text", 0o755), "token": file("token", 0o640),
		"labels": file("a=\"z\"\nb=\"x\\ny\"", 0o440), "one": file("z", 0o440),
		"cpu": file("1", 0o440), "milli": file("4000", 0o440), "memory": file("2", 0o440),
	}, want.Files); diff != "" {
		t.Error(diff)
	}
}

func TestWhatCannotBeServedIsNamed(t *testing.T) {
	for source, text := range map[string]string{
		`configMap: {name: c, items: [{key: absent, path: z}]}`:        `no key "absent"`,
		`configMap: {name: c, items: [{key: a, path: ../up}]}`:         "not allowed",
		`configMap: {name: c, items: [{key: a, path: ..data}]}`:        "not allowed",
		`configMap: {name: c, items: [{key: a, path: /etc/a}]}`:        "relative path",
		`projected: {sources: [{clusterTrustBundle: {path: ca.pem}}]}`: "clusterTrustBundle",
		`emptyDir: {medium: HugePages}`:                                "HugePages",
		`image: {reference: example}`:                                  "does not serve image volumes",
		`csi: {driver: disk.example.com}`:                              "lists Ephemeral among",
	} {
		r, _ := resolver(t, source)
		if _, err := resolve(r, nil); !strings.Contains(fmt.Sprint(err), text) {
			t.Errorf("%s: want %q, got %v", source, text, err)
		}
	}
}

func TestVariablesInASubPath(t *testing.T) {
	env := []corev1.EnvVar{{Name: "A", Value: "a"}, {Name: "B", Value: "$(A)b"}, {Name: "SECRET", ValueFrom: &corev1.EnvVarSource{}}}
	for text, want := range map[string]string{"$(B)/$(A)": "ab/a", "$$(A)": "$(A)", "$(A": "$(A", "x/$(SECRET)": "", "x/$(NONE)": ""} {
		if got, err := expand(text, &corev1.Pod{}, env); got != want || (err != nil) != (want == "") {
			t.Errorf("%q gives %q, %v; want %q", text, got, err, want)
		}
	}
}

func FuzzSubPathStaysInside(f *testing.F) {
	f.Add("$(A)/x", "..", "metadata.name")
	f.Add("$(B)$(A)", "$(B)$(B)", "metadata.labels['a']")
	f.Fuzz(func(t *testing.T, expression, value, field string) {
		r, _ := resolver(t, `emptyDir: {}`)
		container := &r.Pod.Spec.Containers[0]
		container.VolumeMounts[0].SubPathExpr = expression
		container.Env = []corev1.EnvVar{
			{Name: "B", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: field}}},
			{Name: "A", Value: value},
		}
		if want, err := resolve(r, nil); err == nil && expression != "" {
			if joined := path.Join("/volume", want.SubPaths[0].Path); !strings.HasPrefix(joined+"/", "/volume/") {
				t.Errorf("the subPath leads to %s", joined)
			}
		}
	})
}

func FuzzAFileStaysInsideItsVolume(f *testing.F) {
	f.Add("a/b", "metadata.annotations['a']", "limits.cpu")
	f.Add("a/../..data", "metadata.labels", "requests.memory")
	f.Fuzz(func(t *testing.T, name, field, resource string) {
		r, _ := resolver(t, `downwardAPI: {}`)
		r.Pod.Spec.Volumes[0].DownwardAPI.Items = []corev1.DownwardAPIVolumeFile{
			{Path: name, FieldRef: &corev1.ObjectFieldSelector{FieldPath: field}},
			{
				Path:             "amount",
				ResourceFieldRef: &corev1.ResourceFieldSelector{ContainerName: r.Pod.Spec.Containers[0].Name, Resource: resource},
			},
		}
		want, err := resolve(r, nil)
		if err != nil {
			return
		}
		for name := range want.Files {
			// Names that begin with two dots are the agent's own.
			if joined := path.Join("/volume", name); !strings.HasPrefix(joined, "/volume/") || strings.HasPrefix(joined, "/volume/..") {
				t.Errorf("a file is at %s", joined)
			}
		}
	})
}

func TestStatusIsWrittenOnlyWhenItChanges(t *testing.T) {
	pod := decode[corev1.Pod](t, `spec: {containers: [{name: app}], readinessGates: [{conditionType: gate}]}`)
	step := func(progress Progress, want string) {
		t.Helper()
		got := "unchanged"
		if status, changed := Status(pod, progress, metav1.Time{}); changed {
			pod.Status = *status
			got = fmt.Sprint(status.Phase, " ", status.Conditions[2].Status)
		}
		if got != want {
			t.Errorf("progress %d: got %s, want %s", progress, got, want)
		}
	}
	step(Incomplete, "unchanged")
	step(Complete, "Running False")
	pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: "gate", Status: corev1.ConditionTrue})
	step(Complete, "Running True")
	step(Complete, "unchanged")
	step(Incomplete, "Running False")
	pod.Status.Phase = corev1.PodSucceeded
	step(Complete, "unchanged")
}

func TestAPodLeftHalfDeletedIsDeletedAgain(t *testing.T) {
	for metadata, want := range map[string]bool{
		`deletionGracePeriodSeconds: 30, finalizers: [a]`: true,
		`deletionGracePeriodSeconds: 0`:                   true,
		`deletionGracePeriodSeconds: 0, finalizers: [a]`:  false,
	} {
		pod := decode[corev1.Pod](t, `metadata: {deletionTimestamp: "2020-01-01T00:00:00Z", `+metadata+`}`)
		if Removable(pod, Released) != want || Removable(pod, Unknown) {
			t.Errorf("%s: want %v, and only once it is released", metadata, want)
		}
	}
}
