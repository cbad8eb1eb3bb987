package snapshot

import (
	"fmt"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/provisioning"
)

// Step is what to do next for a snapshot.
type Step string

// The steps for a snapshot, in the order of its life.
const (
	None           Step = "None"
	Fail           Step = "Fail"           // show Plan.Reason as the snapshot's error
	Protect        Step = "Protect"        // add Plan.Finalizers to the snapshot
	SetClass       Step = "SetClass"       // write Plan.Class to the snapshot
	ProtectClaim   Step = "ProtectClaim"   // add ClaimFinalizer to the source claim
	CreateContent  Step = "CreateContent"  // create Plan.Content
	BindContent    Step = "BindContent"    // apply MarkBound to the content
	Report         Step = "Report"         // write Plan.Status to the snapshot
	WaitForDriver  Step = "WaitForDriver"  // the other half has the next move
	WaitForRestore Step = "WaitForRestore" // a claim holds the deleted snapshot
	WaitForGroup   Step = "WaitForGroup"   // the deleted snapshot goes only with its group
	ReleaseContent Step = "ReleaseContent" // add BeingDeletedAnnotation to the content
	DeleteContent  Step = "DeleteContent"
	Release        Step = "Release" // remove the snapshot's finalizers
)

// Cause tells failures apart.
type Cause string

// The reasons why a snapshot cannot be taken or bound.
const (
	ClaimMissing    Cause = "ClaimMissing"
	ClaimNotBound   Cause = "ClaimNotBound"
	ClaimDeleted    Cause = "ClaimDeleted"
	NotCSI          Cause = "NotCSI"
	ClassMissing    Cause = "ClassMissing"
	NoDefaultClass  Cause = "NoDefaultClass"
	SeveralDefaults Cause = "SeveralDefaults"
	WrongDriver     Cause = "WrongDriver"
	BadParameters   Cause = "BadParameters"
	BadSelector     Cause = "BadSelector"
	SeveralNodes    Cause = "SeveralNodes"
	ContentMissing  Cause = "ContentMissing"
	ContentMisbound Cause = "ContentMisbound"
	ContentMismatch Cause = "ContentMismatch"
)

// Event returns the event reason that the stock controller gives for the cause.
func (c Cause) Event() string {
	switch c {
	case ContentMissing, ContentMisbound, ContentMismatch:
		return "Snapshot" + string(c)
	case ClassMissing:
		return "GetSnapshotClassFailed"
	case NoDefaultClass, SeveralDefaults:
		return "SetDefaultSnapshotClassFailed"
	}
	return "SnapshotContentCreationFailed"
}

// GroupEvent is Event for a group.
func (c Cause) GroupEvent() string { return strings.Replace(c.Event(), "Snapshot", "GroupSnapshot", 1) }

// Plan is a step, its reason and what the step needs.
type Plan struct {
	Step       Step
	Reason     string
	Cause      Cause
	Finalizers []string
	Class      string
	Content    *snapshotv1.VolumeSnapshotContent
	Status     *snapshotv1.VolumeSnapshotStatus
}

// Observed is a snapshot and the objects around it; nil is one that does not exist.
type Observed struct {
	Snapshot *snapshotv1.VolumeSnapshot
	// Content is the one that ContentName names.
	Content *snapshotv1.VolumeSnapshotContent
	// Claim is the snapshot's source, and Volume that claim's.
	Claim   *corev1.PersistentVolumeClaim
	Volume  *corev1.PersistentVolume
	Classes []snapshotv1.VolumeSnapshotClass
	// Restoring names the claims for which RestoresFrom returns the snapshot.
	Restoring []string
}

// Decide returns the common controller's next step.
func Decide(o Observed) Plan {
	snapshot := o.Snapshot
	switch {
	case snapshot.DeletionTimestamp != nil:
		return decideDeleted(o)
	case o.Content != nil:
		return decideWithContent(o)
	case snapshot.Spec.Source.PersistentVolumeClaimName == nil, boundName(snapshot) != "", GroupOf(snapshot) != "":
		// A lost snapshot is never taken again: it would show another moment under the same name.
		return fail(ContentMissing, "VolumeSnapshotContent %s does not exist", ContentName(snapshot))
	}
	return decideNew(o)
}

