//go:build linux

package btrfs

import (
	"encoding/binary"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The bits for a request's direction differ among architectures, so they are taken from requests that unix knows.
const (
	directionBits = 0xe0000000
	write         = unix.FICLONE & directionBits
	read          = unix.FS_IOC_GETFLAGS & directionBits
)

// The numbers of the requests.
const (
	snapshotCreate    = 1
	subvolumeCreate   = 14
	snapshotDestroy   = 15
	treeSearch        = 17
	inodeLookup       = 18
	waitSync          = 22
	startSync         = 24
	subvolumeSetFlags = 26
	quotaControl      = 40
	qgroupCreate      = 42
	qgroupLimit       = 43
	quotaRescan       = 44
)

// The trees and the types of item, from linux/btrfs_tree.h.
const (
	rootTree  = 1
	topTree   = 5
	quotaTree = 8
	lastID    = ^uint64(0)

	rootRefItem     = 156
	quotaStatusItem = 240
	qgroupInfoItem  = 242
	qgroupLimitItem = 244
)

func ioctl[Args any](f *os.File, op string, direction, number uintptr, args *Args) error {
	const magic = 0x94
	request := direction | unsafe.Sizeof(*args)<<16 | magic<<8 | number
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(unsafe.Pointer(args))); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return &fs.PathError{Op: op, Path: f.Name(), Err: errno}
		}
	}
}

// search returns the leading fields of the first item in a tree that has this object and type, and an offset in the range.
func search(f *os.File, tree, object uint64, kind uint32, first, last uint64) (fields [3]uint64, found bool, _ error) {
	args := struct {
		tree, minObject, maxObject, minOffset, maxOffset, _, maxTransaction uint64
		minType, maxType, count                                             uint32
		_                                                                   [36]byte
		_                                                                   [32]byte
		item                                                                [3960]byte
	}{
		tree: tree, minObject: object, maxObject: object, minOffset: first, maxOffset: last, maxTransaction: lastID,
		minType: kind, maxType: kind, count: 1,
	}
	if err := ioctl(f, "search btrfs", read|write, treeSearch, &args); err != nil {
		return fields, false, err
	}
	for i := range fields {
		fields[i] = binary.LittleEndian.Uint64(args.item[8*i:])
	}
	return fields, args.count > 0, nil
}
