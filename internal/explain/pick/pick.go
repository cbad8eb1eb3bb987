// Package pick chooses among objects, and orders them.
package pick

import (
	"cmp"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// NamesIn returns the names of those in one namespace.
func NamesIn[T metav1.Object](objects map[types.NamespacedName]T, namespace string) (names []string) {
	for name := range objects {
		if name.Namespace == namespace {
			names = append(names, name.Name)
		}
	}
	return names
}

// Names keeps the order.
func Names[T metav1.Object](objects []T) (names []string) {
	for _, object := range objects {
		names = append(names, object.GetName())
	}
	return names
}

// OldestFirst orders the values of a map by ByAge.
func OldestFirst[K comparable, T metav1.Object](objects map[K]T) []T {
	return slices.SortedFunc(maps.Values(objects), ByAge)
}

// ByAge breaks ties by namespace and name.
func ByAge[T metav1.Object](a, b T) int {
	return cmp.Or(
		a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time),
		cmp.Compare(a.GetNamespace(), b.GetNamespace()),
		cmp.Compare(a.GetName(), b.GetName()))
}

// All returns the items to keep, in a new slice.
func All[T any](all []T, keep func(T) bool) (kept []T) {
	for _, item := range all {
		if keep(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

// First returns nil if none matches.
func First[T any](all []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(all, matches); i >= 0 {
		return all[i]
	}
	return nil
}

// Distinct returns each item once, in the order of its first place.
func Distinct[T comparable](all []T) []T {
	seen := map[T]bool{}
	return All(all, func(item T) bool {
		first := !seen[item]
		seen[item] = true
		return first
	})
}
