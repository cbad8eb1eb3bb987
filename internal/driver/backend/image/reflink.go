//go:build linux

package image

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// fewStretches is how many stretches an image may have to be reflinked in one call. That call blocks the image's
// writers, for a time that grows with the number of its extents.
const fewStretches = 4

// link makes dst share a range of src. A length of zero means up to the end.
func link(dst, src *os.File, start, length int64) error {
	r := unix.FileCloneRange{Src_fd: int64(src.Fd()), Src_offset: uint64(start), Src_length: uint64(length), Dest_offset: uint64(start)}
	return os.NewSyscallError("reflink", unix.IoctlFileCloneRange(int(dst.Fd()), &r))
}

// canLink asks for a reflink of nothing, past the end of the source, whose lock keeps it from growing meanwhile.
func (s *source) canLink(ctx context.Context, dst *os.File) (bool, error) {
	_, unlock, err := s.job.Source(ctx)
	if err != nil {
		return false, err
	}
	defer unlock()
	size, err := s.size()
	return err == nil && link(dst, s.File, size, 0) == nil, err
}

func (s *source) fragmented(size int64) (_ bool, err error) {
	at := int64(0)
	for n := 0; n < fewStretches && at < size && err == nil; n++ {
		at, err = stretchEnd(s.File, at, size)
	}
	return at < size, err
}

// linkAtOnce makes dst the source as it is at one instant. The kernel keeps writes out for the whole of the call.
func (s *source) linkAtOnce(ctx context.Context, dst *os.File) (time.Time, error) {
	release, err := s.Hold(ctx)
	if err != nil {
		return time.Time{}, err
	}
	return time.Now(), errors.Join(link(dst, s.File, 0, 0), release())
}

// linkInStretches leaves dst different from the source only where that is written meanwhile.
func (s *source) linkInStretches(ctx context.Context, dst *os.File, size int64) error {
	for at := int64(0); at < size; {
		if err := ctx.Err(); err != nil {
			return err
		}
		end, err := stretchEnd(s.File, at, size)
		if err != nil {
			return err
		}
		start := time.Now()
		if err := link(dst, s.File, at, end-at); err != nil {
			return err
		}
		if s.Busy() {
			time.Sleep(time.Since(start))
		}
		at = end
		s.job.Progress(at, size)
	}
	return nil
}
