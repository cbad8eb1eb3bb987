package explain

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/pick"
	"github.com/stowage/stowage/internal/explain/prose"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/keep"
)

func chainOf(w *world.World, at report.Focus) report.Chain {
	node := at.Node
	if node == "" && at.Pod != nil {
		node = at.Pod.Spec.NodeName
	}
	if node == "" && at.Claim != nil && at.Volume == nil {
		node = at.Claim.Annotations[storagehelpers.AnnSelectedNode]
	}
	chain := report.Chain{
		podLink(w, at.Pod), claimLink(w, at), classLink(w, at), volumeLink(w, at),
		attachmentLink(w, at.Volume, node), nodeLink(w, node),
	}
	if at.Extra != nil && (at.Extra.Role == report.RoleStatefulSet || at.Extra.Role == report.RoleNamespace) {
		chain = slices.Insert(chain, 0, *at.Extra)
	} else if at.Extra != nil {
		chain = slices.Insert(chain, 2, *at.Extra)
	}
	for i := range chain {
		chain[i].Broken = chain[i].Role == at.Broken
	}
	return chain
}

func podLink(w *world.World, pod *corev1.Pod) report.Link {
	if pod == nil {
		return report.Link{Role: report.RolePod, State: w.Absent(input.KindPod, "none")}
	}
	state := string(pod.Status.Phase)
	switch {
	case input.Draft(pod):
		state = "not applied yet"
	case pod.DeletionTimestamp != nil:
		state = "Terminating"
	case pod.Spec.NodeName == "":
		state += ", not scheduled"
	}
	return report.Link{Role: report.RolePod, Name: pod.Name, State: state}
}

func claimLink(w *world.World, at report.Focus) report.Link {
	link, claim := report.Link{Role: report.RoleClaim, Name: at.ClaimName}, at.Claim
	switch {
	case at.ClaimName == "":
		link.State = "none"
	case claim == nil && at.Volume != nil && at.Volume.Spec.ClaimRef.UID != "":
		link.State = w.Absent(input.KindClaim, "gone")
	case claim == nil:
		link.State = w.Absent(input.KindClaim, "does not exist")
	default:
		phase := string(claim.Status.Phase)
		if claim.DeletionTimestamp != nil {
			phase = "Terminating"
		} else if input.Draft(claim) {
			phase = "not applied yet"
		}
		request, have := claim.Spec.Resources.Requests.Storage(), claim.Status.Capacity.Storage()
		link.State = fmt.Sprintf("%s, asks for %s %s", phase, prose.Size(request),
			world.Shape(claim.Spec.AccessModes, claim.Spec.VolumeMode))
		if !have.IsZero() && amount.Compare(*have, *request) < 0 {
			link.State += ", has " + prose.Size(have)
		}
	}
	return link
}

func classLink(w *world.World, at report.Focus) report.Link {
	link := report.Link{Role: report.RoleClass, State: "none"}
	if at.Claim != nil {
		link.Name = storagehelpers.GetPersistentVolumeClaimClass(at.Claim)
		if !storagehelpers.PersistentVolumeClaimHasClass(at.Claim) {
			link.State = "not set"
		} else {
			link.State = `set to ""`
		}
	} else if at.Volume != nil {
		link.Name = storagehelpers.GetPersistentVolumeClass(at.Volume)
	}
	switch class := w.Classes[link.Name]; {
	case inspect.WaitsForConsumer(class):
		link.State = class.Provisioner + ", WaitForFirstConsumer"
	case class != nil:
		link.State = class.Provisioner
	case link.Name != "" && at.Broken == report.RoleClass:
		link.State = w.Absent(input.KindClass, "does not exist")
	case link.Name != "":
		link.State = w.Absent(input.KindClass, "a name only, with no StorageClass")
	}
	return link
}

func volumeLink(w *world.World, at report.Focus) report.Link {
	switch volume := at.Volume; {
	case volume != nil:
		phase := string(volume.Status.Phase)
		if volume.DeletionTimestamp != nil {
			phase = "Terminating"
		} else if input.Draft(volume) {
			phase = "not applied yet"
		}
		spec := &volume.Spec
		state := fmt.Sprintf("%s, %s %s, %s",
			phase, prose.Size(spec.Capacity.Storage()), world.Shape(spec.AccessModes, spec.VolumeMode), spec.PersistentVolumeReclaimPolicy)
		if world.Kept(volume) {
			state += fmt.Sprintf(", kept %s for: %s", keep.Of(volume).Phrase(), remedy.Restore(w, volume).Command)
		}
		return report.Link{Role: report.RoleVolume, Name: volume.Name, State: state}
	case at.Claim != nil && at.Claim.Spec.VolumeName != "":
		return report.Link{Role: report.RoleVolume, Name: at.Claim.Spec.VolumeName, State: w.Absent(input.KindVolume, "does not exist")}
	default:
		return report.Link{Role: report.RoleVolume, State: "none"}
	}
}

func attachmentLink(w *world.World, volume *corev1.PersistentVolume, node string) report.Link {
	if volume == nil {
		return report.Link{Role: report.RoleAttachment, State: "none"}
	}
	all := w.Attachments[volume.Name]
	if len(all) == 0 {
		_, hidden := w.Unseen[input.KindDriver]
		if world.DriverOf(volume) == "" || !hidden && !w.Attaches(world.DriverOf(volume)) {
			return report.Link{Role: report.RoleAttachment, State: "not needed"}
		}
		return report.Link{Role: report.RoleAttachment, State: w.Absent(input.KindAttachment, "none")}
	}
	shown := cmp.Or(pick.First(all, func(a *storagev1.VolumeAttachment) bool { return a.Spec.NodeName == node }), all[0])
	state := "attaching to "
	if shown.DeletionTimestamp != nil {
		state = "detaching from "
	} else if shown.Status.Attached {
		state = "attached to "
	}
	return report.Link{Role: report.RoleAttachment, Name: shown.Name, State: state + shown.Spec.NodeName}
}

func nodeLink(w *world.World, name string) report.Link {
	link := report.Link{Role: report.RoleNode, Name: name}
	switch node := w.Nodes[name]; {
	case name == "":
		link.State = "none"
	case node == nil:
		link.State = w.Absent(input.KindNode, "does not exist")
	case attachment.Healthy(node):
		link.State = "Ready"
	default:
		link.State = "NotReady"
	}
	return link
}
