//go:build linux || darwin

package driver

import (
	"context"
	"errors"
	"regexp"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/driver/backend"
	"github.com/stowage/stowage/internal/driver/store"
)

const defaultInlineSize = 100 * mebibyte

// publishInline makes a volume that lasts as long as its pod. Whoever may create a pod writes its
// attributes, with no class or quota in between. So it is always reserved, and its size is capped.
func (s *service) publishInline(ctx context.Context, req *csi.NodePublishVolumeRequest) error {
	id := req.GetVolumeId()
	if store.IDFor(id) != id {
		return invalid("%q is not the ID of an inline volume", id)
	}
	target, err := cleanPath("the target path", req.GetTargetPath())
	if err != nil {
		return err
	}
	a, err := parseAccess(backend.Traits{Devices: true}, req.GetVolumeCapability())
	if err != nil {
		return err
	}
	if a.block {
		return invalid("an inline volume cannot be a block device")
	}
	size, err := parseInlineSize(req.GetVolumeContext(), s.inlineLimit)
	if err != nil {
		return err
	}
	unlock, err := s.lock(ctx, store.Volume, id)
	if err != nil {
		return err
	}
	defer unlock()
	v, err := s.ensureVolume(ctx, wantedVolume{
		Record:       store.Record{Name: id, Inline: true},
		pool:         DefaultPool,
		capacity:     &csi.CapacityRange{RequiredBytes: size, LimitBytes: s.inlineLimit},
		capabilities: []*csi.VolumeCapability{req.GetVolumeCapability()},
	})
	if err != nil {
		return err
	}
	neverPublished := len(v.Targets) == 0
	// After a refusal, the kubelet does not call again to clean up.
	err = s.publish(v, "", target, req)
	if err != nil && neverPublished {
		err = errors.Join(err, s.delete(v))
	}
	return doing("publish", v, err)
}

func parseInlineSize(attributes map[string]string, limit int64) (int64, error) {
	if err := checkKeys(attributes, "size"); err != nil {
		return 0, err
	}
	text, set := attributes["size"]
	if !set {
		return min(defaultInlineSize, limit), nil
	}
	// A quantity such as 1e999999999 takes minutes to parse.
	if !plainQuantity.MatchString(text) {
		return 0, invalid(`attribute "size" is %.40q: want a size such as 100Mi`, text)
	}
	size, err := resource.ParseQuantity(text)
	switch {
	case err != nil || size.Sign() <= 0:
		return 0, invalid(`attribute "size" is %q: want a size such as 100Mi`, text)
	case size.CmpInt64(limit) > 0:
		return 0, status.Errorf(codes.OutOfRange, "an inline volume may have %s at most: use a claim for %s", store.Bytes(limit), text)
	}
	return size.Value(), nil
}

var plainQuantity = regexp.MustCompile(`^[0-9.]{1,20}[kKMGTPE]?i?$`)
