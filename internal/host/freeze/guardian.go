//go:build linux

package freeze

import (
	"encoding/json"
	"errors"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// guardianName is the guardian's argv[0], and what ps shows.
const guardianName = "stowage-freeze"

// Any program that can freeze can be its own guardian, with no help from its main.
func init() {
	if len(os.Args) == 2 && os.Args[0] == guardianName {
		guard(os.NewFile(3, "filesystem"), os.Args[1])
		os.Exit(0)
	}
}

// report is sent once the filesystem is frozen, and again once it is thawed.
type report struct {
	Errno  syscall.Errno
	Length time.Duration
}

func tell(length time.Duration, err error) {
	r := report{Length: length}
	if err != nil && !errors.As(err, &r.Errno) {
		r.Errno = unix.EIO
	}
	// A caller that has died needs no answer.
	_ = json.NewEncoder(os.Stdout).Encode(r)
}

func guard(dir *os.File, marker string) {
	// A service manager signals every process of a service. The caller's end is what ends this one.
	signal.Ignore(unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE)
	if err := os.WriteFile(marker, nil, 0o600); err != nil {
		tell(0, err)
		return
	}
	start := time.Now()
	if err := unix.IoctlSetInt(int(dir.Fd()), freezeRequest, 0); err != nil {
		// EBUSY means that another program has frozen it.
		if errors.Is(err, unix.EBUSY) {
			err = nil
		}
		tell(0, errors.Join(err, unmark(marker)))
		tell(0, nil)
		return
	}
	tell(0, nil)
	awaitCaller()
	err := thaw(dir)
	length := time.Since(start)
	if err == nil {
		err = unmark(marker)
	}
	tell(length, err)
}

// awaitCaller returns when the caller's pipe closes or falls silent.
func awaitCaller() {
	done := make(chan struct{}, 2)
	timer := time.AfterFunc(silence, func() { done <- struct{}{} })
	go func() {
		for beats := make([]byte, 64); ; {
			if _, err := os.Stdin.Read(beats); err != nil || !timer.Stop() {
				done <- struct{}{}
				return
			}
			timer.Reset(silence)
		}
	}()
	<-done
}
