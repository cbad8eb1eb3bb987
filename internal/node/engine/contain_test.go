package engine_test

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// poisoned is a world that panics at one point for the pod "bad", whose claim is "shared".
type poisoned struct {
	*world
	at     string
	events []string
}

func (p *poisoned) trip(at string, bad bool) {
	if bad && at == p.at {
		panic("poison")
	}
}

func (p *poisoned) PreparePod(pod types.UID, access podvolumes.Access) error {
	p.trip("prepare", pod == "bad")
	return p.world.PreparePod(pod, access)
}

func (p *poisoned) Observe(pod types.UID, read func(podvolumes.Objects)) {
	p.trip("observe", pod == "bad")
	read(p)
}

func (p *poisoned) Claim(namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	p.trip("resolve", name == "shared")
	return p.world.Claim(namespace, name)
}

func (p *poisoned) Publish(ctx context.Context, want *podvolumes.Want) error {
	p.trip("publish", want.Pod == "bad")
	return p.world.Publish(ctx, want)
}

func (p *poisoned) Warn(pod *corev1.Pod, reason, message string) {
	p.events = append(p.events, pod.Name+" "+reason+" "+message)
}

func (p *poisoned) WarnIfLasting(pod *corev1.Pod, reason, message string, _ func() bool) {
	p.Warn(pod, reason, message)
}

func podWith(name, claim string) *corev1.Pod {
	source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: corev1.PodSpec{
		Volumes:    []corev1.Volume{{Name: "data", VolumeSource: source}},
		Containers: []corev1.Container{{VolumeMounts: []corev1.VolumeMount{{Name: "data"}}}},
	}}
}

func TestAPanicOverOnePodKeepsItsMountAndStopsNoOther(t *testing.T) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	for _, at := range []string{"prepare", "observe", "resolve", "publish"} {
		t.Run(at, func(t *testing.T) {
			m := &model{random: rand.New(rand.NewPCG(1, 0)), calm: true}
			m.world = world{fatalf: t.Fatalf, around: m.disturb, needs: m.needs, removed: m.remove}
			m.empty()
			m.replaceClaim("shared")
			m.replaceClaim("exclusive")
			m.pods["bad"], m.pods["gone"] = podWith("bad", "shared"), podWith("gone", "exclusive")
			m.start()
			m.connect()
			m.settle()

			// The next engine finds the bad pod half set up, one pod deleted, and one new that needs the deleted one's volume.
			m.finished[place{"bad", "data"}] = false
			delete(m.pods, "gone")
			m.pods["good"] = podWith("good", "exclusive")
			p := &poisoned{world: &m.world, at: at}
			m.startOn(p, p)
			m.connect()
			for range 500 {
				m.deliver()
				m.work()
			}
			if m.progress["good"] != podvolumes.Complete || m.has("gone") || !m.engine.Ready() {
				t.Errorf("the other pods are not served:\n%s", strings.Join(m.trace, "\n"))
			}
			if m.published[place{"bad", "data"}].Volume == "" {
				t.Error("the bad pod lost its mount")
			}
			if !slices.ContainsFunc(p.events, func(e string) bool {
				return strings.HasPrefix(e, "bad FailedMount") && strings.HasSuffix(e, "panic: poison")
			}) {
				t.Errorf("the events are %q", p.events)
			}

			p.at = ""
			m.wakePods()
			m.settle()
			m.checkConverged()
		})
	}
}
