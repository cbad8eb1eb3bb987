//go:build linux

package loop

import (
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/host/mounts"
)

// Writes counts what has been written to a device.
type Writes struct{ Sectors, Discarded, InFlight uint64 }

// Writes returns the device's counters. If two readings are equal with nothing in flight,
// no write was acknowledged between them, and none is under way.
func (d Device) Writes() (Writes, error) {
	var w Writes
	var skip uint64
	// A write leaves the first count before it enters the second.
	inFlight, err := d.read("inflight")
	if err != nil {
		return w, err
	}
	if _, err := fmt.Sscan(inFlight, &skip, &w.InFlight); err != nil {
		return w, fmt.Errorf("%s: %w", d.sysfs("inflight"), err)
	}
	stat, err := d.read("stat")
	if err != nil {
		return w, err
	}
	// The columns are those of the kernel's Documentation/block/stat.rst.
	_, err = fmt.Sscan(stat, &skip, &skip, &skip, &skip, &skip, &skip, &w.Sectors, &skip, &skip, &skip, &skip, &skip, &skip, &w.Discarded)
	if err != nil {
		return w, fmt.Errorf("%s: %w", d.sysfs("stat"), err)
	}
	return w, nil
}

// CountWrites turns on the counters that Writes reads, which a tuning rule may have turned off.
func (d Device) CountWrites() error {
	on, err := d.number("queue/iostats")
	if err != nil || on == 1 {
		return err
	}
	return mounts.WriteSysfs(d.sysfs("queue/iostats"), "1")
}

// Sequence is a number that the kernel gives to no other device or file during this boot.
func (d Device) Sequence() (uint64, error) { return d.number("diskseq") }

// Size returns the device's size in bytes.
func (d Device) Size() (int64, error) {
	sectors, err := d.number("size")
	return int64(sectors) * 512, err
}

func (d Device) number(attribute string) (uint64, error) {
	text, err := d.read(attribute)
	if err != nil {
		return 0, err
	}
	return strconv.ParseUint(text, 10, 64)
}

// Pause makes new requests wait, for as long as the device takes to finish those that it has and the kernel
// takes to pass an RCU grace period: some milliseconds. That is how the kernel protects any change of a device's
// settings, here to what they already are. It ends by itself, so no crash can leave the device paused.
// Nothing may detach the device meanwhile.
func (d Device) Pause(again func() bool) error {
	return d.with(unix.O_RDONLY, func(fd int) error {
		status, err := unix.IoctlLoopGetStatus64(fd)
		for more := true; more && err == nil; more = again() {
			err = unix.IoctlLoopSetStatus64(fd, status)
		}
		return err
	})
}
