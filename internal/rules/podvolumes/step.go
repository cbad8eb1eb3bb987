package podvolumes

import "slices"

// Phase is how far the node has come with a mount.
type Phase int

const (
	// Reserved mounts have their place taken while their record is being written.
	Reserved Phase = iota
	// Uncertain mounts are on record, and any part of their setup may have happened.
	Uncertain
	// Mounted mounts are usable.
	Mounted
	// Unmounting mounts have begun their teardown.
	Unmounting
	// Unpublished mounts have nothing left in the pod's directory.
	Unpublished
	// Damaged mounts have a record that cannot be read. Only their pod, name and volume ID are known.
	Damaged
)

// Have is a mount of the actual state.
type Have struct {
	Mount
	Phase Phase
	// Content is the digest of the files last written, and Grown the capacity last expanded to.
	Content, Grown string
	// Damage says what is wrong with the record of a Damaged mount.
	Damage string
}

// Held returns the want that keeps a mount as it is, or nil for a nil mount.
func (h *Have) Held() *Want {
	if h == nil {
		return nil
	}
	return &Want{Mount: h.Mount, Hold: true}
}

// Step is one thing for the node to do.
type Step string

// The steps, in the order of a mount's life.
const (
	Rest Step = ""
	// Warn is Rest for a reason that someone may have to act on.
	Warn Step = "warn"
	// Record writes the intent to disk, before anything else happens.
	Record  Step = "record"
	Stage   Step = "stage"
	Publish Step = "publish"
	// Refresh replaces the files of a mounted volume.
	Refresh   Step = "refresh"
	Expand    Step = "expand"
	Unpublish Step = "unpublish"
	// Unstage releases the staged volume and then forgets its last mount.
	Unstage Step = "unstage"
	// Forget removes the record of a mount that has left nothing behind.
	Forget Step = "forget"
)

// Facts is what the worker of one volume knows about one volume name of one pod.
type Facts struct {
	Volume VolumeID
	// Want and Have may be nil, or be of another volume that replaces this one or is replaced by it.
	Want *Want
	Have *Have
	// Settled is true once the pod's source has been read, and the pod has been looked at.
	Settled bool
	// Others are the node's other mounts of the volume.
	Others []*Have
	// Staged is true if staging is known to have succeeded.
	Staged bool
	// Listed is true once one version of the Node has had the volume in both volumesInUse and
	// volumesAttached. From then on, the controller does not detach it.
	Listed bool
	// Connected reports whether the node can call a CSI driver.
	Connected func(driver string) bool
}

// Next returns the step that brings a mount closer to its desired state. With Rest, the reason is
// empty if nothing is left to do, and otherwise says what the mount is waiting for.
func Next(f Facts) (_ Step, reason string) {
	wanted := f.Want != nil && f.Want.Volume == f.Volume
	had := f.Have != nil && f.Have.Volume == f.Volume
	switch {
	case had && f.Have.Phase == Damaged && (!wanted || f.Want.Hold):
		return Rest, "it is left as it is, because " + f.Have.Damage
	case had && f.Have.Phase != Damaged && (!wanted || !f.Have.Same(f.Want.Mount)):
		return tearDown(f)
	case !wanted || f.Want.Hold:
		return Rest, ""
	case f.Have != nil && !had:
		return Rest, "waiting for the volume that had this name to be released"
	case had && f.Have.Phase == Mounted:
		return maintain(f)
	}
	return setUp(f)
}

func setUp(f Facts) (Step, string) {
	want := f.Want
	for _, other := range f.Others {
		if err := want.CheckSharing(other.Mount); err != nil && f.Have == nil {
			return Warn, err.Error()
		}
	}
	switch missing := want.CheckDriver(f.Connected); {
	case missing != nil:
		return Warn, missing.Error()
	case want.Blocked != "":
		return Rest, want.Blocked
	case want.Attached && !f.Listed:
		return Rest, "waiting for the Node object to list the volume in volumesInUse and volumesAttached"
	case f.Have == nil || f.Have.Phase == Damaged || f.Have.Phase == Unpublished:
		return Record, "the pod needs it"
	case want.Stages() && !f.Staged:
		return Stage, "it is not known to be staged on this node"
	}
	return Publish, "it is not known to be mounted for this pod"
}

func maintain(f Facts) (Step, string) {
	switch {
	case f.Want.Content != f.Have.Content:
		return Refresh, "its sources have changed"
	case !f.Want.Grow || f.Have.Grown == f.Want.Capacity:
		return Rest, ""
	}
	if missing := f.Want.CheckDriver(f.Connected); missing != nil {
		return Rest, missing.Error()
	}
	return Expand, "the volume is larger than its claim's status"
}

func tearDown(f Facts) (Step, string) {
	have := f.Have
	switch missing := have.CheckDriver(f.Connected); {
	case !f.Settled:
		return Rest, "nothing is torn down until every source of pods has been read"
	case missing != nil:
		return Rest, missing.Error()
	case have.Phase != Unpublished:
		return Unpublish, "no pod needs it"
	case have.Stages() && !slices.ContainsFunc(f.Others, func(other *Have) bool { return other.Phase != Unpublished }):
		// An unpublished mount may have lost its record already, so the unstaging is not left to it.
		return Unstage, "its last pod has gone"
	}
	return Forget, "nothing is left of it"
}
