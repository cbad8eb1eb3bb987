//go:build linux

package sandbox

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/locality"
)

// Kept is the volume of a deleted claim, which its class keeps for a while.
type Kept struct {
	Namespace        string `json:"namespace"`
	Claim            string `json:"claim"`
	PersistentVolume string `json:"persistentVolume"`
	Capacity         string `json:"capacity"`
	Node             string `json:"node"`
	// Until is zero if no end is known.
	Until time.Time `json:"until,omitzero"`
}

func listKept(ctx context.Context, api client.Client, nodes []Node) ([]Kept, error) {
	var volumes corev1.PersistentVolumeList
	if err := api.List(ctx, &volumes); err != nil {
		return nil, fmt.Errorf("read the cluster: %w", err)
	}
	var kept []Kept
	for i := range volumes.Items {
		volume := &volumes.Items[i]
		state := keep.Of(volume)
		if !state.Kept {
			continue
		}
		k := Kept{
			Namespace: volume.Spec.ClaimRef.Namespace, Claim: volume.Spec.ClaimRef.Name, PersistentVolume: volume.Name,
			Capacity: volume.Spec.Capacity.Storage().String(), Until: state.Until,
		}
		for _, n := range nodes {
			if locality.Reaches(map[string]string{driver.TopologyKey: n.Name, corev1.LabelHostname: n.Name}, volume) {
				k.Node = n.Name
			}
		}
		kept = append(kept, k)
	}
	return kept, nil
}
