package startup

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/explain/deletion"
	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/nodes"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

func driverMissing(w *world.World, at report.Focus, driver string) *report.Finding {
	node := at.Pod.Spec.NodeName
	err := podvolumes.Mount{Kind: podvolumes.CSI, Driver: driver}.CheckDriver(func(driver string) bool { return w.HasDriver(node, driver) })
	if node == "" || !w.Sees(input.KindCSINode) || err == nil {
		return nil
	}
	finding := report.New(report.DriverNotOnNode, at.Pod, at, report.RoleNode, "node %s cannot mount the volume: it is %v", node, err)
	if !w.Registered[driver] {
		finding.Message += ", and no other node has that driver"
	}
	finding.Fix(remedy.StartDriver(w, driver, node))
	admits := world.Admits(at.Pod)
	other := pick.First(w.NodeList, func(n *corev1.Node) bool {
		return w.HasDriver(n.Name, driver) && admits(n) && (at.Volume == nil || world.Reaches(at.Volume)(n))
	})
	if other != nil {
		finding.Fix(remedy.MoveBarePod(w, at.Pod, other.Name, "which has the driver")...)
	}
	return finding
}

// unattached asks the attach/detach controller's rule how a volume stands on the pod's node.
func unattached(w *world.World, at report.Focus) *report.Finding {
	pod, volume := at.Pod, at.Volume
	disk, ok := attachment.DiskOf(volume, migration.Plugins{})
	if !ok {
		return nil
	}
	if len(w.Attachments[volume.Name]) == 0 && (input.Draft(pod) || !w.Sees(input.KindAttachment) || !w.Sees(input.KindDriver) ||
		!w.Attaches(disk.Driver)) {
		return nil
	}
	places := []attachment.Place{{NodeName: pod.Spec.NodeName, Wanted: true}}
	for _, a := range w.Attachments[volume.Name] {
		if a.Spec.NodeName == pod.Spec.NodeName {
			places[0].Attachment = a
		} else {
			places = append(places, attachment.Place{NodeName: a.Spec.NodeName, Attachment: a})
		}
	}
	// The nodes are left out, so the rule judges by the attachments alone.
	plan := attachment.Decide(disk, places, attachment.Policy{SingleNode: attachment.SingleNode(&volume.Spec)})[0]
	finding := report.New(report.NotAttached, pod, at, report.RoleAttachment, "%s", plan.Reason)
	switch here, node := places[0].Attachment, w.Nodes[pod.Spec.NodeName]; {
	case plan.Step == attachment.WaitForOtherNode:
		finding.Cause = report.AttachedElsewhere
		return attachedElsewhere(w, finding, places[1].Attachment)
	case plan.Step == attachment.WaitForDriver && (here.Status.AttachError != nil || here.Status.DetachError != nil):
		return finding.Fix(readAttachment(w, here))
	case plan.Step == attachment.WaitForDriver:
		return finding.Fix(remedy.Inspect(w, here, "if this lasts, check that the attacher of "+disk.Driver+" is running; "+
			"a driver that needs none says attachRequired: false in its CSIDriver"))
	case plan.Step != attachment.Attach:
		return nil
	case node != nil && !attachment.Managed(node):
		finding.Message += ", and that node does not leave attaching to the controller, as CSI volumes need"
		return finding.Fix(report.Fix{Description: "run the node's kubelet with enableControllerAttachDetach: true"})
	default:
		finding.Message += ", and nothing has asked driver " + disk.Driver + " to attach it"
		return finding.Fix(remedy.CheckController(w, pod))
	}
}

func readAttachment(w *world.World, a *storagev1.VolumeAttachment) report.Fix {
	return report.Fix{Description: "put right what the error names; the attacher tries again by itself",
		Command: remedy.Kubectl(w, "describe", a)}
}

func attachedElsewhere(w *world.World, finding *report.Finding, other *storagev1.VolumeAttachment) *report.Finding {
	pod, name := finding.At.Pod, other.Spec.NodeName
	users := pick.All(w.ActiveUsers(finding.At.Claim), func(pod *corev1.Pod) bool { return pod.Spec.NodeName == name })
	switch node, stuck := w.Nodes[name], deletion.Attachment(w, other); {
	case stuck != nil:
		finding.Message += "; " + stuck.Message
		return finding.Fix(stuck.Fixes...)
	case node != nil && !attachment.Healthy(node) && !attachment.OutOfService(node):
		finding.Message += "; that node is not Ready, so it cannot confirm that the volume is unmounted"
		return finding.Fix(nodes.Release(w, node)...)
	case w.Gone(name):
		finding.Message += "; that node no longer exists, and the controller detaches by force 6 minutes after its last pod has gone"
		return finding.Fix(remedy.CheckController(w, other))
	case len(users) > 0:
		finding.Message += ", for " + prose.List("pod", pick.Names(users))
		return finding.Fix(remedy.MoveBarePod(w, pod, name, "beside the volume")...).Fix(remedy.MakeWay(w, pod, users)...)
	default:
		finding.Message += " and has not let it go yet"
		return finding.Fix(report.Fix{
			Description: fmt.Sprintf("wait for %s to unmount the volume; if this lasts, read its kubelet's log", name),
			Command:     remedy.Kubectl(w, "describe", other),
		})
	}
}
