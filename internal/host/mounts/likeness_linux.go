package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// writableMounts holds the IDs of the mounts in which a mount point may be made. Everything here goes by descriptors,
// so a link that a volume's user swaps in cannot have anything made on another mount.
type writableMounts map[uint64]bool

func (w writableMounts) graft(source *os.File, graft Graft) error {
	point, err := w.mountPoint(graft.Target, source)
	if err != nil {
		return err
	}
	defer closeFiles(point)
	from, fromErr := describe(source)
	onto, ontoErr := describe(point)
	if err := errors.Join(fromErr, ontoErr); err != nil {
		return err
	}
	if isDirectory(from) != isDirectory(onto) {
		return errors.New("a file and a directory cannot cover each other")
	}
	w[from.Mnt_id] = !graft.ReadOnly
	return attach(source, point)
}

// mountPoint opens a path. What is missing of it is made, the last element in the form of source.
func (w writableMounts) mountPoint(path string, source *os.File) (*os.File, error) {
	form, err := describe(source)
	if err != nil {
		return nil, err
	}
	at, err := os.OpenFile("/", unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	for rest := filepath.Clean("/" + path)[1:]; rest != ""; {
		name, after, _ := strings.Cut(rest, "/")
		// The links of /proc can lead into another namespace.
		next, err := open(at, name, unix.O_PATH, unix.RESOLVE_NO_MAGICLINKS)
		if errors.Is(err, fs.ErrNotExist) {
			next, err = w.create(at, rest, isDirectory(form))
			after = ""
		}
		closeFiles(at)
		if err != nil {
			return nil, err
		}
		at, rest = next, after
	}
	return at, nil
}

// create makes a path of which no element exists in parent.
func (w writableMounts) create(parent *os.File, path string, directory bool) (*os.File, error) {
	stat, err := describe(parent)
	if err != nil {
		return nil, err
	}
	if w[stat.Mnt_id] {
		return makePath(parent, path, directory)
	}
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(parent.Fd()), &filesystem); err != nil {
		return nil, err
	}
	likeness, err := coverWithLikeness(parent, stat)
	if err != nil {
		return nil, fmt.Errorf("stand in for %s: %w", parent.Name(), err)
	}
	defer closeFiles(likeness)
	point, err := makePath(likeness, path, directory)
	if err != nil {
		return nil, err
	}
	if filesystem.Flags&unix.ST_RDONLY != 0 {
		return point, seal(likeness, 0)
	}
	stat, err = describe(likeness)
	w[stat.Mnt_id] = true
	return point, err
}

func makePath(parent *os.File, path string, directory bool) (*os.File, error) {
	name, rest, _ := strings.Cut(path, "/")
	var err error
	if directory || rest != "" {
		err = unix.Mkdirat(int(parent.Fd()), name, 0o755)
	} else {
		err = unix.Mknodat(int(parent.Fd()), name, unix.S_IFREG|0o644, 0)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "create", Path: filepath.Join(parent.Name(), name), Err: err}
	}
	made, err := open(parent, name, unix.O_PATH, unix.RESOLVE_NO_SYMLINKS)
	if err != nil || rest == "" {
		return made, err
	}
	defer closeFiles(made)
	return makePath(made, rest, directory)
}

// coverWithLikeness mounts a tmpfs on a directory, and binds each of the directory's entries into it.
func coverWithLikeness(dir *os.File, stat unix.Statx_t) (_ *os.File, err error) {
	listing, err := open(dir, ".", unix.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer closeFiles(listing)
	entries, err := listing.ReadDir(-1)
	if err != nil {
		return nil, err
	}
	likeness, err := emptyLike(dir.Name(), stat)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			closeFiles(likeness)
		}
	}()
	var root unix.Statx_t
	if err := errors.Join(unix.Statx(unix.AT_FDCWD, "/", 0, identity, &root), attach(likeness, dir)); err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if err := copyEntry(dir, likeness, entry); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	if root.Mnt_id == stat.Mnt_id && root.Ino == stat.Ino {
		// A process's root does not follow what is mounted on it.
		return likeness, errors.Join(unix.Fchdir(int(likeness.Fd())), unix.Chroot("."))
	}
	return likeness, nil
}

// emptyLike returns a detached tmpfs with a directory's mode and owner.
func emptyLike(name string, stat unix.Statx_t) (*os.File, error) {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(config) }()
	// In a user namespace the kernel refuses an owner that has no ID there, and the caller stays the owner.
	_ = unix.FsconfigSetString(config, "uid", strconv.FormatUint(uint64(stat.Uid), 10))
	_ = unix.FsconfigSetString(config, "gid", strconv.FormatUint(uint64(stat.Gid), 10))
	mode := strconv.FormatUint(uint64(stat.Mode&^unix.S_IFMT), 8)
	if err := errors.Join(unix.FsconfigSetString(config, "mode", mode), unix.FsconfigCreate(config)); err != nil {
		return nil, err
	}
	fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func copyEntry(from, to *os.File, entry fs.DirEntry) error {
	if entry.Type() == fs.ModeSymlink {
		target := make([]byte, unix.PathMax)
		length, err := unix.Readlinkat(int(from.Fd()), entry.Name(), target)
		if err != nil {
			return err
		}
		return unix.Symlinkat(string(target[:length]), int(to.Fd()), entry.Name())
	}
	// With a link swapped in meanwhile, this would show its target to those who cannot reach it.
	original, err := open(from, entry.Name(), unix.O_PATH, unix.RESOLVE_NO_SYMLINKS)
	if err != nil {
		return err
	}
	defer closeFiles(original)
	source, err := cloneTree(int(original.Fd()), "")
	if err != nil {
		return fmt.Errorf("%s: %w", original.Name(), err)
	}
	defer closeFiles(source)
	point, err := makePath(to, entry.Name(), entry.IsDir())
	if err != nil {
		return err
	}
	defer closeFiles(point)
	return attach(source, point)
}

func open(dir *os.File, name string, flags, resolve uint64) (*os.File, error) {
	path := filepath.Join(dir.Name(), name)
	fd, err := unix.Openat2(int(dir.Fd()), name, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: resolve})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func cloneTree(dir int, path string) (*os.File, error) {
	fd, err := unix.OpenTree(dir, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_EMPTY_PATH)
	if err != nil {
		return nil, &fs.PathError{Op: "bind", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func attach(source, point *os.File) error {
	return unix.MoveMount(int(source.Fd()), "", int(point.Fd()), "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

func seal(mount *os.File, flags uint) error {
	readOnly := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	if err := unix.MountSetattr(int(mount.Fd()), "", unix.AT_EMPTY_PATH|flags, readOnly); err != nil {
		return &fs.PathError{Op: "make read-only", Path: mount.Name(), Err: err}
	}
	return nil
}

const identity = unix.STATX_BASIC_STATS | unix.STATX_MNT_ID

func describe(file *os.File) (stat unix.Statx_t, _ error) {
	if err := unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, identity, &stat); err != nil {
		return stat, &fs.PathError{Op: "statx", Path: file.Name(), Err: err}
	}
	return stat, nil
}

func isDirectory(stat unix.Statx_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFDIR }

// closeFiles is for files that were not written.
func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}
