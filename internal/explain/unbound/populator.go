package unbound

import (
	"cmp"
	"fmt"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// populated explains a claim whose source is of a kind that no provisioner reads. It returns nil for any other.
func populated(w *world.World, claim *corev1.PersistentVolumeClaim) *report.Finding {
	local := claim.DeepCopy()
	if ref := local.Spec.DataSourceRef; ref != nil {
		ref.Namespace = nil // The rule takes no source from another namespace, though a populator may.
	}
	if source, _ := provisioning.SourceOf(local); source.Kind != provisioning.FromPopulator {
		return nil
	}
	ref := ptr.Deref(claim.Spec.DataSourceRef, corev1.TypedObjectReference{})
	if source := claim.Spec.DataSource; source != nil {
		ref = corev1.TypedObjectReference{APIGroup: source.APIGroup, Kind: source.Kind, Name: source.Name}
	}
	group := ptr.Deref(ref.APIGroup, "")
	source := input.Ref{Kind: ref.Kind, Namespace: cmp.Or(ptr.Deref(ref.Namespace, ""), claim.Namespace), Name: ref.Name}
	finding := w.ClaimFinding(report.WaitsForPopulator, claim, report.RoleSource,
		"%s %s must fill the claim, through the populator of %s; the provisioner leaves such a claim alone", ref.Kind, ref.Name, group)
	finding.At.Extra = &report.Link{Role: report.RoleSource, Name: ref.Name, State: ref.Kind + ", not read"}
	if ref.Kind == input.KindSnapshot {
		finding.Cause = report.SourceUnusable
		finding.Message = fmt.Sprintf("the claim's source has the apiGroup %q, so it is not taken for a snapshot", group)
		return finding.Fix(report.Fix{Description: "create the claim again with the apiGroup " + snapshotv1.GroupName})
	}
	if input.Draft(claim) {
		w.NotChecked(claim, "the filling of", "that is up to the populator of "+ref.Kind)
		return nil
	}
	warns := func(e *corev1.Event) bool { return e.Type == corev1.EventTypeWarning }
	if event := w.LastEvent(claim, warns); event != nil {
		finding.Message += "; " + prose.Event("the claim's", event)
	}
	if event := w.LastEventOf(source, warns); event != nil {
		finding.Message += "; " + prose.Event("its", event)
	}
	resource := strings.ToLower(ref.Kind) + "." + group
	return finding.Fix(report.Fix{
		Description: fmt.Sprintf("see whether %s %s exists and has data to give, in its status and events", ref.Kind, ref.Name),
		Command:     remedy.Command(w, "describe", "-n", source.Namespace, "--", resource+"/"+ref.Name),
	}, report.Fix{
		Description: "if that kind is unknown, or nothing acts on the object, install or repair the controller of " + group,
	}, report.Fix{
		Description: "if the claim needs no data, create it again with no dataSource or dataSourceRef",
		Warning:     "It then starts empty.",
	})
}
