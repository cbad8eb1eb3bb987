//go:build linux

package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/programs"
	sandboxchart "github.com/stowage/stowage/internal/sandbox/chart"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestTheSandboxHasTheChartsRolesAndPolicies(t *testing.T) {
	t.Parallel()
	output, err := helm(t, "template", "stowage", chartDir, "--kube-version="+programs.Version, "--namespace="+sandboxchart.Namespace,
		"--set=autoGrow.otherDrivers=true",
		"--set=controller.enabled=true,controller.recycle=true,snapshots.enabled=true,agents={stowage}")
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	rendered, err := manifest.Parse("helm template", strings.NewReader(output))
	must.Do(t, err)
	var shipped []*unstructured.Unstructured
	for _, object := range rendered {
		// These say what users may do, and the sandbox's one user is its administrator.
		if slices.Contains([]string{"stowage-restore", "stowage-move", "stowage-schedules-view"}, object.Name) {
			continue
		}
		groups := []string{"rbac.authorization.k8s.io", "admissionregistration.k8s.io"}
		if slices.Contains(groups, object.GVK.Group) || object.GVK.Kind == "CSIDriver" || object.GVK.Kind == "ServiceAccount" {
			body := new(unstructured.Unstructured)
			must.Do(t, object.Decode(&body.Object))
			shipped = append(shipped, body)
		}
	}
	built, err := sandboxchart.Objects()
	must.Do(t, err)
	if diff := cmp.Diff(essentials(shipped), essentials(built)); diff != "" {
		t.Errorf("internal/sandbox/chart differs from the chart (-chart +sandbox):\n%s", diff)
	}
}

func essentials(objects []*unstructured.Unstructured) map[string]*unstructured.Unstructured {
	byName := map[string]*unstructured.Unstructured{}
	for _, object := range objects {
		name := object.GetKind() + "/" + object.GetNamespace() + "/" + object.GetName()
		delete(object.Object, "metadata")
		delete(object.Object, "status")
		// The chart names each agent, and in the sandbox every node is one.
		if name == "ClusterRoleBinding//stowage-agent" {
			delete(object.Object, "subjects")
		}
		byName[name] = object
	}
	return byName
}
