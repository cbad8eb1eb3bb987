//go:build linux || darwin

package stowagetest

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/go-logr/logr"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagevolume "k8s.io/component-helpers/storage/volume"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/write"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
)

// placer does the scheduler's part for claims that wait for a consumer: it
// reserves a volume that fits, or else selects a node to provision on.
type placer struct {
	client client.Client
	live   client.Reader
	nodes  []*node
	// turn is the node for the next claim, and given is the node that each claim had. There is one worker.
	turn  int
	given map[types.UID]*node
}

// standIn runs our stand-ins for the scheduler and the StatefulSet controller.
func (s *stack) standIn(ctx context.Context) error {
	mgr, err := manager.New(s.config, manager.Options{
		Scheme:     kube.Scheme,
		Logger:     logr.FromSlogHandler(slog.Default().Handler()).V(1),
		Metrics:    server.Options{BindAddress: "0"},
		Controller: config.Controller{SkipNameValidation: new(true)},
	})
	if err != nil {
		return err
	}
	p := &placer{client: mgr.GetClient(), live: mgr.GetAPIReader(), nodes: s.nodes, given: map[types.UID]*node{}}
	err = builder.ControllerManagedBy(mgr).Named("stowagetest").
		For(&corev1.PersistentVolumeClaim{}).
		Watches(&storagev1.StorageClass{}, handler.EnqueueRequestsFromMapFunc(p.unplaced)).
		Watches(&corev1.PersistentVolume{}, handler.EnqueueRequestsFromMapFunc(p.unplaced)).
		Complete(p)
	if err == nil && !s.options.NoStatefulSetClaims {
		err = makeSetsClaims(mgr)
	}
	if err == nil {
		err = mgr.Start(ctx)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func placed(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil ||
		metav1.HasAnnotation(claim.ObjectMeta, storagevolume.AnnSelectedNode)
}

func (p *placer) unplaced(ctx context.Context, _ client.Object) (requests []reconcile.Request) {
	var claims corev1.PersistentVolumeClaimList
	// A cache fails to list only while it stops.
	_ = p.client.List(ctx, &claims, client.UnsafeDisableDeepCopy)
	for i := range claims.Items {
		if claim := &claims.Items[i]; !placed(claim) {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(claim)})
		}
	}
	return requests
}

func (p *placer) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	err := p.place(ctx, request.NamespacedName)
	if errors.Is(err, errNoNode) {
		return reconcile.Result{RequeueAfter: 200 * time.Millisecond}, nil
	}
	if apierrors.IsConflict(err) {
		// The newer version wakes the claim again.
		err = nil
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}

func (p *placer) place(ctx context.Context, key client.ObjectKey) error {
	claim, class := &corev1.PersistentVolumeClaim{}, &storagev1.StorageClass{}
	if err := p.client.Get(ctx, key, claim); err != nil || placed(claim) {
		return err
	}
	err := p.client.Get(ctx, client.ObjectKey{Name: storagevolume.GetPersistentVolumeClaimClass(claim)}, class)
	if err != nil || !inspect.WaitsForConsumer(class) {
		return err
	}

	// A cache might not show the volume that was just reserved for this claim.
	var volumes corev1.PersistentVolumeList
	if err := p.live.List(ctx, &volumes); err != nil {
		return err
	}
	var candidates []*corev1.PersistentVolume
	for i := range volumes.Items {
		if storagevolume.CheckAccessModes(claim, &volumes.Items[i]) {
			candidates = append(candidates, &volumes.Items[i])
		}
	}
	volume, err := storagevolume.FindMatchingVolume(claim, candidates, nil, nil, false, true)
	switch {
	case err != nil:
	case volume != nil && volume.Spec.ClaimRef == nil:
		_, err = write.Object(ctx, p.client, volume, func(v *corev1.PersistentVolume) {
			v.Spec.ClaimRef = &corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID,
			}
			metav1.SetMetaDataAnnotation(&v.ObjectMeta, storagevolume.AnnBoundByController, "yes")
		})
	case volume == nil && class.Provisioner == Provisioner:
		err = p.selectNode(ctx, claim)
	}
	return err
}

var errNoNode = errors.New("every node is stopped")

// selectNode puts a copy on the node of its source, and gives the nodes their turns for any other claim.
func (p *placer) selectNode(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name, err := p.nodeOfSource(ctx, claim)
	if client.IgnoreNotFound(err) != nil {
		return err
	}
	if name == "" {
		name = p.nodeInTurn(claim.UID)
	}
	if name == "" {
		return errNoNode
	}
	_, err = write.Object(ctx, p.client, claim, func(c *corev1.PersistentVolumeClaim) {
		metav1.SetMetaDataAnnotation(&c.ObjectMeta, storagevolume.AnnSelectedNode, name)
	})
	return err
}

// nodeInTurn stands by its choice, since a node that sends a claim back takes it only if it is named again.
func (p *placer) nodeInTurn(claim types.UID) string {
	for range len(p.nodes) + 1 {
		if n := p.given[claim]; n != nil && n.takesClaims() {
			return n.name
		}
		p.given[claim] = p.nodes[p.turn%len(p.nodes)]
		p.turn++
	}
	return ""
}

// nodeOfSource is empty while the source is on no node. The node that gets it then takes the claim too.
func (p *placer) nodeOfSource(ctx context.Context, claim *corev1.PersistentVolumeClaim) (string, error) {
	source := claim.Spec.DataSource
	if source == nil || len(p.nodes) == 1 {
		return "", nil
	}
	key := client.ObjectKey{Namespace: claim.Namespace, Name: source.Name}
	switch source.Kind {
	case "PersistentVolumeClaim":
		var original corev1.PersistentVolumeClaim
		err := p.live.Get(ctx, key, &original)
		return original.Annotations[storagevolume.AnnSelectedNode], err
	case "VolumeSnapshot":
		var snapshot snapshotv1.VolumeSnapshot
		err := p.live.Get(ctx, key, &snapshot)
		if err != nil || snapshot.Status == nil || snapshot.Status.BoundVolumeSnapshotContentName == nil {
			return "", err
		}
		var content snapshotv1.VolumeSnapshotContent
		err = p.live.Get(ctx, client.ObjectKey{Name: *snapshot.Status.BoundVolumeSnapshotContentName}, &content)
		return content.Labels[locality.ContentLabel], err
	}
	return "", nil
}
