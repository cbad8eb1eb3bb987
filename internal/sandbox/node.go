//go:build linux

package sandbox

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/stowage/stowage/internal/sandbox/chart"
)

// firstNode is not the host's name, which can change, because volumes are tied to their node.
const firstNode = "stowage"

// node is where one node keeps its things, and what its servers are told.
type node struct {
	sandbox *Sandbox
	name    string
	// suffix follows the names of its processes and of its files in run. The first node has none.
	suffix string
	pools  map[string]string
	// repository is the URL of the backup repository, or empty.
	repository string
	// drivers are the sockets of the drivers that it serves beside its own.
	drivers []string
}

func (s *Sandbox) nodes(m marker) []node {
	nodes := make([]node, m.Nodes)
	for i := range nodes {
		suffix := ""
		if i > 0 {
			suffix = "-" + strconv.Itoa(i+1)
		}
		nodes[i] = node{sandbox: s, name: firstNode + suffix, suffix: suffix, pools: map[string]string{}}
		for pool, dir := range m.Pools {
			nodes[i].pools[pool] = filepath.Join(dir, nodes[i].name)
		}
	}
	return nodes
}

func (s *Sandbox) nodeNamed(m marker, name string) (node, error) {
	var names []string
	for _, n := range s.nodes(m) {
		if n.name == name {
			return n, nil
		}
		names = append(names, n.name)
	}
	return node{}, fmt.Errorf("the sandbox has no node %q, only %s", name, strings.Join(names, ", "))
}

// dir puts the first node's directories at the top, where its volumes have the
// same paths in every format of the sandbox.
func (n node) dir(name string) string {
	if n.name == firstNode {
		return n.sandbox.path(name)
	}
	return n.sandbox.path(nodesDir, n.name, name)
}

func (n node) runFile(name, extension string) string {
	return n.sandbox.path(runDir, name+n.suffix+extension)
}

func (n node) agentKubeconfig() string      { return n.runFile("node", ".kubeconfig") }
func (n node) controllerKubeconfig() string { return n.runFile("csi-controller", ".kubeconfig") }
func (n node) controllerToken() string      { return n.runFile("csi-controller", ".token") }

// stores returns the node's own store and its part of each pool.
func (n node) stores() []string {
	return append([]string{n.dir(storeDir)}, slices.Sorted(maps.Values(n.pools))...)
}

func (n node) args(command string, rest ...string) []string {
	return append([]string{command, "--node-name=" + n.name, "--csi-address=" + n.runFile("csi", ".sock")}, rest...)
}

// driverArgs holds back the least space that a driver allows: a sandbox evicts
// nothing, and must work on a disk that is nearly full.
func (n node) driverArgs() []string {
	args := n.args("driver", "--store="+n.dir(storeDir), "--reserve=0", "--identity-dir="+n.sandbox.path(nodesDir, n.name, "identity"))
	args = append(args, "--peer-address=127.0.0.1:0", "--import-root=/")
	for _, pool := range slices.Sorted(maps.Keys(n.pools)) {
		args = append(args, "--pool="+pool+"="+n.pools[pool])
	}
	if n.repository != "" {
		args = append(args,
			"--backup-repository="+chart.Repository+"="+n.repository, "--backup-secret="+chart.Repository+"="+n.sandbox.secretDir())
	}
	return args
}

// agentArgs offers more than any pod asks for, since no container is there to use it.
func (n node) agentArgs() []string {
	args := n.args("node", "--kubeconfig="+n.agentKubeconfig(), "--state-dir="+n.dir(agentDir),
		"--stats-address=127.0.0.1:0", "--capacity=cpu=1024,memory=16Ti,ephemeral-storage=64Ti")
	return append(args, n.driverAddressArgs()...)
}

func (n node) driverAddressArgs() (args []string) {
	for _, path := range n.drivers {
		args = append(args, "--csi-address="+path)
	}
	return args
}

func (n node) controllerArgs() []string {
	return n.args("controller", sidecarArgs(n.controllerKubeconfig())...)
}

func sidecarArgs(kubeconfig string) []string {
	return []string{
		"--kubeconfig=" + kubeconfig,
		"--controllers=", "--leader-elect=false", "--csi-namespace=" + chart.Namespace, "--extra-create-metadata", "--enable-capacity",
	}
}
