//go:build linux

package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	sandbox "github.com/stowage/stowage/internal/sandbox/chart"
	"github.com/stowage/stowage/internal/testkit/must"
)

func TestBackupValuesGiveTheDriverAloneItsRepositoryAndSecret(t *testing.T) {
	t.Parallel()
	const url = "s3://backups/prod?endpoint=https://s3.example.com&region=eu"
	var daemons appsv1.DaemonSet
	var class snapshotv1.VolumeSnapshotClass
	want := sandbox.BackupClass()
	for _, object := range render(t, "snapshots.enabled=true,backup.secretName=keys,backup.repository="+url) {
		if object.GVK.Kind == "DaemonSet" {
			must.Do(t, object.Decode(&daemons))
		} else if object.Name == want.Name {
			must.Do(t, object.Decode(&class))
		}
	}
	want.TypeMeta, want.ObjectMeta = class.TypeMeta, class.ObjectMeta
	if diff := cmp.Diff(want, &class); diff != "" {
		t.Errorf("the class (-sandbox +chart):\n%s", diff)
	}
	pod := daemons.Spec.Template.Spec
	secret := slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Secret != nil && v.Secret.SecretName == "keys" })
	if secret < 0 {
		t.Fatalf("the Secret is not among %+v", pod.Volumes)
	}
	for _, c := range pod.Containers {
		i := slices.IndexFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == pod.Volumes[secret].Name })
		told := i >= 0 && slices.Contains(c.Args, "--backup-repository="+sandbox.Repository+"="+url) &&
			slices.Contains(c.Args, "--backup-secret="+sandbox.Repository+"="+c.VolumeMounts[i].MountPath)
		if isDriver := c.Name == "driver"; isDriver != told || isDriver != (i >= 0) {
			t.Errorf("container %s has %v and %+v", c.Name, c.Args, c.VolumeMounts)
		}
	}

	for values, why := range map[string]string{
		"backup.repository=/mnt/backups,backup.secretName=keys":                                  "snapshots.enabled",
		"backup.repository=/mnt/backups,snapshots.enabled=true":                                  "no default password",
		"backup.repository=s3://key:secret@bucket,snapshots.enabled=true,backup.secretName=keys": "repository",
	} {
		if output, err := template(t, values); err == nil || !strings.Contains(output, why) {
			t.Errorf("%s gives %v, want a refusal for %q:\n%.300s", values, err, why, output)
		}
	}
}
