package controlplane

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	securejoin "github.com/cyphar/filepath-securejoin"
	corev1 "k8s.io/api/core/v1"
)

// Mounts is the host volumes of a component's pod and the mounts of its
// container, both sorted by name.
type Mounts struct {
	Volumes      []corev1.Volume      `json:"volumes"`
	VolumeMounts []corev1.VolumeMount `json:"volumeMounts"`
}

const systemCerts = "/etc/ssl/certs"

// Mounts returns the mounts that each component needs, by component name.
// hostRoot is where the host's filesystem can be seen: "/" on the host itself.
//
// They are kubeadm's mounts, except for the directories of an external etcd's
// files, which kubeadm picks by string prefix and sometimes misses.
func (c *Config) Mounts(hostRoot string) (map[string]Mounts, error) {
	sets, err := c.plan(hostRoot, c.addEtcdDirs)
	if err != nil {
		return nil, err
	}
	all := map[string]Mounts{}
	for _, name := range []string{APIServer, ControllerManager, Scheduler} {
		if err := sets[name].distinctPaths(sections[name]); err != nil {
			return nil, c.invalid(err)
		}
		all[name] = sets[name].mounts()
	}
	return all, nil
}

func (c *Config) plan(hostRoot string, addEtcdDirs func(apiServer mountSet)) (map[string]mountSet, error) {
	trusted, err := existing(hostRoot, c.trustStores())
	if err != nil {
		return nil, fmt.Errorf("read host root: %w", err)
	}
	sets := map[string]mountSet{APIServer: {}, ControllerManager: {}, Scheduler: {}}
	for _, name := range []string{APIServer, ControllerManager} {
		sets[name].add(directory("k8s-certs", c.certificatesDir), directory("ca-certs", systemCerts))
		for _, dir := range trusted {
			sets[name].add(directory(strings.ReplaceAll(dir[1:], "/", "-"), dir))
		}
	}
	for _, name := range []string{ControllerManager, Scheduler} {
		file := kubeconfigOf(name)
		sets[name].add(ExtraVolume{
			Name: "kubeconfig", HostPath: file, MountPath: file, ReadOnly: true, PathType: corev1.HostPathFileOrCreate,
		})
	}
	if dir, ok := c.flexVolumeDir(); ok {
		sets[ControllerManager].add(writableDirectory("flexvolume-dir", dir))
	}
	for name, set := range sets {
		set.add(c.extraVolumes[name]...)
	}
	addEtcdDirs(sets[APIServer])
	return sets, nil
}

func kubeconfigOf(component string) string {
	return "/etc/kubernetes/" + strings.TrimPrefix(component, "kube-") + ".conf"
}

// trustStores are where the links in /etc/ssl/certs lead on one distribution or another.
func (c *Config) trustStores() []string {
	dirs := []string{"/etc/ca-certificates", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates"}
	if c.minor < narrowedEtcPKI {
		return append(dirs, "/etc/pki")
	}
	return append(dirs, "/etc/pki/ca-trust", "/etc/pki/tls/certs")
}

func (c *Config) flexVolumeDir() (dir string, mounted bool) {
	dir = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"
	for _, arg := range c.args[ControllerManager] {
		if arg.Name == "flex-volume-plugin-dir" {
			dir = arg.Value
		}
	}
	return dir, c.minor < droppedFlexVolume
}

// etcdDirs returns the directories of the external etcd's files, in path order.
func (c *Config) etcdDirs() (dirs []string) {
	for _, file := range c.externalEtcd.files() {
		dirs = append(dirs, path.Dir(file.Value))
	}
	slices.Sort(dirs)
	return dirs
}

func etcdMountName(n int) string { return fmt.Sprintf("etcd-certs-%d", n) }

// addEtcdDirs mounts each directory that the pod cannot yet see. A parent sorts
// before its children, and so covers them.
func (c *Config) addEtcdDirs(set mountSet) {
	n := 0
	for _, dir := range c.etcdDirs() {
		if _, ok := covering(set.sorted(), dir); ok {
			continue
		}
		for set[etcdMountName(n)].Name != "" {
			n++
		}
		set.add(directory(etcdMountName(n), dir))
	}
}

// existing returns those of paths that exist under root. Links resolve as they
// would on that host.
func existing(root string, paths []string) ([]string, error) {
	if info, err := os.Stat(root); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is not a directory", root)
	}
	root, err := filepath.Abs(root)
	if err != nil {
		return nil, err
	}
	var found []string
	for _, p := range paths {
		resolved, err := securejoin.SecureJoin(root, p)
		if err == nil {
			_, err = os.Stat(resolved)
		}
		switch {
		case err == nil:
			found = append(found, p)
		case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR):
			return nil, err
		}
	}
	return found, nil
}
