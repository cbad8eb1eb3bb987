//go:build linux

package driver_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/driver/control"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/tests3"
)

var everyKill = flag.Bool("every-kill", false, "kill drivers and the S3 server in each phase of backups, and not only in some")

// sharers are three nodes, each with a volume, that share a repository.
type sharers struct {
	t       *testing.T
	server  *tests3.Server
	volumes []*volume
	// ready has the file of each backup that was called ready, and made counts the names that were handed out.
	ready map[string][]byte
	made  int
}

const sharedPrefix = "shared"

// victim is a process that is killed, and started again.
type victim struct {
	name         string
	kill, revive func()
}

func driverOf(v *volume) victim {
	return victim{"the driver of " + v.id, func() { v.stop() }, func() { v.startProcess(nil) }}
}

func (s *sharers) name() string {
	s.made++
	return fmt.Sprint("n", s.made)
}

// backUpAnew returns a call that backs up new data.
func (s *sharers) backUpAnew(v *volume) (name string, call func() error) {
	name = s.name()
	s.ready[name] = random(32 * mib)
	write(s.t, v.target("pod")+"/file", s.ready[name])
	return name, func() error { return v.backUp(name) }
}

// interrupt kills during a call, and then repeats the call as a controller would. It reports false if the call was quicker.
func (s *sharers) interrupt(v *volume, k victim, call func() error) (hit bool) {
	conn, ended := v.conn, make(chan error, 1)
	go func() { ended <- call() }()
	for len(ended) == 0 {
		jobs, _ := control.AwaitJobs.Call(s.t.Context(), conn, struct{}{})
		if len(jobs) > 0 && jobs[0].DoneBytes > 0 {
			break
		}
	}
	hit = len(ended) == 0
	k.kill()
	if killed := time.Now(); *everyKill {
		err := <-ended
		s.t.Logf("%v after the end of %s: %v", time.Since(killed).Round(time.Second), k.name, err)
		if hit = err != nil; hit {
			wantCode(s.t, err, codes.Unavailable, "")
		}
	} else {
		defer func() { <-ended }()
	}
	k.revive()
	testenv.Eventually(s.t, "the call succeeds", call)
	return hit
}

func (s *sharers) duringBackup(v *volume, k victim) {
	for hit := false; !hit; {
		_, call := s.backUpAnew(v)
		hit = s.interrupt(v, k, call)
	}
}

func (s *sharers) duringRestore(v *volume, k victim) {
	name, call := s.backUpAnew(v)
	must.Do(s.t, call())
	for hit := false; !hit; {
		restored := s.name()
		hit = s.interrupt(v, k, func() error { return v.fromBackup(v.rig, name, restored).create() })
		wantContents(s.t, v.fromBackup(v.rig, name, restored).up()+"/file", s.ready[name])
	}
}

// stage tells from the objects at the start and now whether maintenance has come so far.
type stage func(before, now sets.Set[string]) bool

func marking(_, _ sets.Set[string]) bool          { return true }
func rewriting(before, now sets.Set[string]) bool { return now.Difference(before).Len() > 0 }
func deleting(before, now sets.Set[string]) bool  { return before.Difference(now).Len() > 0 }

func (s *sharers) packs() sets.Set[string] { return s.server.Objects(sharedPrefix + "/p") }

// duringMaintenance gives it a deleted backup to free, and sees that a later run frees it.
func (s *sharers) duringMaintenance(v *volume, k victim, reached stage) {
	const flags = sharedPrefix + "/zturn-maintenance"
	older := s.packs()
	name, call := s.backUpAnew(v)
	must.Do(s.t, call())
	must.Do(s.t, v.deleteBackup(name))
	delete(s.ready, name)
	before, stale := s.packs(), s.server.Objects(flags)

	restart := func(hasty bool) {
		v.stop()
		settings := v.options.Repositories["vault"]
		settings.Hasty = hasty
		v.options.Repositories["vault"] = settings
		v.startProcess(nil)
	}
	restart(true)
	defer restart(false)
	for deadline := time.Now().Add(testenv.Patience); !reached(before, s.packs()) || stale.IsSuperset(s.server.Objects(flags)); {
		if time.Now().After(deadline) {
			s.t.Fatal("maintenance did not come so far")
		}
	}
	k.kill()
	k.revive()
	garbage := before.Difference(older)
	s.t.Logf("%s was killed with %d of %d packs left to free", k.name, s.packs().Intersection(garbage).Len(), garbage.Len())
	testenv.Eventually(s.t, "the deleted backup's space", func() error {
		if left := s.packs().Intersection(garbage); left.Len() > 0 || garbage.Len() == 0 {
			return fmt.Errorf("of %d packs, these are left: %v", garbage.Len(), left)
		}
		return nil
	})
}

func TestBackupsThatWereCalledReadySurviveKillsOfDriversAndServer(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	s := &sharers{t: t, server: tests3.Start(t), ready: map[string][]byte{}}
	for i, kind := range []string{"image", "directory", "image"} {
		r := newRig(t, driver.ModeLoop).backingUpTo(s.server.URL(sharedPrefix))
		r.startProcess(nil)
		v := r.claim(fmt.Sprint(kind, i), "", 96*mib).of("shop").with("backend", kind)
		write(t, v.up()+"/file", []byte(v.id))
		s.volumes, s.ready[v.id] = append(s.volumes, v), []byte(v.id)
	}
	// All three make the repository at once.
	var group errgroup.Group
	for _, v := range s.volumes {
		group.Go(func() error { return v.backUp(v.id) })
	}
	must.Do(t, group.Wait())

	a, b, c := s.volumes[0], s.volumes[1], s.volumes[2]
	server := victim{"the S3 server", s.server.Kill, s.server.Revive}
	s.duringBackup(a, driverOf(a))
	s.duringRestore(b, driverOf(b))
	s.duringBackup(c, server)
	s.duringMaintenance(a, driverOf(a), deleting)
	if *everyKill {
		s.duringBackup(b, driverOf(b))
		s.duringRestore(a, driverOf(a))
		s.duringRestore(c, server)
		s.duringMaintenance(b, driverOf(b), marking)
		s.duringMaintenance(c, driverOf(c), rewriting)
		s.duringMaintenance(b, server, deleting)
	}
	s.wantAllThatWereReady()
}

func (s *sharers) wantAllThatWereReady() {
	t, url := s.t, s.server.URL(sharedPrefix)
	output, _ := backupCommand(t, url, "list", "-o", "json")
	var listed []struct{ ID, Namespace string }
	if err := json.Unmarshal([]byte(output), &listed); err != nil || len(listed) != len(s.ready) || listed[0].Namespace != "shop" {
		t.Fatalf("listed %s", output)
	}
	for _, b := range listed {
		dir := s.volumes[0].path("mnt", b.ID+" extracted")
		if output, code := backupCommand(t, url, "extract", b.ID, "--to", dir); code != 0 {
			t.Fatal(output)
		}
		wantContents(t, dir+"/file", s.ready[b.ID])
	}
	if output, code := backupCommand(t, url, "verify"); code != 0 || !strings.Contains(output, fmt.Sprintf("%d of %[1]d", len(listed))) {
		t.Errorf("verify ended with %d: %s", code, output)
	}
}
