// Package report holds what explain finds, and draws it.
package report

import (
	"github.com/stowage/stowage/internal/explain/input"
)

// Report is the answer to a Query. Its JSON form is the command's output.
type Report struct {
	// Findings are in order of cause, then of object.
	Findings []*Finding `json:"findings"`
	// Healthy holds the target's chains that have no finding.
	Healthy []Chain  `json:"healthy,omitempty"`
	Unseen  []Unseen `json:"unseen"`
	// Unchecked is what the absence of a finding says nothing about.
	Unchecked []Unchecked `json:"unchecked,omitempty"`
	// Checked counts the objects looked at when there is no target.
	Checked Counts `json:"checked,omitzero"`

	Targeted bool `json:"-"`
	// Namespace is empty if all were explained.
	Namespace string `json:"-"`
}

// Counts are numbers of objects. Pods count only if they have volumes.
type Counts struct {
	Claims  int `json:"claims"`
	Volumes int `json:"volumes"`
	Pods    int `json:"pods"`
}

// Unseen is a kind of object that the report had to do without.
type Unseen struct {
	Resource string `json:"resource"`
	Reason   string `json:"reason"`
}

// Unchecked is a check that could not be made of some objects.
type Unchecked struct {
	// Check ends in "of" or "for", so that the objects can follow.
	Check   string      `json:"check"`
	Reason  string      `json:"reason"`
	Objects []input.Ref `json:"objects"`
}

// Finding is one stuck object.
type Finding struct {
	Cause  Cause     `json:"cause"`
	Object input.Ref `json:"object"`
	// Message states the cause. It may quote text from the cluster.
	Message string `json:"message"`
	// Waiting names the pods that cannot start because of a claim.
	Waiting []string `json:"waitingPods,omitempty"`
	Chain   Chain    `json:"chain"`
	Nearest []Near   `json:"nearestVolumes,omitempty"`
	// Fixes are alternatives, the safest first.
	Fixes []Fix `json:"fixes"`

	// At is what the chain is drawn from.
	At Focus `json:"-"`
}

// Chain is the way from a pod to its node: pod, claim, class, volume, attachment, node.
type Chain []Link

// Link is a step of a Chain. It has no name if nothing is there.
type Link struct {
	Role   Role   `json:"role"`
	Name   string `json:"name,omitempty"`
	State  string `json:"state"`
	Broken bool   `json:"broken,omitempty"`
}

// Role is a place in a Chain.
type Role string

// A namespace, a StatefulSet, a snapshot or a source appears only where it is the broken link.
const (
	RoleNamespace   Role = "namespace"
	RoleSource      Role = "source"
	RoleStatefulSet Role = "statefulset"
	RolePod         Role = "pod"
	RoleClaim       Role = "claim"
	RoleSnapshot    Role = "snapshot"
	RoleClass       Role = "class"
	RoleVolume      Role = "volume"
	RoleAttachment  Role = "attachment"
	RoleNode        Role = "node"
)

// Near is a volume that a claim does not get. Each of Lacks completes a
// sentence that starts with the volume's name.
type Near struct {
	Volume string   `json:"volume"`
	Lacks  []string `json:"lacks"`
}

// Fix is a way out. Command, for a POSIX shell, is empty where no command can
// do it, where one would start a workload over on an empty volume, or where the
// object is a manifest that is yet to be applied.
type Fix struct {
	Description string `json:"description"`
	Command     string `json:"command,omitempty"`
	// Warning says how the fix could lose or expose data, or stop a workload.
	Warning string `json:"warning,omitempty"`
	// Strips marks a fix that removes a finalizer, which comes after all others.
	Strips bool `json:"-"`
}

// Add passes over nil.
func (r *Report) Add(findings ...*Finding) {
	for _, finding := range findings {
		if finding != nil {
			r.Findings = append(r.Findings, finding)
		}
	}
}
