package controlplane

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Problem is a path that a component is told to use, and cannot.
type Problem struct {
	Component string `json:"component"`
	// Section is the component's key in a ClusterConfiguration. It is empty for
	// etcd, which has no extraVolumes.
	Section string `json:"section,omitempty"`
	Flag    string `json:"flag"`
	Path    string `json:"path"`
	// ReadOnlyMount names the mount that keeps Path from being written. It is
	// empty when no mount covers Path.
	ReadOnlyMount string `json:"readOnlyMount,omitempty"`
	// Fix is the extraVolumes entry to add, in place of any of the same name.
	// Several problems can share one.
	Fix ExtraVolume `json:"fix"`
}

// String states the problem in a sentence.
func (p Problem) String() string {
	if p.ReadOnlyMount != "" {
		return fmt.Sprintf("--%s writes %s, but the mount %s is read-only", p.Flag, p.Path, p.ReadOnlyMount)
	}
	return fmt.Sprintf("--%s names %s, but no mount covers it", p.Flag, p.Path)
}

// Check returns the problems of the pods that kubeadm, without patches, makes
// from the configuration. hostRoot is as for [Config.Mounts].
func (c *Config) Check(hostRoot string) ([]Problem, error) {
	if _, err := c.Mounts(hostRoot); err != nil {
		return nil, err
	}
	sets, err := c.plan(hostRoot, c.addEtcdDirsAsKubeadm)
	if err != nil {
		return nil, err
	}
	if c.externalEtcd == nil {
		sets[etcd] = mountSet{}
		sets[etcd].add(writableDirectory("etcd-data", c.etcdDataDir), writableDirectory("etcd-certs", path.Join(c.certificatesDir, "etcd")))
	}
	var problems []Problem
	for _, name := range slices.Sorted(maps.Keys(sets)) {
		problems = append(problems, check(name, uses(c.flags(name), ""), sets[name].sorted())...)
	}
	return problems, nil
}

// CheckPod returns the problems of a static pod. It reports false if the pod
// runs none of the API server, controller manager, scheduler and etcd.
func CheckPod(pod *corev1.Pod) (problems []Problem, checked bool) {
	for _, container := range pod.Spec.Containers {
		if name := componentOf(container); name != "" {
			checked = true
			problems = append(problems, check(name, uses(arguments(container), container.WorkingDir), mountsOf(pod, container))...)
		}
	}
	return problems, checked
}

func componentOf(container corev1.Container) string {
	for _, name := range []string{APIServer, ControllerManager, Scheduler, etcd} {
		if container.Name == name || len(container.Command) > 0 && path.Base(container.Command[0]) == name {
			return name
		}
	}
	return ""
}

// mountsOf leaves HostPath empty for a volume of another kind.
func mountsOf(pod *corev1.Pod, container corev1.Container) (mounts []ExtraVolume) {
	for _, m := range container.VolumeMounts {
		i := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == m.Name })
		if i < 0 {
			continue // A mount of no volume covers nothing.
		}
		mount := ExtraVolume{Name: m.Name, MountPath: m.MountPath, ReadOnly: m.ReadOnly}
		if host := pod.Spec.Volumes[i].HostPath; host != nil {
			mount.HostPath = path.Join(host.Path, m.SubPath)
			if host.Type != nil && m.SubPath == "" {
				mount.PathType = *host.Type
			}
		}
		mounts = append(mounts, mount)
	}
	return mounts
}

func check(component string, used []use, mounts []ExtraVolume) (problems []Problem) {
	// Writes go first, so that a directory that is also read gets one mount, and
	// that one writable. Short paths go first, so that parents serve their children.
	slices.SortStableFunc(used, func(a, b use) int {
		return cmp.Or(
			cmp.Compare(a.rank(), b.rank()),
			cmp.Compare(strings.Count(a.path, "/"), strings.Count(b.path, "/")),
			cmp.Compare(a.flag, b.flag),
		)
	})
	fixed := slices.Clone(mounts)
	for _, u := range used {
		mount, ok := u.servedBy(mounts)
		if ok {
			continue
		}
		fix, ok := u.servedBy(fixed)
		if !ok {
			fix = u.fix(fixed)
			fixed = append(slices.DeleteFunc(fixed, func(m ExtraVolume) bool { return m.Name == fix.Name }), fix)
		}
		problems = append(problems, Problem{
			Component: component, Section: sections[component], Flag: u.flag, Path: u.path, ReadOnlyMount: mount.Name, Fix: fix,
		})
	}
	return problems
}

func (u use) rank() int {
	if u.write {
		return 0
	}
	return 1
}

// servedBy returns the mount that covers u, if any, and whether it will do.
func (u use) servedBy(mounts []ExtraVolume) (ExtraVolume, bool) {
	mount, ok := covering(mounts, u.path)
	return mount, ok && (!u.write || !mount.ReadOnly)
}

var (
	// guardedDirs hold credentials or the container's own system, and are never offered whole.
	guardedDirs = []string{
		"/", "/etc", "/etc/kubernetes", "/etc/pki", "/etc/ssl", "/etc/ssl/private", "/home", "/root", "/run", "/usr", "/var", "/var/lib",
		"/var/run",
	}
	// guardedMounts are kubeadm's mounts of keys and trust, and are never made writable whole.
	guardedMounts = []string{"k8s-certs", "ca-certs"}
)

// fix prefers a mount of the file's directory, because a mount of the file
// alone misses its replacement and defeats log rotation.
func (u use) fix(mounts []ExtraVolume) ExtraVolume {
	fix := directory(freeName(u.flag, mounts), u.path)
	fix.ReadOnly = !u.write
	dir := path.Dir(u.path)
	outer, covered := covering(mounts, u.path)
	outerPath := path.Clean(outer.MountPath)
	switch {
	case u.dir:
	case !slices.Contains(guardedDirs, dir) &&
		(!covered || inside(dir, outerPath)) &&
		(outerPath != dir || !slices.Contains(guardedMounts, outer.Name)):
		fix.HostPath, fix.MountPath = dir, dir
	case u.write:
		fix.PathType = corev1.HostPathFileOrCreate
	default:
		fix.PathType = corev1.HostPathFile
	}
	if !covered {
		return fix
	}
	if outer.HostPath != "" {
		fix.HostPath = path.Join(outer.HostPath, strings.TrimPrefix(fix.MountPath, outerPath))
	}
	if fix.MountPath == outerPath {
		fix.Name, fix.PathType = outer.Name, cmp.Or(outer.PathType, fix.PathType)
	}
	return fix
}

// freeName makes a volume's name of a flag's.
func freeName(flag string, mounts []ExtraVolume) string {
	base := strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= '0' && r <= '9' {
			return r
		}
		return '-'
	}, strings.TrimSuffix(strings.TrimSuffix(flag, "-file"), "-path"))
	base = cmp.Or(strings.Trim(base[:min(len(base), 58)], "-"), "extra")
	name := base
	for n := 2; slices.ContainsFunc(mounts, func(m ExtraVolume) bool { return m.Name == name }); n++ {
		name = fmt.Sprintf("%s-%d", base, n)
	}
	return name
}
