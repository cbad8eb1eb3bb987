package controller_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/controller/csi/sidecar"
	"github.com/stowage/stowage/internal/rules/locality"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

func TestANodeCachesItsOwnVolumesAndTheirClaimsWhicheverComesFirst(t *testing.T) {
	w := testworld.New(t)
	settings, narrow := controller.CacheOptions(controller.Options{
		Controllers: []string{}, CSI: sidecar.Options{NodeName: "here", Addresses: []string{"csi.sock"}},
	})
	narrow(w.ID, locality.Local("here"))
	cached := must.Value(cache.New(w.Config, settings))
	go func() { _ = cached.Start(t.Context()) }()
	holds := func(want string) {
		t.Helper()
		testenv.Eventually(t, "the cache holds "+want, func() error {
			var claims corev1.PersistentVolumeClaimList
			var volumes corev1.PersistentVolumeList
			err := errors.Join(cached.List(t.Context(), &claims, client.InNamespace(w.ID)), cached.List(t.Context(), &volumes))
			if err != nil {
				return err
			}
			var names []string
			for _, claim := range claims.Items {
				names = append(names, "pvc/"+claim.Name)
			}
			for _, volume := range volumes.Items {
				names = append(names, "pv/"+strings.TrimPrefix(volume.Name, w.ID+"-"))
			}
			if slices.Sort(names); strings.Join(names, " ") != want {
				return fmt.Errorf("it holds %v", names)
			}
			return nil
		})
	}
	addClaim := func(name string) {
		w.AddClaim(name, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = w.NewVolume(name).Name })
	}
	addVolume := func(name, driver, node string) {
		testworld.Add(w, w.NewVolume(name), func(v *corev1.PersistentVolume) {
			v.Spec.CSI.Driver, v.Spec.NodeAffinity = driver, testworld.Affinity(api.NodeKey, node)
			v.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.ID, Name: name}
		})
	}

	for _, name := range []string{"own", "foreign", "vendor", "late"} {
		addClaim(name)
	}
	addVolume("foreign", w.ID, "there")
	addVolume("vendor", "other.example.com", "here")
	addVolume("own", w.ID, "here")
	pending := w.AddClaim("pending")
	holds("pv/own pvc/own pvc/pending")

	addVolume("late", w.ID, "here")
	testworld.Edit(w, pending, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = "elsewhere" })
	holds("pv/late pv/own pvc/late pvc/own")
}
