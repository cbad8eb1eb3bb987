//go:build linux

// Package freeze blocks the writes to a filesystem, in a way that ends when its caller does.
//
// The kernel keeps a freeze after the process that asked for it has died. So a guardian asks for it: this same program, in a
// session of its own, which thaws when its caller lets go, dies or falls silent. In case both are killed, as they are with
// their container, a marker file exists for as long as the freeze may. It tells Thaw what is ours, and what another program
// has frozen and must be left so. A reboot thaws everything, so the marker need not be durable.
package freeze

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	freezeRequest = 0xc0045877 // FIFREEZE
	thawRequest   = 0xc0045878 // FITHAW

	heartbeat = 250 * time.Millisecond
	// silence is how long a guardian waits for a caller that is stopped or stuck.
	silence = 3 * time.Second
)

// Frozen is a freeze that is in place. A guardian that gave up on its caller, or any other program, may have ended it,
// so whoever depends on it must check that nothing was written.
type Frozen struct {
	dir      *os.File
	marker   string
	guardian *exec.Cmd
	pulse    io.WriteCloser
	reports  *json.Decoder
}

// Freeze writes out the filesystem that dir is in, and blocks further writes until Thaw. Keep dir open until then.
// A filesystem that another program has frozen is left to that program.
func Freeze(dir *os.File, marker string) (*Frozen, error) {
	f := &Frozen{dir: dir, marker: marker, guardian: &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{guardianName, marker},
		ExtraFiles: []*os.File{dir}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}}
	if err := f.start(); err != nil {
		return nil, fmt.Errorf("start the guardian of a freeze: %w", err)
	}
	go func() {
		// Thaw closes the pipe.
		for err := error(nil); err == nil; _, err = f.pulse.Write([]byte{0}) {
			time.Sleep(heartbeat)
		}
	}()
	if _, err := f.listen(); err != nil {
		_, _ = f.Thaw()
		return nil, fmt.Errorf("freeze: %w", err)
	}
	return f, nil
}

func (f *Frozen) start() (err error) {
	if f.pulse, err = f.guardian.StdinPipe(); err != nil {
		return err
	}
	output, err := f.guardian.StdoutPipe()
	if err != nil {
		return errors.Join(err, f.pulse.Close())
	}
	f.reports = json.NewDecoder(output)
	return f.guardian.Start()
}

func (f *Frozen) listen() (time.Duration, error) {
	var r report
	if err := f.reports.Decode(&r); err != nil {
		return 0, fmt.Errorf("the guardian ended: %w", err)
	}
	if r.Errno != 0 {
		return 0, r.Errno
	}
	return r.Length, nil
}

// Thaw ends the freeze. It returns for how long writes were blocked, or zero if the freeze was not ours or its guardian died.
func (f *Frozen) Thaw() (time.Duration, error) {
	_ = f.pulse.Close()
	length, err := f.listen()
	if errors.Join(err, f.guardian.Wait()) != nil {
		return length, Thaw(f.dir, f.marker)
	}
	return length, nil
}

// Marked reports whether a freeze of ours may be in place.
func Marked(marker string) bool {
	_, err := os.Lstat(marker)
	return !errors.Is(err, os.ErrNotExist)
}

// Thaw ends a freeze that was left with its marker. dir is nil if the filesystem is not mounted.
func Thaw(dir *os.File, marker string) error {
	if !Marked(marker) {
		return nil
	}
	if dir != nil {
		if err := thaw(dir); err != nil {
			return os.NewSyscallError("thaw", err)
		}
	}
	return unmark(marker)
}

func thaw(dir *os.File) error {
	// EINVAL means that it is not frozen.
	if err := unix.IoctlSetInt(int(dir.Fd()), thawRequest, 0); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return nil
}

func unmark(marker string) error {
	if err := os.Remove(marker); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
