package adopt

import (
	"cmp"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/stowage/stowage/internal/manifest"
)

// workload is a Deployment, StatefulSet or DaemonSet.
type workload struct {
	manifest.Object
	pod corev1.PodSpec
	// surges says that a rollout starts a new pod before it stops an old one.
	surges bool
	found  []*sidecar
	notes  []string
}

// readWorkload returns nil for an object of another kind.
func readWorkload(object manifest.Object) (*workload, error) {
	if object.GVK.Group != appsv1.GroupName || !slices.Contains([]string{"Deployment", "StatefulSet", "DaemonSet"}, object.GVK.Kind) {
		return nil, nil
	}
	var parts struct {
		Spec struct {
			Strategy appsv1.DeploymentStrategy `json:"strategy"`
			Template struct {
				Spec corev1.PodSpec `json:"spec"`
			} `json:"template"`
		} `json:"spec"`
	}
	if err := object.DecodeKnown(&parts); err != nil {
		return nil, err
	}
	w := &workload{
		Object: object, pod: parts.Spec.Template.Spec,
		surges: object.GVK.Kind == "Deployment" && parts.Spec.Strategy.Type != appsv1.RecreateDeploymentStrategyType,
	}
	for _, container := range w.pod.InitContainers {
		if kindOf(container) != "" {
			return nil, object.Errorf("the sidecar %s is among the initContainers: move it to the containers", container.Name)
		}
	}
	for i, container := range w.pod.Containers {
		if kind := kindOf(container); kind != "" {
			w.found = append(w.found, &sidecar{Container: container, kind: kind, index: i})
		}
	}
	if len(w.found) > 0 && w.Name == "" {
		return nil, object.Errorf("metadata.name is missing")
	}
	return w, nil
}

func (w *workload) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(w.notes, note) {
		w.notes = append(w.notes, note)
	}
}

func (w *workload) account() string {
	return cmp.Or(w.pod.ServiceAccountName, w.pod.DeprecatedServiceAccount, "default")
}

// apply edits the whole object and not a decoded one, so that it keeps the fields that this program does not know.
func (p *plan) apply(whole map[string]any, container corev1.Container) error {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&container)
	if err != nil {
		return err
	}
	path := []string{"spec", "template", "spec", "containers"}
	old, _, err := unstructured.NestedSlice(whole, path...)
	if err != nil {
		return err
	}
	var containers []any
	for i, one := range old {
		if !slices.ContainsFunc(p.sidecars, func(s *sidecar) bool { return s.index == i }) {
			containers = append(containers, one)
		}
	}
	if err := unstructured.SetNestedSlice(whole, append(containers, fields), path...); err != nil {
		return err
	}

	// The API server refuses this annotation for a container that the pod lacks.
	annotations, _, _ := unstructured.NestedFieldNoCopy(whole, "spec", "template", "metadata", "annotations")
	if annotations, ok := annotations.(map[string]any); ok {
		for _, s := range slices.Backward(p.sidecars) {
			key := corev1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix
			if profile, ok := annotations[key+s.Name]; ok {
				annotations[key+containerName] = profile
				delete(annotations, key+s.Name)
			}
		}
	}

	if !p.surges || p.all("leader-election") {
		return nil
	}
	p.notef("no lease keeps old and new pods apart, so the rollout now stops a pod before it starts one")
	// Changing the type to Recreate would clash with the rollingUpdate that the API server has filled in.
	return unstructured.SetNestedMap(whole, map[string]any{
		"type": "RollingUpdate", "rollingUpdate": map[string]any{"maxSurge": int64(0), "maxUnavailable": int64(1)},
	}, "spec", "strategy")
}
