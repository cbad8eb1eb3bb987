package controlplane

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/manifest"
)

// The components, by the names of their pods and containers.
const (
	APIServer         = "kube-apiserver"
	ControllerManager = "kube-controller-manager"
	Scheduler         = "kube-scheduler"

	etcd = "etcd"
)

// sections maps a component to its key in a ClusterConfiguration.
var sections = map[string]string{APIServer: "apiServer", ControllerManager: "controllerManager", Scheduler: "scheduler"}

// Config is a kubeadm ClusterConfiguration. Get one from [ReadConfig].
type Config struct {
	// Warnings tell of unknown fields, which kubeadm ignores too.
	Warnings []string

	source          string
	minor           int
	certificatesDir string
	externalEtcd    *externalEtcd
	etcdDataDir     string
	args            map[string][]argument
	extraVolumes    map[string][]ExtraVolume
}

// ExtraVolume is an entry of a component's extraVolumes.
type ExtraVolume struct {
	Name      string              `json:"name"`
	HostPath  string              `json:"hostPath"`
	MountPath string              `json:"mountPath"`
	ReadOnly  bool                `json:"readOnly"`
	PathType  corev1.HostPathType `json:"pathType,omitempty"`
}

// ReadConfig finds the ClusterConfiguration (v1beta3 or v1beta4) among the YAML
// or JSON documents of r, or inside the kubeadm-config ConfigMap. Errors call
// the input source.
func ReadConfig(source string, r io.Reader) (*Config, error) {
	objects, err := manifest.Parse(source, r)
	if err != nil {
		return nil, err
	}
	found, err := clusterConfigurations(objects)
	if err != nil {
		return nil, err
	}
	switch {
	case len(found) == 1:
		return decodeConfig(found[0])
	case len(found) > 1:
		return nil, fmt.Errorf("%s: holds %d ClusterConfigurations, want one", source, len(found))
	case slices.ContainsFunc(objects, func(o manifest.Object) bool { return isKubeadm(o, "InitConfiguration") }):
		// kubeadm init takes this file, and defaults the rest.
		return newConfig(source, clusterConfiguration[[]argument]{}, slices.Clone)
	case len(objects) == 0:
		return nil, fmt.Errorf("%s: is empty", source)
	default:
		return nil, fmt.Errorf("%s: holds no ClusterConfiguration, InitConfiguration or kubeadm-config ConfigMap; it starts with %q",
			source, objects[0])
	}
}

func isKubeadm(o manifest.Object, kind string) bool {
	return o.GVK.Group == "kubeadm.k8s.io" && o.GVK.Kind == kind
}

// misspelt spots a ClusterConfiguration that would be passed over, leaving the defaults in its place.
func misspelt(o manifest.Object) bool {
	others := []string{"InitConfiguration", "JoinConfiguration", "ResetConfiguration", "UpgradeConfiguration"}
	return strings.HasPrefix(o.GVK.Group, "kubeadm.") &&
		(o.GVK.Kind == "ClusterConfiguration" || o.GVK.Group == "kubeadm.k8s.io" && !slices.Contains(others, o.GVK.Kind))
}

func clusterConfigurations(objects []manifest.Object) ([]manifest.Object, error) {
	var found []manifest.Object
	for _, object := range objects {
		candidates := []manifest.Object{object}
		if object.GVK == corev1.SchemeGroupVersion.WithKind("ConfigMap") {
			var configMap corev1.ConfigMap
			err := object.DecodeKnown(&configMap)
			if err != nil {
				return nil, err
			}
			text, ok := configMap.Data["ClusterConfiguration"]
			if !ok {
				continue
			}
			candidates, err = manifest.Parse(object.Source+": data.ClusterConfiguration", strings.NewReader(text))
			if err != nil {
				return nil, err
			}
		}
		for _, candidate := range candidates {
			if isKubeadm(candidate, "ClusterConfiguration") {
				found = append(found, candidate)
			} else if misspelt(candidate) {
				return nil, candidate.Errorf("did you mean apiVersion kubeadm.k8s.io/v1beta4, kind ClusterConfiguration?")
			}
		}
	}
	return found, nil
}

func decodeConfig(object manifest.Object) (*Config, error) {
	switch object.GVK.Version {
	case "v1beta3":
		return decodeVersion(object, func(byName map[string]string) (args []argument) {
			for _, name := range slices.Sorted(maps.Keys(byName)) {
				args = append(args, argument{Name: name, Value: byName[name]})
			}
			return args
		})
	case "v1beta4":
		return decodeVersion(object, slices.Clone[[]argument])
	default:
		return nil, object.Errorf("apiVersion: %q is neither v1beta3 nor v1beta4; convert it with kubeadm config migrate",
			object.GVK.Version)
	}
}

func decodeVersion[Args extraArgs](object manifest.Object, list func(Args) []argument) (*Config, error) {
	var document clusterConfiguration[Args]
	if err := object.DecodeKnown(&document); err != nil {
		return nil, err
	}
	config, err := newConfig(object.Source, document, list)
	if err != nil {
		return nil, err
	}
	if err := object.Decode(new(clusterConfiguration[Args])); err != nil {
		config.Warnings = strings.Split(err.Error(), "\n")
	}
	return config, nil
}

func newConfig[Args extraArgs](source string, document clusterConfiguration[Args], list func(Args) []argument) (*Config, error) {
	config := &Config{
		source:          source,
		certificatesDir: cmp.Or(document.CertificatesDir, "/etc/kubernetes/pki"),
		externalEtcd:    document.Etcd.External,
		etcdDataDir:     cmp.Or(document.Etcd.Local.DataDir, "/var/lib/etcd"),
		args: map[string][]argument{
			APIServer:         list(document.APIServer.ExtraArgs),
			ControllerManager: list(document.ControllerManager.ExtraArgs),
			Scheduler:         list(document.Scheduler.ExtraArgs),
			etcd:              list(document.Etcd.Local.ExtraArgs),
		},
		extraVolumes: map[string][]ExtraVolume{
			APIServer:         document.APIServer.ExtraVolumes,
			ControllerManager: document.ControllerManager.ExtraVolumes,
			Scheduler:         document.Scheduler.ExtraVolumes,
		},
	}
	var err error
	config.minor, err = minorVersion(document.KubernetesVersion)
	if err != nil {
		return nil, config.invalid(err)
	}
	if err := config.validate(); err != nil {
		return nil, config.invalid(err)
	}
	return config, nil
}

func (c *Config) invalid(err error) error {
	return fmt.Errorf("%s: ClusterConfiguration: %w", c.source, err)
}
