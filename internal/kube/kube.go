// Package kube finds the cluster and names the API types that Stowage uses.
package kube

import (
	"fmt"
	"os"
	"path/filepath"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/version"
)

// Scheme holds the built-in types, snapshots, custom resource definitions and Stowage's own kinds.
var Scheme = newScheme()

func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(
		clientscheme.AddToScheme, snapshotv1.AddToScheme, groupv1.AddToScheme, apiextensionsv1.AddToScheme, api.AddToScheme)
	utilruntime.Must(builder.AddToScheme(scheme))
	return scheme
}

// Load returns the configuration for one of Stowage's servers: from the given
// kubeconfig, else $KUBECONFIG, else the pod's service account. It never reads
// ~/.kube/config, so a server cannot take over a cluster by accident.
func Load(kubeconfig, component string) (*rest.Config, error) {
	rules := &clientcmd.ClientConfigLoadingRules{
		ExplicitPath: kubeconfig, Precedence: filepath.SplitList(os.Getenv(clientcmd.RecommendedConfigPathEnvVar)),
	}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("find the cluster: give --kubeconfig or set %s, or run in a pod", clientcmd.RecommendedConfigPathEnvVar)
	}
	if err != nil {
		return nil, fmt.Errorf("find the cluster: %w", err)
	}
	config.UserAgent = "stowage-" + component + "/" + version.String()
	return config, nil
}
