//go:build linux

package statedir

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

var validUID = regexp.MustCompile(`^` + uidPattern + `$`)

// PreparePod makes a pod's directory, which only the agent's user and those in access can enter.
func (d *Dir) PreparePod(uid types.UID, access podvolumes.Access) error {
	if !validUID.MatchString(string(uid)) {
		return fmt.Errorf("the pod's UID %q cannot be a directory's name", uid)
	}
	if err := mkdir(d.pod(uid), 0o700); err != nil {
		return err
	}
	// An ACL lets others in without making them owners, who could swap a mount's target for a link.
	switch err := unix.Setxattr(d.pod(uid), "system.posix_acl_access", accessList(access), 0); {
	case !errors.Is(err, unix.ENOTSUP) && err != nil:
		return fmt.Errorf("set the ACL of %s: %w", d.pod(uid), err)
	case err != nil && len(access.Users)+len(access.Groups) > 0:
		slog.Warn("the state directory's filesystem has no ACLs, so the pod's directory stays closed to its users", "uid", uid)
	}
	return mkdir(d.Volumes(uid), 0o755)
}

// accessList encodes an ACL as in the kernel's posix_acl_xattr.h, whose entries go in the order of their tags.
func accessList(access podvolumes.Access) []byte {
	const (
		version                                      = 2
		owner, user, owningGroup, group, mask, other = 0x01, 0x02, 0x04, 0x08, 0x10, 0x20
		all, enter, none                             = 7, 1, 0
		nobody                                       = -1
	)
	list := binary.LittleEndian.AppendUint32(nil, version)
	add := func(tag, permissions uint16, ids ...int64) {
		for _, id := range ids {
			list = binary.LittleEndian.AppendUint16(list, tag)
			list = binary.LittleEndian.AppendUint16(list, permissions)
			list = binary.LittleEndian.AppendUint32(list, uint32(id))
		}
	}
	add(owner, all, nobody)
	add(user, enter, access.Users...)
	add(owningGroup, none, nobody)
	add(group, enter, access.Groups...)
	if len(access.Users)+len(access.Groups) > 0 {
		add(mask, enter, nobody)
	}
	add(other, none, nobody)
	return list
}

// RemovePod removes a pod's directory, provided that nothing is left in it.
func (d *Dir) RemovePod(uid types.UID, namespace, name string) error {
	if !validUID.MatchString(string(uid)) {
		return nil
	}
	if err := d.Unname(uid, namespace, name); err != nil {
		return err
	}
	err := remove(d.Volumes(uid))
	if err == nil {
		err = remove(d.pod(uid))
	}
	if errors.Is(err, unix.ENOTEMPTY) {
		return fmt.Errorf("%w: the agent has no record of what is in it, and deletes none of it", err)
	}
	return err
}

// CheckEnded returns an error while a process holds a lock on the directory of a pod's volumes.
func (d *Dir) CheckEnded(uid types.UID) error {
	directory, err := os.Open(d.Volumes(uid))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = directory.Close() }()
	// The workers of a pod's other volumes must not take this probe for the workload.
	d.names.Lock()
	defer d.names.Unlock()
	if err := unix.Flock(int(directory.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("the pod's workload is still running: a process holds a lock on %s", d.Volumes(uid))
	} else if err != nil {
		return err
	}
	return unix.Flock(int(directory.Fd()), unix.LOCK_UN)
}

// Pods returns the pods that have a directory or a stable name, each with that name or the zero value.
func (d *Dir) Pods() (map[types.UID]types.NamespacedName, error) {
	directories, err := os.ReadDir(d.path("pods"))
	if err != nil {
		return nil, err
	}
	pods := map[types.UID]types.NamespacedName{}
	for _, directory := range directories {
		if directory.IsDir() && validUID.MatchString(directory.Name()) {
			pods[types.UID(directory.Name())] = types.NamespacedName{}
		}
	}
	links, err := d.links()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		if uid := holderOf(d.path("volumes", link)); uid != "" {
			pods[uid] = types.NamespacedName{Namespace: filepath.Dir(link), Name: strings.TrimPrefix(filepath.Base(link), hiddenPrefix)}
		}
	}
	// A kill can fall between a namespace's directory and its first or last link.
	namespaces, err := os.ReadDir(d.path("volumes"))
	for _, namespace := range namespaces {
		_ = unix.Rmdir(d.path("volumes", namespace.Name()))
	}
	return pods, err
}
