//go:build linux

package sandbox

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/amount"
	"github.com/stowage/stowage/internal/rules/binding"
	"github.com/stowage/stowage/internal/rules/setclaims"
	"github.com/stowage/stowage/internal/sandbox/chart"
)

// mostReplicas bounds the StatefulSets whose claims are made ahead of their pods.
const mostReplicas = 100

// complete fits a batch to the cluster as it is now.
func (s *Sandbox) complete(ctx context.Context, api client.Client, b *Batch) error {
	if b.options.SkipUnknownKinds {
		b.items = slices.DeleteFunc(slices.Clone(b.items), func(i item) bool {
			return isUndefined(api, i) && b.omits(i, "the cluster has no such kind")
		})
	}
	if b.options.CreateNamespace {
		if err := b.addNamespaces(ctx, api); err != nil {
			return err
		}
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(s.path(storeDir), &disk); err != nil {
		return fmt.Errorf("measure %s: %w", s.path(storeDir), err)
	}
	err := b.addClaims(ctx, api, int64(disk.Bavail*uint64(disk.Bsize)))
	b.sort()
	return err
}

// isUndefined is true for a custom resource that has no definition, and false for a slip in a built-in kind.
func isUndefined(api client.Client, i item) bool {
	_, err := api.IsObjectNamespaced(i.body)
	return meta.IsNoMatchError(err) && strings.Contains(i.GVK.Group, ".") && !kube.Scheme.IsGroupRegistered(i.GVK.Group)
}

func (b *Batch) addNamespaces(ctx context.Context, api client.Client) error {
	names := sets.New[string]()
	for _, i := range b.items {
		if namespaced, _ := api.IsObjectNamespaced(i.body); namespaced {
			names.Insert(i.body.GetNamespace())
		}
	}
	for _, name := range sets.List(names) {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
		lacking, err := b.lacks(ctx, api, "Namespace", namespace)
		if lacking {
			err = b.add("--create-namespace", namespace)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addClaims makes a StatefulSet's claims ahead of it, where the sandbox's default class would leave its pods Pending.
func (b *Batch) addClaims(ctx context.Context, api client.Client, free int64) error {
	isSet := func(i item) bool { return i.GVK == appsv1.SchemeGroupVersion.WithKind("StatefulSet") }
	if !slices.ContainsFunc(b.items, isSet) {
		return nil
	}
	var classes storagev1.StorageClassList
	if err := api.List(ctx, &classes); err != nil {
		return fmt.Errorf("read the cluster: %w", err)
	}
	if !b.keepsOurClasses(classes.Items) {
		return nil
	}
	for _, i := range b.items {
		var set appsv1.StatefulSet
		if !isSet(i) || i.Name == "" || i.DecodeKnown(&set) != nil || ptr.Deref(set.Spec.Replicas, 1) > mostReplicas {
			continue
		}
		set.Namespace = i.body.GetNamespace()
		claims, bytes, err := b.classlessClaims(ctx, api, &set, free)
		if err != nil {
			return i.Errorf("%w", err)
		}
		class, reason := classFor(&set, bytes, free)
		if class != chart.ThinClass && EnforcesSizes() {
			free -= bytes
		}
		if class == "" || len(claims) == 0 {
			continue
		}
		b.notes = append(b.notes, fmt.Sprintf("The claims of %s get the class %s: %s.", i.Object, class, reason))
		for _, claim := range claims {
			claim.Spec.StorageClassName = &class
			if err := b.add(i.Source+": "+i.String(), claim); err != nil {
				return err
			}
		}
	}
	return nil
}

// classlessClaims returns the set's claims that are yet to be made and name no class, and their size, up to just over limit.
func (b *Batch) classlessClaims(
	ctx context.Context, api client.Client, set *appsv1.StatefulSet, limit int64,
) (claims []*corev1.PersistentVolumeClaim, bytes int64, _ error) {
	for claim := range setclaims.Of(set) {
		if claim.Spec.StorageClassName != nil || metav1.HasAnnotation(claim.ObjectMeta, corev1.BetaStorageClassAnnotation) {
			continue
		}
		if lacking, err := b.lacks(ctx, api, "PersistentVolumeClaim", claim); err != nil {
			return nil, 0, err
		} else if lacking {
			claims = append(claims, claim)
			bytes = min(bytes+min(amount.Bytes(*claim.Spec.Resources.Requests.Storage()), limit+1), limit+1)
		}
	}
	return claims, bytes, nil
}

// classFor is empty where the default class serves, which reserves a volume on any node before its pod has one.
func classFor(set *appsv1.StatefulSet, bytes, free int64) (class, reason string) {
	switch pod := set.Spec.Template.Spec; {
	case bytes > free && EnforcesSizes():
		return chart.ThinClass, "they ask for more than the " + amount.Short(free) + " that is free, so writes fail if the disk fills"
	case len(set.Spec.VolumeClaimTemplates) > 1, len(pod.NodeSelector) > 0, len(pod.TopologySpreadConstraints) > 0, mustPlace(pod.Affinity):
		return chart.WaitClass, "the scheduler must choose their nodes"
	}
	return "", ""
}

func mustPlace(a *corev1.Affinity) bool {
	return a != nil && (a.NodeAffinity != nil && a.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution != nil ||
		a.PodAffinity != nil && len(a.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0 ||
		a.PodAntiAffinity != nil && len(a.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution) > 0)
}

// keepsOurClasses is false once the user has chosen a default class, or has removed one of the sandbox's.
func (b *Batch) keepsOurClasses(classes []storagev1.StorageClass) bool {
	isDefault := func(object metav1.Object) bool {
		return object.GetAnnotations()[binding.DefaultClassAnnotation] == "true"
	}
	names := sets.New[string]()
	for _, class := range classes {
		if isDefault(&class) != (class.Name == chart.DefaultClass) {
			return false
		}
		names.Insert(class.Name)
	}
	return names.HasAll(chart.DefaultClass, chart.WaitClass, chart.ThinClass) &&
		!slices.ContainsFunc(b.items, func(i item) bool { return i.GVK.Kind == "StorageClass" && isDefault(i.body) })
}

// lacks reports whether an object is neither in the batch nor in the cluster.
func (b *Batch) lacks(ctx context.Context, api client.Client, kind string, object client.Object) (bool, error) {
	if slices.ContainsFunc(b.items, func(i item) bool {
		return i.GVK.Kind == kind && i.Name == object.GetName() && (kind == "Namespace" || i.body.GetNamespace() == object.GetNamespace())
	}) {
		return false, nil
	}
	err := api.Get(ctx, client.ObjectKeyFromObject(object), object.DeepCopyObject().(client.Object))
	return apierrors.IsNotFound(err), client.IgnoreNotFound(err)
}

// add puts an object before the others of its rank. It is created and not applied, so that a later
// manifest of the same name takes none of its fields away.
func (b *Batch) add(source string, object client.Object) error {
	kind, err := apiutil.GVKForObject(object, kube.Scheme)
	if err != nil {
		return err
	}
	text, err := json.Marshal(object)
	if err != nil {
		return err
	}
	added, err := itemOf(manifest.Object{Source: source, JSON: text, GVK: kind, Namespace: object.GetNamespace(), Name: object.GetName()})
	if err != nil {
		return err
	}
	added.create = true
	b.items = slices.Concat([]item{added}, b.items)
	return nil
}
