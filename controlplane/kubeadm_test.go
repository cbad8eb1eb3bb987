package controlplane_test

import (
	"bytes"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/stowage/stowage/controlplane"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var configurations = flag.Int("configurations", 24, "how many generated configurations to compare with kubeadm")

func TestMain(m *testing.M) { testenv.Main(m) }

type object = map[string]any

// setup is a kubeadm configuration in a form that tests can vary.
type setup struct {
	version, certificatesDir string
	etcdFiles                []string
	args                     map[string]map[string]string
	volumes                  map[string][]controlplane.ExtraVolume
}

// yaml names the Kubernetes version, the address and the runtime's socket, so
// that kubeadm looks none of them up.
func (s setup) yaml(t *testing.T, patches string) []byte {
	apiVersion := "kubeadm.k8s.io/" + s.version
	initial := object{
		"apiVersion": apiVersion, "kind": "InitConfiguration",
		"localAPIEndpoint": object{"advertiseAddress": "192.0.2.10"},
		"nodeRegistration": object{"name": "cp", "criSocket": "unix:///nonexistent/cri.sock"},
	}
	if patches != "" {
		initial["patches"] = object{"directory": patches}
	}
	cluster := object{
		"apiVersion": apiVersion, "kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.3", "certificatesDir": s.certificatesDir,
	}
	if s.etcdFiles != nil {
		cluster["etcd"] = object{
			"external": object{
				"endpoints": []string{"https://127.0.0.1:2379"}, "caFile": s.etcdFiles[0], "certFile": s.etcdFiles[1],
				"keyFile": s.etcdFiles[2],
			},
		}
	}
	for _, section := range []string{"apiServer", "controllerManager", "scheduler"} {
		var list []object
		for name, value := range s.args[section] {
			list = append(list, object{"name": name, "value": value})
		}
		component := object{"extraVolumes": s.volumes[section], "extraArgs": list}
		if s.version == "v1beta3" {
			component["extraArgs"] = s.args[section]
		}
		cluster[section] = component
	}
	return slices.Concat(must.Get(yaml.Marshal(initial))(t), []byte("---\n"), must.Get(yaml.Marshal(cluster))(t))
}

func (s setup) config(t *testing.T) *controlplane.Config {
	return must.Get(controlplane.ReadConfig("generated", bytes.NewReader(s.yaml(t, ""))))(t)
}

// kubeadm returns the pods of a dry run. With a root, kubeadm runs chrooted there.
func (s setup) kubeadm(t *testing.T, root string, patch []byte) map[string]*corev1.Pod {
	t.Helper()
	dir, args := t.TempDir(), []string{"init", "phase", "control-plane", "all", "--dry-run"}
	if root != "" {
		dir, args = "/scratch", append(args, "--rootfs", root)
	}
	patches := filepath.Join(dir, "patches")
	must.Do(t, os.MkdirAll(root+patches, 0o755))
	if patch != nil {
		must.Do(t, os.WriteFile(filepath.Join(root, patches, controlplane.PatchFile), patch, 0o644))
	}
	must.Do(t, os.WriteFile(filepath.Join(root, dir, "config"), s.yaml(t, patches), 0o644))
	cmd := exec.Command(testenv.Program(t, "kubeadm"), append(args, "--config", filepath.Join(dir, "config"))...)
	cmd.Env = []string{"KUBEADM_INIT_DRYRUN_DIR=" + dir, "TMPDIR=" + dir, "HOME=" + dir}
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("kubeadm: %v\n%s\n%s", err, output, patch)
	}
	pods := map[string]*corev1.Pod{}
	for _, name := range []string{controlplane.APIServer, controlplane.ControllerManager, controlplane.Scheduler} {
		pods[name] = new(corev1.Pod)
		must.Do(t, yaml.Unmarshal(must.Get(os.ReadFile(filepath.Join(root, dir, name+".yaml")))(t), pods[name]))
	}
	return pods
}

func mountsOf(pods map[string]*corev1.Pod) map[string]controlplane.Mounts {
	all := map[string]controlplane.Mounts{}
	for name, pod := range pods {
		all[name] = controlplane.Mounts{Volumes: pod.Spec.Volumes, VolumeMounts: pod.Spec.Containers[0].VolumeMounts}
	}
	return all
}

