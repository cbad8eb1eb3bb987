package provisioning

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/inspect"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/rules/stock"
)

// OrderVersion is the version of an Order's JSON form.
const OrderVersion = 1

// Order holds all that is needed to ask for a disk and to write its volume, so that both can be
// repeated after the claim and the class are gone. It names secrets but holds none.
type Order struct {
	Version int       `json:"version"`
	Placed  time.Time `json:"placed"`
	// Volume lacks only what the driver answers. Its capacity is the claim's request.
	Volume            corev1.PersistentVolume `json:"volume"`
	Class             types.UID               `json:"class"`
	SelectedNode      string                  `json:"selectedNode,omitempty"`
	Parameters        map[string]string       `json:"parameters,omitempty"`
	MutableParameters map[string]string       `json:"mutableParameters,omitempty"`
	// Segments are the places that the driver may use, best first.
	Segments     []Segment `json:"segments,omitempty"`
	Source       Source    `json:"source,omitzero"`
	SourceHandle string    `json:"sourceHandle,omitempty"`
	// Limit is the claim's, in bytes. Only the local driver is told: the stock provisioner tells none, and others may rely on that.
	Limit int64 `json:"limit,omitempty"`
}

// Settings are the operator's choices for all orders.
type Settings struct {
	// DefaultFSType is for classes that name no filesystem.
	DefaultFSType string
	// ExtraCreateMetadata adds the names of the claim and the volume to the parameters.
	ExtraCreateMetadata bool
	// PublishReadOnly makes the volume of a claim that only reads read-only.
	PublishReadOnly bool
	Names           stock.Names
}

// NewOrder returns the part of an order that follows from a claim and its class, or what is wrong
// with the class. A migrated class must come with its parameters translated.
func NewOrder(driver string, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, settings Settings) (*Order, error) {
	name := settings.Names.Of(volumePrefix, claim.UID)
	parameters, fsType, err := splitParameters(class.Parameters)
	if err != nil {
		return nil, fmt.Errorf("storage class %s: %w", class.Name, err)
	}
	if settings.ExtraCreateMetadata {
		parameters = WithNames(parameters, claim, name)
	}
	if inspect.VolumeMode(claim.Spec.VolumeMode) == corev1.PersistentVolumeBlock {
		fsType = ""
	} else if fsType == "" {
		fsType = settings.DefaultFSType
	}

	tokens := claimTokens(name, claim.Namespace, claim.Name, claim.Annotations)
	secrets := map[string]*corev1.SecretReference{}
	for _, purpose := range slices.Sorted(maps.Keys(secretPurposes)) {
		secrets[purpose], err = volumeSecret(class.Parameters, purpose, tokens)
		if err != nil {
			return nil, fmt.Errorf("storage class %s: %w", class.Name, err)
		}
	}
	deletion := ptr.Deref(secrets["provisioner"], corev1.SecretReference{})

	volume := corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{
			storagehelpers.AnnDynamicallyProvisioned: class.Provisioner,
			annDeletionSecretName:                    deletion.Name,
			annDeletionSecretNamespace:               deletion.Namespace,
		}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *claim.Spec.Resources.Requests.Storage()},
			AccessModes:                   claim.Spec.AccessModes,
			VolumeMode:                    claim.Spec.VolumeMode,
			StorageClassName:              class.Name,
			MountOptions:                  class.MountOptions,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
			ClaimRef: &corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim",
				Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID, ResourceVersion: claim.ResourceVersion,
			},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver:                     driver,
				FSType:                     fsType,
				ControllerPublishSecretRef: secrets["controller-publish"],
				ControllerExpandSecretRef:  secrets["controller-expand"],
				NodeStageSecretRef:         secrets["node-stage"],
				NodePublishSecretRef:       secrets["node-publish"],
				NodeExpandSecretRef:        secrets["node-expand"],
			}},
		},
	}
	volume.Spec.CSI.ReadOnly = settings.PublishReadOnly &&
		slices.Equal(claim.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany})
	if modify := secrets["controller-modify"]; modify != nil {
		volume.Annotations[annModifySecretName], volume.Annotations[annModifySecretNamespace] = modify.Name, modify.Namespace
	}
	if ptr.Deref(claim.Spec.VolumeAttributesClassName, "") != "" {
		volume.Spec.VolumeAttributesClassName = claim.Spec.VolumeAttributesClassName
	}
	var limit int64
	if driver == locality.LocalDriver {
		limit = localLimit(amount.Bytes(*claim.Spec.Resources.Limits.Storage()))
	}
	return &Order{
		Version: OrderVersion, Volume: volume, Class: class.UID, Parameters: parameters, Limit: limit,
		SelectedNode: claim.Annotations[storagehelpers.AnnSelectedNode],
	}, nil
}

