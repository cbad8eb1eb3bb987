//go:build linux || darwin

package filecopy

import (
	"encoding/binary"
	"time"

	"github.com/cespare/xxhash/v2"
)

// Action is what a Step does. The values are sent between drivers, and never change.
type Action int

// The actions. Each Make replaces whatever else has the name.
const (
	// MakeDirectory also removes all in it but Names.
	MakeDirectory Action = iota + 1
	// MakeFile gives it the length End, and keeps what it can of its contents.
	MakeFile
	// MakeSymlink points it at Target.
	MakeSymlink
	// MakeLink makes it another name of the file at the path Target.
	MakeLink
	// MakeNode makes a pipe or a whiteout, by Mode.
	MakeNode
	// Write puts Data at Start.
	Write
	// Clear makes a hole from Start to End.
	Clear
	// Sum adds to the answer the sum of each chunk from Start to End.
	Sum
	// Finish sets the owner, mode, times and extended attributes.
	Finish
)

// Step is one change that an Outbox asks of an Inbox.
type Step struct {
	Action     Action
	Path       string
	Start, End int64
	Data       []byte
	Names      []string
	Target     string

	Mode, Owner, Group uint32
	Accessed, Modified time.Time
	Attributes         map[string][]byte
}

const sumSize = 8

func appendSum(sums, data []byte) []byte {
	return binary.BigEndian.AppendUint64(sums, xxhash.Sum64(data))
}
