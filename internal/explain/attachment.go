package explain

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

func driverOf(volume *corev1.PersistentVolume) string {
	driver, _ := migration.Plugins{}.VolumeDriver(volume)
	return driver
}

func (w *world) attaches(driver string) bool {
	object := w.drivers[driver]
	return object == nil || ptr.Deref(object.Spec.AttachRequired, true)
}

func (w *world) driverMissing(at focus, driver string) *Finding {
	node := at.pod.Spec.NodeName
	err := podvolumes.Mount{Kind: podvolumes.CSI, Driver: driver}.CheckDriver(func(driver string) bool { return w.hasDriver(node, driver) })
	if node == "" || !w.sees(kindCSINode) || err == nil {
		return nil
	}
	finding := newFinding(DriverNotOnNode, at.pod, at, roleNode, "node %s cannot mount the volume: it is %v", node, err)
	if !w.registered[driver] {
		finding.Message += ", and no other node has that driver"
	}
	finding.fix(w.startDriver(driver, node))
	admits := admits(at.pod)
	other := first(w.nodeList, func(n *corev1.Node) bool {
		return w.hasDriver(n.Name, driver) && admits(n) && (at.volume == nil || reaches(at.volume)(n))
	})
	if other != nil {
		finding.fix(w.moveBarePod(at.pod, other.Name, "which has the driver")...)
	}
	return finding
}

// unattached asks the attach/detach controller's rule how a volume stands on the pod's node.
func (w *world) unattached(at focus) *Finding {
	pod, volume := at.pod, at.volume
	disk, ok := attachment.DiskOf(volume, migration.Plugins{})
	if !ok {
		return nil
	}
	if len(w.attachments[volume.Name]) == 0 && (draft(pod) || !w.sees(kindAttachment) || !w.sees(kindDriver) ||
		!w.attaches(disk.Driver)) {
		return nil
	}
	places := []attachment.Place{{NodeName: pod.Spec.NodeName, Wanted: true}}
	for _, a := range w.attachments[volume.Name] {
		if a.Spec.NodeName == pod.Spec.NodeName {
			places[0].Attachment = a
		} else {
			places = append(places, attachment.Place{NodeName: a.Spec.NodeName, Attachment: a})
		}
	}
	// The nodes are left out, so the rule judges by the attachments alone.
	plan := attachment.Decide(disk, places, attachment.Policy{SingleNode: attachment.SingleNode(&volume.Spec)})[0]
	finding := newFinding(NotAttached, pod, at, roleAttachment, "%s", plan.Reason)
	switch here, node := places[0].Attachment, w.nodes[pod.Spec.NodeName]; {
	case plan.Step == attachment.WaitForOtherNode:
		finding.Cause = AttachedElsewhere
		return w.attachedElsewhere(finding, places[1].Attachment)
	case plan.Step == attachment.WaitForDriver && (here.Status.AttachError != nil || here.Status.DetachError != nil):
		return finding.fix(w.readAttachment(here))
	case plan.Step == attachment.WaitForDriver:
		return finding.fix(w.findPods("if this lasts, check that the attacher of " + disk.Driver + " is running; " +
			"a driver that needs none says attachRequired: false in its CSIDriver"))
	case plan.Step != attachment.Attach:
		return nil
	case node != nil && !attachment.Managed(node):
		finding.Message += ", and that node does not leave attaching to the controller, as CSI volumes need"
		return finding.fix(Fix{Description: "run the node's kubelet with enableControllerAttachDetach: true"})
	default:
		finding.Message += ", and nothing has asked driver " + disk.Driver + " to attach it"
		return finding.fix(w.checkController())
	}
}

func (w *world) readAttachment(a *storagev1.VolumeAttachment) Fix {
	return Fix{Description: "put right what the error names; the attacher tries again by itself", Command: w.kubectl("describe", a)}
}

func (w *world) attachedElsewhere(finding *Finding, other *storagev1.VolumeAttachment) *Finding {
	pod, name := finding.at.pod, other.Spec.NodeName
	users := filter(w.activeUsers(finding.at.claim), func(pod *corev1.Pod) bool { return pod.Spec.NodeName == name })
	switch node := w.nodes[name]; {
	case other.Status.DetachError != nil:
		finding.Message += "; detaching it fails: " + other.Status.DetachError.Message
		return finding.fix(w.readAttachment(other))
	case node != nil && !attachment.Healthy(node) && !attachment.OutOfService(node):
		finding.Message += "; that node is not Ready, so it cannot confirm that the volume is unmounted"
		fix := Fix{
			Description: "if " + name + " is powered off, say so; its pods are then deleted and its volumes detached",
			Warning: "If the node is still running, two nodes can write to the disk and corrupt it. " +
				"Remove the taint when the node has been repaired.",
		}
		if !draft(node) {
			fix.Command = w.command("taint", "nodes", "--overwrite", "--", name, corev1.TaintNodeOutOfService+"=nodeshutdown:NoExecute")
		}
		return finding.fix(Fix{Description: "bring " + name + " back, so that it can let the volume go"}, fix)
	case len(users) > 0:
		finding.Message += ", for " + listOf("pod", namesOf(users))
		return finding.fix(w.moveBarePod(pod, name, "beside the volume")...).fix(w.makeWay(pod, users)...)
	default:
		finding.Message += " and has not let it go yet"
		return finding.fix(Fix{
			Description: fmt.Sprintf("wait for %s to unmount the volume; if this lasts, read its kubelet's log", name),
			Command:     w.kubectl("describe", other),
		})
	}
}
