// Package control holds the calls that the local driver answers beyond CSI, on the same socket.
// The driver has no access to the cluster, so the controller beside it makes them on the cluster's behalf.
package control

import "time"

// The calls.
const (
	// ListJobs returns the copies that are under way, oldest first.
	ListJobs Method[struct{}, []Job] = "ListJobs"
	// AwaitJobs is ListJobs, but waits up to 20 seconds for there to be one.
	AwaitJobs Method[struct{}, []Job] = "AwaitJobs"
	// CancelJob stops the copy of that name and frees its space. It answers whether there was one.
	// The next CSI call for it gets a final error, and the one after that starts afresh.
	CancelJob Method[string, bool] = "CancelJob"
	// TakeNotices waits up to 20 seconds for something to tell, and hands each notice out once.
	TakeNotices Method[struct{}, []Notice] = "TakeNotices"
	// RollBack takes one step of a rollback, and answers within about a second. Repeat it until the phase is the wanted one.
	RollBack Method[Rollback, RollbackStatus] = "RollBack"
)

// Purpose says what a copy is for.
type Purpose string

// The purposes.
const (
	ForSnapshot Purpose = "snapshot"
	ForGroup    Purpose = "group"
	ForVolume   Purpose = "volume"
	ForRollback Purpose = "rollback"
)

// Job is a copy that is under way.
type Job struct {
	// Name is the name in the CSI call, such as pvc-UID or snapshot-UID, or the ID of a Rollback.
	Name    string  `json:"name"`
	Purpose Purpose `json:"purpose"`
	// Source is the ID of the volume or snapshot that is read.
	Source string `json:"source"`
	// Claim is the source's, as "namespace/name", if the driver was told.
	Claim   string    `json:"claim,omitempty"`
	Started time.Time `json:"started"`
	// TotalBytes rises when the application writes to what has been copied.
	DoneBytes  int64 `json:"doneBytes"`
	TotalBytes int64 `json:"totalBytes"`
}

// Notice is a warning for the owner of a volume.
type Notice struct {
	// Volume is the ID of the volume that it is about. For a copy from a snapshot, that is the volume that is made or rolled back.
	Volume string `json:"volume"`
	// Claim is that volume's, as "namespace/name", if the driver was told.
	Claim string `json:"claim,omitempty"`
	// Job names the copy that it comes from, if any.
	Job     string `json:"job,omitempty"`
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

// Rollback asks that a volume's data be replaced by a snapshot's. The volume keeps its ID and its size.
type Rollback struct {
	// ID tells one rollback from another, so that a repeated call never rolls back twice.
	ID       string `json:"id"`
	Volume   string `json:"volume"`
	Snapshot string `json:"snapshot"`
	Step     Step   `json:"step"`
}

// Step says how far a rollback may go.
type Step string

// The steps. Swap and SwapWhenFree prepare first, if need be.
const (
	// Prepare copies the snapshot beside the volume, which is not touched. A copy that nobody asks after for an hour is dropped.
	Prepare Step = "Prepare"
	// Swap puts the copy in the volume's place if no pod has the volume, and else changes nothing: the phase is InUse.
	Swap Step = "Swap"
	// SwapWhenFree keeps new pods from the volume, and swaps once the present ones have let go, even across a restart.
	// Until then the phase is InUse. It lapses within five minutes unless it is repeated.
	SwapWhenFree Step = "SwapWhenFree"
	// Abandon drops the copy and lets pods in again. The phase is Abandoned, or Done if it comes too late.
	Abandon Step = "Abandon"
)

// Phase says where a rollback stands.
type Phase string

// The phases.
const (
	Copying   Phase = "Copying"
	Prepared  Phase = "Prepared"
	InUse     Phase = "InUse"
	Done      Phase = "Done"
	Abandoned Phase = "Abandoned"
)

// RollbackStatus answers a Rollback.
type RollbackStatus struct {
	Phase Phase `json:"phase"`
	// Message says what holds the volume, in the phase InUse.
	Message    string `json:"message,omitempty"`
	DoneBytes  int64  `json:"doneBytes,omitempty"`
	TotalBytes int64  `json:"totalBytes,omitempty"`
}
