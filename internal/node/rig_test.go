//go:build linux

package node_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/driver"
	"github.com/stowage/stowage/internal/node/status"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

func TestMain(m *testing.M) { testcluster.Main(m) }

const nobody = 65534

// rig is one node: the built agent with a kubelet's credentials, the built driver behind a tap, and a
// namespace. When the test ends, it deletes the pods and checks that nothing is left of them.
type rig struct {
	*testing.T
	cluster    *testcluster.Cluster
	node, ns   string
	dir, state string
	config     *rest.Config
	user       *syscall.Credential
	args       []string

	tap           *tap
	csi           *csiclient.Driver
	agent, driver *testenv.Process
	driverArgs    []string
}

var install sync.Once

// newRig starts nothing. It needs root unless the test asks for an ordinary user.
func newRig(t *testing.T, options ...func(*rig)) *rig {
	t.Parallel()
	r := &rig{T: t, cluster: testcluster.Shared(t)}
	r.ns = r.cluster.Namespace(t)
	r.node = "node-" + r.ns
	r.config = r.cluster.ConfigFor(t, "system:node:"+r.node, "system:nodes")
	install.Do(r.install)

	// Other users must be able to reach the directory, and a test's own is closed to them.
	var err error
	r.dir, err = os.MkdirTemp("", "node")
	must.Do(r, err)
	must.Do(r, os.Chmod(r.dir, 0o755))
	r.state = filepath.Join(r.dir, "state")
	t.Cleanup(func() {
		must.Do(r, testhost.PowerOff(r.dir, r.path("store")))
		must.Do(r, os.RemoveAll(r.dir))
	})
	for _, option := range options {
		option(r)
	}
	if len(options) == 0 {
		testenv.RequireRoot(t)
	}
	return r
}

func asOrdinaryUser(r *rig) {
	if os.Geteuid() == 0 {
		r.user = &syscall.Credential{Uid: nobody, Gid: nobody}
		must.Do(r, os.Chown(r.dir, nobody, nobody))
	}
}

// install grants what the agent needs beyond a kubelet's rights.
func (r *rig) install() {
	name := metav1.ObjectMeta{Name: "stowage-node"}
	r.create(&rbacv1.ClusterRole{ObjectMeta: name, Rules: []rbacv1.PolicyRule{
		{APIGroups: []string{""}, Resources: []string{"persistentvolumeclaims"}, Verbs: []string{"get", "list", "watch"}},
		{APIGroups: []string{""}, Resources: []string{"persistentvolumes"}, Verbs: []string{"list", "watch"}},
		{APIGroups: []string{"storage.k8s.io"}, Resources: []string{"volumeattachments"}, Verbs: []string{"list", "watch"}},
	}}, &rbacv1.ClusterRoleBinding{
		ObjectMeta: name,
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: name.Name},
		Subjects:   []rbacv1.Subject{{Kind: "Group", Name: "system:nodes"}},
	}, &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: driver.Name}, Spec: storagev1.CSIDriverSpec{
		AttachRequired: ptr.To(false), PodInfoOnMount: ptr.To(true), FSGroupPolicy: ptr.To(storagev1.FileFSGroupPolicy),
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral},
	}})
}

func (r *rig) eventually(what string, check func() error) {
	r.Helper()
	testenv.Eventually(r.T, what, check)
}

func (r *rig) path(elements ...string) string {
	return filepath.Join(append([]string{r.dir}, elements...)...)
}

// at returns a path under a pod's stable directory.
func (r *rig) at(pod string, elements ...string) string {
	return filepath.Join(append([]string{r.state, "volumes", r.ns, pod}, elements...)...)
}

func (r *rig) command(args ...string) *exec.Cmd {
	cmd := exec.Command(testenv.Binary(r.T), args...)
	if r.user != nil {
		// The user may not be able to walk to the binary, and needs no path to one that is open.
		binary, err := os.Open(cmd.Path)
		must.Do(r, err)
		r.Cleanup(func() { must.Do(r, binary.Close()) })
		cmd.Path, cmd.ExtraFiles = "/proc/self/fd/3", []*os.File{binary}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: r.user}
	}
	return cmd
}

// withDriver starts the driver, and tells the agent of the tap in front of it.
func (r *rig) withDriver() *rig {
	r.startDriver()
	var err error
	r.csi, err = csiclient.Connect(r.Context(), r.path("csi.sock"), csiclient.Options{})
	must.Do(r, err)
	r.Cleanup(func() { must.Do(r, r.csi.Close()) })
	r.tap = startTap(r, r.path("tap.sock"), r.path("csi.sock"))
	r.args = append(r.args, "--csi-address", r.path("tap.sock"))
	return r
}

