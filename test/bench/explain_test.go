//go:build linux

package bench

import (
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

// BenchmarkExplain times explain on its worst case, where every claim is stuck
// and no two ask for the same, beside kubectl merely fetching the objects.
func BenchmarkExplain(b *testing.B) {
	const claims, volumes, pods, runs = 10_000, 1_000, 1_000, 3
	cluster := testcluster.Start(b, testcluster.Options{})
	namespace := cluster.Namespace(b)
	var group errgroup.Group
	group.SetLimit(32)
	for _, object := range stuckObjects(namespace, claims, volumes, pods) {
		group.Go(func() error { return cluster.Client.Create(b.Context(), object) })
	}
	if err := group.Wait(); err != nil {
		b.Fatal(err)
	}
	var requests atomic.Int64
	counted := cluster.WriteKubeconfig(b, cluster.Proxy(b, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			next.ServeHTTP(w, r)
		})
	}))

	var rows [][]string
	var peer time.Duration
	for _, c := range []struct {
		name, program string
		args          []string
		exit          int
	}{
		{"kubectl get pvc,pv,pods -o json", testenv.Program(b, "kubectl"), []string{"get", "pvc,pv,pods", "-o", "json"}, 0},
		{"stowage explain", testenv.Binary(b), []string{"explain"}, 1},
		{"stowage explain -o json", testenv.Binary(b), []string{"explain", "-o", "json"}, 1},
		{"stowage explain pvc/c1", testenv.Binary(b), []string{"explain", "pvc/c1"}, 1},
	} {
		var times, cpu []time.Duration
		for range runs {
			requests.Store(0)
			// The proxy needs no token, but without one both programs ask for a password.
			cmd := exec.Command(c.program,
				append(c.args, "--kubeconfig", counted, "--token", "unused", "-n", namespace, "--cache-dir", b.TempDir())...)
			var stderr strings.Builder
			cmd.Stderr = &stderr
			start := time.Now()
			err := cmd.Run()
			times = append(times, time.Since(start))
			if _, exited := errors.AsType[*exec.ExitError](err); err != nil && !exited || cmd.ProcessState.ExitCode() != c.exit {
				b.Fatalf("%s: %v\n%s", c.name, err, &stderr)
			}
			cpu = append(cpu, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
		}
		if peer == 0 {
			peer = median(times)
		}
		rows = append(rows, []string{
			c.name, median(times).Round(10 * time.Millisecond).String(), ratio(median(times), peer),
			median(cpu).Round(10 * time.Millisecond).String(), fmt.Sprint(requests.Load()),
		})
	}
	report(b, fmt.Sprintf("Explaining %d stuck claims, with %d volumes and %d pods", claims, volumes, pods),
		fmt.Sprintf("each program from start to exit, output discarded, through a proxy that counts requests; median of %d runs.", runs),
		[]string{"COMMAND", "TIME", "TO KUBECTL", "OWN CPU", "REQUESTS"}, rows)
}

func stuckObjects(namespace string, claims, volumes, pods int) (objects []client.Object) {
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	size := func(mebibytes int) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(int64(mebibytes)<<20, resource.BinarySI)}
	}
	for i := range claims {
		objects = append(objects, &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint("c", i)},
			Spec: corev1.PersistentVolumeClaimSpec{
				StorageClassName: new(fmt.Sprint("class", i%10)), AccessModes: modes,
				Resources: corev1.VolumeResourceRequirements{Requests: size(volumes + 1 + i)},
			},
		})
	}
	for i := range volumes {
		objects = append(objects, &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("v", i)},
			Spec: corev1.PersistentVolumeSpec{
				StorageClassName: fmt.Sprint("class", i%10), AccessModes: modes, Capacity: size(1 + i),
				PersistentVolumeSource: corev1.PersistentVolumeSource{
					CSI: &corev1.CSIPersistentVolumeSource{Driver: "none.example", VolumeHandle: fmt.Sprint(i)},
				},
			},
		})
	}
	for i := range pods {
		objects = append(objects, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint("p", i)},
			Spec: corev1.PodSpec{
				Containers: []corev1.Container{
					{Name: "c", Image: "none", VolumeMounts: []corev1.VolumeMount{{Name: "v", MountPath: "/v"}}},
				},
				Volumes: []corev1.Volume{
					{
						Name: "v",
						VolumeSource: corev1.VolumeSource{
							PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: fmt.Sprint("c", i)},
						},
					},
				},
			},
		})
	}
	return objects
}
