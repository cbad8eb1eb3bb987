// Package localcluster lays out a Kubernetes control plane on loopback: its keys,
// its ports, an embedded etcd and the arguments of its programs. The sandbox
// and the tests run the programs, each in their own way.
package localcluster

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
)

// Admins is the group that may do anything.
const Admins = "system:masters"

// VolumeControllers are kube-controller-manager's names for the controllers
// that stowage controller replaces.
var VolumeControllers = []string{
	"persistentvolume-binder-controller",
	"persistentvolume-attach-detach-controller",
	"persistentvolume-expander-controller",
	"persistentvolume-protection-controller",
	"persistentvolumeclaim-protection-controller",
	"volumeattributesclass-protection-controller",
	"ephemeral-volume-controller",
}

// Layout is one run of a control plane. Its data and the key that signs service
// account tokens outlive it; its ports and certificates do not.
type Layout struct {
	dir                             string
	authority                       *authority
	apiPort, etcdPort, etcdHTTPPort int
}

// New picks ports and writes fresh certificates under dir.
func New(dir string) (*Layout, error) {
	l := &Layout{dir: dir}
	if err := os.MkdirAll(l.pki(""), 0o700); err != nil {
		return nil, err
	}
	if err := l.writeKeys(); err != nil {
		return nil, fmt.Errorf("write the cluster's keys: %w", err)
	}
	ports, err := FreePorts(3)
	if err != nil {
		return nil, err
	}
	l.apiPort, l.etcdPort, l.etcdHTTPPort = ports[0], ports[1], ports[2]
	return l, nil
}

func (l *Layout) pki(name string) string { return filepath.Join(l.dir, "pki", name) }

// APIServerArgs returns the arguments of kube-apiserver.
func (l *Layout) APIServerArgs() []string {
	return []string{
		"--bind-address=127.0.0.1",
		"--advertise-address=127.0.0.1",
		"--secure-port=" + strconv.Itoa(l.apiPort),
		// A loopback address is not a valid endpoint of a Service.
		"--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=10.96.0.0/16",
		// A Service's own address leads nowhere, or off this machine. With this, a webhook that has no endpoint fails at once.
		"--enable-aggregator-routing=true",
		"--tls-cert-file=" + l.pki("apiserver.crt"),
		"--tls-private-key-file=" + l.pki("apiserver.key"),
		"--client-ca-file=" + l.pki("ca.crt"),
		"--etcd-servers=https://" + loopback(l.etcdPort),
		"--etcd-cafile=" + l.pki("etcd-ca.crt"),
		"--etcd-certfile=" + l.pki("etcd.crt"),
		"--etcd-keyfile=" + l.pki("etcd.key"),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + l.pki("service-account.key"),
		"--service-account-signing-key-file=" + l.pki("service-account.key"),
		"--anonymous-auth=false",
		"--authorization-mode=Node,RBAC",
		"--enable-admission-plugins=NodeRestriction",
		// No container is there to read a token, and no node lifecycle
		// controller to lift the taint of a new node.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
		"--allow-privileged=true",
		"--profiling=false",
	}
}

// ClientArgs returns the arguments that kube-scheduler and
// kube-controller-manager need to run alone and listen on nothing.
func ClientArgs(kubeconfig string) []string {
	return []string{"--kubeconfig=" + kubeconfig, "--secure-port=0", "--leader-elect=false"}
}

// ControllerManagerArgs is ClientArgs for kube-controller-manager, which would
// otherwise make a plugin directory under /usr.
func (l *Layout) ControllerManagerArgs(kubeconfig string) []string {
	return append(ClientArgs(kubeconfig), "--flex-volume-plugin-dir="+filepath.Join(l.dir, "flexvolume"))
}

// WaitReady returns once the API server is ready, with its built-in roles, and
// has the default namespace.
func WaitReady(ctx context.Context, config *rest.Config) error {
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return err
	}
	defer client.CloseIdleConnections()
	for _, path := range []string{"/readyz", "/api/v1/namespaces/default"} {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, config.Host+path, nil)
		if err != nil {
			return err
		}
		err = wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) {
			response, err := client.Do(request)
			return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK, nil
		})
		if err != nil {
			return fmt.Errorf("wait for the API server: %w", context.Cause(ctx))
		}
	}
	return nil
}

func loopback(port int) string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(port)) }

// FreePorts picks from below the range that the kernel hands to outgoing
// connections, any of which could take a port before its server has started.
func FreePorts(n int) ([]int, error) {
	const first, count = 12000, 20000
	var ports []int
	for _, offset := range rand.Perm(count) {
		l, err := net.Listen("tcp", loopback(first+offset))
		if err != nil {
			continue
		}
		if err := l.Close(); err != nil {
			return nil, err
		}
		ports = append(ports, first+offset)
		if len(ports) == n {
			return ports, nil
		}
	}
	return nil, errors.New("find a free port on 127.0.0.1: there is none")
}
