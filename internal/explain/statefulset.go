package explain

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

	"github.com/stowage/stowage/internal/rules/amount"
)

// forStatefulSet explains claims that a quota keeps from being created. Neither
// they nor their pod exist, so nothing else would show them.
func (w *world) forStatefulSet(set *appsv1.StatefulSet) *Finding {
	if !w.sees(kindClaim) && !draft(set) || set.DeletionTimestamp != nil {
		return nil
	}
	needed := corev1.ResourceList{}
	var at focus
	for pod := range replicasOf(set) {
		for i := range set.Spec.VolumeClaimTemplates {
			template := &set.Spec.VolumeClaimTemplates[i]
			if claim := w.claim(set.Namespace, template.Name+"-"+pod); claim == nil || draft(claim) {
				w.charge(needed, template)
				if at.claimName == "" {
					at.claimName = template.Name + "-" + pod
				}
			}
		}
	}
	if len(needed) == 0 {
		return nil
	}
	wanted := count(int(ptr.Deref(set.Spec.Replicas, 1)), "pod")
	at.extra = &Link{Role: roleStatefulSet, Name: set.Name, State: fmt.Sprintf("%d of %s", set.Status.Replicas, wanted)}

	for _, quota := range w.quotas[set.Namespace] {
		excess, limits := w.excess(quota, needed)
		if len(excess) > 0 {
			var patch struct {
				Spec corev1.ResourceQuotaSpec `json:"spec"`
			}
			patch.Spec.Hard = limits
			return newFinding(QuotaExceeded, set, at, roleClaim,
				"quota %s has no room for the claims that the StatefulSet still needs: %s", quota.Name, strings.Join(excess, "; ")).fix(
				Fix{Description: "raise the quota", Command: w.kubectl("patch", quota, "--type=merge", "-p", string(encode(patch)))},
				Fix{
					Description: "run fewer replicas, or delete claims that are no longer needed",
					Warning: "Deleting a claim can destroy its data. " +
						"So can fewer replicas, if the retention policy has whenScaled: Delete.",
				})
		}
	}
	event := w.lastEvent(set, because("FailedCreate"))
	if event != nil && strings.Contains(event.Message, "quota") && !w.sees(kindQuota) {
		return newFinding(QuotaExceeded, set, at, roleClaim, "%s", event.Message).
			fix(Fix{Description: "ask an administrator to raise the quota"})
	}
	return nil
}

// excess describes each limit of a quota that needed would pass, and returns the limits that would do.
func (w *world) excess(quota *corev1.ResourceQuota, needed corev1.ResourceList) (excess []string, limits corev1.ResourceList) {
	if len(quota.Spec.Scopes) > 0 || quota.Spec.ScopeSelector != nil {
		return nil, nil
	}
	used := quota.Status.Used
	if used == nil {
		used = corev1.ResourceList{}
		for _, claim := range w.claims {
			if claim.Namespace == quota.Namespace && !draft(claim) {
				w.charge(used, claim)
			}
		}
	}
	limits = corev1.ResourceList{}
	for _, name := range slices.Sorted(maps.Keys(needed)) {
		need, inUse := needed[name], used[name]
		total := sum(need, inUse)
		hard, limited := quota.Spec.Hard[name]
		if limited && amount.Compare(total, hard) > 0 {
			excess = append(excess, fmt.Sprintf("%s is limited to %s, with %s used and %s more needed", name, &hard, &inUse, &need))
			limits[name] = total
		}
	}
	return excess, limits
}

// sum lets a vast quantity stand for the total, whose digits could take hours to work out.
func sum(a, b resource.Quantity) resource.Quantity {
	switch {
	case amount.Vast(a):
		return a
	case amount.Vast(b):
		return b
	}
	a = a.DeepCopy()
	a.Add(b)
	return a
}

// charge adds what a claim counts for in a quota.
func (w *world) charge(total corev1.ResourceList, claim *corev1.PersistentVolumeClaim) {
	add := func(name string, more resource.Quantity) {
		total[corev1.ResourceName(name)] = sum(more, total[corev1.ResourceName(name)])
	}
	one := *resource.NewQuantity(1, resource.DecimalSI)
	class := storagehelpers.GetPersistentVolumeClaimClass(claim)
	defaultClass := w.binder.DefaultClass()
	if defaultClass != nil && !storagehelpers.PersistentVolumeClaimHasClass(claim) {
		class = defaultClass.Name
	}
	add("count/persistentvolumeclaims", one)
	for _, prefix := range []string{"", class + ".storageclass.storage.k8s.io/"} {
		add(prefix+"persistentvolumeclaims", one)
		add(prefix+"requests.storage", *claim.Spec.Resources.Requests.Storage())
	}
}

// ofStatefulSet adds the findings of a StatefulSet's pods to a report, and returns the chains through its claims.
func (w *world) ofStatefulSet(set *appsv1.StatefulSet, report *Report) (views []focus) {
	for name := range replicasOf(set) {
		if pod := w.pods[key{Namespace: set.Namespace, Name: name}]; pod != nil {
			report.add(w.forPod(pod)...)
		}
		for _, template := range set.Spec.VolumeClaimTemplates {
			if claim := w.claim(set.Namespace, template.Name+"-"+name); claim != nil {
				views = append(views, w.around(claim))
			}
		}
	}
	return views
}
