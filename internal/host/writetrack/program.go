//go:build linux

package writetrack

import (
	"fmt"
	"sync"

	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
)

const sectorShift = 9

// bitmap is a run of 64-bit words in the memory that the program shares with us. Each bit stands for a chunk.
// Chunks past its end wrap round to its start, so a device that grows gets marks that say too much, never too little.
type bitmap struct {
	first, words int
	// shift turns a sector's number into a chunk's.
	shift int
}

// The shared memory is a count of sectors, and then two bitmaps. One discard can span gigabytes,
// which would take the program too long to mark finely.
const (
	countWord   = 0
	fineWords   = 1 << 18
	coarseShift = 8
	coarseWords = fineWords >> coarseShift
	sharedWords = 1 + fineWords + coarseWords

	smallestChunk = 4096
	// largestFine is the most sectors that a request may have to be marked finely.
	largestFine = 64 * 64 * smallestChunk >> sectorShift
	// maxWords bounds the words that a request spans in either bitmap, given that its length in bytes has 32 bits.
	maxWords = 65
)

// bitmaps chooses the smallest chunks that cover a device.
func bitmaps(size int64) (fine, coarse bitmap) {
	fine = bitmap{first: 1, words: fineWords, shift: 3}
	for fine.span() < size {
		fine.shift++
	}
	return fine, bitmap{first: 1 + fineWords, words: coarseWords, shift: fine.shift + coarseShift}
}

func (b bitmap) chunk() int64 { return 1 << (b.shift + sectorShift) }
func (b bitmap) span() int64  { return int64(b.words) * 64 * b.chunk() }

// offsets are where this kernel keeps the fields that the program reads.
type offsets struct{ queue, flags, sector, length, disk, sequence int16 }

var kernelOffsets = sync.OnceValues(func() (o offsets, err error) {
	spec, err := btf.LoadKernelSpec()
	if err != nil {
		return o, err
	}
	for _, field := range []struct {
		into         *int16
		parent, name string
	}{
		{&o.queue, "request", "q"}, {&o.flags, "request", "cmd_flags"},
		{&o.sector, "request", "__sector"}, {&o.length, "request", "__data_len"},
		{&o.disk, "request_queue", "disk"}, {&o.sequence, "gendisk", "diskseq"},
	} {
		var parent *btf.Struct
		if err := spec.TypeByName(field.parent, &parent); err != nil {
			return o, err
		}
		offset, ok := find(parent.Members, field.name)
		if !ok {
			return o, fmt.Errorf("the kernel's struct %s has no %s", field.parent, field.name)
		}
		*field.into = int16(offset.Bytes())
	}
	return o, nil
})

// find also looks inside members that have no name, as C does.
func find(members []btf.Member, name string) (btf.Bits, bool) {
	for _, m := range members {
		var inner []btf.Member
		switch t := m.Type.(type) {
		case *btf.Struct:
			inner = t.Members
		case *btf.Union:
			inner = t.Members
		}
		if m.Name == name {
			return m.Offset, true
		}
		if offset, ok := find(inner, name); ok && m.Name == "" {
			return m.Offset + offset, true
		}
	}
	return 0, false
}

// What the program keeps in registers.
const (
	rounds   = asm.R0
	address  = asm.R1
	scratch  = asm.R2
	mask     = asm.R3
	lastMask = asm.R4
	shared   = asm.R5
	request  = asm.R6
	sectors  = asm.R7
	first    = asm.R8
	last     = asm.R9
)

// tracepoint is passed by each request, whole, before any of its data reaches the file. The one at completion would
// spare us waiting for requests in flight, but it fires in interrupts, where runs were seen to go missing.
const tracepoint = "block_rq_issue"

