package mounts

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Graft is what a private namespace shows at one path.
type Graft struct {
	Target string
	// Source is a path of the host. Without one, the graft is a file that holds Content.
	Source  string
	Content []byte
	// Device is set for a block device, which gets a node that belongs to the tree's user.
	Device   bool
	ReadOnly bool
}

// Tree is the host's filesystem with grafts on it.
type Tree struct {
	// Grafts are mounted in this order.
	Grafts []Graft
	// Hidden directories appear empty, and their mounts are let go.
	Hidden   []string
	UID, GID int
}

// Unshare gives the calling goroutine, and the processes that it starts, a mount namespace of their own for good.
// It returns the mount points. The namespace keeps each one's device in use, until a Tree hides it.
func Unshare() (points []string, _ error) {
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return nil, fmt.Errorf("keep mounts from reaching the host: %w", err)
	}
	table, err := mountinfo.GetMounts(nil)
	for _, m := range table {
		points = append(points, m.Mountpoint)
	}
	return points, err
}

// Enter arranges the namespace of Unshare, with a /proc for the caller's PID namespace. A target that is missing
// is made if it lies in a writable graft. Elsewhere nothing is written: its parent is replaced by a likeness in memory.
func (t Tree) Enter() error {
	sources, err := t.cloneSources()
	defer closeFiles(sources...)
	if err != nil {
		return err
	}
	for _, dir := range t.Hidden {
		if err := hide(dir); err != nil {
			return fmt.Errorf("hide %s: %w", dir, err)
		}
	}
	if err := Mount("proc", "/proc", "proc", Options{flags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC}); err != nil {
		return err
	}
	// A likeness copies the mounts in it under new IDs, so the host's directories get theirs before any graft is there.
	// What fails here fails again below, unless a graft covers it.
	writable := writableMounts{}
	for i, graft := range t.Grafts {
		if point, err := writable.mountPoint(graft.Target, sources[i]); err == nil {
			closeFiles(point)
		}
	}
	for i, graft := range t.Grafts {
		if err := writable.graft(sources[i], graft); err != nil {
			return fmt.Errorf("mount at %q: %w", graft.Target, err)
		}
	}
	return nil
}

// cloneSources returns a detached mount for each graft.
func (t Tree) cloneSources() (sources []*os.File, err error) {
	// Only what is mounted somewhere can be cloned, and /proc is about to be replaced.
	const scratch = "/proc"
	if err := Mount("tmpfs", scratch, "tmpfs", Options{flags: unix.MS_NOSUID}); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, unix.Unmount(scratch, unix.MNT_DETACH)) }()
	for i, graft := range t.Grafts {
		path, err := t.sourceOf(graft, scratch+"/"+strconv.Itoa(i))
		if err != nil {
			return sources, err
		}
		source, err := cloneTree(unix.AT_FDCWD, path)
		if err != nil {
			return sources, err
		}
		sources = append(sources, source)
		if graft.ReadOnly {
			if err := seal(source, unix.AT_RECURSIVE); err != nil {
				return sources, err
			}
		}
	}
	return sources, nil
}

// sourceOf returns the path to bind, which is spare if it had to make a file.
func (t Tree) sourceOf(graft Graft, spare string) (string, error) {
	switch {
	case graft.Source == "":
		return spare, os.WriteFile(spare, graft.Content, 0o644)
	case !graft.Device:
		return graft.Source, nil
	}
	var node unix.Stat_t
	if err := unix.Stat(graft.Source, &node); err != nil || node.Mode&unix.S_IFMT != unix.S_IFBLK {
		return "", errors.Join(fmt.Errorf("%s is no block device", graft.Source), err)
	}
	if err := unix.Mknod(spare, unix.S_IFBLK|0o600, int(node.Rdev)); err != nil {
		return "", fmt.Errorf("make a node for %s: %w", graft.Source, err)
	}
	return spare, os.Chown(spare, t.UID, t.GID)
}

func hide(dir string) error {
	points, err := Below(dir)
	if err != nil {
		return err
	}
	for _, point := range slices.Backward(points) {
		// This ends once nothing is left at the point. The host may take it away meanwhile.
		for unix.Unmount(point, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) == nil {
			continue
		}
	}
	if err := Mount("tmpfs", dir, "tmpfs", Options{flags: unix.MS_RDONLY}.With("mode=0700")); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

// SharedWith reports whether what a process mounts below a directory appears there for this process too.
func SharedWith(pid int, dir string) (bool, error) {
	process := "/proc/" + strconv.Itoa(pid)
	if sameFile(process+"/ns/mnt", "/proc/self/ns/mnt") {
		return true, nil
	}
	ours, ourErr := peerGroup("/proc/self", dir)
	theirs, theirErr := peerGroup(process, dir)
	return ours != "" && ours == theirs && sameFile(process+"/root"+dir, dir), errors.Join(ourErr, theirErr)
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// peerGroup names the mounts that share events with the one on which a process has dir. It is empty if that one is not shared.
func peerGroup(process, dir string) (group string, _ error) {
	file, err := os.Open(process + "/mountinfo")
	if err != nil {
		return "", err
	}
	defer closeFiles(file)
	table, err := mountinfo.GetMountsFromReader(file, nil)
	longest := 0
	for _, m := range table {
		if point := strings.TrimSuffix(m.Mountpoint, "/"); strings.HasPrefix(dir+"/", point+"/") && len(point) >= longest {
			longest, group = len(point), ""
			if tag, _, _ := strings.Cut(m.Optional, " "); strings.HasPrefix(tag, "shared:") {
				group = tag
			}
		}
	}
	return group, err
}