func problemsOf(pods map[string]*corev1.Pod) (all []controlplane.Problem) {
	for _, name := range []string{controlplane.APIServer, controlplane.ControllerManager, controlplane.Scheduler} {
		problems, _ := controlplane.CheckPod(pods[name])
		all = append(all, problems...)
	}
	return all
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// generate makes a configuration. Only an awkward one has names that are string
// prefixes of each other, or extraVolumes that bear on etcd's files.
func generate(r *rand.Rand, awkward bool) setup {
	s := setup{
		version:         pick(r, "v1beta3", "v1beta4"),
		certificatesDir: pick(r, "", "/srv/pki"),
		args:            map[string]map[string]string{"apiServer": {}, "controllerManager": {}, "scheduler": {}},
		volumes:         map[string][]controlplane.ExtraVolume{},
	}
	dirs := []string{"/etc/etcd", "/etc/etcd/client", "/opt/keys", "/etc/ssl/certs/etcd", "/etc/kubernetes/pki/etcd", "/srv/pki"}
	names := []string{"one", "two", "flexvolume-dir", "kubeconfig"}
	paths := []string{"/var/log/audit", "/data/", "/mnt/a"}
	if awkward {
		dirs = append(dirs, "/etc/etcd2", "/etc/etcd-b", "/srv/pki2", "/etc/ssl/certs2",
			"/etc/pki/ca-trust/etcd", "/etc/kubernetes/pki-etcd")
		names = append(names, "k8s-certs", "ca-certs", "etcd-certs-0")
		paths = append(paths, "/etc/etcd", "/opt")
	}
	if awkward || r.IntN(4) > 0 {
		s.etcdFiles = []string{pick(r, dirs...) + "/ca.crt", pick(r, dirs...) + "/c.crt", pick(r, dirs...) + "/c.key"}
	}
	for _, section := range []string{"apiServer", "controllerManager", "scheduler"} {
		for _, i := range r.Perm(len(paths))[:r.IntN(3)] {
			s.volumes[section] = append(s.volumes[section], controlplane.ExtraVolume{
				Name: pick(r, names...), HostPath: pick(r, paths[i], "/host"+paths[i]), MountPath: paths[i],
				ReadOnly: pick(r, true, false), PathType: pick(r, "", corev1.HostPathDirectory, corev1.HostPathDirectoryOrCreate),
			})
		}
	}
	for _, arg := range [][3]string{
		{"controllerManager", "flex-volume-plugin-dir", "/opt/flex"},
		{"apiServer", "audit-log-path", pick(r, "/var/log/audit/a.log", "/mnt/a/b/a.log", "/etc/kubernetes/pki/a.log", "-")},
		{"apiServer", "audit-policy-file", pick(r, "/etc/kubernetes/audit.yaml", "/var/log/audit/policy.yaml")},
		{"scheduler", "config", "/etc/scheduler/config.yaml"},
	} {
		if r.IntN(2) == 0 {
			s.args[arg[0]][arg[1]] = arg[2]
		}
	}
	return s
}

func TestAgreesWithKubeadmOnGeneratedConfigurations(t *testing.T) {
	for seed := range *configurations {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			awkward := seed%3 > 0
			s := generate(rand.New(rand.NewPCG(1, uint64(seed))), awkward)
			t.Logf("\n%s", s.yaml(t, ""))
			config := s.config(t)
			ours, patch, pods := must.Get(config.Mounts("/"))(t), must.Get(config.Patch("/"))(t), s.kubeadm(t, "", nil)

			diff := cmp.Diff(mountsOf(pods), ours)
			if !awkward && diff != "" || (diff == "") != (patch == nil) {
				t.Errorf("-kubeadm +ours:\n%s\npatch:\n%s", diff, patch)
			}
			if patch != nil {
				if diff := cmp.Diff(mountsOf(s.kubeadm(t, "", patch)), ours); diff != "" {
					t.Errorf("-patched kubeadm +ours:\n%s\npatch:\n%s", diff, patch)
				}
			}

			problems := must.Get(config.Check("/"))(t)
			if diff := cmp.Diff(problemsOf(pods), problems); diff != "" {
				t.Errorf("problems -of kubeadm's pods +of the configuration:\n%s", diff)
			}
			if len(problems) == 0 {
				return
			}
			for _, problem := range problems {
				s.volumes[problem.Section] = append(s.volumes[problem.Section], problem.Fix)
			}
			if left := problemsOf(s.kubeadm(t, "", nil)); len(left) > 0 {
				t.Errorf("after the fixes for %+v, these are left: %+v", problems, left)
			}
			must.Get(s.config(t).Mounts("/"))(t)
		})
	}
}

func TestKubeadmMissesADirectoryWhoseNameExtendsAnother(t *testing.T) {
	t.Parallel()
	s := setup{version: "v1beta4", etcdFiles: []string{"/etc/etcd/ca.crt", "/etc/etcd2/c.crt", "/etc/etcd/c.key"}}
	if problems := problemsOf(s.kubeadm(t, "", nil)); len(problems) != 1 || problems[0].Path != "/etc/etcd2/c.crt" {
		t.Errorf("without the patch: %v, want only the certificate uncovered", problems)
	}
	if problems := problemsOf(s.kubeadm(t, "", must.Get(s.config(t).Patch("/"))(t))); len(problems) > 0 {
		t.Errorf("with the patch: %v", problems)
	}
}

func TestAgreesWithKubeadmOnAnotherHost(t *testing.T) {
	testenv.RequireRoot(t)
	t.Parallel()
	root := t.TempDir()
	for _, dir := range []string{"etc/pki/tls/certs", "etc/pki/tls/private", "store", "usr/share"} {
		must.Do(t, os.MkdirAll(filepath.Join(root, dir), 0o755))
	}
	must.Do(t, os.Symlink("/store", filepath.Join(root, "etc/pki/ca-trust")))
	must.Do(t, os.Symlink("/tmp", filepath.Join(root, "usr/share/ca-certificates")))

	s := setup{version: "v1beta4"}
	ours := must.Get(s.config(t).Mounts(root))(t)
	if diff := cmp.Diff(mountsOf(s.kubeadm(t, root, nil)), ours); diff != "" {
		t.Errorf("-kubeadm +ours:\n%s", diff)
	}
	if got, want := names(ours[controlplane.APIServer]), "ca-certs etc-pki-ca-trust etc-pki-tls-certs k8s-certs"; got != want {
		t.Errorf("mounts are %s, want %s", got, want)
	}
}

func names(mounts controlplane.Mounts) string {
	var all []string
	for _, mount := range mounts.VolumeMounts {
		all = append(all, mount.Name)
	}
	return strings.Join(all, " ")
}
