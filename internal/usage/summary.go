package usage

import (
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/amount"
)

// SummaryPath is the one endpoint of a kubelet that dates its figures for volumes. Its /metrics gathers
// the same statistics of all pods, adds much else, and drops the time.
const SummaryPath = "/stats/summary"

// Summary is the part of a kubelet's answer that is about claims.
type Summary struct {
	Pods []podStats `json:"pods"`
}

type podStats struct {
	Volumes []volumeStats `json:"volume"`
}

type volumeStats struct {
	Claim          *claimRef    `json:"pvcRef"`
	Time           time.Time    `json:"time"`
	CapacityBytes  uint64       `json:"capacityBytes"`
	UsedBytes      uint64       `json:"usedBytes"`
	AvailableBytes uint64       `json:"availableBytes"`
	Inodes         uint64       `json:"inodes"`
	InodesUsed     uint64       `json:"inodesUsed"`
	InodesFree     uint64       `json:"inodesFree"`
	Health         *healthStats `json:"volumeHealthStats,omitempty"`
}

type claimRef struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

type healthStats struct {
	// Abnormal is all that a kubelet says, and only with its CSIVolumeHealth gate.
	Abnormal bool      `json:"abnormal"`
	Problems []Problem `json:"problems,omitempty"`
}

// Summarize writes readings as a kubelet would.
func Summarize(readings map[types.NamespacedName]Reading) Summary {
	summary := Summary{Pods: []podStats{}}
	for claim, r := range readings {
		stats := volumeStats{
			Claim: &claimRef{claim.Namespace, claim.Name}, Time: r.Time,
			CapacityBytes: unsigned(r.Bytes.Total), UsedBytes: unsigned(r.Bytes.Used), AvailableBytes: unsigned(r.Bytes.Available),
			Inodes: unsigned(r.Inodes.Total), InodesUsed: unsigned(r.Inodes.Used), InodesFree: unsigned(r.Inodes.Available),
		}
		if r.HealthKnown {
			stats.Health = &healthStats{Abnormal: len(r.Problems) > 0, Problems: r.Problems}
		}
		summary.Pods = append(summary.Pods, podStats{Volumes: []volumeStats{stats}})
	}
	return summary
}

// addTo keeps the newest reading of a claim that several pods use.
func (s Summary) addTo(readings map[types.NamespacedName]Reading, node string) {
	for _, pod := range s.Pods {
		for _, v := range pod.Volumes {
			if v.Claim == nil {
				continue
			}
			claim := types.NamespacedName{Namespace: v.Claim.Namespace, Name: v.Claim.Name}
			if other, seen := readings[claim]; !seen || v.Time.After(other.Time) {
				readings[claim] = v.reading(node)
			}
		}
	}
}

func (v volumeStats) reading(node string) Reading {
	r := Reading{
		Node: node, Time: v.Time, HealthKnown: v.Health != nil,
		Bytes:  amount.Fill{Total: signed(v.CapacityBytes), Used: signed(v.UsedBytes), Available: signed(v.AvailableBytes)},
		Inodes: amount.Fill{Total: signed(v.Inodes), Used: signed(v.InodesUsed), Available: signed(v.InodesFree)},
	}
	if v.Health != nil && v.Health.Abnormal {
		r.Problems = v.Health.Problems
		if len(r.Problems) == 0 {
			r.Problems = []Problem{{Reason: "VolumeConditionAbnormal", Message: "its driver reports an abnormal condition"}}
		}
	}
	return r
}

func unsigned(n int64) uint64 { return uint64(max(0, n)) }

// signed gives 0 for a driver's negative number, which a kubelet passes on as a huge one.
func signed(n uint64) int64 { return max(0, int64(n)) }
