// Package driven tells the resizer, the modifier and the snapshotter which volumes
// belong to the driver at hand, and gives them what every call needs.
package driven

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/migration"
	"github.com/stowage/stowage/internal/rules/snapshot"
)

// Options configures the resizer, the modifier and the snapshotter.
type Options struct {
	// Home, if set, limits the work to the volumes and snapshots on that node.
	Home *locality.Node
	// ExtraCreateMetadata passes the names of a snapshot's API objects to the driver as parameters.
	ExtraCreateMetadata bool
	// SnapshotNames and GroupNames make the names that the driver is given.
	SnapshotNames, GroupNames snapshot.Naming
	// ExtraModifyMetadata does the same for a change of attributes.
	ExtraModifyMetadata bool
	// ExpandInUse asks the driver to grow a volume without reading pods and attachments first.
	ExpandInUse bool
	// Workers is how many objects are handled at once. Zero is the manager's default.
	Workers   int
	Backoff   Backoff
	Migration migration.Plugins
}

// Scope is one driver, on one node or on all.
type Scope struct {
	Options
	Driver *csiclient.Driver

	cache   client.Reader
	secrets corev1client.CoreV1Interface
}

// NewScope returns the scope of a driver.
func NewScope(mgr manager.Manager, driver *csiclient.Driver, options Options) (*Scope, error) {
	secrets, err := corev1client.NewForConfigAndClient(mgr.GetConfig(), mgr.GetHTTPClient())
	if err != nil {
		return nil, fmt.Errorf("make a client for secrets: %w", err)
	}
	return &Scope{Options: options, Driver: driver, cache: mgr.GetClient(), secrets: secrets}, nil
}

// Queue returns the settings of a reconciler that calls the driver.
func (s *Scope) Queue() controller.Options {
	return Queue[reconcile.Request](s.Workers, s.Backoff, Backoff{First: 100 * time.Millisecond, Longest: time.Minute})
}

// Secret reads a secret for a call. A nil reference gives none.
func (s *Scope) Secret(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	return csiclient.ReadSecret(ctx, s.secrets, ref)
}

// Bound is a claim and its volume.
type Bound struct {
	Claim  *corev1.PersistentVolumeClaim
	Volume *corev1.PersistentVolume
	// CSI is the volume as the driver sees it: translated, if it is a migrated one.
	CSI *corev1.PersistentVolume
}

// Read returns a claim and its volume, or nil unless they are bound to each other and in scope.
func (s *Scope) Read(ctx context.Context, from client.Reader, key client.ObjectKey) (*Bound, error) {
	claim, err := read.Namespaced[corev1.PersistentVolumeClaim](ctx, from, key.Namespace, key.Name)
	if claim == nil {
		return nil, err
	}
	volume, err := read.Global[corev1.PersistentVolume](ctx, from, claim.Spec.VolumeName)
	if !inspect.Bound(claim, volume) {
		return nil, err
	}
	if driver, _ := s.Migration.VolumeDriver(volume); driver != s.Driver.Name {
		return nil, nil
	}
	translated, _, err := s.Migration.Volume(volume)
	if err != nil {
		return nil, err
	}
	if !s.Home.Has(translated) {
		return nil, nil
	}
	return &Bound{Claim: claim, Volume: volume, CSI: translated}, nil
}

// ClaimOf returns a request for the cached claim of a volume, if wanted accepts that claim.
func (s *Scope) ClaimOf(
	ctx context.Context, volume *corev1.PersistentVolume, wanted func(*corev1.PersistentVolumeClaim) bool,
) []reconcile.Request {
	ref := volume.Spec.ClaimRef
	if ref == nil {
		return nil
	}
	key := client.ObjectKey{Namespace: ref.Namespace, Name: ref.Name}
	var claim corev1.PersistentVolumeClaim
	if err := s.cache.Get(ctx, key, &claim, client.UnsafeDisableDeepCopy); err != nil || !wanted(&claim) {
		return nil
	}
	return []reconcile.Request{{NamespacedName: key}}
}
