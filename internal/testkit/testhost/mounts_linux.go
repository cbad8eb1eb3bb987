package testhost

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/node/status"
)

// Mounted returns the path of a pod's first volume, or why the agent has none.
func Mounted(ctx context.Context, stateDir string, pod *corev1.Pod) (string, error) {
	state, err := status.Fetch(ctx, stateDir)
	if err != nil {
		return "", err
	}
	for _, p := range state.Pods {
		switch {
		case p.UID != string(pod.UID):
		case p.Mounted:
			return p.Volumes[0].Path, nil
		default:
			return "", fmt.Errorf("the agent has %+v", p)
		}
	}
	return "", fmt.Errorf("the agent does not have pod %s: %s", pod.Name, state.Reason)
}

// PowerOff does to a node whose processes are dead what a reboot would: nothing
// stays mounted under dir, and the store has no loop devices.
func PowerOff(dir, store string) error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	for _, mount := range slices.Backward(mounts) {
		if failure := unix.Unmount(mount.Mountpoint, unix.MNT_DETACH); failure != nil && !errors.Is(failure, unix.EINVAL) {
			err = errors.Join(err, fmt.Errorf("unmount %s: %w", mount.Mountpoint, failure))
		}
	}
	return errors.Join(err, driver.Release(store))
}
