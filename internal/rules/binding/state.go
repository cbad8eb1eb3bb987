package binding

import (
	"iter"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/stowage/stowage/internal/rules/migration"
)

// Key names a claim or, with no namespace, a volume.
type Key = types.NamespacedName

// KeyOf returns the key of a claim or a volume.
func KeyOf(object metav1.Object) Key {
	return Key{Namespace: object.GetNamespace(), Name: object.GetName()}
}

// Options are the settings that decisions depend on.
type Options struct {
	Migration migration.Plugins
	// ProtectClaims and ProtectVolumes add a missing protection finalizer, inside
	// another write where there is one.
	ProtectClaims, ProtectVolumes bool
}

// State is the claims, volumes and classes seen so far, indexed. It keeps the
// objects that it is given and never changes them. It is not safe for concurrent use.
type State struct {
	options Options
	claims  map[Key]*corev1.PersistentVolumeClaim
	volumes map[string]*corev1.PersistentVolume
	classes map[string]*storagev1.StorageClass

	// pointing lists volumes by their claimRef. The UID is part of the key, so the
	// released volumes of earlier claims of one name cost the present one nothing.
	pointing map[reference][]string
	// naming lists claims by their volumeName.
	naming map[string][]Key

	free   pool
	held   map[string]bool
	parked parked
}

// reference is a claimRef. Its UID is empty in a reservation by name.
type reference struct {
	Key
	uid types.UID
}

// NewState returns an empty State.
func NewState(options Options) *State {
	return &State{
		options:  options,
		claims:   map[Key]*corev1.PersistentVolumeClaim{},
		volumes:  map[string]*corev1.PersistentVolume{},
		classes:  map[string]*storagev1.StorageClass{},
		pointing: map[reference][]string{},
		naming:   map[string][]Key{},
		free:     newPool(),
		held:     map[string]bool{},
		parked:   newParked(),
	}
}

// Claim returns the claim with a key, or nil.
func (s *State) Claim(key Key) *corev1.PersistentVolumeClaim { return s.claims[key] }

// Volume returns the volume with a name, or nil.
func (s *State) Volume(name string) *corev1.PersistentVolume { return s.volumes[name] }

// Claims yields every claim, in no order.
func (s *State) Claims() iter.Seq[*corev1.PersistentVolumeClaim] { return maps.Values(s.claims) }

// Volumes yields every volume, in no order.
func (s *State) Volumes() iter.Seq[*corev1.PersistentVolume] { return maps.Values(s.volumes) }

// PutClaim stores a claim, unless a newer version is held. Like the other methods
// that change the State, it returns the objects whose next step may have changed.
func (s *State) PutClaim(claim *corev1.PersistentVolumeClaim) (wake []Key) {
	key := KeyOf(claim)
	if old := s.claims[key]; old != nil {
		switch order := age(claim, old); {
		case order < 0:
			return nil
		case order == 0:
			// Keeping the later copy lets a cache and the State share one.
			s.claims[key] = claim
			return nil
		}
		wake = s.DeleteClaim(key)
	}
	s.claims[key] = claim
	if name := claim.Spec.VolumeName; name != "" {
		s.naming[name] = append(s.naming[name], key)
		s.restock(name)
	}
	return s.aroundClaim(wake, claim)
}

// DeleteClaim forgets a claim.
func (s *State) DeleteClaim(key Key) (wake []Key) {
	claim := s.claims[key]
	if claim == nil {
		return nil
	}
	delete(s.claims, key)
	s.Unpark(key)
	if name := claim.Spec.VolumeName; name != "" {
		unlist(s.naming, name, key)
		s.restock(name)
	}
	return s.aroundClaim(nil, claim)
}

// PutVolume stores a volume, unless a newer version is held.
func (s *State) PutVolume(volume *corev1.PersistentVolume) (wake []Key) {
	if old := s.volumes[volume.Name]; old != nil {
		switch order := age(volume, old); {
		case order < 0:
			return nil
		case order == 0:
			s.volumes[volume.Name] = volume
			s.restock(volume.Name)
			return nil
		}
		wake = s.DeleteVolume(volume.Name)
	}
	s.volumes[volume.Name] = volume
	if volume.Spec.ClaimRef != nil {
		ref := referenceOf(volume)
		s.pointing[ref] = append(s.pointing[ref], volume.Name)
	}
	s.restock(volume.Name)
	return s.aroundVolume(wake, volume)
}

// DeleteVolume forgets a volume.
func (s *State) DeleteVolume(name string) (wake []Key) {
	volume := s.volumes[name]
	if volume == nil {
		return nil
	}
	delete(s.volumes, name)
	if volume.Spec.ClaimRef != nil {
		unlist(s.pointing, referenceOf(volume), name)
	}
	s.restock(name)
	return s.aroundVolume(nil, volume)
}

