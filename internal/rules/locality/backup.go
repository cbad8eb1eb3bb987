package locality

import (
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/utils/ptr"
)

// backupPrefix starts the local driver's handle of a backup. The chart's admission policy for contents has it too.
const backupPrefix = "backup/"

// IsBackup reports whether a content's data is in a repository, which every node reaches.
// Its ContentLabel then says only which node took it.
func IsBackup(content *snapshotv1.VolumeSnapshotContent) bool {
	handle := content.Spec.Source.SnapshotHandle
	if handle == nil && content.Status != nil {
		handle = content.Status.SnapshotHandle
	}
	return content.Spec.Driver == LocalDriver && strings.HasPrefix(ptr.Deref(handle, ""), backupPrefix)
}
