//go:build linux

package chart

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
)

// pod is a pod of the chart whose containers run as processes.
type pod struct {
	config     *rest.Config
	containers []*container
}

type container struct {
	*testenv.Process
	spec corev1.Container
	// ports maps each port that the process serves on its pod's address to the one that it got.
	ports map[string]string
}

// run starts the containers of a template on a node.
func (s *site) run(t *testing.T, template corev1.PodTemplateSpec, node string) *pod {
	t.Helper()
	object := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: "stowage-"}, Spec: *template.Spec.DeepCopy()}
	object.Spec.NodeName = node
	must.Do(t, s.Client.Create(t.Context(), object.DeepCopy(), client.DryRunAll))
	// The pod that is stored only gives its token a node. It has no volumes, because
	// the node's agent would make their paths on this machine.
	object.Spec = corev1.PodSpec{
		NodeName: node, ServiceAccountName: template.Spec.ServiceAccountName, Containers: []corev1.Container{{Name: "app", Image: "app"}},
	}
	must.Do(t, s.Client.Create(t.Context(), object))

	p := &pod{
		config: s.credentials(t, template.Spec.ServiceAccountName, &authenticationv1.BoundObjectReference{
			Kind: "Pod", APIVersion: "v1", Name: object.Name, UID: object.UID,
		}),
	}
	kubeconfig := s.WriteKubeconfig(s.owner, p.config)
	for _, spec := range template.Spec.Containers {
		c := &container{spec: spec, ports: map[string]string{}}
		cmd := exec.Command(testenv.Binary(t))
		cmd.Env = []string{"KUBECONFIG=" + kubeconfig, "PATH=" + os.Getenv("PATH")}
		for _, arg := range spec.Args {
			for _, variable := range spec.Env {
				fields := map[string]string{"spec.nodeName": node, "status.podIP": "127.0.0.1"}
				arg = strings.ReplaceAll(arg, "$("+variable.Name+")", fields[variable.ValueFrom.FieldRef.FieldPath])
			}
			flag, value, _ := strings.Cut(arg, "=")
			if filepath.IsAbs(value) {
				arg = flag + "=" + s.hostPath(t, template.Spec, spec, node, value)
			} else if name, path, _ := strings.Cut(value, "="); filepath.IsAbs(path) {
				arg = flag + "=" + name + "=" + s.hostPath(t, template.Spec, spec, node, path)
			} else if host, port, err := net.SplitHostPort(value); err == nil {
				arg = flag + "=" + c.address(t, host, port)
			}
			cmd.Args = append(cmd.Args, arg)
		}
		c.Process = testenv.StartCommand(s.owner, cmd)
		p.containers = append(p.containers, c)
	}
	return p
}

func (s *site) credentials(t *testing.T, account string, boundTo *authenticationv1.BoundObjectReference) *rest.Config {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: boundTo}}
	token, err := s.Clientset.CoreV1().ServiceAccounts(namespace).CreateToken(t.Context(), account, request, metav1.CreateOptions{})
	must.Do(t, err)
	config := rest.AnonymousClientConfig(s.Config)
	config.BearerToken = token.Status.Token
	return config
}

// hostPath follows a path through the container's mounts to the node's directory.
func (s *site) hostPath(t *testing.T, pod corev1.PodSpec, c corev1.Container, node, path string) string {
	for _, mount := range c.VolumeMounts {
		if inside, err := filepath.Rel(mount.MountPath, path); err == nil && filepath.IsLocal(inside) {
			if secret := volumeOf(pod, mount).Secret; secret != nil {
				return filepath.Join(s.secretFiles(t, secret.SecretName), inside)
			}
			dir := s.onNode(node, sourceOf(pod, mount))
			must.Do(t, os.MkdirAll(dir, 0o755))
			return filepath.Join(dir, inside)
		}
	}
	t.Fatalf("container %s is given %s, which none of its volumes holds", c.Name, path)
	return ""
}

// sourceOf returns the path on the host that a container mounts.
func sourceOf(pod corev1.PodSpec, mount corev1.VolumeMount) string {
	return volumeOf(pod, mount).HostPath.Path
}

func volumeOf(pod corev1.PodSpec, mount corev1.VolumeMount) corev1.Volume {
	return pod.Volumes[slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
}

// address moves a listener to this machine's loopback.
func (c *container) address(t *testing.T, host, port string) string {
	free := testhost.FreePort(t)
	if host != "" {
		return net.JoinHostPort(host, free)
	}
	c.ports[port] = free
	// The controller does not know this spelling for loopback, so it guards the
	// port as it would on a pod's address.
	return net.JoinHostPort("LOCALHOST", free)
}

// url returns where a caller outside the pod reaches a named port, or "" if it cannot.
func (c *container) url(scheme, port, path string) string {
	for _, declared := range c.spec.Ports {
		if free, ok := c.ports[strconv.Itoa(int(declared.ContainerPort))]; ok && declared.Name == port {
			return scheme + "://127.0.0.1:" + free + path
		}
	}
	return ""
}

func (p *pod) awaitReady(t *testing.T, s *site) {
	t.Helper()
	for _, c := range p.containers {
		probes := []*corev1.Probe{c.spec.StartupProbe, c.spec.LivenessProbe, c.spec.ReadinessProbe}
		if slices.Contains(probes, nil) || len(c.spec.Resources.Requests) == 0 {
			t.Fatalf("container %s lacks a probe or its resource requests", c.spec.Name)
		}
		for _, probe := range probes {
			url := c.url("http", probe.HTTPGet.Port.String(), probe.HTTPGet.Path)
			if url == "" {
				t.Fatalf("container %s does not serve the port of its probe %s", c.spec.Name, probe.HTTPGet.Path)
			}
			s.eventually(t, fmt.Sprintf("%s of container %s", probe.HTTPGet.Path, c.spec.Name), func() error {
				select {
				case <-c.Done():
					t.Fatalf("container %s exited: %v\n%s", c.spec.Name, c.Wait(), c.Tail())
				default:
				}
				_, err := testhost.Get(url, "")
				return err
			})
		}
	}
}

// stop ends the containers as the kubelet does, and they must go quietly.
func (p *pod) stop(t *testing.T) {
	t.Helper()
	for _, c := range p.containers {
		if err := c.Stop(); err != nil {
			t.Errorf("container %s did not stop cleanly: %v\n%s", c.spec.Name, err, c.Tail())
		}
	}
}
