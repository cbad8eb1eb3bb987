//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"github.com/moby/sys/mountinfo"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// leaks names whatever is left in the API, on the nodes' disks and in the kernel.
func (w *world) leaks(ctx context.Context) error {
	found := slices.Concat(w.objectsLeft(ctx), w.mountsLeft(), w.devicesLeft())
	for _, n := range w.nodes {
		found = append(found, n.left(ctx)...)
	}
	return errors.Join(found...)
}

func (w *world) objectsLeft(ctx context.Context) (found []error) {
	for _, list := range []client.ObjectList{
		&corev1.PodList{}, &corev1.PersistentVolumeClaimList{}, &corev1.PersistentVolumeList{},
		&snapshotv1.VolumeSnapshotList{}, &snapshotv1.VolumeSnapshotContentList{},
	} {
		found = append(found, w.Client.List(ctx, list), meta.EachListItem(list, func(item runtime.Object) error {
			return fmt.Errorf("%s is left: %w", nameOf(item.(client.Object)), unmet{item.(client.Object)})
		}))
	}
	var journals corev1.ConfigMapList
	found = append(found, w.Client.List(ctx, &journals, client.HasLabels{journalLabel}))
	if len(journals.Items) == 0 {
		found = append(found, errors.New("no journal of orders was found, so none was checked"))
	}
	for _, journal := range journals.Items {
		if len(journal.Data) > 0 {
			found = append(found, fmt.Errorf("orders are open in %s: %v", journal.Name, journal.Data))
		}
	}
	return found
}

const journalLabel = "stowage.local/orders-of"

func (n *node) left(ctx context.Context) (found []error) {
	for top, names := range map[string][]string{
		n.store:    {"volumes", "snapshots", "scratch"},
		n.stateDir: {"pods", "records", "staging", "volumes"},
	} {
		for _, name := range names {
			if entries, err := os.ReadDir(filepath.Join(top, name)); err != nil || len(entries) > 0 {
				found = append(found, errors.Join(err, fmt.Errorf("%s/%s holds %v", top, name, entries)))
			}
		}
	}
	if state, err := status.Fetch(ctx, n.stateDir); err != nil || !state.Ready || len(state.Pods) > 0 {
		found = append(found, errors.Join(err, fmt.Errorf("the agent of %s has %+v", n.name, state)))
	}
	return found
}

func (w *world) mountsLeft() (found []error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(w.dir))
	for _, mount := range mounts {
		found = append(found, fmt.Errorf("%s is mounted", mount.Mountpoint))
	}
	return append(found, err)
}

// firstOwnDevice is the lowest number that a driver gives a device. The kernel keeps spare ones below it.
const firstOwnDevice = 1024

func loopDevices() []string {
	devices, _ := filepath.Glob("/sys/block/loop*") // The pattern is valid.
	return devices
}

// devicesLeft cannot tell whose a device with no file is, so it counts any that is new. Those of
// other tests' drivers go in a moment, and the caller asks again.
func (w *world) devicesLeft() (found []error) {
	for _, device := range loopDevices() {
		number, _ := strconv.Atoi(strings.TrimPrefix(device, "/sys/block/loop"))
		switch file, err := os.ReadFile(device + "/loop/backing_file"); {
		case err == nil && strings.Contains(string(file), w.dir):
			found = append(found, fmt.Errorf("%s has the file %s", device, file))
		case err != nil && number >= firstOwnDevice && !slices.Contains(w.earlierDevices, device):
			found = append(found, fmt.Errorf("%s is left with no file", device))
		}
	}
	return found
}

// describe logs what is left, and what Stowage itself says is stuck.
func (w *world) describe(t *testing.T) {
	t.Log(w.leaks(t.Context()))
	explain := testenv.Start(t, testenv.Binary(t), "explain", "--all-namespaces", "--kubeconfig="+w.Kubeconfig)
	_ = explain.Wait() // It exits 1 on a finding, and its output is logged when the test fails.
}
