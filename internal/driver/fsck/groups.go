//go:build linux || darwin

package fsck

import (
	"context"
	"fmt"
	"slices"
	"strings"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// keepGroups counts every member of a group as referred to if the group is, or any member is: they are deleted only together.
func (o objects) keepGroups(ctx context.Context, cluster client.Reader, entries []*store.Entry) error {
	members := slices.DeleteFunc(entries, func(e *store.Entry) bool { return e.Group == "" })
	if len(members) == 0 {
		return nil
	}
	contents, err := groupContents(ctx, cluster)
	if err != nil {
		return fmt.Errorf("list group snapshot contents: %w", err)
	}
	kept := map[string]bool{}
	for _, e := range members {
		refers := func(content snapshot.GroupContent) bool { return refersTo(&content, e.Group) }
		kept[e.Group] = kept[e.Group] || o.handles[e.ID] || slices.ContainsFunc(contents, refers)
	}
	for _, e := range members {
		o.handles[e.ID] = kept[e.Group]
	}
	return nil
}

func refersTo(content *snapshot.GroupContent, group string) bool {
	if imported := content.Spec.Source.GroupSnapshotHandles; imported != nil {
		return imported.VolumeGroupSnapshotHandle == group
	}
	// Until the driver's answer is recorded, only the UID in the group's name ties the two.
	uid := string(content.Spec.VolumeGroupSnapshotRef.UID)
	return snapshot.GroupHandle(content) == group || uid != "" && strings.HasSuffix(group, uid)
}

// groupContents reads whichever version the cluster serves. They have the same fields.
func groupContents(ctx context.Context, cluster client.Reader) ([]snapshot.GroupContent, error) {
	for _, version := range []string{"v1", "v1beta2"} {
		var list unstructured.UnstructuredList
		list.SetAPIVersion(groupv1.GroupName + "/" + version)
		list.SetKind("VolumeGroupSnapshotContentList")
		if err := cluster.List(ctx, &list); meta.IsNoMatchError(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		var typed groupv1.VolumeGroupSnapshotContentList
		err := runtime.DefaultUnstructuredConverter.FromUnstructured(list.UnstructuredContent(), &typed)
		return typed.Items, err
	}
	return nil, nil
}
