//go:build linux || darwin

package driver

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
	"github.com/stowage/stowage/internal/rules/locality"
)

// wantedVolume is a checked request for a volume. Its Backend is empty where the driver chooses.
type wantedVolume struct {
	store.Record
	pool         string
	capacity     *csi.CapacityRange
	capabilities []*csi.VolumeCapability
}

func (s *service) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	c, err := parseClass(req.GetParameters())
	if err != nil {
		return nil, err
	}
	w, err := s.parseVolume(req, c)
	if err != nil {
		return nil, err
	}
	unlock, err := s.lock(ctx, store.Volume, store.IDFor(w.Name))
	if err != nil {
		return nil, err
	}
	defer unlock()
	v, err := s.ensureVolume(ctx, w)
	if err != nil {
		return nil, err
	}
	volume := s.describe(v)
	volume.VolumeContext = locality.WithName(c.context(), s.node)
	return &csi.CreateVolumeResponse{Volume: volume}, nil
}

func (s *service) parseVolume(req *csi.CreateVolumeRequest, c class) (wantedVolume, error) {
	// Whether a back end can meet the capabilities is asked once it is chosen.
	_, err := parseAccess(backend.Traits{Devices: true}, req.GetVolumeCapabilities()...)
	if err := cmp.Or(checkName(req.GetName()), err, checkKeys(req.GetMutableParameters())); err != nil {
		return wantedVolume{}, err
	}
	if requisite := req.GetAccessibilityRequirements().GetRequisite(); len(requisite) > 0 && !slices.ContainsFunc(requisite, s.within) {
		return wantedVolume{}, status.Errorf(codes.ResourceExhausted, "this driver serves node %s, where the volume may not lie", s.node)
	}
	w := wantedVolume{
		Record: store.Record{Name: req.GetName(), Backend: c.backend, Thin: c.thin},
		pool:   c.pool, capacity: req.GetCapacityRange(), capabilities: req.GetVolumeCapabilities(),
	}
	if claim := req.GetParameters()[kubernetesPrefix+"pvc/name"]; claim != "" {
		w.Claim = fmt.Sprintf("%.63s/%.253s", req.GetParameters()[kubernetesPrefix+"pvc/namespace"], claim)
	}
	switch source := req.GetVolumeContentSource(); {
	case source == nil:
		return w, nil
	case source.GetSnapshot() != nil:
		w.Source = store.Source{Kind: store.Snapshot, ID: source.GetSnapshot().GetSnapshotId()}
	default:
		w.Source = store.Source{Kind: store.Volume, ID: source.GetVolume().GetVolumeId()}
	}
	if w.Source.ID == "" {
		return wantedVolume{}, missing("the ID of the content source")
	}
	return w, nil
}

// ensureVolume returns the wanted volume, which it creates if need be. The caller holds its lock.
func (s *service) ensureVolume(ctx context.Context, w wantedVolume) (*store.Entry, error) {
	v, err := s.pools.existing(store.Volume, store.IDFor(w.Name))
	if err == nil && v == nil {
		v, err = s.createVolume(ctx, w)
	}
	if err != nil {
		return nil, err
	}
	if !w.metBy(v, s.backendOf(v).Traits()) {
		return nil, status.Errorf(codes.AlreadyExists, "volume %s exists with another size, type, pool or source", v.ID)
	}
	return v, nil
}

func (s *service) createVolume(ctx context.Context, w wantedVolume) (*store.Entry, error) {
	if down := s.pools.down[w.pool]; down != nil {
		// An earlier call may have made it there. A final error would have the caller forget it.
		return nil, status.Error(codes.Unavailable, down.Error())
	}
	in, err := s.pools.named(w.pool)
	if err != nil {
		return nil, err
	}
	var source *store.Entry
	fallback := s.mode.Backend()
	if w.Source.ID != "" {
		source, err = s.findSource(ctx, w.Source, w.Claim)
		if err != nil {
			return nil, err
		}
		fallback = source.Backend
	}
	w.Backend, w.Created = cmp.Or(w.Backend, fallback), time.Now().UTC()
	if err := in.serves(w.Backend); err != nil {
		return nil, err
	}
	b := in.backends[w.Backend]
	record, err := w.shape(b.Traits(), source)
	switch {
	case err != nil:
		return nil, err
	case source != nil:
		return s.copyEntry(ctx, in, store.Volume, record, source)
	}
	return in.Create(store.Volume, record, func(draft *store.Entry) error { return b.Create(s.life, draft) })
}

// shape settles the volume's type and size. The source is nil for an empty volume.
func (w wantedVolume) shape(traits backend.Traits, source *store.Entry) (store.Record, error) {
	a, err := parseAccess(traits, w.capabilities...)
	if err != nil {
		return store.Record{}, err
	}
	r := w.Record
	r.Block = a.block
	switch {
	case source == nil:
		if traits.Devices && !a.block {
			r.Filesystem = cmp.Or(a.filesystem, store.Ext4)
		}
		r.Size, err = chooseSize(traits.Units, w.capacity, minimumSize(r.Filesystem))
		return r, err
	case source.Backend != r.Backend:
		return r, invalid("%s %s is of the %s back end, so its copy needs a class of that back end", source.Kind, source.ID, source.Backend)
	case a.block:
		// A filesystem may be read as a device. The reverse would hand the kernel an image that a pod made up.
	case !a.suits(source.Record):
		return r, invalid("%s %s is %s, and cannot become %s", source.Kind, source.ID, accessOf(source.Record), a)
	default:
		r.Filesystem = source.Filesystem
	}
	r.Size, err = chooseSize(traits.Units, atLeastOneByte(w.capacity), source.Size)
	return r, err
}

func (w wantedVolume) metBy(v *store.Entry, traits backend.Traits) bool {
	a, err := parseAccess(traits, w.capabilities...)
	limit := w.capacity.GetLimitBytes()
	return err == nil && a.suits(v.Record) && v.Size >= w.capacity.GetRequiredBytes() && (limit == 0 || v.Size <= limit) &&
		v.Pool == w.pool && v.Backend == cmp.Or(w.Backend, v.Backend) && v.Thin == w.Thin && v.Source == w.Source && v.Inline == w.Inline
}

func (s *service) describe(v *store.Entry) *csi.Volume {
	volume := &csi.Volume{VolumeId: v.ID, CapacityBytes: v.Size, AccessibleTopology: []*csi.Topology{s.topology()}}
	switch v.Source.Kind {
	case store.Snapshot:
		volume.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: v.Source.ID},
		}}
	case store.Volume:
		volume.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.Source.ID},
		}}
	}
	return volume
}
