package restore

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/rules/keep"
	"github.com/stowage/stowage/internal/rules/protection"
	rules "github.com/stowage/stowage/internal/rules/restore"
)

// rounds bounds how often a run deletes a claim, or evicts pods that were not there before.
// More would be a fight with a controller.
const rounds = 3

// FromDeleted gives the claim's name its newest kept volume, or the named one.
func (r *Restorer) FromDeleted(ctx context.Context, named string) error {
	volumes, err := r.volumes(ctx)
	if err != nil {
		return err
	}
	claim, err := r.claim(ctx)
	if err != nil {
		return err
	}
	choice, err := rules.Choose(r.Claim, volumes, claim, named)
	if err != nil {
		return err
	}
	if err := r.checkNode(ctx, choice.Volume); err != nil {
		return err
	}
	if choice.Begun {
		r.say("An earlier restore took %s", describe(choice.Volume))
	} else {
		r.say("Taking %s", describe(choice.Volume))
	}
	for _, other := range choice.Others {
		r.say("Also kept, for --volume: %s", describe(other))
	}

	run := &comeback{Restorer: r, volume: choice.Volume.Name, begun: choice.Begun}
	if err := run.finish(ctx); err != nil && run.begun {
		return fmt.Errorf("%w\nNo data is lost. Run the command again to finish the restore", err)
	} else if err != nil {
		return err
	}
	return r.sumUp(ctx, run.volume)
}

func (r *Restorer) volumes(ctx context.Context) ([]corev1.PersistentVolume, error) {
	var volumes corev1.PersistentVolumeList
	if err := r.api.List(ctx, &volumes); err != nil {
		return nil, fmt.Errorf("find the kept volumes: %w", err)
	}
	return volumes.Items, nil
}

func (r *Restorer) checkNode(ctx context.Context, volume *corev1.PersistentVolume) error {
	name := rules.NodeOf(volume)
	switch node, err := read.Global[corev1.Node](ctx, r.api, name); {
	case name == "" || apierrors.IsForbidden(err):
	case err != nil:
		return err
	case node == nil:
		return fmt.Errorf("volume %s is on node %s, which is not in the cluster", volume.Name, name)
	case node.Spec.Unschedulable:
		r.say("Warning: the volume's node %s is cordoned, so no pod can start with it yet", name)
	}
	return nil
}

func describe(volume *corev1.PersistentVolume) string {
	text := fmt.Sprintf("%s (%s", volume.Name, volume.Spec.Capacity.Storage())
	if node := rules.NodeOf(volume); node != "" {
		text += " on node " + node
	}
	text += ", created " + volume.CreationTimestamp.UTC().Format(time.RFC3339)
	if at := keep.ReleasedAt(volume); !at.IsZero() {
		text += ", released " + at.UTC().Format(time.RFC3339)
	}
	return text + ")"
}

// comeback is one run's work on one volume.
type comeback struct {
	*Restorer
	volume string
	// begun says that the cluster has changed.
	begun                bool
	deletions, evictions int
}

func (c *comeback) finish(ctx context.Context) error {
	for moved := time.Now(); ; {
		scene, err := c.observe(ctx)
		if err != nil {
			return err
		}
		move, err := rules.Next(scene)
		if err != nil {
			return err
		}
		if move.Action == rules.Finished {
			pods, err := c.pods(ctx)
			if err != nil {
				return err
			}
			check := func(pods []corev1.Pod) error { return rules.CheckRestart(pods, scene.Claim) }
			return c.evictAll(ctx, rules.Strays(rules.Users(pods, scene.Claim), rules.NodeOf(scene.Volume), check))
		}
		// A claim's deletion cannot be taken back, so its pods must be free to go.
		if scene.Displaces() && scene.Claim.DeletionTimestamp == nil && move.Action != rules.Wait {
			if err := c.mayEvict(ctx, scene.Pods); err != nil {
				return err
			}
			c.warnOfOtherClaims(ctx, scene)
		}
		switch err := c.perform(ctx, scene, move); {
		case apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err):
		case err != nil:
			return err
		case move.Action != rules.Wait && move.Action != rules.EvictPods:
			c.say("%s", move.Reason)
			c.begun, moved = true, time.Now()
			continue
		}
		if time.Since(moved) > c.Timeout {
			return fmt.Errorf("--timeout has passed while waiting for %s", awaited(move))
		}
		if err := pause(ctx); err != nil {
			return err
		}
	}
}

func awaited(move rules.Move) string {
	if move.Action == rules.Wait || move.Action == rules.EvictPods {
		return move.Reason
	}
	return "others to stop changing the claim and its volumes"
}

