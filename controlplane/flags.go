package controlplane

import (
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// use is a path that a flag names.
type use struct {
	flag, path string
	dir, write bool
}

var (
	// pathFlag goes by the components' naming habits, so that it holds for flags of later releases.
	pathFlag = regexp.MustCompile(`(^|-)(file|cafile|certfile|keyfile|dir|path|config|kubeconfig|certificate|` +
		`certificate-authority|client-key)$|-filepath-`)

	writtenFlags = []string{
		"audit-log-path", "debug-socket-path", "write-config-to", "flex-volume-plugin-dir", "log-file", "log-dir", "data-dir", "wal-dir",
		"log-outputs",
	}
	repeatedFlags = []string{"service-account-key-file", "tls-sni-cert-key"}
)

// uses returns the paths that args name. Of a flag given twice, the last counts.
func uses(args []argument, workingDir string) (found []use) {
	last := map[string]int{}
	for i, arg := range args {
		last[arg.Name] = i
	}
	for i, arg := range args {
		if last[arg.Name] != i && !slices.Contains(repeatedFlags, arg.Name) {
			continue
		}
		if _, hasCert := last["tls-cert-file"]; hasCert && arg.Name == "cert-dir" {
			continue // The component ignores it.
		}
		for _, file := range pathsIn(arg) {
			if !path.IsAbs(file) {
				file = path.Join("/", workingDir, file)
			}
			file = path.Clean(file)
			if !inside(file, "/dev") && !inside(file, "/proc") {
				found = append(found, use{
					flag: arg.Name, path: file, dir: strings.HasSuffix(arg.Name, "-dir"), write: slices.Contains(writtenFlags, arg.Name),
				})
			}
		}
	}
	return found
}

func pathsIn(arg argument) []string {
	switch {
	case arg.Value == "", arg.Value == "-", arg.Name == "runtime-config":
		return nil
	case strings.Contains(arg.Value, "$"):
		return nil // Known only when the container starts.
	case arg.Name == "tls-sni-cert-key":
		files, _, _ := strings.Cut(arg.Value, ":")
		return strings.Split(files, ",")
	case arg.Name == "log-outputs", arg.Name == "service-account-signing-endpoint":
		// These also take words, such as stderr, and abstract sockets.
		return slices.DeleteFunc(strings.Split(arg.Value, ","), func(s string) bool { return !path.IsAbs(s) })
	case pathFlag.MatchString(arg.Name), slices.Contains(writtenFlags, arg.Name):
		return []string{arg.Value}
	default:
		return nil
	}
}

// arguments returns the flags of a container, given as --name=value or --name value.
func arguments(container corev1.Container) (args []argument) {
	words := slices.Concat(container.Command, container.Args)
	if len(words) > 2 && strings.HasSuffix(words[0], "sh") && strings.HasPrefix(words[1], "-") && strings.HasSuffix(words[1], "c") {
		words = strings.Fields(strings.NewReplacer(`"`, "", `'`, "", "\\\n", " ").Replace(words[2]))
	}
	var variables []string
	for _, env := range container.Env {
		if env.ValueFrom == nil {
			variables = append(variables, "$("+env.Name+")", env.Value)
		}
	}
	expand := strings.NewReplacer(variables...)
	for i, word := range words {
		flag, ok := strings.CutPrefix(word, "--")
		if !ok {
			continue
		}
		name, value, joined := strings.Cut(flag, "=")
		if !joined && i+1 < len(words) && !strings.HasPrefix(words[i+1], "--") {
			value = words[i+1]
		}
		args = append(args, argument{Name: strings.ReplaceAll(name, "_", "-"), Value: expand.Replace(value)})
	}
	return args
}

// flags returns a component's extraArgs, after the flags with which kubeadm names files.
func (c *Config) flags(component string) (args []argument) {
	certs := func(pairs ...string) {
		for pair := range slices.Chunk(pairs, 2) {
			args = append(args, argument{pair[0], path.Join(c.certificatesDir, pair[1])})
		}
	}
	if component == ControllerManager || component == Scheduler {
		for _, name := range []string{"kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"} {
			args = append(args, argument{name, kubeconfigOf(component)})
		}
	}
	switch component {
	case APIServer:
		certs("client-ca-file", "ca.crt", "requestheader-client-ca-file", "front-proxy-ca.crt",
			"tls-cert-file", "apiserver.crt", "tls-private-key-file", "apiserver.key",
			"kubelet-client-certificate", "apiserver-kubelet-client.crt", "kubelet-client-key", "apiserver-kubelet-client.key",
			"proxy-client-cert-file", "front-proxy-client.crt", "proxy-client-key-file", "front-proxy-client.key",
			"service-account-key-file", "sa.pub", "service-account-signing-key-file", "sa.key")
		if c.externalEtcd == nil {
			certs("etcd-cafile", "etcd/ca.crt", "etcd-certfile", "apiserver-etcd-client.crt", "etcd-keyfile", "apiserver-etcd-client.key")
		}
		for _, file := range c.externalEtcd.files() {
			args = append(args, argument{"etcd-" + strings.ToLower(file.Name), file.Value})
		}
	case ControllerManager:
		certs("client-ca-file", "ca.crt", "requestheader-client-ca-file", "front-proxy-ca.crt", "root-ca-file", "ca.crt",
			"cluster-signing-cert-file", "ca.crt", "cluster-signing-key-file", "ca.key", "service-account-private-key-file", "sa.key")
	}
	extra := c.args[component]
	args = slices.DeleteFunc(args, func(arg argument) bool {
		return slices.ContainsFunc(extra, func(override argument) bool { return override.Name == arg.Name })
	})
	return append(args, extra...)
}
