package snapshotbinder

import (
	"context"
	"log/slog"
	"slices"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/stowage/stowage/internal/controller/kit/groupapi"
	rules "github.com/stowage/stowage/internal/rules/snapshot"
)

// wakers indexes a group, or its content, by the things whose change can give the group work.
const wakers = "wakers"

func groupWakers(object client.Object) []string {
	group := object.(*rules.Group)
	keys := []string{"content/" + rules.GroupContentName(group)}
	if !rules.GroupReady(group) {
		keys = append(keys, "classes")
	}
	if !rules.GroupReady(group) || group.DeletionTimestamp != nil {
		keys = append(keys, "claims/"+group.Namespace)
	}
	return keys
}

// contentWakers are the names of the members' contents, and the members' handles.
func contentWakers(object client.Object) []string {
	content := object.(*rules.GroupContent)
	return slices.Concat(rules.MemberContentNames(content), rules.MemberHandles(content))
}

func (r *reconciler) setUpGroups(mgr manager.Manager) error {
	const name = "group-snapshot-controller"
	lists := []client.ObjectList{
		&groupv1.VolumeGroupSnapshotList{}, &groupv1.VolumeGroupSnapshotContentList{}, &groupv1.VolumeGroupSnapshotClassList{},
	}
	return groupapi.When(mgr, name, lists, func(ctx context.Context, api groupapi.API) error {
		if err := api.GetFieldIndexer().IndexField(ctx, &rules.Group{}, wakers, groupWakers); err != nil {
			return err
		}
		if err := api.GetFieldIndexer().IndexField(ctx, &rules.GroupContent{}, wakers, contentWakers); err != nil {
			return err
		}
		g := &groupReconciler{reconciler: r, api: api}
		waking := func(key func(client.Object) string) handler.EventHandler {
			return handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, object client.Object) []reconcile.Request {
				return g.wokenBy(ctx, key(object))
			})
		}
		return builder.ControllerManagedBy(mgr).Named(name).
			WatchesRawSource(source.Kind[client.Object](api.GetCache(), &rules.Group{}, &handler.EnqueueRequestForObject{})).
			WatchesRawSource(source.Kind[client.Object](api.GetCache(), &rules.GroupContent{},
				waking(func(content client.Object) string { return "content/" + content.GetName() }))).
			WatchesRawSource(source.Kind[client.Object](api.GetCache(), &rules.GroupClass{},
				waking(func(client.Object) string { return "classes" }))).
			Watches(&claim{}, waking(func(claim client.Object) string { return "claims/" + claim.GetNamespace() })).
			Watches(&corev1.PersistentVolume{}, waking(claimsBeside)).
			Watches(&snapshot{}, handler.EnqueueRequestsFromMapFunc(g.ofMember)).
			Watches(&snapshotContent{}, handler.EnqueueRequestsFromMapFunc(g.ofMemberContent)).
			Complete(g)
	})
}

func claimsBeside(volume client.Object) string {
	if ref := volume.(*corev1.PersistentVolume).Spec.ClaimRef; ref != nil {
		return "claims/" + ref.Namespace
	}
	return ""
}

func (g *groupReconciler) wokenBy(ctx context.Context, key string) (requests []reconcile.Request) {
	var groups groupv1.VolumeGroupSnapshotList
	g.lookUp(ctx, &groups, key)
	for i := range groups.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&groups.Items[i])})
	}
	return requests
}

func (g *groupReconciler) ofMember(ctx context.Context, object client.Object) []reconcile.Request {
	member := object.(*snapshot)
	if group := rules.GroupOf(member); group != "" {
		return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: member.Namespace, Name: group}}}
	}
	// An imported snapshot may turn out to be a member.
	var content snapshotContent
	name := member.Spec.Source.VolumeSnapshotContentName
	if name == nil || g.client.Get(ctx, client.ObjectKey{Name: *name}, &content) != nil {
		return nil
	}
	return g.ofMemberContent(ctx, &content)
}

func (g *groupReconciler) ofMemberContent(ctx context.Context, object client.Object) (requests []reconcile.Request) {
	key := object.GetName()
	if handle := object.(*snapshotContent).Spec.Source.SnapshotHandle; handle != nil {
		key = *handle
	}
	var contents groupv1.VolumeGroupSnapshotContentList
	g.lookUp(ctx, &contents, key)
	for i := range contents.Items {
		ref := contents.Items[i].Spec.VolumeGroupSnapshotRef
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKey{Namespace: ref.Namespace, Name: ref.Name}})
	}
	return requests
}

func (g *groupReconciler) lookUp(ctx context.Context, list client.ObjectList, key string) {
	err := g.api.GetClient().List(ctx, list, client.MatchingFields{wakers: key}, client.UnsafeDisableDeepCopy)
	if err != nil && ctx.Err() == nil {
		slog.ErrorContext(ctx, "cannot find the group snapshots that a change affects", "object", key, "error", err)
	}
}