func decideWithContent(o Observed) Plan {
	snapshot, content := o.Snapshot, o.Content
	ref := content.Spec.VolumeSnapshotRef
	imported := snapshot.Spec.Source.VolumeSnapshotContentName != nil
	finalizers := finalizersFor(content.Spec.DeletionPolicy)
	status := statusFrom(content, snapshot)

	switch {
	case ref.Namespace != snapshot.Namespace || ref.Name != snapshot.Name || ref.UID != "" && ref.UID != snapshot.UID:
		return fail(ContentMisbound, "VolumeSnapshotContent %s belongs to another snapshot", content.Name)
	case imported && content.Spec.Source.SnapshotHandle == nil:
		return fail(ContentMismatch, "VolumeSnapshotContent %s has no source.snapshotHandle, so a snapshot cannot name it as its source",
			content.Name)
	case !imported && content.Spec.Source.VolumeHandle == nil:
		return fail(ContentMismatch, "VolumeSnapshotContent %s was not taken from a volume", content.Name)
	case ref.UID == "" && content.DeletionTimestamp != nil:
		return fail(ContentMissing, "VolumeSnapshotContent %s is being deleted", content.Name)
	case lacks(snapshot, finalizers...):
		return Plan{Step: Protect, Finalizers: finalizers, Reason: "the snapshot must outlast its content"}
	case ref.UID == "", content.DeletionTimestamp == nil && lacks(content, ContentFinalizer):
		return Plan{Step: BindContent, Reason: "the content and the snapshot name each other"}
	case !imported && !Ready(snapshot) && !*status.ReadyToUse && o.Claim != nil &&
		o.Claim.DeletionTimestamp == nil && lacks(o.Claim, ClaimFinalizer):
		return Plan{Step: ProtectClaim, Reason: "the claim must outlast the taking of its snapshot"}
	case !amount.Semantic.DeepEqual(snapshot.Status, status):
		return Plan{Step: Report, Status: status, Reason: "the content has news"}
	case status.Error != nil:
		return Plan{
			Step:   WaitForDriver,
			Reason: fmt.Sprintf("driver %s failed: %s", content.Spec.Driver, ptr.Deref(status.Error.Message, "")),
		}
	case !Ready(snapshot):
		return Plan{Step: WaitForDriver, Reason: fmt.Sprintf("driver %s has not reported the snapshot ready", content.Spec.Driver)}
	}
	return Plan{Step: None, Reason: "the snapshot is ready"}
}

func decideDeleted(o Observed) Plan {
	snapshot, content := o.Snapshot, o.Content
	switch {
	case !lacks(snapshot, MemberFinalizer):
		return Plan{Step: WaitForGroup, Reason: "the snapshot is deleted only with its VolumeGroupSnapshot " + GroupOf(snapshot)}
	case !protected(snapshot):
		return Plan{Step: None, Reason: "the snapshot has been let go"}
	case content == nil || content.Spec.VolumeSnapshotRef.UID != snapshot.UID:
		return Plan{Step: Release, Reason: "the snapshot has no content"}
	}
	released := metav1.HasAnnotation(content.ObjectMeta, BeingDeletedAnnotation)
	// A provisioner's call can outlive its claim, and older provisioners set no finalizer: either sign holds the snapshot.
	held := (len(o.Restoring) > 0 || !lacks(snapshot, provisioning.RestoreFinalizer)) && (!released || content.DeletionTimestamp == nil)
	status := statusFrom(content, snapshot)
	switch {
	case held && !Ready(snapshot) && !amount.Semantic.DeepEqual(snapshot.Status, status):
		// The restore waits for the snapshot to be ready, and the deletion for the restore.
		return Plan{Step: Report, Status: status, Reason: "the content has news"}
	case held && len(o.Restoring) == 0:
		return Plan{
			Step: WaitForRestore,
			Reason: "no claim is being restored from the snapshot, but its provisioner has yet to remove the finalizer " +
				provisioning.RestoreFinalizer,
		}
	case held:
		return Plan{Step: WaitForRestore, Reason: fmt.Sprintf("claim %s is being restored from the snapshot", slices.Min(o.Restoring))}
	case !released:
		return Plan{Step: ReleaseContent, Reason: "the snapshot is deleted and nothing is restored from it"}
	case content.Spec.DeletionPolicy != snapshotv1.VolumeSnapshotContentDelete:
		return Plan{Step: Release, Reason: "the content is retained"}
	case content.DeletionTimestamp == nil:
		return Plan{Step: DeleteContent, Reason: "the deletion policy is Delete"}
	case status.Error != nil:
		return Plan{
			Step: WaitForDriver,
			Reason: fmt.Sprintf("driver %s has not deleted the snapshot's data: %s",
				content.Spec.Driver, ptr.Deref(status.Error.Message, "")),
		}
	}
	return Plan{Step: WaitForDriver, Reason: fmt.Sprintf("driver %s has not deleted the snapshot's data", content.Spec.Driver)}
}

func fail(cause Cause, format string, args ...any) Plan {
	return Plan{Step: Fail, Cause: cause, Reason: fmt.Sprintf(format, args...)}
}

func lacks(object metav1.Object, finalizers ...string) bool {
	return slices.ContainsFunc(finalizers, func(f string) bool { return !slices.Contains(object.GetFinalizers(), f) })
}
