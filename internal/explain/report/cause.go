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
}