func (c *comeback) observe(ctx context.Context) (s rules.Scene, err error) {
	s.Name = c.Claim
	s.Volume, err = read.Global[corev1.PersistentVolume](ctx, c.api, c.volume)
	if err != nil {
		return s, err
	} else if s.Volume == nil {
		return s, fmt.Errorf("volume %s has been deleted", c.volume)
	}
	if s.Replaced, err = read.Global[corev1.PersistentVolume](ctx, c.api, rules.Replaces(s.Volume)); err != nil {
		return s, err
	}
	s.Claim, err = c.claim(ctx)
	if !s.Displaces() {
		return s, err
	}
	if s.Present, err = read.Global[corev1.PersistentVolume](ctx, c.api, s.Claim.Spec.VolumeName); err != nil {
		return s, err
	}
	pods, err := c.pods(ctx)
	s.Pods = rules.Holders(pods, s.Claim)
	return s, err
}

func (c *comeback) perform(ctx context.Context, scene rules.Scene, move rules.Move) error {
	switch move.Action {
	case rules.SaveVolume:
		return write.Save(ctx, c.api, move.Seen, move.Volume)
	case rules.CreateVolume:
		if err := client.IgnoreAlreadyExists(c.api.Create(ctx, move.Volume)); err != nil {
			return err
		}
		c.volume = move.Volume.Name
	case rules.SaveClaim:
		return write.Save(ctx, c.api, scene.Claim, move.Claim)
	case rules.CreateClaim:
		return c.api.Create(ctx, move.Claim)
	case rules.DeleteClaim:
		if c.deletions == rounds {
			return fmt.Errorf("something keeps creating claim %s with another volume: stop it first", c.Claim.Name)
		}
		err := c.api.Delete(ctx, scene.Claim, client.Preconditions{UID: &scene.Claim.UID, ResourceVersion: &scene.Claim.ResourceVersion})
		if err == nil {
			c.deletions++
		}
		return client.IgnoreNotFound(err)
	case rules.EvictPods:
		return c.evictHolders(ctx, scene)
	}
	return nil
}

func (c *comeback) evictHolders(ctx context.Context, scene rules.Scene) error {
	for i := range scene.Pods {
		// A pod whose template names a node needs no scheduler, and so holds even a deleted claim.
		if pod := &scene.Pods[i]; pod.DeletionTimestamp == nil && scene.Claim.DeletionTimestamp.Before(&pod.CreationTimestamp) {
			if c.evictions++; c.evictions > rounds {
				return fmt.Errorf("new pods, such as %s, keep holding claim %s: scale their workload to zero", pod.Name, c.Claim.Name)
			}
			break
		}
	}
	return c.evictAll(ctx, scene.Pods)
}

// warnOfOtherClaims finds the pods that could run nowhere afterwards. It is only advice, so it skips what it cannot read.
func (c *comeback) warnOfOtherClaims(ctx context.Context, scene rules.Scene) {
	node := rules.NodeOf(scene.Volume)
	for i := range scene.Pods {
		pod := &scene.Pods[i]
		for _, name := range protection.ClaimsOf(pod) {
			other, _ := read.Namespaced[corev1.PersistentVolumeClaim](ctx, c.api, pod.Namespace, name)
			if other == nil || name == c.Claim.Name {
				continue
			}
			volume, _ := read.Global[corev1.PersistentVolume](ctx, c.api, other.Spec.VolumeName)
			if volume != nil && node != "" && rules.NodeOf(volume) != "" && rules.NodeOf(volume) != node {
				c.say("Warning: pod %s also uses claim %s, on node %s, and cannot start on %s until that is restored too",
					pod.Name, name, rules.NodeOf(volume), node)
			}
		}
	}
}

func (r *Restorer) sumUp(ctx context.Context, restored string) error {
	r.say("Claim %s has volume %s", r.Claim.Name, restored)
	volumes, err := r.volumes(ctx)
	for i := range volumes {
		if volume := &volumes[i]; rules.DisplacedBy(volume) == restored {
			back := r.command("stowage", "restore", "pvc/"+r.Claim.Name, "-n", r.Claim.Namespace, "--from=deleted", "--volume="+volume.Name)
			r.say("The volume that it had meanwhile, %s, stays with its data until you delete it", volume.Name)
			r.say("  To go back to it: %s", back)
			r.say("  To delete its data: %s", r.command("kubectl", "patch", "pv", volume.Name, "-p", discard))
		}
	}
	return err
}

const discard = `{"metadata":{"annotations":{"` + keep.UntilAnnotation + `":"` + keep.Now + `"}},` +
	`"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`
