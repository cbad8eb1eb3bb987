// Package health explains a volume that is bound but does not serve: it is full, or its filesystem has failed.
//
// A node's reading is the best evidence. Without one there are events, and the last words of containers.
package health

import (
	"cmp"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/usage"
)

// Claim returns what is wrong inside a bound claim's volume, and notes what it could not find out.
func Claim(w *world.World, claim *corev1.PersistentVolumeClaim) []*report.Finding {
	if input.Draft(claim) {
		return nil
	}
	reading, read := w.Usage.Claims[binding.KeyOf(claim)]
	findings := []*report.Finding{full(w, claim, reading), cmp.Or(reported(w, claim, reading), complained(w, claim, reading))}
	if !reading.Bytes.Known() && findings[0] == nil {
		findings[0] = growthStopped(w, claim)
	}
	pod := pick.First(w.Mounters(claim), func(pod *corev1.Pod) bool { return !world.Starting(pod) })
	switch {
	case world.IsBlock(claim.Spec.VolumeMode), read && reading.HealthKnown:
	case pod == nil && len(w.ActiveUsers(claim)) == 0 && w.Sees(input.KindPod):
		w.NotChecked(claim, both, "only a mounted volume can be measured")
	case pod == nil && w.Sees(input.KindPod): // What keeps its pods from starting is told of them.
	case w.Offline:
		w.Sees(input.KindEvent)
		w.NotChecked(claim, both, "a dump has no statistics")
	case pod == nil:
		w.NotChecked(claim, both, "the pods that say which node to ask cannot be seen")
	case read && reading.Bytes.Known():
		w.NotChecked(claim, "the filesystem of", "the node reports no health, so only events were read")
	default:
		w.NotChecked(claim, both, silence(w, pod.Spec.NodeName))
	}
	return findings
}

const both = "the free space, inodes and filesystem of"

func silence(w *world.World, node string) string {
	switch err := w.Usage.Silent[node]; {
	case errors.Is(err, usage.ErrForbidden):
		return "statistics need the right to get nodes/proxy"
	case err != nil:
		return fmt.Sprintf("node %s gave no statistics (%v)", node, err)
	default:
		return "the node has no figures yet, or the driver gives none"
	}
}
