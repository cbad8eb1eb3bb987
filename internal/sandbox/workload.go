//go:build linux

package sandbox

import (
	"context"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// workload is an object that makes pods, whose volumes up waits for even
// before the pods exist.
type workload struct {
	metav1.Object
	kind string
	// lacks says what is missing, if anything.
	lacks string
}

func listWorkloads(ctx context.Context, api client.Client) ([]workload, error) {
	var (
		deployments  appsv1.DeploymentList
		replicaSets  appsv1.ReplicaSetList
		statefulSets appsv1.StatefulSetList
		daemonSets   appsv1.DaemonSetList
		replications corev1.ReplicationControllerList
		jobs         batchv1.JobList
	)
	for _, list := range []client.ObjectList{&deployments, &replicaSets, &statefulSets, &daemonSets, &replications, &jobs} {
		if err := api.List(ctx, list); err != nil {
			return nil, fmt.Errorf("read the cluster: %w", err)
		}
	}

	var all []workload
	add := func(kind string, object metav1.Object, observed int64, ready, want int32) {
		w := workload{Object: object, kind: kind}
		if observed < object.GetGeneration() {
			w.lacks = "kube-controller-manager has not seen it yet"
		} else if ready != want {
			w.lacks = fmt.Sprintf("%d of %d pods are ready", ready, want)
		}
		all = append(all, w)
	}
	for _, d := range deployments.Items {
		ready := d.Status.ReadyReplicas
		if !d.Spec.Paused {
			ready = min(ready, d.Status.UpdatedReplicas)
		}
		add("deployment", &d, d.Status.ObservedGeneration, ready, *d.Spec.Replicas)
	}
	for _, r := range replicaSets.Items {
		add("replicaset", &r, r.Status.ObservedGeneration, r.Status.ReadyReplicas, *r.Spec.Replicas)
	}
	for _, s := range statefulSets.Items {
		ready := min(s.Status.ReadyReplicas, s.Status.UpdatedReplicas+heldBack(&s))
		add("statefulset", &s, s.Status.ObservedGeneration, ready, *s.Spec.Replicas)
	}
	for _, d := range daemonSets.Items {
		add("daemonset", &d, d.Status.ObservedGeneration, d.Status.NumberReady, d.Status.DesiredNumberScheduled)
	}
	for _, r := range replications.Items {
		add("replicationcontroller", &r, r.Status.ObservedGeneration, r.Status.ReadyReplicas, *r.Spec.Replicas)
	}
	for _, j := range jobs.Items {
		add("job", &j, j.Generation, min(ptr.Deref(j.Status.Ready, 0), activePods(&j)), activePods(&j))
	}
	return all, nil
}

// heldBack is how many pods of a StatefulSet no rollout will update.
func heldBack(s *appsv1.StatefulSet) int32 {
	switch strategy := s.Spec.UpdateStrategy; {
	case strategy.Type == appsv1.OnDeleteStatefulSetStrategyType:
		return *s.Spec.Replicas
	case strategy.RollingUpdate != nil:
		return ptr.Deref(strategy.RollingUpdate.Partition, 0)
	default:
		return 0
	}
}

// activePods is how many pods a Job should have now.
func activePods(job *batchv1.Job) int32 {
	for _, c := range job.Status.Conditions {
		if (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue {
			return 0
		}
	}
	switch {
	case ptr.Deref(job.Spec.Suspend, false):
		return 0
	case job.Spec.Completions != nil:
		return min(*job.Spec.Parallelism, *job.Spec.Completions-job.Status.Succeeded)
	case job.Status.Succeeded > 0:
		return job.Status.Active
	default:
		return *job.Spec.Parallelism
	}
}
