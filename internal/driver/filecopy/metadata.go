//go:build linux || darwin

package filecopy

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// finish gives a copy the owner, attributes, mode and times of its source.
// The owner comes first, because setting it clears set-ID bits and file capabilities.
func (p *pass) finish(at place, source *unix.Stat_t, from, to attributes, unlocked bool) error {
	dir := int(at.to.Fd())
	held, err := statAt(at.to, at.name)
	if err != nil {
		return err
	}
	if held.Uid != source.Uid || held.Gid != source.Gid {
		err := unix.Fchownat(dir, at.name, int(source.Uid), int(source.Gid), unix.AT_SYMLINK_NOFOLLOW)
		if err != nil && (os.Geteuid() == 0 || !errors.Is(err, fs.ErrPermission)) {
			return failure("set owner of", at.to, at.name, err)
		}
	}
	differed, err := copyAttributes(to, from)
	if err != nil {
		return failure("copy attributes of", at.from, at.name, err)
	}
	// Unlocking rewrites an access control list.
	if differed && !unlocked {
		p.note(at.path)
	}
	if err := unix.UtimesNanoAt(dir, at.name, []unix.Timespec{source.Atim, source.Mtim}, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return failure("set times of", at.to, at.name, err)
	}
	if typeOf(source) == unix.S_IFLNK {
		return nil
	}
	return failure("set mode of", at.to, at.name, unix.Fchmodat(dir, at.name, uint32(modeOf(source))&0o7777, 0))
}

// systemAttributes begin the names of those that are for the system to give, or that mean nothing on another filesystem.
var systemAttributes = []string{"security.selinux", "security.SMACK64", "security.ima", "security.evm", "com.apple.", "btrfs."}

// attributes reaches the extended attributes of one file. The zero value has none.
type attributes struct {
	list   func(names []byte) (int, error)
	get    func(name string, value []byte) (int, error)
	set    func(name string, value []byte) error
	remove func(name string) error
}

func attributesOf(f *os.File) attributes {
	fd := int(f.Fd())
	return attributes{
		list:   func(names []byte) (int, error) { return unix.Flistxattr(fd, names) },
		get:    func(name string, value []byte) (int, error) { return unix.Fgetxattr(fd, name, value) },
		set:    func(name string, value []byte) error { return unix.Fsetxattr(fd, name, value, 0) },
		remove: func(name string) error { return unix.Fremovexattr(fd, name) },
	}
}

func (a attributes) read() (map[string][]byte, error) {
	if a.list == nil {
		return nil, nil
	}
	buffer := buffers.Get().(*[chunk]byte)
	defer buffers.Put(buffer)
	// Linux takes no more, and would allocate what it is offered.
	const limit = 64 << 10
	size, err := a.list(nil)
	if err == nil && size > 0 {
		size, err = a.list(buffer[:limit])
	}
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	found := map[string][]byte{}
	for name := range strings.SplitSeq(string(buffer[:size]), "\x00") {
		if name == "" || slices.ContainsFunc(systemAttributes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			continue
		}
		n, err := a.get(name, buffer[:limit])
		if err != nil {
			return nil, fmt.Errorf("%q: %w", name, err)
		}
		found[name] = bytes.Clone(buffer[:n])
	}
	return found, nil
}

func copyAttributes(to, from attributes) (differed bool, _ error) {
	want, err := from.read()
	if errors.Is(err, errNoAttribute) || errors.Is(err, unix.ENOENT) {
		return false, errMoved
	} else if err != nil {
		return false, err
	}
	have, err := to.read()
	if err != nil {
		return false, err
	}
	for name := range have {
		if _, ok := want[name]; ok {
			continue
		}
		differed = true
		if err := to.remove(name); err != nil {
			return false, fmt.Errorf("%q: %w", name, err)
		}
	}
	for name, value := range want {
		if old, ok := have[name]; ok && bytes.Equal(old, value) {
			continue
		}
		differed = true
		if err := to.set(name, value); err != nil {
			return false, fmt.Errorf("%q: %w", name, err)
		}
	}
	return differed, nil
}
