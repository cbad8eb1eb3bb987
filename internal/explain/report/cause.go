package report

// Cause is why an object is stuck. Its values are part of the JSON output.
type Cause string

// The causes.
const (
	NoClass                Cause = "NoClass"
	EmptyClass             Cause = "EmptyClass"
	ClassMissing           Cause = "ClassMissing"
	NoVolumeFits           Cause = "NoVolumeFits"
	VolumeMissing          Cause = "VolumeMissing"
	VolumeMismatch         Cause = "VolumeMismatch"
	VolumeTaken            Cause = "VolumeTaken"
	ReservedForOldClaim    Cause = "ReservedForOldClaim"
	WaitsForBinder         Cause = "WaitsForBinder"
	WaitsForConsumer       Cause = "WaitsForConsumer"
	WaitsForScheduler      Cause = "WaitsForScheduler"
	SchedulerBypassed      Cause = "SchedulerBypassed"
	ProvisionerAbsent      Cause = "ProvisionerAbsent"
	ProvisioningFailed     Cause = "ProvisioningFailed"
	WaitsForProvisioner    Cause = "WaitsForProvisioner"
	NoCapacity             Cause = "NoCapacity"
	SourceUnusable         Cause = "SourceUnusable"
	SnapshotNotReady       Cause = "SnapshotNotReady"
	ScheduleFailing        Cause = "ScheduleFailing"
	Undetermined           Cause = "Undetermined"
	Lost                   Cause = "Lost"
	ClaimReplaced          Cause = "ClaimReplaced"
	Terminating            Cause = "Terminating"
	Released               Cause = "Released"
	ReclaimFailed          Cause = "ReclaimFailed"
	ExpansionWaitsForPod   Cause = "ExpansionWaitsForPod"
	ExpansionWaitsForNode  Cause = "ExpansionWaitsForNode"
	ExpansionInUse         Cause = "ExpansionInUse"
	ExpansionNoResizer     Cause = "ExpansionNoResizer"
	ExpansionInfeasible    Cause = "ExpansionInfeasible"
	ExpansionUnfinished    Cause = "ExpansionUnfinished"
	ModificationStuck      Cause = "ModificationStuck"
	Moving                 Cause = "Moving"
	MoveFailed             Cause = "MoveFailed"
	StaleCopy              Cause = "StaleCopy"
	ClaimMissing           Cause = "ClaimMissing"
	EphemeralClaimNotOwned Cause = "EphemeralClaimNotOwned"
	WrongVolumeMode        Cause = "WrongVolumeMode"
	ReadWriteOncePodInUse  Cause = "ReadWriteOncePodInUse"
	NodeAffinity           Cause = "NodeAffinity"
	DriverNotOnNode        Cause = "DriverNotOnNode"
	AttachedElsewhere      Cause = "AttachedElsewhere"
	NotAttached            Cause = "NotAttached"
	MountFailed            Cause = "MountFailed"
	QuotaExceeded          Cause = "QuotaExceeded"
	WaitsForPopulator      Cause = "WaitsForPopulator"
	DoubtfulSize           Cause = "DoubtfulSize"
	ClaimNotCreated        Cause = "ClaimNotCreated"
	NodeLimit              Cause = "NodeLimit"
	NodeDown               Cause = "NodeDown"
	SameVolumeTwice        Cause = "SameVolumeTwice"
	ChangingOwnership      Cause = "ChangingOwnership"
	PodNotStarting         Cause = "PodNotStarting"
	PermissionDenied       Cause = "PermissionDenied"
	UnmountHeld            Cause = "UnmountHeld"
	VolumeFull             Cause = "VolumeFull"
	OutOfInodes            Cause = "OutOfInodes"
	VolumeUnhealthy        Cause = "VolumeUnhealthy"
	AutoGrowStopped        Cause = "AutoGrowStopped"
)

var Titles = map[Cause]string{
	NoClass:                "No storage class, and no default",
	EmptyClass:             "An empty storage class turns provisioning off",
	ClassMissing:           "The storage class does not exist",
	NoVolumeFits:           "No volume fits",
	VolumeMissing:          "The named volume does not exist",
	VolumeMismatch:         "The named volume does not fit",
	VolumeTaken:            "The volume belongs to another claim",
	ReservedForOldClaim:    "The volume is held for an earlier claim of the same name",
	WaitsForBinder:         "Waiting for the volume controller",
	WaitsForConsumer:       "Waiting for a pod to use the claim",
	WaitsForScheduler:      "Waiting for the scheduler",
	SchedulerBypassed:      "A pod with nodeName bypasses the scheduler",
	ProvisionerAbsent:      "Nothing runs the provisioner",
	ProvisioningFailed:     "The provisioner cannot make the volume",
	WaitsForProvisioner:    "Waiting for the provisioner",
	NoCapacity:             "No capacity",
	SourceUnusable:         "The data source cannot be used",
	SnapshotNotReady:       "The snapshot is not ready",
	ScheduleFailing:        "The snapshot schedule is failing",
	Undetermined:           "Pending, for a reason that cannot be seen",
	Lost:                   "The claim has lost its volume",
	ClaimReplaced:          "A new claim has taken the place of the one with the data",
	Terminating:            "Deletion is held up",
	Released:               "The volume is Released",
	ReclaimFailed:          "The volume cannot be reclaimed",
	ExpansionWaitsForPod:   "Expansion waits for a pod",
	ExpansionWaitsForNode:  "Expansion waits for the node",
	ExpansionInUse:         "Expansion waits until the volume is unused",
	ExpansionNoResizer:     "Expansion has no resizer",
	ExpansionInfeasible:    "The new size cannot be met",
	ExpansionUnfinished:    "Expansion has not finished",
	ModificationStuck:      "The attributes class cannot be applied",
	Moving:                 "The volume is being moved",
	MoveFailed:             "The last move failed",
	StaleCopy:              "A node that was lost has a stale copy",
	ClaimMissing:           "The pod's claim does not exist",
	EphemeralClaimNotOwned: "The ephemeral claim has another owner",
	WrongVolumeMode:        "Block against filesystem",
	ReadWriteOncePodInUse:  "The ReadWriteOncePod claim is in use",
	NodeAffinity:           "The volume is out of the node's reach",
	DriverNotOnNode:        "The driver is missing from the node",
	AttachedElsewhere:      "The volume is attached to another node",
	NotAttached:            "The volume is not attached",
	MountFailed:            "The node cannot mount the volume",
	QuotaExceeded:          "A quota stops the StatefulSet's claims",
	WaitsForPopulator:      "Waiting for a populator to fill the claim",
	DoubtfulSize:           "A size has a doubtful unit",
	ClaimNotCreated:        "The StatefulSet's claims are refused",
	NodeLimit:              "A limit keeps the pod off the node of its volume",
	NodeDown:               "The node is down or gone",
	SameVolumeTwice:        "The pod has one volume under two names",
	ChangingOwnership:      "The node is changing the files' owners",
	PodNotStarting:         "The node has not started the pod",
	PermissionDenied:       "The container may not use the volume",
	UnmountHeld:            "The node cannot unmount the volume",
	VolumeFull:             "The volume is full",
	OutOfInodes:            "The volume is out of inodes",
	VolumeUnhealthy:        "The volume or its filesystem is failing",
	AutoGrowStopped:        "The volume cannot grow by itself",
}