func (r *rig) startDriver() {
	r.driver = testenv.StartCommand(r.T, r.command(append([]string{
		"driver", "--csi-address", r.path("csi.sock"), "--store", r.path("store"), "--node-name", r.node, "--reserve=0",
	}, r.driverArgs...)...))
}

func (r *rig) agentCommand(args ...string) *exec.Cmd {
	text, err := os.ReadFile(r.cluster.WriteKubeconfig(r.T, r.config))
	must.Do(r, err)
	must.Do(r, os.WriteFile(r.path("kubeconfig"), text, 0o600))
	if r.user != nil {
		must.Do(r, os.Chown(r.path("kubeconfig"), nobody, nobody))
	}
	return r.command(slices.Concat([]string{
		"node", "--kubeconfig", r.path("kubeconfig"), "--node-name", r.node, "--state-dir", r.state,
	}, r.args, args)...)
}

// start runs the agent, with more arguments from now on, until its endpoint answers.
func (r *rig) start(args ...string) *rig {
	r.Helper()
	r.args = append(r.args, args...)
	r.agent = testenv.StartCommand(r.T, r.agentCommand())
	r.eventually("the agent answers", func() error {
		select {
		case <-r.agent.Done():
			r.Fatalf("the agent exited: %s", r.agent.Output())
		default:
		}
		_, err := status.Fetch(r.Context(), r.state)
		return err
	})
	return r
}

func (r *rig) fetch() status.State {
	r.Helper()
	state, err := status.Fetch(r.Context(), r.state)
	must.Do(r, err)
	return state
}

func (r *rig) ready() {
	r.Helper()
	r.eventually("the agent is ready", func() error { return expect(r.fetch().Ready, "it is not") })
}

// mounted waits for a pod's volumes.
func (r *rig) mounted(name string) status.Pod {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.Context(), testenv.Patience)
	defer cancel()
	pod, err := status.Wait(ctx, r.state, r.ns, name)
	must.Do(r, err)
	return pod
}

// stuck waits until a volume of a pod has a reason that contains text.
func (r *rig) stuck(pod, volume, text string) status.Volume {
	r.Helper()
	var found status.Volume
	r.eventually(fmt.Sprintf("volume %s of %s says %q", volume, pod, text), func() error {
		state := r.fetch()
		for _, p := range state.Pods {
			for _, found = range p.Volumes {
				if p.Name == pod && found.Name == volume && strings.Contains(found.Reason, text) {
					return nil
				}
			}
		}
		return fmt.Errorf("%+v", state)
	})
	return found
}

// finish deletes every pod, and checks that no mount, loop device, record or directory is left.
func (r *rig) finish() {
	r.Helper()
	must.Do(r, r.cluster.Client.DeleteAllOf(r.Context(), &corev1.Pod{}, client.InNamespace(r.ns)))
	r.eventually("nothing is left", func() error {
		var pods corev1.PodList
		must.Do(r, r.cluster.Client.List(r.Context(), &pods, client.InNamespace(r.ns)))
		state := r.fetch()
		return errors.Join(expect(len(pods.Items)+len(state.Pods) == 0, "%d pods in the API, and %+v", len(pods.Items), state), r.leaks())
	})
}

func (r *rig) leaks() error {
	leaks := slices.DeleteFunc(r.mounts(r.state), func(point string) bool { return point == r.state })
	for _, pattern := range []string{"pods/*", "records/*", "staging/*", "volumes/*"} {
		found, err := filepath.Glob(filepath.Join(r.state, pattern))
		must.Do(r, err)
		leaks = append(leaks, found...)
	}
	loops, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	must.Do(r, err)
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.HasPrefix(string(file), r.path("store")+"/") {
			leaks = append(leaks, loop)
		}
	}
	return expect(len(leaks) == 0, "leaked %q", leaks)
}

func (r *rig) mounts(under string) []string {
	table, err := mountinfo.GetMounts(mountinfo.PrefixFilter(under))
	must.Do(r, err)
	var points []string
	for _, mount := range table {
		points = append(points, mount.Mountpoint)
	}
	return points
}

func (r *rig) unmountAll(under string) {
	for _, point := range slices.Backward(r.mounts(under)) {
		must.Do(r, unix.Unmount(point, unix.MNT_DETACH))
	}
}

// reboot kills both programs, and takes every mount and loop device away. It starts the driver again.
func (r *rig) reboot() {
	r.agent.Kill()
	r.driver.Kill()
	must.Do(r, testhost.PowerOff(r.state, r.path("store")))
	r.startDriver()
}

func expect(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (r *rig) check(holds bool, format string, args ...any) {
	r.Helper()
	if !holds {
		r.Errorf(format, args...)
	}
}
