package engine

import (
	"cmp"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/rules/podvolumes"
)

// Paths says where things are on the host.
type Paths interface {
	Named(namespace, pod string) string
	Target(podvolumes.Mount) string
	SubPathTarget(podvolumes.Mount, podvolumes.SubPath) string
}

// Ready reports whether every source of pods has been read.
func (e *Engine) Ready() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.ready
}

// State describes the pods of one name, or all pods if name is the zero value.
func (e *Engine) State(paths Paths, name types.NamespacedName) status.State {
	e.mu.Lock()
	defer e.mu.Unlock()
	state := status.State{Version: status.Version, Ready: e.ready, Pods: []status.Pod{}}
	if unread := slices.Sorted(maps.Keys(e.unread)); len(unread) > 0 {
		state.Reason = "waiting to read the pods of " + string(unread[0])
	}
	for _, p := range e.pods {
		if name.Name == "" || p.name == name {
			state.Pods = append(state.Pods, e.describe(paths, p))
		}
		for _, s := range p.slots {
			if name.Name == "" && s.have != nil && s.have.Damage != "" {
				state.Problems = append(state.Problems, s.have.Damage)
			}
		}
	}
	slices.Sort(state.Problems)
	slices.SortFunc(state.Pods, func(a, b status.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID))
	})
	return state
}

// Watch returns a channel that receives after each change to the pods of one name.
func (e *Engine) Watch(name types.NamespacedName) (_ <-chan struct{}, stop func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	changed := make(chan struct{}, 1)
	if e.watchers[name] == nil {
		e.watchers[name] = map[chan struct{}]bool{}
	}
	e.watchers[name][changed] = true
	return changed, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.watchers[name], changed)
		if len(e.watchers[name]) == 0 {
			delete(e.watchers, name)
		}
	}
}

// MountedClaims returns one mount for each claim that is mounted.
func (e *Engine) MountedClaims() []podvolumes.Mount {
	e.mu.Lock()
	defer e.mu.Unlock()
	claims := map[types.NamespacedName]podvolumes.Mount{}
	for _, p := range e.pods {
		for _, s := range p.slots {
			if s.satisfied() && s.have.Claim != "" {
				claims[types.NamespacedName{Namespace: s.have.Namespace, Name: s.have.Claim}] = s.have.Mount
			}
		}
	}
	return slices.Collect(maps.Values(claims))
}

// Failure is why a claim cannot be mounted or unmounted.
type Failure struct {
	Claim types.NamespacedName
	// Reason is that of the pod's event.
	Reason, Message string
}

// Failures returns those that last. An event tells of each once, and then expires.
func (e *Engine) Failures() (failures []Failure) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, p := range e.pods {
		for _, s := range p.slots {
			if s.failure == "" || s.failed == "" || s.failed == failedResize {
				continue
			}
			if m := s.mounts(); len(m) > 0 && m[0].Claim != "" {
				claim := types.NamespacedName{Namespace: m[0].Namespace, Name: m[0].Claim}
				failures = append(failures, Failure{claim, s.failed, "pod " + p.name.Name + ": " + s.failure})
			}
		}
	}
	return failures
}

func (e *Engine) describe(paths Paths, p *pod) status.Pod {
	// Until its source has been read, a pod that an earlier run served counts as still wanted.
	presumed := !e.settled(p) && (p.object == nil || !p.seen)
	out := status.Pod{
		Namespace: p.name.Namespace, Name: p.name.Name, UID: string(p.uid), Static: p.source == Manifests,
		Wanted: presumed || podvolumes.Wanted(p.object), Mounted: p.named && (presumed || p.complete()),
		Reason: p.problem, Volumes: []status.Volume{},
	}
	if p.name.Name != "" {
		out.Directory = paths.Named(p.name.Namespace, p.name.Name)
	}
	var wants []*podvolumes.Want
	for _, name := range slices.Sorted(maps.Keys(p.slots)) {
		s := p.slots[name]
		volume := s.describe(paths)
		volume.Wanted = s.used || presumed
		out.Volumes = append(out.Volumes, volume)
		if s.want != nil {
			wants = append(wants, s.want)
		}
	}
	if p.object != nil {
		out.SupplementalGroups = podvolumes.Groups(p.object, wants)
	}
	return out
}

func (s *slot) describe(paths Paths) status.Volume {
	out := status.Volume{Name: s.name, State: status.Pending, Reason: cmp.Or(s.unresolved, s.failure, s.activity)}
	for _, m := range s.mounts() {
		out.Kind, out.Claim, out.PersistentVolume = string(m.Kind), m.Claim, m.PersistentVolume
		out.ReadOnly, out.Block = m.ReadOnly, m.Block
	}
	if s.want != nil {
		out.Capacity = s.want.Capacity
	}
	if s.have == nil {
		if object := s.pod.object; object != nil {
			for i, volume := range object.Spec.Volumes {
				if volume.Name == s.name {
					out.Claim = podvolumes.ClaimName(object, &object.Spec.Volumes[i])
				}
			}
		}
		return out
	}
	switch s.have.Phase {
	case podvolumes.Mounted:
		out.State, out.Path = status.Mounted, paths.Target(s.have.Mount)
		for _, sub := range s.have.SubPaths {
			out.SubPaths = append(out.SubPaths, status.SubPath{
				Container: sub.Container, MountPath: sub.MountPath, SubPath: sub.Path, Path: paths.SubPathTarget(s.have.Mount, sub),
			})
		}
	case podvolumes.Uncertain, podvolumes.Damaged:
		out.State = status.Uncertain
	case podvolumes.Unmounting, podvolumes.Unpublished:
		out.State = status.Unmounting
	}
	return out
}
