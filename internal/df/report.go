// Package df gathers how full a cluster's claims and pools are. It only reads.
package df

import (
	"time"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/usage"
)

// Report is the output of stowage df. Sizes are in bytes.
type Report struct {
	// Claims are in order, the fullest first.
	Claims    []Claim    `json:"claims"`
	Retained  []Retained `json:"retainedVolumes"`
	Snapshots []Snapshot `json:"snapshots"`
	Silent    []Silent   `json:"silentNodes"`
	// Unreadable names the kinds that the caller may not list, and that are missing for that reason.
	Unreadable []string `json:"unreadable,omitempty"`
}

// Claim is a PVC.
type Claim struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Phase     string `json:"phase"`
	Class     string `json:"storageClass,omitempty"`
	Volume    string `json:"volume,omitempty"`
	// Size is the capacity, or the request of a claim that has none yet.
	Size  int64 `json:"size"`
	Block bool  `json:"block,omitempty"`
	// Nodes are those of its pods, or else the one that has its data.
	Nodes []string `json:"nodes"`
	Pods  []string `json:"pods"`

	// Bytes and Inodes are left out where they were not measured.
	Bytes    amount.Fill     `json:"bytes,omitzero"`
	Inodes   amount.Fill     `json:"inodes,omitzero"`
	Measured time.Time       `json:"measured,omitzero"`
	Problems []usage.Problem `json:"problems,omitempty"`

	LastSnapshot time.Time `json:"lastSnapshot,omitzero"`
	LastBackup   time.Time `json:"lastBackup,omitzero"`
}

// Retained is a PV whose claim is gone.
type Retained struct {
	Name string `json:"name"`
	// Namespace and Claim name the claim that it had.
	Namespace string `json:"namespace"`
	Claim     string `json:"claim"`
	Size      int64  `json:"size"`
	Node      string `json:"node,omitempty"`
	// Policy is its reclaim policy. With Delete, KeptUntil is set if its class keeps it for a time.
	Policy    string    `json:"reclaimPolicy"`
	KeptUntil time.Time `json:"keptUntil,omitzero"`
}

// Snapshot is a VolumeSnapshot.
type Snapshot struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Claim     string `json:"claim,omitempty"`
	// Size is that of a volume which is restored from it.
	Size   int64     `json:"size"`
	Backup bool      `json:"backup"`
	Ready  bool      `json:"ready"`
	Taken  time.Time `json:"taken,omitzero"`
}

// Silent is a node that gave no statistics.
type Silent struct {
	Node   string `json:"node"`
	Reason string `json:"reason"`
}

// Pools is the output of stowage df --nodes.
type Pools struct {
	Pools []Pool `json:"pools"`
}

// Pool is one of a node's pools. For another driver it is a class in a part of the cluster, and has no Size.
type Pool struct {
	Node     string `json:"node"`
	Name     string `json:"name"`
	Driver   string `json:"driver"`
	Size     int64  `json:"size,omitempty"`
	Promised int64  `json:"promised"`
	Free     int64  `json:"free"`
}
