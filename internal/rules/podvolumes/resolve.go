package podvolumes

import (
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/migration"
)

// Objects is the cluster as the node has observed it. Each method returns nil for an object that does
// not exist, and an error if that is not known yet. None of them blocks.
type Objects interface {
	Node() (*corev1.Node, error)
	Claim(namespace, name string) (*corev1.PersistentVolumeClaim, error)
	Volume(name string) (*corev1.PersistentVolume, error)
	Driver(name string) (*storagev1.CSIDriver, error)
	Attachment(name string) (*storagev1.VolumeAttachment, error)
	ConfigMap(namespace, name string) (*corev1.ConfigMap, error)
	Secret(namespace, name string) (*corev1.Secret, error)
	Token(pod *corev1.Pod, source *corev1.ServiceAccountTokenProjection) (string, error)
}

// Resolver turns the volumes of one pod into wants.
type Resolver struct {
	Pod *corev1.Pod
	// Static is set for a pod that the API server does not know.
	Static  bool
	Objects Objects
}

// Resolve returns the desired state of one volume, given what the node has in its place, if anything.
// With an error, the want is nil or holds on to what the node has: an object that is missing or cannot
// be read never unmounts a volume.
func (r Resolver) Resolve(use Use, have *Have) (*Want, error) {
	want, err := r.resolve(use, have)
	if have == nil {
		if err != nil {
			return nil, err
		}
		return want, nil
	}
	switch inUse := have.Phase == Mounted && have.Edition == want.Edition; {
	case inUse && have.Claim != "" && (err != nil || !have.Same(want.Mount)):
		// The claim was deleted or replaced under a workload, which keeps the data it started with.
		return have.Held(), nil
	case err != nil:
		return have.Held(), err
	}
	return want, nil
}

// resolve fills in as much as it can, also when it fails.
func (r Resolver) resolve(use Use, have *Have) (want *Want, err error) {
	pod, source := r.Pod, use.Volume
	want = &Want{Mount: Mount{Pod: pod.UID, Namespace: pod.Namespace, PodName: pod.Name, Name: source.Name}}
	want.ReadOnly = use.ReadOnly || saysReadOnly(source.VolumeSource)
	if security := pod.Spec.SecurityContext; security != nil {
		want.FSGroup = security.FSGroup
		want.OnRootMismatch = ptr.Deref(security.FSGroupChangePolicy, "") == corev1.FSGroupChangeOnRootMismatch
	}
	want.SubPaths, err = use.subPaths(pod)
	if err != nil {
		return want, err
	}
	if r.Static {
		want.Edition, err = edition(use, want)
		if err != nil {
			return want, err
		}
	}
	want.Volume = IDOf("pod/" + string(pod.UID) + "/" + source.Name)

	switch {
	case source.PersistentVolumeClaim != nil || source.Ephemeral != nil:
		err = r.claim(want, source, have)
	case source.CSI != nil:
		err = r.inlineCSI(want, source.CSI)
	case source.HostPath != nil:
		want.hostPath(source.HostPath)
	case source.EmptyDir != nil:
		err = want.emptyDir(source.EmptyDir)
	case source.ConfigMap != nil || source.Secret != nil || source.DownwardAPI != nil || source.Projected != nil:
		err = r.files(want, source)
	default:
		err = r.inTree(want, source)
	}
	if err == nil {
		err = use.CheckMode(want.Block)
	}
	if err != nil {
		return want, err
	}
	if want.ReadOnly || want.Block {
		want.FSGroup = nil
	}
	return want, nil
}

func (r Resolver) node() (*corev1.Node, error) {
	node, err := r.Objects.Node()
	if node == nil && err == nil {
		return nil, Waiting("waiting for the node to be registered")
	}
	return node, err
}

// edition digests the parts of a manifest that cannot change under a mounted volume.
func edition(use Use, want *Want) (string, error) {
	return digestJSON(struct {
		Volume           *corev1.Volume
		ReadOnly, Mapped bool
		SubPaths         []SubPath
		FSGroup          *int64
	}{use.Volume, use.ReadOnly, use.Mapped, want.SubPaths, want.FSGroup})
}

func (w *Want) hostPath(source *corev1.HostPathVolumeSource) {
	w.Kind, w.Path, w.PathType = HostPath, source.Path, ptr.Deref(source.Type, corev1.HostPathUnset)
	// The host's own files never change hands.
	w.FSGroup = nil
}

func (w *Want) emptyDir(source *corev1.EmptyDirVolumeSource) error {
	w.Kind, w.ReadOnly = EmptyDir, false
	switch source.Medium {
	case corev1.StorageMediumDefault:
	case corev1.StorageMediumMemory:
		w.Memory = true
		if source.SizeLimit != nil {
			w.SizeLimit = amount.Bytes(*source.SizeLimit)
		}
	default:
		return fmt.Errorf("this node does not serve emptyDir volumes of medium %q", source.Medium)
	}
	return nil
}

func (r Resolver) inTree(want *Want, source *corev1.Volume) error {
	volume, err := migration.Plugins{}.Inline(source, r.Pod.Namespace)
	if err != nil {
		return err
	}
	if volume == nil {
		return notServed(source.VolumeSource)
	}
	return r.persistentCSI(want, volume)
}

func notServed[S union](source S) error {
	kinds := fieldsSet(source)
	if len(kinds) == 0 {
		return errors.New("this node does not know the volume's kind")
	}
	return fmt.Errorf("this node does not serve %s volumes", strings.Join(kinds, ", "))
}
