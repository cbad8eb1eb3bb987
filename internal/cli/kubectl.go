package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/stowage/stowage/internal/version"
)

// lastResort is where kubectl goes when its configuration leads to no server.
const lastResort = "http://localhost:8080"

// kubectlFlags are kubectl's flags for reaching a cluster. The library that kubectl takes them from
// would link kustomize, and with it Go's plugin package, which makes the linker keep every symbol.
type kubectlFlags struct {
	clientcmd.ConfigOverrides
	kubeconfig string
}

// addKubectlFlags names the flag for impersonation --as-user where the command has an --as of its own.
func addKubectlFlags(set *pflag.FlagSet) *kubectlFlags {
	flags := &kubectlFlags{ConfigOverrides: clientcmd.ConfigOverrides{ClusterDefaults: clientcmd.ClusterDefaults}}
	names := clientcmd.RecommendedConfigOverrideFlags("")
	auth := &names.AuthOverrideFlags
	auth.Username, auth.Password = clientcmd.FlagInfo{}, clientcmd.FlagInfo{}
	if set.Lookup(auth.Impersonate.LongName) != nil {
		auth.Impersonate.LongName = "as-user"
	}
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	clientcmd.BindOverrideFlags(&flags.ConfigOverrides, set, names)
	set.StringVar(&flags.kubeconfig, "kubeconfig", "", "Path to the kubeconfig file")
	set.String("cache-dir", "", "Accepted as in kubectl; nothing is cached")
	extra := map[string][]string{}
	set.Func("as-user-extra", "KEY=VALUE to impersonate for the operation; repeatable", func(pair string) error {
		if key, value, ok := strings.Cut(pair, "="); ok {
			extra[key] = append(extra[key], value)
			flags.AuthInfo.ImpersonateUserExtra = extra
		}
		return nil
	})
	return flags
}

// clusterFlags returns those of kubectl's flags that lead to the cluster. Credentials stay out of suggested commands.
func clusterFlags(cmd *cobra.Command) (flags []string) {
	for _, name := range []string{"kubeconfig", "context", "cluster", "user", "server"} {
		if flag := cmd.Flag(name); flag.Changed {
			flags = append(flags, "--"+name+"="+flag.Value.String())
		}
	}
	return flags
}

// kubectlTarget returns the cluster and namespace that kubectl would use. It
// fails where kubectl would take its last resort.
func kubectlTarget(flags *kubectlFlags) (_ *rest.Config, namespace string, _ error) {
	files := clientcmd.NewDefaultClientConfigLoadingRules()
	files.ExplicitPath, files.DefaultClientConfig = flags.kubeconfig, &clientcmd.DefaultClientConfig
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(files, &flags.ConfigOverrides)
	config, err := loader.ClientConfig()
	if err == nil {
		namespace, _, err = loader.Namespace()
	}
	if err != nil {
		return nil, "", fmt.Errorf("find the cluster: %w", err)
	}
	if raw, err := loader.RawConfig(); err == nil && config.Host == lastResort && flags.ClusterInfo.Server == "" {
		if err := namesServer(raw, cmp.Or(flags.CurrentContext, raw.CurrentContext), flags.Context.Cluster); err != nil {
			return nil, "", fmt.Errorf("find the cluster: %w", err)
		}
	}
	config.UserAgent = "stowage/" + version.String()
	return config, namespace, nil
}

func namesServer(config clientcmdapi.Config, context, cluster string) error {
	if named := config.Contexts[context]; named != nil {
		cluster = cmp.Or(cluster, named.Cluster)
	}
	switch found := config.Clusters[cluster]; {
	case found != nil && found.Server != "":
		return nil
	case context == "" && cluster == "":
		return errors.New("give --kubeconfig or --context, or set KUBECONFIG")
	default:
		return fmt.Errorf("the kubeconfig has no server for cluster %q of context %q", cluster, context)
	}
}
