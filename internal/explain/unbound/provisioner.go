package unbound

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// waitsForProvisioner explains a claim that the binder hands to a provisioner.
// What the objects prove comes first, then what the provisioner has said.
func waitsForProvisioner(w *world.World, claim *corev1.PersistentVolumeClaim, step binding.Step) *report.Finding {
	class := w.Classes[storagehelpers.GetPersistentVolumeClaimClass(step.Claim)]
	provisioner := world.ProvisionerOf(class)
	if finding := cmp.Or(populated(w, claim), refused(w, claim, step.Claim, class), provisionerFailed(w, claim, class)); finding != nil {
		return finding
	}
	if finding := badParameters(w, claim, class); finding != nil || input.Draft(claim) {
		return finding
	}

	finding := w.ClaimFinding(report.WaitsForProvisioner, claim, report.RoleVolume, "%s", step.Message)
	logs := remedy.Inspect(w, claim, "if this lasts, find the pod of "+provisioner+" and read its log")
	node := claim.Annotations[storagehelpers.AnnSelectedNode]
	switch {
	case node != "" && w.Sees(input.KindNode) && w.Nodes[node] == nil:
		return w.ClaimFinding(report.ProvisioningFailed, claim, report.RoleNode,
			"the claim is to be provisioned on node %s, which does not exist", node).
			Fix(reschedule(w, claim))
	case node != "" && w.Registered[provisioner] && !w.HasDriver(node, provisioner):
		return w.ClaimFinding(report.DriverNotOnNode, claim, report.RoleNode,
			"the claim is to be provisioned on node %s, where driver %s is not registered", node, provisioner).
			Fix(remedy.StartDriver(w, provisioner, node), reschedule(w, claim))
	case w.LastEvent(claim, world.Because("Provisioning")) != nil:
		finding.Message = fmt.Sprintf("provisioner %s has begun to create the volume, and has reported no error", provisioner)
	case !w.Registered[provisioner] && (w.Sees(input.KindCSINode) || w.Sees(input.KindEvent)):
		return provisionerAbsent(w, claim, provisioner)
	case !provisioning.Provisioner{Driver: provisioner}.AskedBy(claim):
		return w.ClaimFinding(report.WaitsForBinder, claim, report.RoleClaim,
			"the volume controller has not handed the claim to provisioner %s yet", provisioner).
			Fix(remedy.CheckController(w, claim))
	case w.Sees(input.KindEvent) && !w.Offline:
		age := duration.HumanDuration(w.Now.Sub(claim.CreationTimestamp.Time))
		finding.Message += fmt.Sprintf("; the claim is %s old and the provisioner has not answered", age)
	}
	return finding.Fix(logs)
}

func provisionerAbsent(w *world.World, claim *corev1.PersistentVolumeClaim, provisioner string) *report.Finding {
	var signs []string
	if w.Sees(input.KindEvent) {
		signs = append(signs, "it has not answered the claim")
	}
	if w.Sees(input.KindCSINode) {
		signs = append(signs, "no node has registered a driver of that name")
	}
	finding := w.ClaimFinding(report.ProvisionerAbsent, claim, report.RoleClass, "nothing seems to run provisioner %s: %s%s",
		provisioner, strings.Join(signs, ", and "), prose.DidYouMean(provisioner, slices.Collect(maps.Keys(w.Registered))))
	class := usableClass(w, claim, provisioner)
	if class != nil && proven(w, class) {
		finding.Fix(remedy.UseClass(w, claim, class.Name))
	}
	return finding.Fix(remedy.Inspect(w, claim, "install "+provisioner+", or find out why its pods do not run"))
}

// refused applies the provisioner's own rules. handed is the claim as the binder hands it over.
func refused(w *world.World, claim, handed *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *report.Finding {
	provisioner := provisioning.Provisioner{Driver: world.ProvisionerOf(class)}
	source, err := provisioning.SourceOf(claim)
	if err != nil {
		return nil // Other provisioners take a source in another namespace.
	}
	step, reason := provisioner.ForClaim(handed, class)
	if step == provisioning.Refuse {
		finding := w.ClaimFinding(report.ProvisioningFailed, claim, report.RoleClaim, "%s", reason)
		nearest := w.Stock.Nearest(claim)
		if len(nearest) > 0 && len(nearest[0].Lacks) == 1 && !nearest[0].Fails(binding.CheckSelector) {
			finding.Fix(remedy.TakeVolume(w, claim, nearest[0])...)
		}
		return finding.Fix(remedy.DropSelector(w, claim))
	}
	switch source.Kind {
	case provisioning.FromSnapshot:
		return unusableSnapshot(w, claim, source, provisioner.Driver)
	case provisioning.FromClaim:
		return unusableOriginal(w, claim, source, provisioner.Driver)
	}
	return nil
}

func provisionerFailed(w *world.World, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *report.Finding {
	event := w.LastEvent(claim, func(e *corev1.Event) bool {
		// The binder gives the same reason while a class is missing.
		return e.Reason == "ProvisioningFailed" && cmp.Or(e.Source.Component, e.ReportingController) != "persistentvolume-controller"
	})
	if event == nil {
		return nil
	}
	provisioner := world.ProvisionerOf(class)
	if finding := misfit(w, claim, class, event.Message); finding != nil {
		return finding
	}
	finding := w.ClaimFinding(report.ProvisioningFailed, claim, report.RoleVolume, "provisioner %s reports: %s", provisioner, event.Message)
	if strings.Contains(event.Message, "ResourceExhausted") || strings.Contains(event.Message, "has no room") {
		finding.Cause = report.NoCapacity
		finding.Fix(report.Fix{Description: "free or add storage for " + provisioner + ", which then tries again, " +
			"or create the claim again with a smaller request"})
	} else {
		finding.Fix(report.Fix{
			Description: "put right what the error names, and the provisioner tries again by itself; " +
				"if it is a parameter of the class, that cannot be edited, so delete the class and create it again",
			Command: remedy.Kubectl(w, "get", class, "-o", "yaml"),
		})
	}
	other := usableClass(w, claim, provisioner)
	if other != nil && proven(w, other) {
		finding.Fix(remedy.UseClass(w, claim, other.Name))
	}
	return finding
}

func badParameters(w *world.World, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *report.Finding {
	if finding := misfit(w, claim, class, ""); finding != nil {
		return finding
	}
	translated, _, err := migration.Plugins{}.Class(class)
	if err == nil {
		_, err = provisioning.NewOrder(world.ProvisionerOf(class), claim, translated, provisioning.Settings{})
	}
	if err == nil {
		return nil
	}
	return w.ClaimFinding(report.ProvisioningFailed, claim, report.RoleClass, "%v", err).
		Fix(report.Fix{Description: "correct the parameters of class " + class.Name + "; " +
			"they cannot be edited, so delete the class and create it again, which leaves its volumes alone"})
}

// proven reports whether there is any sign that a class works.
func proven(w *world.World, class *storagev1.StorageClass) bool {
	return class == w.Binder.DefaultClass() || w.Registered[world.ProvisionerOf(class)]
}

func reschedule(w *world.World, claim *corev1.PersistentVolumeClaim) report.Fix {
	return report.Fix{Description: "let the scheduler choose again",
		Command: remedy.Kubectl(w, "annotate", claim, storagehelpers.AnnSelectedNode+"-")}
}
