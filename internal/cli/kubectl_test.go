package cli

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/stowage/stowage/internal/testkit/must"
)

func TestAKubeconfigThatLeadsNowhereIsNotTakenForLocalhost(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	const context = "current-context: c\ncontexts: [{name: c, context: {cluster: prod}}]\n"
	for text, want := range map[string]string{
		"": "give --kubeconfig",
		context + "clusters: [{name: Prod, cluster: {server: 'https://prod.invalid'}}]": `no server for cluster "prod" of context "c"`,
		context + "clusters: [{name: prod, cluster: {}}]":                               `no server for cluster "prod"`,
		context + "clusters: [{name: prod, cluster: {server: '" + lastResort + "'}}]":   "",
	} {
		flags := addKubectlFlags(pflag.NewFlagSet("", pflag.ContinueOnError))
		flags.kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
		if err := os.WriteFile(flags.kubeconfig, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, _, err := kubectlTarget(flags); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s\nerror is %v, want %q", text, err, want)
		}
	}
}

func TestKubectlsFlagsReachTheClient(t *testing.T) {
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags := addKubectlFlags(set)
	empty := filepath.Join(t.TempDir(), "kubeconfig")
	must.Do(t, os.WriteFile(empty, nil, 0o600))
	must.Do(t, set.Parse([]string{
		"--kubeconfig", empty, "-s", "https://prod.invalid", "-n", "shop", "--token=t", "--cache-dir=/nowhere", "--request-timeout=3s",
		"--as=ops", "--as-group=a", "--as-group=b", "--as-user-extra=why=x=1", "--as-user-extra=why=y",
	}))
	config, namespace, err := kubectlTarget(flags)
	must.Do(t, err)
	as := config.Impersonate
	if config.Host != "https://prod.invalid" || namespace != "shop" || config.BearerToken != "t" || config.Timeout.Seconds() != 3 ||
		as.UserName != "ops" || !slices.Equal(as.Groups, []string{"a", "b"}) || !slices.Equal(as.Extra["why"], []string{"x=1", "y"}) {
		t.Errorf("namespace %q of %v", namespace, config)
	}
}
