//go:build linux

package mounts

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/rules/mountoptions"
)

// ErrOption means that a mount option is not allowed.
var ErrOption = errors.New("mount option not allowed")

// Options are checked mount options. The zero value is the defaults.
type Options struct {
	flags      uintptr
	filesystem []string
}

const atime = unix.MS_NOATIME | unix.MS_RELATIME | unix.MS_STRICTATIME

// generic holds the options that are flags of mount(2), whatever the filesystem.
var generic = map[string]struct{ set, clear uintptr }{
	"": {}, "defaults": {}, "nofail": {}, "_netdev": {}, "auto": {}, "noauto": {}, "nouser": {},
	"ro": {set: unix.MS_RDONLY}, "rw": {clear: unix.MS_RDONLY},
	"nosuid": {set: unix.MS_NOSUID}, "suid": {clear: unix.MS_NOSUID},
	"nodev": {set: unix.MS_NODEV}, "dev": {clear: unix.MS_NODEV},
	"noexec": {set: unix.MS_NOEXEC}, "exec": {clear: unix.MS_NOEXEC},
	"sync": {set: unix.MS_SYNCHRONOUS}, "async": {clear: unix.MS_SYNCHRONOUS},
	"lazytime": {set: unix.MS_LAZYTIME}, "nolazytime": {clear: unix.MS_LAZYTIME},
	"nodiratime": {set: unix.MS_NODIRATIME}, "diratime": {clear: unix.MS_NODIRATIME},
	"noatime": {unix.MS_NOATIME, atime}, "atime": {clear: unix.MS_NOATIME},
	"relatime": {unix.MS_RELATIME, atime}, "strictatime": {unix.MS_STRICTATIME, atime},
	"dirsync": {set: unix.MS_DIRSYNC}, "nosymfollow": {set: unix.MS_NOSYMFOLLOW},
}

// forbidden options change what is mounted, or bring in a device from outside the store.
var forbidden = []string{"bind", "rbind", "move", "remount", "loop", "source", "journal_dev", "journal_path", "logdev", "rtdev"}

// Parse checks options as a StorageClass gives them. One element may hold several, with commas between.
func Parse(list []string) (Options, error) {
	for _, element := range list {
		if strings.ContainsRune(element, 0) || strings.Count(element, `"`)%2 != 0 {
			return Options{}, fmt.Errorf("%w: one has a NUL or an unclosed quote", ErrOption)
		}
	}
	o := read(list)
	for _, option := range o.filesystem {
		key, _, _ := strings.Cut(option, "=")
		if slices.Contains(forbidden, key) {
			return Options{}, fmt.Errorf("%w: %q", ErrOption, key)
		}
	}
	// The kernel reads one page, and cuts off the rest silently.
	if len(o.data()) > 4000 {
		return Options{}, fmt.Errorf("%w: they are too long", ErrOption)
	}
	return o, nil
}

// Restrictions returns what a bind mount can take from the lists, read in turn. The rest does not apply, and is no error.
func Restrictions(lists ...[]string) Options {
	return Options{flags: read(slices.Concat(lists...)).flags}
}

func read(list []string) (o Options) {
	for _, option := range mountoptions.Split(list) {
		flag, isFlag := generic[option.Text]
		switch {
		case isFlag && !option.Quoted:
			o.flags = o.flags&^flag.clear | flag.set
		case strings.HasPrefix(option.Text, "x-") && !option.Quoted && !strings.Contains(option.Text, `"`):
			// These are notes for other programs, which mount(8) also keeps from the kernel.
		default:
			o.filesystem = append(o.filesystem, option.Text)
		}
	}
	return o
}

// ReadOnly reports whether the options ask for a read-only mount.
func (o Options) ReadOnly() bool { return o.flags&unix.MS_RDONLY != 0 }

// With adds options of the filesystem's own, which override earlier ones.
func (o Options) With(filesystem ...string) Options {
	o.filesystem = slices.Concat(o.filesystem, filesystem)
	return o
}

func (o Options) data() string { return strings.Join(o.filesystem, ",") }

// restrictions are the options that a bind mount can add to those of its source.
func (o Options) restrictions() (attributes uint64) {
	for flag, attribute := range map[uintptr]uint64{
		unix.MS_RDONLY: unix.MOUNT_ATTR_RDONLY, unix.MS_NOSUID: unix.MOUNT_ATTR_NOSUID,
		unix.MS_NODEV: unix.MOUNT_ATTR_NODEV, unix.MS_NOEXEC: unix.MOUNT_ATTR_NOEXEC,
	} {
		if o.flags&flag != 0 {
			attributes |= attribute
		}
	}
	return attributes
}
