//go:build linux

// Package loop attaches files to loop devices that are made for the purpose and removed afterwards.
//
// Settings such as the discard limit and the read-only flag outlive a device's file. Using devices
// of our own means that we inherit none, and leave none for the next user.
package loop

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/mounts"
)

// ErrBusy means that a device is mounted or open.
var ErrBusy = errors.New("the device is mounted or open")

// label marks the devices that we attached, in a field that the kernel only stores.
const label = "stowage"

// Device is a loop device with a file attached.
type Device struct {
	// Number is the device's major and minor number.
	Number uint64
	// Ours is false if something else attached the file, such as a person with losetup.
	Ours  bool
	index int
	// file is the path that the device was found or made for.
	file string
}

// Name is the kernel's name for the device.
func (d Device) Name() string { return "loop" + strconv.Itoa(d.index) }

// Path is the device's node.
func (d Device) Path() string { return "/dev/" + d.Name() }

func (d Device) sysfs(attribute string) string {
	return filepath.Join("/sys/block", d.Name(), attribute)
}

func (d Device) read(attribute string) (string, error) {
	data, err := os.ReadFile(d.sysfs(attribute))
	return strings.TrimSuffix(string(data), "\n"), err
}

// Find returns the devices that the file at path is attached to. It looks at every device there is.
func Find(path string) ([]Device, error) {
	disks, err := os.ReadDir("/sys/block")
	if err != nil {
		return nil, err
	}
	var found []Device
	for _, disk := range disks {
		if d, ok, err := match(disk.Name(), path); err != nil {
			return nil, err
		} else if ok {
			found = append(found, d)
		}
	}
	return found, nil
}

// Holds reports whether the device with this number is a loop device with the file at path attached.
func Holds(number uint64, path string) (bool, error) {
	disk, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(number), unix.Minor(number)))
	if gone(err) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	_, ok, err := match(filepath.Base(disk), path)
	return ok, err
}

// match compares files by inode, because the path that the kernel shows depends on symlinks and on the mount namespace.
func match(disk, path string) (d Device, ok bool, err error) {
	d.file = path
	digits, isLoop := strings.CutPrefix(disk, "loop")
	if d.index, err = strconv.Atoi(digits); !isLoop || err != nil {
		return d, false, nil
	}
	// The last two elements are the same from everywhere, and spare us opening other people's devices.
	backing, err := d.read("loop/backing_file")
	if err == nil && !strings.HasSuffix(backing, "/"+filepath.Join(filepath.Base(filepath.Dir(path)), filepath.Base(path))) {
		return d, false, nil
	}
	var file unix.Stat_t
	var status *unix.LoopInfo64
	if err == nil {
		err = unix.Lstat(path, &file)
	}
	if err == nil {
		status, err = d.status()
	}
	if gone(err) {
		return d, false, nil
	} else if err != nil {
		return d, false, fmt.Errorf("inspect %s: %w", d.Path(), err)
	}
	d.Ours = string(bytes.TrimRight(status.File_name[:], "\x00")) == label
	return d, status.Device == file.Dev && status.Inode == file.Ino, nil
}

// gone reports whether err comes from a device that has no file, or that was removed meanwhile.
func gone(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENXIO) || errors.Is(err, unix.ENODEV)
}

func (d *Device) status() (status *unix.LoopInfo64, err error) {
	if err := d.makeNode(); err != nil {
		return nil, err
	}
	err = d.with(unix.O_RDONLY, func(fd int) (err error) {
		status, err = unix.IoctlLoopGetStatus64(fd)
		return err
	})
	return status, err
}

// makeNode learns the device's number. It creates the node too, for containers whose /dev is only a copy.
func (d *Device) makeNode() error {
	text, err := d.read("dev")
	if err != nil {
		return err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(text, "%d:%d", &major, &minor); err != nil {
		return fmt.Errorf("%s: %w", d.sysfs("dev"), err)
	}
	d.Number = unix.Mkdev(major, minor)
	if _, err := os.Lstat(d.Path()); err == nil {
		return nil
	}
	if err := unix.Mknod(d.Path(), unix.S_IFBLK|0o600, int(d.Number)); err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("create %s: %w", d.Path(), err)
	}
	return nil
}

func (d Device) with(flag int, use func(fd int) error) error {
	return withOpen(d.Path(), flag, use)
}

func withOpen(path string, flag int, use func(fd int) error) error {
	fd, err := unix.Open(path, flag|unix.O_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(use(fd), unix.Close(fd))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// Claimed reports whether a filesystem on the device is mounted, in any mount namespace.
func (d Device) Claimed() (bool, error) {
	err := d.with(unix.O_RDONLY|unix.O_EXCL, func(int) error { return nil })
	if errors.Is(err, unix.EBUSY) {
		return true, nil
	}
	return false, err
}

// Resize makes the device as large as its file.
func (d Device) Resize() error {
	return d.with(unix.O_RDONLY, func(fd int) error { return unix.IoctlSetInt(fd, unix.LOOP_SET_CAPACITY, 0) })
}

// SetReadOnly refuses or allows writes, through every node of the device.
func (d Device) SetReadOnly(readOnly bool) error {
	value := 0
	if readOnly {
		value = 1
	}
	return d.with(unix.O_RDONLY, func(fd int) error {
		return errors.Join(unix.Fsync(fd), unix.IoctlSetPointerInt(fd, unix.BLKROSET, value))
	})
}

// Flush writes the device's cached blocks to its file.
func (d Device) Flush() error { return d.with(unix.O_RDONLY, unix.Fsync) }

// RefuseDiscards stops fstrim and its like from punching holes in the file.
func (d Device) RefuseDiscards() error {
	if err := mounts.WriteSysfs(d.sysfs("queue/discard_max_bytes"), "0"); err != nil {
		return fmt.Errorf("turn off discards: %w", err)
	}
	return nil
}
