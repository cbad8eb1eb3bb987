package tracker

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// An informer would not do here: it hands over a list in no useful order, and
// merges away a pod that a namesake replaced.

const (
	pageSize               = 500
	minBackoff, maxBackoff = 50 * time.Millisecond, 2 * time.Second
)

// run resumes a broken watch where it left off, so that pods that came and went
// meanwhile are still seen. It lists again only once that history has expired.
func (t *Tracker) run(ctx context.Context, events watch.Interface, version string) {
	defer close(t.done)
	backoff := minBackoff
	for {
		var err error
		from := version
		if events == nil {
			events, version, err = t.open(ctx, version)
		}
		if err == nil {
			t.setWatchErr(nil)
			version, err = t.follow(ctx, events, version)
		}
		events = nil
		if ctx.Err() != nil {
			return
		}
		if version != from {
			backoff = minBackoff
		}
		if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) ||
			apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) {
			version = ""
			err = fmt.Errorf("%w; listing again, which misses pods that came and went meanwhile", err)
		}
		if err != nil {
			t.setWatchErr(err)
			t.report(err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(backoff):
			backoff = min(2*backoff, maxBackoff)
		}
	}
}

func (t *Tracker) setWatchErr(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.watchErr = err
}

// open watches from version or, if that is empty, from a new list.
func (t *Tracker) open(ctx context.Context, version string) (watch.Interface, string, error) {
	if version == "" {
		var err error
		version, err = t.list(ctx)
		if err != nil {
			return nil, "", fmt.Errorf("list pods: %w", err)
		}
	}
	events, err := t.pods.Watch(ctx, metav1.ListOptions{
		LabelSelector: t.options.Selector, ResourceVersion: version, AllowWatchBookmarks: true,
	})
	if err != nil {
		return nil, version, fmt.Errorf("watch pods: %w", err)
	}
	return events, version, nil
}

func (t *Tracker) list(ctx context.Context) (version string, err error) {
	var pods []*corev1.Pod
	options := metav1.ListOptions{LabelSelector: t.options.Selector, Limit: pageSize}
	for {
		page, err := t.pods.List(ctx, options)
		if err != nil {
			return "", err
		}
		for _, pod := range page.Items {
			pod.ManagedFields = nil
			pods = append(pods, &corev1.Pod{ObjectMeta: pod.ObjectMeta, Status: corev1.PodStatus{Phase: pod.Status.Phase}})
		}
		version, options.Continue = page.ResourceVersion, page.Continue
		if page.Continue == "" {
			break
		}
	}
	slices.SortFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(
			a.CreationTimestamp.Compare(b.CreationTimestamp.Time),
			cmp.Compare(succession(a), succession(b)),
			cmp.Compare(a.Name, b.Name),
		)
	})
	for _, pod := range pods {
		t.observe(pod)
	}
	return version, nil
}

// succession orders pods made in the same second, which is all that a creation
// time resolves: a pod that failed or is going precedes its replacement.
func succession(pod *corev1.Pod) int {
	if pod.Status.Phase == corev1.PodFailed || pod.DeletionTimestamp != nil {
		return 0
	}
	return 1
}

// follow records events until the watch ends, and returns the version reached.
func (t *Tracker) follow(ctx context.Context, events watch.Interface, version string) (string, error) {
	defer events.Stop()
	for {
		select {
		case <-ctx.Done():
			return version, nil
		case event, open := <-events.ResultChan():
			if !open {
				return version, nil
			}
			pod, ok := event.Object.(*corev1.Pod)
			if !ok {
				return version, fmt.Errorf("watch pods: %w", apierrors.FromObject(event.Object))
			}
			version = pod.ResourceVersion
			if event.Type != watch.Bookmark {
				t.observe(pod)
			}
		}
	}
}
