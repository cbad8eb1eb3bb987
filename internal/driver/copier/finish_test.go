package copier

import (
	"bytes"
	"context"
	"testing"

	"github.com/stowage/stowage/internal/testkit/must"
)

func TestAGroupEndsOnlyWhenAllOfItsSourcesAreStillAtOnce(t *testing.T) {
	sources, copies := []*staged{newStaged(PieceSize), newStaged(PieceSize)}, []*memory{{}, {}}
	reserved, slips := false, int64(9)
	group := Group{Reserve: func(context.Context) (func(), error) {
		reserved = true
		return func() { reserved = false }, nil
	}}
	for i, from := range sources {
		group.Copies = append(group.Copies, New(from, copies[i], Empty, from))
		// Writes slip through to one source after the other, so each is often still while the other is not.
		from.between = func() {
			if from.held && !reserved {
				t.Error("a source is held with no reservation")
			}
			if from.held && i == 0 && slips > 0 {
				slips--
				sources[slips%2].write(Range{slips * 4096, (slips + 1) * 4096})
			}
		}
	}
	must.Get(group.Finish(t.Context()))(t)
	for i, from := range sources {
		if !bytes.Equal(from.data, copies[i].data) || from.held || reserved || slips > 0 {
			t.Errorf("copy %d differs, is still held (%t) or reserved (%t), or has %d writes to come", i, from.held, reserved, slips)
		}
	}
}
