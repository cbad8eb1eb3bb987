package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/keep"
)

// focus is the objects along one chain. Any of them can be absent.
type focus struct {
	pod       *corev1.Pod
	claimName string
	claim     *corev1.PersistentVolumeClaim
	volume    *corev1.PersistentVolume
	broken    Role
	// extra is a StatefulSet or a snapshot, which is then the broken link.
	extra *Link
}

// around returns the chain through a claim, which may be nil.
func (w *world) around(claim *corev1.PersistentVolumeClaim) focus {
	if claim == nil {
		return focus{}
	}
	at := focus{claimName: claim.Name, claim: claim, volume: w.volumes[claim.Spec.VolumeName]}
	if users := w.users[binding.KeyOf(claim)]; len(users) > 0 {
		at.pod = cmp.Or(first(users, func(pod *corev1.Pod) bool { return !inspect.Finished(pod) }), users[0])
	}
	return at
}

func (w *world) aroundVolume(volume *corev1.PersistentVolume) (at focus) {
	if ref := volume.Spec.ClaimRef; ref != nil {
		if claim := w.claim(ref.Namespace, ref.Name); claim != nil && storagehelpers.IsVolumeBoundToClaim(volume, claim) {
			at = w.around(claim)
		}
		at.claimName = ref.Name
	}
	at.volume = volume
	return at
}

func (w *world) chain(at focus) Chain {
	node := ""
	if at.pod != nil {
		node = at.pod.Spec.NodeName
	}
	if node == "" && at.claim != nil && at.volume == nil {
		node = at.claim.Annotations[storagehelpers.AnnSelectedNode]
	}
	chain := Chain{
		w.podLink(at.pod), w.claimLink(at), w.classLink(at), w.volumeLink(at),
		w.attachmentLink(at.volume, node), w.nodeLink(node),
	}
	if at.extra != nil && at.extra.Role == roleStatefulSet {
		chain = slices.Insert(chain, 0, *at.extra)
	} else if at.extra != nil {
		chain = slices.Insert(chain, 2, *at.extra)
	}
	for i := range chain {
		chain[i].Broken = chain[i].Role == at.broken
	}
	return chain
}

// absent describes an object that was not among those read.
func (w *world) absent(kind, ifSeen string) string {
	if _, hidden := w.unseen[kind]; hidden {
		return "not seen"
	}
	return ifSeen
}

func (w *world) podLink(pod *corev1.Pod) Link {
	if pod == nil {
		return Link{Role: rolePod, State: w.absent(kindPod, "none")}
	}
	state := string(pod.Status.Phase)
	switch {
	case draft(pod):
		state = "not applied yet"
	case pod.DeletionTimestamp != nil:
		state = "Terminating"
	case pod.Spec.NodeName == "":
		state += ", not scheduled"
	}
	return Link{Role: rolePod, Name: pod.Name, State: state}
}

func (w *world) claimLink(at focus) Link {
	link, claim := Link{Role: roleClaim, Name: at.claimName}, at.claim
	switch {
	case at.claimName == "":
		link.State = "none"
	case claim == nil && at.volume != nil && at.volume.Spec.ClaimRef.UID != "":
		link.State = w.absent(kindClaim, "gone")
	case claim == nil:
		link.State = w.absent(kindClaim, "does not exist")
	default:
		phase := string(claim.Status.Phase)
		if claim.DeletionTimestamp != nil {
			phase = "Terminating"
		} else if draft(claim) {
			phase = "not applied yet"
		}
		request, have := claim.Spec.Resources.Requests.Storage(), claim.Status.Capacity.Storage()
		link.State = fmt.Sprintf("%s, asks for %s %s", phase, request, shape(claim.Spec.AccessModes, claim.Spec.VolumeMode))
		if !have.IsZero() && amount.Compare(*have, *request) < 0 {
			link.State += ", has " + have.String()
		}
	}
	return link
}

func (w *world) classLink(at focus) Link {
	link := Link{Role: roleClass, State: "none"}
	if at.claim != nil {
		link.Name = storagehelpers.GetPersistentVolumeClaimClass(at.claim)
		if !storagehelpers.PersistentVolumeClaimHasClass(at.claim) {
			link.State = "not set"
		} else {
			link.State = `set to ""`
		}
	} else if at.volume != nil {
		link.Name = storagehelpers.GetPersistentVolumeClass(at.volume)
	}
	switch class := w.classes[link.Name]; {
	case inspect.WaitsForConsumer(class):
		link.State = class.Provisioner + ", WaitForFirstConsumer"
	case class != nil:
		link.State = class.Provisioner
	case link.Name != "" && at.broken == roleClass:
		link.State = w.absent(kindClass, "does not exist")
	case link.Name != "":
		link.State = w.absent(kindClass, "a name only, with no StorageClass")
	}
	return link
}

func (w *world) volumeLink(at focus) Link {
	switch volume := at.volume; {
	case volume != nil:
		phase := string(volume.Status.Phase)
		if volume.DeletionTimestamp != nil {
			phase = "Terminating"
		} else if draft(volume) {
			phase = "not applied yet"
		}
		spec := &volume.Spec
		state := fmt.Sprintf("%s, %s %s, %s",
			phase, spec.Capacity.Storage(), shape(spec.AccessModes, spec.VolumeMode), spec.PersistentVolumeReclaimPolicy)
		if kept(volume) {
			state += fmt.Sprintf(", kept %s for: %s", keep.Of(volume).Phrase(), w.restore(volume).Command)
		}
		return Link{Role: roleVolume, Name: volume.Name, State: state}
	case at.claim != nil && at.claim.Spec.VolumeName != "":
		return Link{Role: roleVolume, Name: at.claim.Spec.VolumeName, State: w.absent(kindVolume, "does not exist")}
	default:
		return Link{Role: roleVolume, State: "none"}
	}
}

func (w *world) attachmentLink(volume *corev1.PersistentVolume, node string) Link {
	if volume == nil {
		return Link{Role: roleAttachment, State: "none"}
	}
	all := w.attachments[volume.Name]
	if len(all) == 0 {
		_, hidden := w.unseen[kindDriver]
		if driverOf(volume) == "" || !hidden && !w.attaches(driverOf(volume)) {
			return Link{Role: roleAttachment, State: "not needed"}
		}
		return Link{Role: roleAttachment, State: w.absent(kindAttachment, "none")}
	}
	shown := cmp.Or(first(all, func(a *storagev1.VolumeAttachment) bool { return a.Spec.NodeName == node }), all[0])
	state := "attaching to "
	if shown.DeletionTimestamp != nil {
		state = "detaching from "
	} else if shown.Status.Attached {
		state = "attached to "
	}
	return Link{Role: roleAttachment, Name: shown.Name, State: state + shown.Spec.NodeName}
}

func (w *world) nodeLink(name string) Link {
	link := Link{Role: roleNode, Name: name}
	switch node := w.nodes[name]; {
	case name == "":
		link.State = "none"
	case node == nil:
		link.State = w.absent(kindNode, "does not exist")
	case attachment.Healthy(node):
		link.State = "Ready"
	default:
		link.State = "NotReady"
	}
	return link
}

func shape(modes []corev1.PersistentVolumeAccessMode, mode *corev1.PersistentVolumeMode) string {
	var words []string
	for _, mode := range modes {
		words = append(words, string(mode))
	}
	if isBlock(mode) {
		return strings.Join(words, "+") + " Block"
	}
	return strings.Join(words, "+")
}

func isBlock(mode *corev1.PersistentVolumeMode) bool {
	return inspect.VolumeMode(mode) == corev1.PersistentVolumeBlock
}
