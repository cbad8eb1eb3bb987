//go:build linux

package filecopy

import (
	"bytes"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/stowage/stowage/internal/testkit/must"
)

func inboxAt(dir string) *Inbox { return &Inbox{To: dir, Room: func(int64) error { return nil }} }

func TestEveryKindOfChangeReachesAnInbox(t *testing.T) {
	t.Parallel()
	random, from, to := rand.New(rand.NewPCG(3, 4)), t.TempDir(), t.TempDir()
	must.Do(t, errors.Join(unix.Mkfifo(from+"/pipe", 0o620), os.WriteFile(from+"/not utf-8 \xff", []byte("data"), 0o600)))
	if os.Geteuid() == 0 {
		must.Do(t, errors.Join(os.Chown(from+"/not utf-8 \xff", 12, 34), unix.Mknod(from+"/whiteout", unix.S_IFCHR, 0)))
	}
	must.Do(t, os.Chmod(from+"/not utf-8 \xff", 0o555|fs.ModeSetuid))
	o := &Outbox{From: from, Send: inboxAt(to).Apply, Empty: true}
	for round := 1; round <= 200; round++ {
		for range 1 + random.IntN(5) {
			scramble(from, random)
		}
		if round%10 == 0 {
			// As after a crash, nothing is known of the copy, and it is not what was sent.
			o = &Outbox{From: from, Send: o.Send}
			scramble(to, random)
		}
		must.Do(t, o.Pass(t.Context()))
		if diff := cmp.Diff(describe(t, from), describe(t, to)); diff != "" {
			t.Fatalf("round %d: %s", round, diff)
		}
	}
}

func TestAnOutboxSendsNeitherHolesNorWhatTheCopyHas(t *testing.T) {
	t.Parallel()
	from, to := t.TempDir(), t.TempDir()
	must.Do(t, writeAt(from+"/file", bytes.Repeat([]byte{1}, 8*chunk), 64*chunk))
	for _, want := range []int{8 * chunk, chunk} {
		sent := 0
		o := Outbox{From: from, Send: func(steps []Step) ([]byte, error) {
			for _, step := range steps {
				sent += len(step.Data)
			}
			return inboxAt(to).Apply(steps)
		}}
		must.Do(t, o.Pass(t.Context()))
		if sent != want || blocksOf(t, to+"/file") > 9*chunk {
			t.Errorf("sent %d bytes, want %d, and the copy takes %d", sent, want, blocksOf(t, to+"/file"))
		}
		must.Do(t, writeAt(from+"/file", []byte{2}, 66*chunk))
	}
}

func TestNoStepReachesOutsideAnInbox(t *testing.T) {
	t.Parallel()
	outside := t.TempDir()
	must.Do(t, os.WriteFile(outside+"/secret", []byte("secret"), 0o600))
	untouched := describe(t, outside)
	in := inboxAt(t.TempDir())
	must.Get(in.Apply([]Step{
		{Action: MakeSymlink, Path: "dir", Target: outside},
		{Action: MakeSymlink, Path: "file", Target: outside + "/secret"},
	}))(t)
	for _, step := range []Step{
		{Action: MakeFile, Path: "dir/secret"},
		{Action: MakeFile, Path: "../" + filepath.Base(outside) + "/secret"},
		{Action: MakeFile, Path: outside + "/secret"},
		{Action: MakeFile, Path: "."},
		{Action: Write, Path: "file", Data: []byte("x")},
		{Action: Sum, Path: "file", End: 6},
		{Action: Finish, Path: "file", Mode: unix.S_IFREG | 0o777},
		{Action: MakeLink, Path: "link", Target: "dir/secret"},
		{Action: MakeNode, Path: "disk", Mode: unix.S_IFBLK},
	} {
		if _, err := in.Apply([]Step{step}); err == nil {
			t.Errorf("it took %+v", step)
		}
	}
	if diff := cmp.Diff(untouched, describe(t, outside)); diff != "" {
		t.Error(diff)
	}
}
