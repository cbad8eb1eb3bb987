//go:build linux

package chart

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/programs"
	"github.com/stowage/stowage/internal/testkit/must"
)

func template(t *testing.T, values string) (string, error) {
	return helm(t, "template", "stowage", chartDir, "--kube-version="+programs.Version, "--set="+values)
}

func render(t *testing.T, values string) []manifest.Object {
	output, err := template(t, values)
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	objects, err := manifest.Parse("helm template", strings.NewReader(output))
	must.Do(t, err)
	return objects
}

// installed returns each object as "Kind/name", but for permissions and policies.
func installed(t *testing.T, values string) []string {
	var names []string
	for _, object := range render(t, values) {
		if !strings.HasPrefix(object.GVK.Group, "rbac.") && !strings.HasPrefix(object.GVK.Group, "admissionregistration.") {
			names = append(names, object.GVK.Kind+"/"+object.Name)
		}
	}
	return slices.Sorted(slices.Values(names))
}

func TestValuesChooseWhatIsInstalled(t *testing.T) {
	t.Parallel()
	driver := []string{
		"CSIDriver/stowage.local", "CustomResourceDefinition/volumerestores.stowage.local",
		"DaemonSet/stowage-driver", "ServiceAccount/stowage-driver",
	}
	withoutMoves := append([]string{"StorageClass/stowage"}, driver...)
	driver = append(driver,
		"CustomResourceDefinition/volumemoves.stowage.local", "CustomResourceDefinition/volumetransfers.stowage.local",
		"Deployment/stowage-controller", "PodDisruptionBudget/stowage-controller", "ServiceAccount/stowage-controller")
	for values, want := range map[string][]string{
		"moves.enabled=false,autoGrow.enabled=false": withoutMoves,
		"": append([]string{"StorageClass/stowage"}, driver...),
		"storageClasses.stowage=null,storageClasses.local-path.default=true": append([]string{"StorageClass/local-path"}, driver...),
		"snapshots.enabled=true,snapshots.controller=false,snapshots.definitions=false": append([]string{
			"StorageClass/stowage", "VolumeSnapshotClass/stowage", "CustomResourceDefinition/snapshotschedules.stowage.local"}, driver...),
		"driver.enabled=false,controller.enabled=true": {
			"Deployment/stowage-controller", "PodDisruptionBudget/stowage-controller", "ServiceAccount/stowage-controller"},
		"monitoring.enabled=true,monitoring.operator=true,monitoring.dashboard=true": append([]string{
			"StorageClass/stowage", "ConfigMap/stowage-dashboard", "PodMonitor/stowage", "PrometheusRule/stowage",
			"Secret/stowage-metrics-reader", "ServiceAccount/stowage-metrics-reader"}, driver...),
	} {
		if diff := cmp.Diff(slices.Sorted(slices.Values(want)), installed(t, values)); diff != "" {
			t.Errorf("with %q (-want +got):\n%s", values, diff)
		}
	}
}

func driverPod(t *testing.T, values string) corev1.PodSpec {
	objects := render(t, values)
	var daemons appsv1.DaemonSet
	must.Do(t, objects[slices.IndexFunc(objects, func(o manifest.Object) bool { return o.GVK.Kind == "DaemonSet" })].Decode(&daemons))
	return daemons.Spec.Template.Spec
}

// The tests that run the containers as processes cannot miss a mount, because a
// process sees the whole host. Under containerd the driver needs each of these.
func TestTheDriverIsGivenTheHostPathsThatItWrites(t *testing.T) {
	t.Parallel()
	pod := driverPod(t, "driver.kubeletDir=/kubelet,driver.store=/store")

	got := map[string]corev1.MountPropagationMode{}
	for _, mount := range pod.Containers[0].VolumeMounts {
		if !mount.ReadOnly && sourceOf(pod, mount) == mount.MountPath {
			got[mount.MountPath] = ptr.Deref(mount.MountPropagation, corev1.MountPropagationNone)
		}
	}
	want := map[string]corev1.MountPropagationMode{
		"/dev":                               corev1.MountPropagationNone,
		"/sys":                               corev1.MountPropagationNone,
		"/store":                             corev1.MountPropagationNone,
		"/kubelet/plugins_registry":          corev1.MountPropagationNone,
		"/kubelet/plugins/stowage.local":     corev1.MountPropagationNone,
		"/kubelet/plugins/kubernetes.io/csi": corev1.MountPropagationBidirectional,
		"/kubelet/pods":                      corev1.MountPropagationBidirectional,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("writable paths that are the same as on the host (-want +got):\n%s", diff)
	}
}

func TestTheControllerHasTheDriversSELinuxTypeAndNoPrivilege(t *testing.T) {
	t.Parallel()
	// Null stands for an upgrade with --reuse-values from before the setting.
	for value, want := range map[string]*corev1.SELinuxOptions{"null": {Type: "spc_t"}, "": nil} {
		containers := driverPod(t, "driver.controllerSELinuxType="+value).Containers
		got := containers[slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == "controller" })].SecurityContext
		if !cmp.Equal(got.SELinuxOptions, want) || got.Privileged != nil || got.Capabilities.Drop[0] != "ALL" {
			t.Errorf("with %q it has %v", value, got)
		}
	}
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	t.Parallel()
	for values, named := range map[string]string{
		"controler.enabled=true":                      "controler",
		"driver.mode=lvm":                             "mode",
		"driver.store=volumes":                        "store",
		"driver.store=/":                              "store",
		"driver.kubeletDir=/var/lib/../..":            "kubeletDir",
		"controller.controllers={node-ipam}":          "controllers",
		"storageClasses.stowage.reclaimPolicy=retain": "reclaimPolicy",
		"monitoring.operator=true":                    "monitoring.enabled",
	} {
		if output, err := template(t, values); err == nil || !strings.Contains(output, named) {
			t.Errorf("%s gave %v, want an error that names %s:\n%.500s", values, err, named, output)
		}
	}
}

func TestTheManualTurnsOffWhatTheChartReplaces(t *testing.T) {
	var values struct {
		Controller struct{ Controllers []string }
	}
	content, err := os.ReadFile(filepath.Join(chartDir, "values.yaml"))
	must.Do(t, err)
	must.Do(t, yaml.Unmarshal(content, &values))
	if diff := cmp.Diff(localcluster.VolumeControllers, values.Controller.Controllers); diff != "" {
		t.Errorf("the chart's controllers (-want +got):\n%s", diff)
	}
	manual, err := os.ReadFile("../../docs/install.md")
	must.Do(t, err)
	off := "-" + strings.Join(localcluster.VolumeControllers, ",-")
	if n := strings.Count(string(manual), off); n != 2 {
		t.Errorf("docs/install.md has %s %d times, want it for kubeadm and for k3s", off, n)
	}
}
