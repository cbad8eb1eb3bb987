package snapshotter_test

import (
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestMain(m *testing.M) { testworld.Main(m) }

type (
	claim    = corev1.PersistentVolumeClaim
	volume   = corev1.PersistentVolume
	snapshot = snapshotv1.VolumeSnapshot
	content  = snapshotv1.VolumeSnapshotContent
)