// PutClass stores a class.
func (s *State) PutClass(class *storagev1.StorageClass) (wake []Key) {
	s.classes[class.Name] = class
	return s.aroundClass(class.Name)
}

// DeleteClass forgets a class.
func (s *State) DeleteClass(name string) (wake []Key) {
	delete(s.classes, name)
	return s.aroundClass(name)
}

// Hold keeps a volume from other claims while the write that takes it is on its way.
func (s *State) Hold(name string) {
	s.held[name] = true
	s.restock(name)
}

// Unhold ends a Hold.
func (s *State) Unhold(name string) (wake []Key) {
	delete(s.held, name)
	s.restock(name)
	return []Key{{Name: name}}
}

// restock keeps the pool equal to the volumes that any claim may take. A volume
// with no claimRef is one before its phase says Available, which spares a write.
func (s *State) restock(name string) {
	s.free.remove(name)
	volume := s.volumes[name]
	if volume != nil && volume.Spec.ClaimRef == nil && volume.DeletionTimestamp == nil && !s.held[name] && s.heir(volume) == nil {
		s.free.add(volume)
	}
}

// heir returns the claim that gets a volume with no claimRef because it names it.
// A claim that has been bound to the volume comes first: its data is there.
func (s *State) heir(volume *corev1.PersistentVolume) (heir *corev1.PersistentVolumeClaim) {
	for _, key := range s.naming[volume.Name] {
		claim := s.claims[key]
		if !bindCompleted(claim) && !fits(claim, labels.Everything(), volume) {
			continue
		}
		if heir == nil || outranks(claim, heir) {
			heir = claim
		}
	}
	return heir
}

func (s *State) aroundClaim(wake []Key, claim *corev1.PersistentVolumeClaim) []Key {
	wake = appendNew(wake, KeyOf(claim))
	if name := claim.Spec.VolumeName; name != "" {
		wake = appendNew(wake, Key{Name: name})
		if volume := s.volumes[name]; volume != nil && volume.Spec.ClaimRef == nil {
			wake = appendNew(wake, s.naming[name]...)
		}
	}
	for volume := range s.reservedFor(claim) {
		wake = appendNew(wake, Key{Name: volume.Name})
	}
	return wake
}

func (s *State) aroundVolume(wake []Key, volume *corev1.PersistentVolume) []Key {
	wake = appendNew(wake, s.naming[volume.Name]...)
	if volume.Spec.ClaimRef != nil {
		if claim := s.claims[referenceOf(volume).Key]; claim != nil && storagehelpers.IsVolumeBoundToClaim(volume, claim) {
			wake = s.aroundClaim(wake, claim)
		}
	}
	return appendNew(wake, Key{Name: volume.Name})
}

// aroundClass looks at every claim, which is affordable because classes rarely change.
func (s *State) aroundClass(name string) (wake []Key) {
	for _, claim := range s.claims {
		if claim.Spec.VolumeName == "" &&
			(!storagehelpers.PersistentVolumeClaimHasClass(claim) || storagehelpers.GetPersistentVolumeClaimClass(claim) == name) {
			wake = append(wake, s.aroundClaim(nil, claim)...)
		}
	}
	return wake
}

func (s *State) reservedFor(claim *corev1.PersistentVolumeClaim) iter.Seq[*corev1.PersistentVolume] {
	return func(yield func(*corev1.PersistentVolume) bool) {
		for _, uid := range [...]types.UID{claim.UID, ""} {
			for _, name := range s.pointing[reference{KeyOf(claim), uid}] {
				if !yield(s.volumes[name]) {
					return
				}
			}
		}
	}
}

func referenceOf(volume *corev1.PersistentVolume) reference {
	ref := volume.Spec.ClaimRef
	return reference{Key{Namespace: ref.Namespace, Name: ref.Name}, ref.UID}
}

// Older reports whether a and b are versions of one object, and a is the earlier.
func Older(a, b metav1.Object) bool { return age(a, b) < 0 }

// age is negative if object is older than held, and zero if it is the same version.
func age(object, held metav1.Object) int {
	order, err := resourceversion.CompareResourceVersion(object.GetResourceVersion(), held.GetResourceVersion())
	if err != nil || object.GetUID() != held.GetUID() {
		return 1
	}
	return order
}

func appendNew(keys []Key, more ...Key) []Key {
	for _, key := range more {
		if !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

func unlist[K, V comparable](lists map[K][]V, key K, value V) {
	lists[key] = slices.DeleteFunc(lists[key], func(v V) bool { return v == value })
	if len(lists[key]) == 0 {
		delete(lists, key)
	}
}
