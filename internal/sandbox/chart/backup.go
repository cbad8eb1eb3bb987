package chart

import (
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/driver/control"
)

// Repository is the name by which the drivers know the backup repository.
const Repository = "default"

// BackupClass returns the class whose snapshots go to that repository.
func BackupClass() *snapshotv1.VolumeSnapshotClass {
	return &snapshotv1.VolumeSnapshotClass{
		ObjectMeta:     metav1.ObjectMeta{Name: api.BackupClass},
		Driver:         api.Driver,
		DeletionPolicy: snapshotv1.VolumeSnapshotContentRetain,
		Parameters:     map[string]string{control.RepositoryParameter: Repository},
	}
}
