//go:build linux || darwin

package stowagetest_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/stowagetest"
)

func (s suite) awaitEvent(claim, reason string) {
	s.Helper()
	testenv.Eventually(s, reason, func() error {
		var events corev1.EventList
		selector := client.MatchingFields{"involvedObject.name": claim, "reason": reason}
		must.Do(s, s.List(s.Context(), &events, client.InNamespace(s.namespace), selector))
		if len(events.Items) == 0 {
			return errors.New("there is no such event")
		}
		return nil
	})
}

func TestProvisioningIsSlowOrFailsUntilTheFaultIsLifted(t *testing.T) {
	t.Parallel()
	for fault, reason := range map[stowagetest.Fault]string{
		stowagetest.SlowProvisioning: "Provisioning", stowagetest.FailedProvisioning: "ProvisioningFailed",
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			s := newSuite(t)
			lift := s.storage.Inject(s.namespace, "unlucky", fault)
			unlucky := s.claim("unlucky", "1Gi", plain)
			s.awaitEvent("unlucky", reason)
			s.awaitSize(s.claim("lucky", "1Gi", plain), "1Gi")
			must.Do(s, s.Get(t.Context(), client.ObjectKeyFromObject(unlucky), unlucky))
			if unlucky.Spec.VolumeName != "" {
				t.Error("the claim was bound under the fault")
			}
			lift()
			s.awaitSize(unlucky, "1Gi")
		})
	}
}

func TestAFullVolumeStaysFullUntilItsExpansionSucceeds(t *testing.T) {
	t.Parallel()
	s := newSuite(t)
	assertBytes := func(name string, want int) {
		t.Helper()
		page := httptest.NewRecorder()
		s.storage.Metrics().ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		line := fmt.Sprintf("kubelet_volume_stats_%s_bytes{namespace=%q,persistentvolumeclaim=\"data\"} %d\n", name, s.namespace, want)
		if !strings.Contains(page.Body.String(), line) {
			t.Errorf("the metrics lack %s%s", line, page.Body)
		}
	}
	claim := s.claim("data", "1Ki", plain)
	s.awaitSize(claim, "1Ki")
	must.Do(s, os.WriteFile(s.file(claim), []byte("seven b"), 0o600))
	assertBytes("used", 7)
	must.Do(s, s.storage.Fill(t.Context(), s.namespace, "data", 100))
	assertBytes("available", 0)

	lift := s.storage.Inject(s.namespace, "", stowagetest.FailedExpansion)
	must.Do(s, s.Patch(t.Context(), claim, client.RawPatch("application/merge-patch+json",
		[]byte(`{"spec":{"resources":{"requests":{"storage":"3Ki"}}}}`))))
	s.await(claim, func() bool {
		return slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
			return c.Type == corev1.PersistentVolumeClaimControllerResizeError
		})
	})
	assertBytes("capacity", 1024)
	lift()
	s.awaitSize(claim, "3Ki")
	assertBytes("available", 2048)

	if s.storage.Fill(t.Context(), s.namespace, "data", 101) == nil || s.storage.Fill(t.Context(), s.namespace, "absent", 1) == nil {
		t.Error("Fill took more than all, or a claim that does not exist")
	}
}

func TestAStatefulSetHasAClaimForEachReplica(t *testing.T) {
	t.Parallel()
	s := newSuite(t)
	labels := map[string]string{"app": "db"}
	template := corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "data"}}
	template.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	template.Spec.Resources.Requests = corev1.ResourceList{"storage": resource.MustParse("1Gi")}
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "db"}, Spec: appsv1.StatefulSetSpec{
		Ordinals: &appsv1.StatefulSetOrdinals{Start: 4}, Selector: &metav1.LabelSelector{MatchLabels: labels},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{template},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}},
		},
	}}
	var claims corev1.PersistentVolumeClaimList
	awaitBound := func(want ...string) {
		t.Helper()
		testenv.Eventually(t, "the claims", func() error {
			must.Do(s, s.List(t.Context(), &claims, client.InNamespace(s.namespace), client.MatchingLabels(labels)))
			if !slices.EqualFunc(claims.Items, want, func(c corev1.PersistentVolumeClaim, name string) bool {
				return c.Name == name && c.Status.Phase == corev1.ClaimBound && c.DeletionTimestamp == nil
			}) {
				return fmt.Errorf("they are %+v", claims.Items)
			}
			return nil
		})
	}
	scale := func(replicas int32) {
		set.Spec.Replicas = &replicas
		must.Do(s, s.Update(t.Context(), set))
	}
	must.Do(s, s.Create(t.Context(), set))
	awaitBound("data-db-4")
	scale(3)
	awaitBound("data-db-4", "data-db-5", "data-db-6")

	// The claim of a replica comes back when it is deleted. One that has no replica stays until then.
	scale(1)
	must.Do(s, errors.Join(s.Delete(t.Context(), &claims.Items[2]), s.Delete(t.Context(), &claims.Items[0])))
	awaitBound("data-db-4", "data-db-5")
}
