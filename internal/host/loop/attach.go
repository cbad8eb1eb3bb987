//go:build linux

package loop

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	control = "/dev/loop-control"
	// Other programs are handed the lowest free device, so ours lie well above theirs. Choosing at
	// random makes it unlikely that a stale node of one volume ever leads to another.
	firstIndex = 1 << 10
	indexes    = 1 << 15
	// patience covers programs that open a device only to look at it, as udev does.
	patience = 2 * time.Second
)

// Attach puts a file on a new device, with direct I/O where its filesystem can do that at this sector size.
func Attach(file *os.File, sectorSize uint32) (Device, error) {
	// Whatever a crash left goes first, since the file has room for one note.
	if d, ok, _ := Recall(file.Name()); ok {
		return d, nil
	}
	d, err := add(file.Name())
	if err != nil {
		return Device{}, fmt.Errorf("add a loop device: %w", err)
	}
	config := unix.LoopConfig{Fd: uint32(file.Fd()), Size: sectorSize}
	config.Info.Flags = unix.LO_FLAGS_DIRECT_IO
	copy(config.Info.File_name[:], label)
	if err = d.makeNode(); err == nil {
		err = d.with(unix.O_RDWR, func(fd int) error { return unix.IoctlLoopConfigure(fd, &config) })
	}
	if err != nil {
		return Device{}, fmt.Errorf("attach %s: %w", file.Name(), errors.Join(err, d.remove()))
	}
	return d, nil
}

func add(file string) (Device, error) {
	d := Device{Ours: true, file: file}
	for range 100 {
		d.index = firstIndex + rand.IntN(indexes)
		// No note may ever name a device that someone else has.
		if _, err := os.Lstat(d.sysfs("")); err == nil {
			continue
		}
		if err := d.forget(); err != nil {
			return d, err
		}
		d.remember()
		err := d.request(unix.LOOP_CTL_ADD)
		if err == nil {
			return d, nil
		}
		if failure := d.forget(); failure != nil || !errors.Is(err, unix.EEXIST) {
			return d, errors.Join(err, failure)
		}
	}
	return d, errors.New("no number is free")
}

func (d Device) request(request uint) error {
	return withOpen(control, unix.O_RDWR, func(fd int) error { return unix.IoctlSetInt(fd, request, d.index) })
}

// Detach frees the file and removes the device. With ErrBusy, the device is left as it was.
func (d Device) Detach() error {
	d.remember()
	err := retryBusy(func() error {
		return d.with(unix.O_RDONLY|unix.O_EXCL, func(fd int) error {
			if err := unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0); err != nil {
				return err
			}
			// If others have the device open, the kernel only notes that it is to go when they close it.
			// That would leave a device that nobody removes, so take the request back.
			status, err := unix.IoctlLoopGetStatus64(fd)
			if errors.Is(err, unix.ENXIO) {
				return nil
			} else if err != nil {
				return err
			}
			status.Flags &^= unix.LO_FLAGS_AUTOCLEAR
			return errors.Join(unix.EBUSY, unix.IoctlLoopSetStatus64(fd, status))
		})
	})
	if errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("%s: %w", d.Path(), ErrBusy)
	} else if err != nil && !gone(err) {
		return fmt.Errorf("detach: %w", err)
	}
	return d.remove()
}

// remove can harm no data: the kernel refuses it while the device has a file or is open.
func (d Device) remove() error {
	switch err := retryBusy(func() error { return d.request(unix.LOOP_CTL_REMOVE) }); {
	case errors.Is(err, unix.EBUSY):
		return fmt.Errorf("remove %s: %w", d.Path(), ErrBusy)
	case err != nil && !errors.Is(err, unix.ENODEV):
		return fmt.Errorf("remove %s: %w", d.Path(), err)
	}
	return d.forget()
}

func retryBusy(try func() error) error {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err := try(); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}