// WithNames returns a copy of parameters that also names a claim and its volume.
func WithNames(parameters map[string]string, claim *corev1.PersistentVolumeClaim, volume string) map[string]string {
	named := map[string]string{}
	maps.Copy(named, parameters)
	named[ReservedPrefix+"pvc/name"] = claim.Name
	named[ReservedPrefix+"pvc/namespace"] = claim.Namespace
	named[ReservedPrefix+"pv/name"] = volume
	return named
}

// DriverParameters returns a class's parameters less those meant for Kubernetes.
func DriverParameters(class *storagev1.StorageClass) (map[string]string, error) {
	parameters, _, err := splitParameters(class.Parameters)
	return parameters, err
}

func splitParameters(all map[string]string) (forDriver map[string]string, fsType string, err error) {
	forDriver = map[string]string{}
	var fsTypeKeys []string
	for _, key := range slices.Sorted(maps.Keys(all)) {
		short, reserved := strings.CutPrefix(key, ReservedPrefix)
		if short == "fstype" || strings.EqualFold(key, "fstype") {
			fsType, fsTypeKeys = all[key], append(fsTypeKeys, key)
		} else if reserved && !isSecretParameter(short) {
			return nil, "", fmt.Errorf("parameter %q is unknown, and its prefix is reserved", key)
		}
		if !reserved {
			forDriver[key] = all[key]
		}
	}
	if len(fsTypeKeys) > 1 {
		return nil, "", fmt.Errorf("parameters %q exclude each other", fsTypeKeys)
	}
	return forDriver, fsType, nil
}

func isSecretParameter(short string) bool {
	purpose, field, _ := strings.Cut(short, "-secret-")
	_, known := secretPurposes[purpose]
	return known && (field == "name" || field == "namespace") || short == "secret-name" || short == "secret-namespace"
}

// Disk is a driver's answer to an order.
type Disk struct {
	Handle string
	// Bytes is zero if the driver does not know.
	Bytes      int64
	Attributes map[string]string
	Segments   []Segment
	// Filled says that the driver confirmed the order's source.
	Filled bool
}

// Fulfil returns the volume for a disk, or why the disk is not what was ordered.
func (o *Order) Fulfil(disk Disk) (*corev1.PersistentVolume, error) {
	wanted := amount.Bytes(*o.Volume.Spec.Capacity.Storage())
	switch {
	case disk.Handle == "":
		return nil, errors.New("the driver returned no volume ID")
	case disk.Bytes != 0 && disk.Bytes < wanted:
		return nil, fmt.Errorf("the driver made %d bytes where %d were requested", disk.Bytes, wanted)
	case o.SourceHandle != "" && !disk.Filled:
		return nil, fmt.Errorf("the driver ignored the data source %s", o.Source.Name)
	}
	volume := o.Volume.DeepCopy()
	volume.Spec.Capacity[corev1.ResourceStorage] = *resource.NewQuantity(max(disk.Bytes, wanted), resource.BinarySI)
	volume.Spec.NodeAffinity = affinity(disk.Segments)
	volume.Spec.CSI.VolumeHandle = disk.Handle
	volume.Spec.CSI.VolumeAttributes = map[string]string{attrIdentity: "stowage-" + volume.Spec.CSI.Driver}
	maps.Copy(volume.Spec.CSI.VolumeAttributes, disk.Attributes)
	if volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		volume.Finalizers = []string{VolumeFinalizer}
	}
	return volume, nil
}

// ParseOrder reads the JSON form of a driver's order for a claim.
func ParseOrder(encoded []byte, driver string, claim types.UID) (*Order, error) {
	var order Order
	err := json.Unmarshal(encoded, &order)
	switch spec := order.Volume.Spec; {
	case err != nil:
		return nil, fmt.Errorf("read the order: %w", err)
	case order.Version != OrderVersion:
		return nil, fmt.Errorf("the order has version %d, and this program reads version %d", order.Version, OrderVersion)
	case spec.CSI == nil || spec.CSI.Driver != driver || spec.Capacity == nil:
		return nil, fmt.Errorf("the order is not for a disk of the driver %s", driver)
	case spec.ClaimRef == nil || spec.ClaimRef.UID != claim || !stock.Named(order.Volume.Name, claim):
		return nil, errors.New("the order is for another claim")
	}
	return &order, nil
}

// localLimit rounds a limit up to a whole block, or an image could not meet a request and limit that are both 1G.
// One that is too small for any image stays as it was written, for the refusal.
func localLimit(limit int64) int64 {
	const block, smallest = 4096, 16 << 20
	if limit < smallest {
		return limit
	}
	return (min(limit, math.MaxInt64-block) + block - 1) / block * block
}