// program counts and marks the requests that change the disk with this sequence number.
func program(o offsets, sequence uint64, memory int, fine, coarse bitmap) asm.Instructions {
	code := asm.Instructions{
		asm.LoadMem(request, asm.R1, 0, asm.DWord),
		asm.LoadMem(scratch, request, o.queue, asm.DWord),
		asm.LoadMem(scratch, scratch, o.disk, asm.DWord),
		asm.LoadMem(scratch, scratch, o.sequence, asm.DWord),
		asm.LoadImm(mask, int64(sequence), asm.DWord),
		asm.JNE.Reg(scratch, mask, "exit"),

		// Every operation that changes data, discarding and zeroing too, has an odd number.
		asm.LoadMem(scratch, request, o.flags, asm.Word),
		asm.And.Imm(scratch, 1),
		asm.JEq.Imm(scratch, 0, "exit"),
		asm.LoadMem(sectors, request, o.length, asm.Word),
		asm.RSh.Imm(sectors, sectorShift),
		asm.JEq.Imm(sectors, 0, "exit"),

		asm.LoadMem(first, request, o.sector, asm.DWord),
		asm.Mov.Reg(last, first),
		asm.Add.Reg(last, sectors),
		asm.Sub.Imm(last, 1),
		asm.LoadMapValue(shared, memory, 0),
		// Counting comes first, so whatever is marked is counted.
		asm.AddAtomic.Mem(shared, sectors, asm.DWord, 8*countWord),
		asm.JGT.Imm(sectors, largestFine, "coarse"),
	}
	code = append(code, fine.mark("fine")...)
	code = append(code, coarse.mark("coarse")...)
	return append(code,
		// The verifier wants the loops bounded. No request reaches the bound, and one that did would spoil the count.
		asm.AddAtomic.Mem(shared, sectors, asm.DWord, 8*countWord).WithSymbol("too long"),
		asm.Mov.Imm(asm.R0, 0).WithSymbol("exit"),
		asm.Return(),
	)
}

// mark sets the bits from the first sector's to the last's, a word at a time.
func (b bitmap) mark(label string) asm.Instructions {
	// The library encodes every atomic operation as an addition, unless the constant says otherwise.
	or := asm.OrAtomic.Mem(address, mask, asm.DWord, 0)
	or.Constant = int64(asm.Or)
	setWord := func(label string) asm.Instructions {
		return asm.Instructions{
			asm.Mov.Reg(scratch, first).WithSymbol(label),
			asm.And.Imm(scratch, int32(b.words-1)),
			asm.Add.Imm(scratch, int32(b.first)),
			asm.LSh.Imm(scratch, 3),
			asm.Mov.Reg(address, shared),
			asm.Add.Reg(address, scratch),
			or,
		}
	}
	code := asm.Instructions{
		asm.RSh.Imm(first, int32(b.shift)).WithSymbol(label),
		asm.Mov.Reg(scratch, first),
		asm.And.Imm(scratch, 63),
		asm.Mov.Imm(mask, -1),
		asm.LSh.Reg(mask, scratch),
		asm.RSh.Imm(first, 6),

		asm.RSh.Imm(last, int32(b.shift)),
		asm.Mov.Reg(scratch, last),
		asm.Xor.Imm(scratch, -1),
		asm.And.Imm(scratch, 63),
		asm.Mov.Imm(lastMask, -1),
		asm.RSh.Reg(lastMask, scratch),
		asm.RSh.Imm(last, 6),

		asm.Mov.Imm(rounds, 0),
		asm.JEq.Reg(first, last, label+" end").WithSymbol(label + " loop"),
	}
	code = append(code, setWord(label+" word")...)
	code = append(code,
		asm.Mov.Imm(mask, -1),
		asm.Add.Imm(first, 1),
		asm.Add.Imm(rounds, 1),
		asm.JLT.Imm(rounds, maxWords, label+" loop"),
		asm.Ja.Label("too long"),
		asm.And.Reg(mask, lastMask).WithSymbol(label+" end"),
	)
	code = append(code, setWord(label+" last word")...)
	return append(code, asm.Ja.Label("exit"))
}
