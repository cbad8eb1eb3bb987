//go:build linux

package sandbox

import (
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// whyOmitted says why an object has no place in a cluster without containers. It is empty for one that has.
func whyOmitted(i item) string {
	events, isHook := i.body.GetAnnotations()["helm.sh/hook"]
	installs := slices.ContainsFunc(strings.Split(strings.ToLower(events), ","), func(event string) bool {
		return slices.Contains([]string{"pre-install", "post-install"}, strings.TrimSpace(event))
	})
	switch kind := i.GVK.GroupKind(); {
	case isHook && !installs:
		return "Helm does not install this hook"
	case isHook && (kind == schema.GroupKind{Kind: "Pod"} || kind == schema.GroupKind{Group: "batch", Kind: "Job"}):
		return "this Helm hook would never end, and would keep its volumes"
	case callsOnlyServices(i):
		return "the API server would call a Service that no container serves"
	}
	return ""
}

// callsOnlyServices is false for a webhook with a URL, which a program on this machine can serve.
func callsOnlyServices(i item) bool {
	switch i.GVK.Group {
	case "apiregistration.k8s.io":
		service, _, _ := unstructured.NestedMap(i.body.Object, "spec", "service")
		return service != nil
	case admissionv1.GroupName:
		var both admissionv1.ValidatingWebhookConfiguration
		return i.DecodeKnown(&both) == nil && len(both.Webhooks) > 0 &&
			!slices.ContainsFunc(both.Webhooks, func(w admissionv1.ValidatingWebhook) bool { return w.ClientConfig.Service == nil })
	}
	return false
}
