package controller_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/leaderelection"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

// electing gives a lease that never expires during a test.
func electing(w *testworld.World) controller.Options {
	return controller.Options{
		Controllers:    []string{binderOnly},
		LeaderElection: controller.LeaderElection{Enabled: true, Namespace: w.ID, LeaseDuration: time.Hour, RenewDeadline: time.Minute},
	}
}

func isLease(request *http.Request) bool { return strings.Contains(request.URL.Path, "/leases") }

func TestACleanStopHandsOverAtTheStandbysNextTry(t *testing.T) {
	if longest := time.Duration((1 +
		leaderelection.JitterFactor) * float64(controller.DefaultRetryPeriod)); longest > 1500*time.Millisecond {
		t.Errorf("a standby may sleep for %s, which leaves no time to take over within 2 s", longest)
	}
	w := testworld.New(t)
	stopLeader := w.RunController(w.Config, electing(w))
	w.BindPair("first")

	var tries, writes atomic.Int32
	w.RunController(w.Through(func(_ http.ResponseWriter, request *http.Request) bool {
		if isLease(request) && request.Method == http.MethodGet {
			tries.Add(1)
		} else if w.Writes(request) {
			writes.Add(1)
		}
		return false
	}), electing(w))
	testenv.Eventually(t, "the standby to try", func() error { return testworld.AtLeast(tries.Load(), 1) })
	w.BindPair("second")
	if writes.Load() > 0 {
		t.Error("the standby wrote")
	}

	stopLeader()
	before := tries.Load()
	w.BindPair("third")
	if more := tries.Load() - before; more > 1 {
		t.Errorf("the standby needed %d tries", more)
	}
}

func TestALeaderThatLosesItsLeaseStopsWriting(t *testing.T) {
	w := testworld.New(t)
	var reads, writes atomic.Int32
	stop := w.RunController(w.Through(func(_ http.ResponseWriter, request *http.Request) bool {
		if isLease(request) && request.Method == http.MethodGet {
			reads.Add(1)
		} else if w.Writes(request) {
			writes.Add(1)
		}
		return false
	}), electing(w))
	w.BindPair("first")

	awaitReads := func(n int32) {
		want := reads.Load() + n
		testenv.Eventually(t, "the leader to read the lease", func() error { return testworld.AtLeast(reads.Load(), want) })
	}
	w.Patch(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: w.ID, Name: "stowage-controller"}},
		`{"spec":{"holderIdentity":"another"}}`)
	awaitReads(2)
	// The elector itself would go on until its renew deadline, a minute from now.
	before := writes.Load()
	w.Create(w.NewClaim("second"), w.NewVolume("second"))
	awaitReads(1)
	stop()
	if after := writes.Load(); after != before {
		t.Errorf("it made %d writes without the lease", after-before)
	}
}

func TestALeaderThatCannotRenewEndsWithAnError(t *testing.T) {
	w := testworld.New(t)
	options := electing(w)
	options.LeaderElection.RenewDeadline, options.LeaderElection.RetryPeriod = 500*time.Millisecond, 50*time.Millisecond
	err := controller.Run(t.Context(), w.Through(func(out http.ResponseWriter, request *http.Request) bool {
		refused := isLease(request) && request.Method == http.MethodPut
		if refused {
			out.WriteHeader(http.StatusServiceUnavailable)
		}
		return refused
	}), options)
	if !strings.Contains(fmt.Sprint(err), "leader election lost") {
		t.Errorf("it ended with: %v", err)
	}
}

func TestReplicasSayWhoLeadsAndACleanStopIsNoLostElection(t *testing.T) {
	w := testworld.New(t)
	start := func(says string) *testenv.Process {
		p := testenv.Start(t, testenv.Binary(t), "controller", "--kubeconfig="+w.Kubeconfig,
			"--controllers="+binderOnly, "--leader-elect-resource-namespace="+w.ID)
		testenv.Eventually(t, says, func() error { return testworld.AtLeast(int32(strings.Count(p.Output(), says)), 1) })
		return p
	}
	leader := start("msg=leading")
	for _, replica := range []*testenv.Process{start("standing by"), leader} {
		if err := replica.Stop(); err != nil || strings.Contains(replica.Output(), "leader election lost") {
			t.Errorf("it ended with %v and said:\n%s", err, replica.Output())
		}
	}
}
