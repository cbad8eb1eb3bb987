//go:build linux

package bench

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/stowage/stowage/internal/rules/binding"
)

func (table *bindingTable) matching(*testing.B) {
	for _, row := range []struct {
		work      string
		requests  int
		selective bool
	}{
		{fmt.Sprintf("matching among %d free volumes, a claim", scaled(100_000)), 5000, false},
		{"  with a selector that a hundredth pass", 5000, true},
		{"  with 20 sizes of claim, which the CPU's cache holds", 20, false},
	} {
		few, many := timeToMatch(scaled(1000), row.requests, row.selective), timeToMatch(scaled(100_000), row.requests, row.selective)
		addBindingRow(table, row.work, map[contender]time.Duration{stowageBind: many},
			fmt.Sprintf("%s of the %s among %d", ratio(many, few), figure(few), scaled(1000)))
	}
}

// timeToMatch times the decision for claims of random sizes, among volumes of random
// sizes. It includes the copy of the volume that the decision returns for writing.
func timeToMatch(volumes, requests int, selective bool) time.Duration {
	const sizes, claims, rounds = 10_000, 1000, 51
	random, state := rand.New(rand.NewPCG(1, 1)), binding.NewState(binding.Options{})
	for i := range volumes {
		volume := arenaVolume(fmt.Sprint("volume-", i))
		volume.Spec.Capacity, volume.Labels = gibibytes(1+random.IntN(sizes)), map[string]string{"rack": fmt.Sprint(i % 100)}
		volume.Status.Phase = corev1.VolumeAvailable
		state.PutVolume(volume)
	}
	var samples []time.Duration
	for range rounds {
		batch := make([]*corev1.PersistentVolumeClaim, claims)
		for i := range batch {
			batch[i] = arenaClaim("claim")
			batch[i].UID, batch[i].Status.Phase = uuid.NewUUID(), corev1.ClaimPending
			batch[i].Spec.Resources.Requests = gibibytes(1 + random.IntN(requests)*(sizes/2/requests))
			if selective {
				batch[i].Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"rack": fmt.Sprint(random.IntN(100))}}
			}
		}
		start := time.Now()
		for _, claim := range batch {
			state.ForClaim(claim)
		}
		samples = append(samples, time.Since(start)/claims)
	}
	return median(samples)
}
