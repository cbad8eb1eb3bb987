package explain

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

	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// waitsForProvisioner explains a claim that the binder hands to a provisioner.
// What the objects prove comes first, then what the provisioner has said.
func (w *world) waitsForProvisioner(claim *corev1.PersistentVolumeClaim, step binding.Step) *Finding {
	class := w.classes[storagehelpers.GetPersistentVolumeClaimClass(step.Claim)]
	provisioner := provisionerOf(class)
	if finding := cmp.Or(w.refused(claim, step.Claim, class), w.provisionerFailed(claim, class)); finding != nil {
		return finding
	}
	if finding := w.badParameters(claim, class); finding != nil || draft(claim) {
		return finding
	}

	finding := w.claimFinding(WaitsForProvisioner, claim, roleVolume, "%s", step.Message)
	logs := w.findPods("if this lasts, find the pod of " + provisioner + " and read its log")
	node := claim.Annotations[storagehelpers.AnnSelectedNode]
	switch {
	case node != "" && w.sees(kindNode) && w.nodes[node] == nil:
		return w.claimFinding(ProvisioningFailed, claim, roleNode,
			"the claim is to be provisioned on node %s, which does not exist", node).
			fix(w.reschedule(claim))
	case node != "" && w.registered[provisioner] && !w.hasDriver(node, provisioner):
		return w.claimFinding(DriverNotOnNode, claim, roleNode,
			"the claim is to be provisioned on node %s, where driver %s is not registered", node, provisioner).
			fix(w.startDriver(provisioner, node), w.reschedule(claim))
	case w.lastEvent(claim, because("Provisioning")) != nil:
		finding.Message = fmt.Sprintf("provisioner %s has begun to create the volume, and has reported no error", provisioner)
	case !w.registered[provisioner] && (w.sees(kindCSINode) || w.sees(kindEvent)):
		return w.provisionerAbsent(claim, provisioner)
	case !provisioning.Provisioner{Driver: provisioner}.AskedBy(claim):
		return w.claimFinding(WaitsForBinder, claim, roleClaim,
			"the volume controller has not handed the claim to provisioner %s yet", provisioner).
			fix(w.checkController())
	case w.sees(kindEvent) && !w.offline:
		age := duration.HumanDuration(w.now.Sub(claim.CreationTimestamp.Time))
		finding.Message += fmt.Sprintf("; the claim is %s old and the provisioner has not answered", age)
	}
	return finding.fix(logs)
}

func (w *world) provisionerAbsent(claim *corev1.PersistentVolumeClaim, provisioner string) *Finding {
	var signs []string
	if w.sees(kindEvent) {
		signs = append(signs, "it has not answered the claim")
	}
	if w.sees(kindCSINode) {
		signs = append(signs, "no node has registered a driver of that name")
	}
	finding := w.claimFinding(ProvisionerAbsent, claim, roleClass, "nothing seems to run provisioner %s: %s%s",
		provisioner, strings.Join(signs, ", and "), didYouMean(provisioner, slices.Collect(maps.Keys(w.registered))))
	class := w.usableClass(claim, provisioner)
	if class != nil && w.proven(class) {
		finding.fix(w.useClass(claim, class.Name))
	}
	return finding.fix(w.findPods("install " + provisioner + ", or find out why its pods do not run"))
}

// refused applies the provisioner's own rules. handed is the claim as the binder hands it over.
func (w *world) refused(claim, handed *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *Finding {
	provisioner := provisioning.Provisioner{Driver: provisionerOf(class)}
	source, err := provisioning.SourceOf(claim)
	if err != nil {
		return nil // Other provisioners take a source in another namespace.
	}
	step, reason := provisioner.ForClaim(handed, class)
	if step == provisioning.Refuse {
		finding := w.claimFinding(ProvisioningFailed, claim, roleClaim, "%s", reason)
		nearest := w.stock.nearest(claim)
		if len(nearest) > 0 && len(nearest[0].lacks) == 1 && !nearest[0].fails(binding.CheckSelector) {
			finding.fix(w.takeVolume(claim, nearest[0])...)
		}
		return finding.fix(w.dropSelector(claim))
	}
	if step == provisioning.Leave && source.Kind == provisioning.FromPopulator && !draft(claim) {
		return w.claimFinding(WaitsForProvisioner, claim, roleVolume, "%s", reason).
			fix(w.findPods("if this lasts, check that the populator for that kind is running"))
	}
	switch source.Kind {
	case provisioning.FromSnapshot:
		return w.unusableSnapshot(claim, source, provisioner.Driver)
	case provisioning.FromClaim:
		return w.unusableOriginal(claim, source, provisioner.Driver)
	}
	return nil
}

func (w *world) provisionerFailed(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *Finding {
	event := w.lastEvent(claim, func(e *corev1.Event) bool {
		// The binder gives the same reason while a class is missing.
		return e.Reason == "ProvisioningFailed" && cmp.Or(e.Source.Component, e.ReportingController) != "persistentvolume-controller"
	})
	if event == nil {
		return nil
	}
	provisioner := provisionerOf(class)
	finding := w.claimFinding(ProvisioningFailed, claim, roleVolume, "provisioner %s reports: %s", provisioner, event.Message)
	if strings.Contains(event.Message, "ResourceExhausted") || strings.Contains(event.Message, "has no room") {
		finding.Cause = NoCapacity
		finding.fix(Fix{Description: "free or add storage for " + provisioner + ", which then tries again, " +
			"or create the claim again with a smaller request"})
	} else {
		finding.fix(Fix{
			Description: "put right what the error names, often a parameter or a secret of the class; " +
				"the provisioner tries again by itself",
			Command: w.kubectl("get", class, "-o", "yaml"),
		})
	}
	other := w.usableClass(claim, provisioner)
	if other != nil && w.proven(other) {
		finding.fix(w.useClass(claim, other.Name))
	}
	return finding
}

func (w *world) badParameters(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) *Finding {
	translated, _, err := migration.Plugins{}.Class(class)
	if err == nil {
		_, err = provisioning.NewOrder(provisionerOf(class), claim, translated, provisioning.Settings{})
	}
	if err == nil {
		return nil
	}
	return w.claimFinding(ProvisioningFailed, claim, roleClass, "%v", err).
		fix(Fix{Description: "correct the parameters of class " + class.Name + "; " +
			"they cannot be edited, so delete the class and create it again, which leaves its volumes alone"})
}

// proven reports whether there is any sign that a class works.
func (w *world) proven(class *storagev1.StorageClass) bool {
	return class == w.binder.DefaultClass() || w.registered[provisionerOf(class)]
}

func (w *world) reschedule(claim *corev1.PersistentVolumeClaim) Fix {
	return Fix{Description: "let the scheduler choose again", Command: w.kubectl("annotate", claim, storagehelpers.AnnSelectedNode+"-")}
}

func (w *world) hasDriver(node, driver string) bool {
	csiNode := w.csiNodes[node]
	return csiNode != nil && slices.ContainsFunc(csiNode.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == driver })
}

func (w *world) startDriver(driver, node string) Fix {
	return w.findPods(fmt.Sprintf("run the node plugin of %s on %s; "+
		"if its pod is not in this list, check its DaemonSet's tolerations and node selector", driver, node),
		"--field-selector", "spec.nodeName="+node)
}
