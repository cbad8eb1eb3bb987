package provisioner_test

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"sync/atomic"
	"testing"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestASecondVolumeThatTheCacheLacksKeepsTheDisk(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	// A deletion begins with a read of the claim, which waits here until the cache is behind.
	var reads atomic.Int32
	behind, resume := context.WithCancel(t.Context())
	defer resume()
	way, freeze := w.Lagging("persistentvolumes", func(r *http.Request) {
		if path.Base(r.URL.Path) == "gone" {
			reads.Add(1)
			<-behind.Done()
		}
	})
	w.DriveThrough(way, sidecar.Options{})
	volume := released(w, "old", w.Driver.AddDisk("data", testworld.GiB), nil)
	testenv.Eventually(t, "the deletion to begin", func() error { return testworld.AtLeast(reads.Load(), 1) })
	freeze()
	twin := testworld.Volume(w.ID+"-twin", "")
	twin.Spec.CSI = volume.Spec.CSI
	w.Create(twin)
	resume()
	w.Told(volume, "VolumeFailedDelete", "the volume "+twin.Name+" uses the same disk")
	w.NodesOfOnlyDisk()
}

func TestABurstOfDeletionsSharesItsListsOfVolumes(t *testing.T) {
	w := testworld.Parallel(t, faultdriver.Options{})
	const volumes = 40
	for i := range volumes {
		released(w, fmt.Sprint(i), w.Driver.AddDisk(fmt.Sprint(i), testworld.GiB), nil)
	}
	var lists atomic.Int32
	w.DriveThrough(w.Through(func(_ http.ResponseWriter, r *http.Request) bool {
		if path.Base(r.URL.Path) == "persistentvolumes" && !r.URL.Query().Has("watch") {
			lists.Add(1)
		}
		return false
	}), sidecar.Options{})
	w.NothingLeft()
	t.Logf("%d lists for %d deletions", lists.Load(), volumes)
	if lists.Load() > volumes/4 {
		t.Error("they share too few")
	}
}
