// Package quota explains claims that a ResourceQuota, or another refusal, keeps from being created.
package quota

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
)

// StatefulSet explains claims that a quota keeps from being created. Neither
// they nor their pod exist, so nothing else would show them.
func StatefulSet(w *world.World, set *appsv1.StatefulSet) *report.Finding {
	if !w.Sees(input.KindClaim) && !input.Draft(set) || set.DeletionTimestamp != nil {
		return nil
	}
	needed := corev1.ResourceList{}
	var at report.Focus
	for pod := range input.ReplicasOf(set) {
		for i := range set.Spec.VolumeClaimTemplates {
			template := &set.Spec.VolumeClaimTemplates[i]
			if claim := w.Claim(set.Namespace, template.Name+"-"+pod); claim == nil || input.Draft(claim) {
				charge(w, needed, template)
				if at.ClaimName == "" {
					at.ClaimName = template.Name + "-" + pod
				}
			}
		}
	}
	if len(needed) == 0 {
		return nil
	}
	wanted := prose.Count(int(ptr.Deref(set.Spec.Replicas, 1)), "pod")
	at.Extra = &report.Link{Role: report.RoleStatefulSet, Name: set.Name, State: fmt.Sprintf("%d of %s", set.Status.Replicas, wanted)}

	for _, quota := range w.Quotas[set.Namespace] {
		excess, limits := excess(w, quota, needed)
		if len(excess) > 0 {
			var patch struct {
				Spec corev1.ResourceQuotaSpec `json:"spec"`
			}
			patch.Spec.Hard = limits
			return report.New(report.QuotaExceeded, set, at, report.RoleClaim,
				"quota %s has no room for the claims that the StatefulSet still needs: %s", quota.Name, strings.Join(excess, "; ")).Fix(
				report.Fix{Description: "raise the quota",
					Command: remedy.Kubectl(w, "patch", quota, "--type=merge", "-p", string(remedy.Encode(patch)))},
				report.Fix{
					Description: "run fewer replicas, or delete claims that are no longer needed",
					Warning: "Deleting a claim can destroy its data. " +
						"So can fewer replicas, if the retention policy has whenScaled: Delete.",
				})
		}
	}
	event := w.LastEvent(set, world.Because("FailedCreate"))
	if event != nil && strings.Contains(event.Message, "quota") && !w.Sees(input.KindQuota) {
		return report.New(report.QuotaExceeded, set, at, report.RoleClaim, "%s", event.Message).
			Fix(report.Fix{Description: "ask an administrator to raise the quota"})
	}
	if event != nil && !strings.Contains(event.Message, "quota") && strings.Contains(event.Message, at.ClaimName) {
		return report.New(report.ClaimNotCreated, set, at, report.RoleClaim,
			"%s", prose.Event("the StatefulSet's", event)).Fix(remedy.Inspect(w, set,
			"put right what the error names; volumeClaimTemplates cannot be edited, "+
				"so delete the StatefulSet with --cascade=orphan, which keeps its pods and claims, and create it again"))
	}
	return nil
}

// excess describes each limit of a quota that needed would pass, and returns the limits that would do.
func excess(w *world.World, quota *corev1.ResourceQuota, needed corev1.ResourceList) (excess []string, limits corev1.ResourceList) {
	if len(quota.Spec.Scopes) > 0 || quota.Spec.ScopeSelector != nil {
		return nil, nil
	}
	used := quota.Status.Used
	if used == nil {
		used = corev1.ResourceList{}
		for _, claim := range w.Claims {
			if claim.Namespace == quota.Namespace && !input.Draft(claim) {
				charge(w, used, claim)
			}
		}
	}
	limits = corev1.ResourceList{}
	for _, name := range slices.Sorted(maps.Keys(needed)) {
		need, inUse := needed[name], used[name]
		total := input.Sum(need, inUse)
		hard, limited := quota.Spec.Hard[name]
		if limited && amount.Compare(total, hard) > 0 {
			excess = append(excess, fmt.Sprintf("%s is limited to %s, with %s used and %s more needed", name, &hard, &inUse, &need))
			limits[name] = total
		}
	}
	return excess, limits
}

// charge adds what a claim counts for in a quota.
func charge(w *world.World, total corev1.ResourceList, claim *corev1.PersistentVolumeClaim) {
	add := func(name string, more resource.Quantity) {
		total[corev1.ResourceName(name)] = input.Sum(more, total[corev1.ResourceName(name)])
	}
	one := *resource.NewQuantity(1, resource.DecimalSI)
	class := storagehelpers.GetPersistentVolumeClaimClass(claim)
	defaultClass := w.Binder.DefaultClass()
	if defaultClass != nil && !storagehelpers.PersistentVolumeClaimHasClass(claim) {
		class = defaultClass.Name
	}
	add("count/persistentvolumeclaims", one)
	for _, prefix := range []string{"", class + ".storageclass.storage.k8s.io/"} {
		add(prefix+"persistentvolumeclaims", one)
		add(prefix+"requests.storage", *claim.Spec.Resources.Requests.Storage())
	}
}
