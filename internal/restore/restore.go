// Package restore does the work of `stowage restore` and `stowage backup`, with the user's own rights.
// All its state is in the API, so running it again finishes what a killed run began.
package restore

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/controller/kit/evict"
	"github.com/stowage/stowage/internal/controller/kit/read"
	"github.com/stowage/stowage/internal/kube"
	"github.com/stowage/stowage/internal/terminal"
)

const pace = 200 * time.Millisecond

// Reporter tells the user what happens. Text may come from the cluster.
type Reporter interface {
	Say(line string)
	Progress(doneBytes, totalBytes int64)
}

// Options names the claim to restore.
type Options struct {
	Claim types.NamespacedName
	// Timeout bounds each wait for pods or a binder. It does not bound a copy.
	Timeout  time.Duration
	Reporter Reporter
	// BackupClass is the VolumeSnapshotClass that names the repository.
	BackupClass string
	// KubectlFlags lead the commands that are suggested to the same cluster.
	KubectlFlags []string
}

// Restorer restores one claim.
type Restorer struct {
	Options
	api  client.Client
	core rest.Interface
	// evicted spares a pod a second eviction.
	evicted map[types.UID]bool
	said    map[string]bool
}

// New does not reach the cluster yet.
func New(config *rest.Config, options Options) (*Restorer, error) {
	config = rest.CopyConfig(config)
	// The pace of its loops is the limit.
	config.QPS = -1
	api, err := client.New(config, client.Options{Scheme: kube.Scheme})
	if err != nil {
		return nil, fmt.Errorf("connect to the cluster: %w", err)
	}
	clientset, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("connect to the cluster: %w", err)
	}
	return &Restorer{options, api, clientset.CoreV1().RESTClient(), map[types.UID]bool{}, map[string]bool{}}, nil
}

// say tells nothing twice.
func (r *Restorer) say(format string, args ...any) {
	if line := fmt.Sprintf(format, args...); line != "" && !r.said[line] {
		r.said[line] = true
		r.Reporter.Say(line)
	}
}

// command returns a line to paste into a shell.
func (r *Restorer) command(words ...string) string {
	var quoted []string
	for _, word := range append(words, r.KubectlFlags...) {
		quoted = append(quoted, terminal.ShellWord(word))
	}
	return strings.Join(quoted, " ")
}

func (r *Restorer) claim(ctx context.Context) (*corev1.PersistentVolumeClaim, error) {
	return read.Namespaced[corev1.PersistentVolumeClaim](ctx, r.api, r.Claim.Namespace, r.Claim.Name)
}

func (r *Restorer) pods(ctx context.Context) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := r.api.List(ctx, &pods, client.InNamespace(r.Claim.Namespace))
	return pods.Items, err
}

// mayEvict finds a missing right or a disruption budget before anything has changed.
func (r *Restorer) mayEvict(ctx context.Context, pods []corev1.Pod) error {
	for i := range pods {
		if _, err := r.evict(ctx, &pods[i], metav1.DryRunAll); err != nil {
			return err
		}
	}
	return nil
}

// evictAll leaves a pod that a disruption budget holds for the next call.
func (r *Restorer) evictAll(ctx context.Context, pods []corev1.Pod) error {
	for i := range pods {
		switch done, err := r.evict(ctx, &pods[i]); {
		case apierrors.IsTooManyRequests(err):
			r.say("Waiting: %v", err)
		case err != nil:
			return err
		case done:
			r.evicted[pods[i].UID] = true
			r.say("Evicted pod %s", pods[i].Name)
		}
	}
	return nil
}

func (r *Restorer) evict(ctx context.Context, pod *corev1.Pod, dryRun ...string) (done bool, _ error) {
	if pod.DeletionTimestamp != nil || r.evicted[pod.UID] {
		return false, nil
	}
	return evict.Pod(ctx, r.core, pod, metav1.DeleteOptions{DryRun: dryRun})
}

func pause(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(pace):
		return nil
	}
}
