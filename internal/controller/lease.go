package controller

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/stock"
)

// The values that a zero field of LeaderElection stands for.
const (
	DefaultLeaseDuration = 15 * time.Second
	DefaultRenewDeadline = 10 * time.Second
	// DefaultRetryPeriod keeps a clean hand-over under two seconds: a standby
	// sleeps for up to 2.2 periods between its tries.
	DefaultRetryPeriod    = 600 * time.Millisecond
	DefaultLeaseNamespace = metav1.NamespaceSystem
)

// LeaderElection lets one replica of several work at a time.
type LeaderElection struct {
	Enabled bool
	// Namespace and Name are those of the Lease. The default name depends on what
	// the process runs, so that processes with different jobs do not compete.
	Namespace, Name string

	LeaseDuration, RenewDeadline, RetryPeriod time.Duration
}

// lease is a lock that remembers how long it may be trusted. The elector notices a
// lost lease only after a whole renew deadline of failures, which starts late in a
// process that was suspended; by then another replica may be at work.
type lease struct {
	resourcelock.Interface
	timing       LeaderElection
	trustedUntil atomic.Pointer[time.Time]
	// holder is the one last reported. Only the elector reads and writes the lease.
	holder string
}

func newLease(ctx context.Context, cluster *rest.Config, options Options) (*lease, error) {
	election := options.LeaderElection
	election.LeaseDuration = cmp.Or(election.LeaseDuration, DefaultLeaseDuration)
	election.RenewDeadline = cmp.Or(election.RenewDeadline, DefaultRenewDeadline)
	election.RetryPeriod = cmp.Or(election.RetryPeriod, DefaultRetryPeriod)
	names, err := leaseNames(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("name the lease: %w", err)
	}

	// Renewals have a client of their own, so they never queue behind a burst.
	direct := rest.CopyConfig(cluster)
	direct.QPS, direct.RateLimiter = -1, nil
	direct.Timeout = max(time.Second, election.RenewDeadline/2)
	leases, err := coordinationv1.NewForConfig(direct)
	if err != nil {
		return nil, fmt.Errorf("set up leader election: %w", err)
	}
	host, err := os.Hostname()
	if err != nil {
		return nil, fmt.Errorf("set up leader election: %w", err)
	}
	identity := resourcelock.ResourceLockConfig{Identity: host + "_" + string(uuid.NewUUID())}
	var locks []*resourcelock.LeaseLock
	for _, name := range names {
		meta := metav1.ObjectMeta{Namespace: cmp.Or(election.Namespace, DefaultLeaseNamespace), Name: name}
		locks = append(locks, &resourcelock.LeaseLock{LeaseMeta: meta, Client: leases, LockConfig: identity})
	}
	return &lease{timing: election, Interface: newJointLock(locks)}, nil
}

// leaseNames returns the stock sidecars' leases, if those are wanted, and Stowage's own unless they cover all that runs.
func leaseNames(ctx context.Context, options Options) (names []string, err error) {
	own, csi := options.LeaderElection.Name, options.CSI
	if own == "" && options.runs(binderName) {
		own = "stowage-controller"
	}
	var drivers []string
	if own == "" || csi.StockLeases {
		if drivers, err = sidecar.DriverNames(ctx, csi); err != nil {
			return nil, err
		}
	}
	if own == "" && (!csi.StockLeases || len(options.enabled()) > 0) {
		own = leaseOfJob(drivers, options)
	}
	if csi.StockLeases {
		for _, driver := range drivers {
			for _, one := range csi.Running() {
				names = append(names, one.Lease(driver))
			}
		}
	}
	if own != "" && !slices.Contains(names, own) {
		names = append(names, own)
	}
	return names, nil
}

func leaseOfJob(drivers []string, options Options) string {
	job := slices.Clone(drivers)
	for _, controller := range options.enabled() {
		job = append(job, controller.name)
	}
	if some := options.CSI.Running(); len(some) < len(stock.Sidecars()) {
		job = append(job, stock.Join(some))
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q on %q", job, options.CSI.NodeName))
	return fmt.Sprintf("stowage-controller-%x", sum[:8])
}

func (l *lease) configure(settings *manager.Options) {
	settings.LeaderElection = true
	settings.LeaderElectionID = l.Describe()
	settings.LeaderElectionResourceLockInterface = l
	settings.LeaderElectionReleaseOnCancel = true
	settings.LeaseDuration = &l.timing.LeaseDuration
	settings.RenewDeadline = &l.timing.RenewDeadline
	settings.RetryPeriod = &l.timing.RetryPeriod
}

func (l *lease) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.Interface.Get(ctx)
	if err == nil && record.HolderIdentity != l.Identity() {
		l.trustedUntil.Store(nil)
		l.report(record.HolderIdentity, "standing by while another replica leads")
	}
	return record, raw, err
}

func (l *lease) report(holder, message string) {
	if holder != l.holder && holder != "" {
		slog.Info(message, "lease", l.Describe(), "leader", holder)
	}
	l.holder = holder
}

func (l *lease) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.save(ctx, record, l.Interface.Create)
}

func (l *lease) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.save(ctx, record, l.Interface.Update)
}

func (l *lease) save(
	ctx context.Context, record resourcelock.LeaderElectionRecord, save func(context.Context, resourcelock.LeaderElectionRecord) error,
) error {
	if record.HolderIdentity != l.Identity() {
		l.trustedUntil.Store(nil)
		return save(ctx, record)
	}
	until := time.Now().Add(l.timing.RenewDeadline)
	if err := save(ctx, record); err != nil {
		return err
	}
	l.trustedUntil.Store(&until)
	l.report(l.Identity(), "leading")
	return nil
}
