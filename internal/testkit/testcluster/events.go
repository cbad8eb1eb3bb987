package testcluster

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// FindEvent returns an error unless an object has an event of a reason whose message holds the text.
func (c *Cluster) FindEvent(ctx context.Context, object client.Object, reason, text string) error {
	var events corev1.EventList
	if err := c.Client.List(ctx, &events, client.MatchingFields{"involvedObject.uid": string(object.GetUID())}); err != nil {
		return err
	}
	var seen []string
	for _, event := range events.Items {
		if event.Reason == reason && strings.Contains(event.Message, text) {
			return nil
		}
		seen = append(seen, event.Reason+": "+event.Message)
	}
	return fmt.Errorf("no %s event says %q; the events are %q", reason, text, seen)
}
