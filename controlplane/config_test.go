package controlplane_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/controlplane"
	"github.com/stowage/stowage/internal/testkit/must"
)

const header = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n"

func read(body string) (*controlplane.Config, error) {
	return controlplane.ReadConfig("c.yaml", strings.NewReader(header+body))
}

func TestMountsFollowTheKubernetesVersion(t *testing.T) {
	root := t.TempDir()
	must.Do(t, os.MkdirAll(filepath.Join(root, "etc/pki/ca-trust"), 0o755))
	const (
		wide   = "ca-certs etc-pki flexvolume-dir k8s-certs kubeconfig"
		narrow = "ca-certs etc-pki-ca-trust flexvolume-dir k8s-certs kubeconfig"
	)
	for version, want := range map[string]string{
		"v1.30.14": wide, "1.29.0": wide, "stable-1.30": wide, "ci/latest-1.28": wide, "v1.30.2-eks-1-30-9": wide,
		"v1.31.0": narrow, "v1.31.0-rc.1": narrow, "stable-1": narrow, "": narrow,
		"v1.36.0": "ca-certs etc-pki-ca-trust k8s-certs kubeconfig",
	} {
		mounts := must.Get(must.Get(read("kubernetesVersion: '" + version + "'"))(t).Mounts(root))(t)
		if got := names(mounts[controlplane.ControllerManager]); got != want {
			t.Errorf("%q: mounts are %s, want %s", version, got, want)
		}
	}
}

func TestEtcdDirectoriesAreJudgedAgainstTheFinalMounts(t *testing.T) {
	for name, test := range map[string]struct{ body, want string }{
		"nested":         {"etcd: {external: {caFile: /a/b/ca, certFile: /a-b/c, keyFile: /a/k}}", "0=/a 1=/a-b"},
		"absent store":   {"etcd: {external: {caFile: /etc/pki/tls/certs/ca}}", "0=/etc/pki/tls/certs"},
		"under an extra": {"etcd: {external: {caFile: /a/b/ca}}\napiServer: {extraVolumes: [{name: a, hostPath: /a, mountPath: /a/}]}", ""},
		"replaced default": {"etcd: {external: {caFile: /etc/ssl/certs/ca}}\n" +
			"apiServer: {extraVolumes: [{name: ca-certs, hostPath: /a, mountPath: /a}]}", "0=/etc/ssl/certs"},
		"name taken": {"etcd: {external: {caFile: /b/ca}}\n" +
			"apiServer: {extraVolumes: [{name: etcd-certs-0, hostPath: /a, mountPath: /a}]}", "0=/a 1=/b"},
	} {
		var got []string
		for _, mount := range must.Get(must.Get(read(test.body))(t).Mounts(t.TempDir()))(t)[controlplane.APIServer].VolumeMounts {
			if n, ok := strings.CutPrefix(mount.Name, "etcd-certs-"); ok {
				got = append(got, n+"="+mount.MountPath)
			}
		}
		if strings.Join(got, " ") != test.want {
			t.Errorf("%s: got %v, want %s", name, got, test.want)
		}
	}
}

func TestBadConfigurationsAreRefusedByField(t *testing.T) {
	for body, want := range map[string]string{
		"scheduler: {extraVolumes: [{name: A_b, hostPath: /a, mountPath: /a}]}":                 "scheduler.extraVolumes[0].name",
		"scheduler: {extraVolumes: [{name: a, hostPath: a, mountPath: /a}]}":                    "scheduler.extraVolumes[0].hostPath",
		"scheduler: {extraVolumes: [{name: a, hostPath: /a/../b, mountPath: /a}]}":              "scheduler.extraVolumes[0].hostPath",
		"scheduler: {extraVolumes: [{name: a, hostPath: /a}]}":                                  "scheduler.extraVolumes[0].mountPath",
		"scheduler: {extraVolumes: [{name: a, hostPath: /a, mountPath: /a, pathType: Folder}]}": "scheduler.extraVolumes[0].pathType",
		"apiServer: {extraVolumes: [{name: a, hostPath: /a, mountPath: /etc/ssl/certs/}]}":      `"a" and "ca-certs" are both mounted`,
		"apiServer: {extraArgs: {a: b}}":                                                        "apiServer.extraArgs",
		"certificatesDir: pki":                                                                  "certificatesDir",
		"etcd: {external: {keyFile: k.key}}":                                                    "etcd.external.keyFile",
		"etcd: {external: {keyFile: /k.key}}":                                                   "the whole host",
		"kubernetesVersion: newest":                                                             "kubernetesVersion",
		"---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfig":                          "did you mean",
		"---\n" + header: "holds 2",
	} {
		config, err := read(body)
		if err == nil {
			_, err = config.Mounts(t.TempDir())
		}
		if err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "c.yaml: ") {
			t.Errorf("%s: error is %v, want c.yaml and %s", body, err, want)
		}
	}
}

func TestCheckPodReadsFlagsInEveryForm(t *testing.T) {
	for command, want := range map[string][]string{
		"--audit-log-path /ro/a.log": {
			"--audit-log-path writes /ro/a.log, but the mount ro is read-only",
		},
		"--audit-log-path=/ro/rw/a.log --audit-policy-file=/ro/p":         nil,
		"--audit-log-path=- --runtime-config=api/all=true --cloud-config": nil,
		"--audit-log-path=/dev/stdout --etcd-prefix=/registry":            nil,
		"--oidc_ca_file=/ro2/ca":                                          {"--oidc-ca-file names /ro2/ca, but no mount covers it"},
		"--oidc-ca-file=/x/ca --oidc-ca-file=/ro/ca":                      nil,
		"--oidc-ca-file=/ro/../x/ca":                                      {"--oidc-ca-file names /x/ca, but no mount covers it"},
		"--oidc-ca-file=$(DIR)/ca --peer-ca-file=$(LATER)/ca":             {"--oidc-ca-file names /env/ca, but no mount covers it"},
		"--tls-sni-cert-key=/ro/c,/x/k:a.example,b.example":               {"--tls-sni-cert-key names /x/k, but no mount covers it"},
		"--service-account-key-file=/x/a --service-account-key-file=/ro/b": {
			"--service-account-key-file names /x/a, but no mount covers it",
		},
	} {
		for _, words := range [][]string{strings.Fields("kube-apiserver " + command), {"/bin/sh", "-c", "exec kube-apiserver " + command}} {
			problems, _ := controlplane.CheckPod(&corev1.Pod{Spec: corev1.PodSpec{
				Volumes: []corev1.Volume{{Name: "ro"}, {Name: "rw"}},
				Containers: []corev1.Container{{
					Name: "kube-apiserver", Command: words, Env: []corev1.EnvVar{{Name: "DIR", Value: "/env"}},
					VolumeMounts: []corev1.VolumeMount{{Name: "rw", MountPath: "/ro/rw"}, {Name: "ro", MountPath: "/ro", ReadOnly: true}},
				}},
			}})
			var got []string
			for _, problem := range problems {
				got = append(got, problem.String())
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("%q:\n%s", words, diff)
			}
		}
	}
}

func TestAFixNeverOpensUpKubeadmsCredentials(t *testing.T) {
	config := must.Get(read("apiServer: {extraArgs: [{name: audit-log-path, value: /etc/kubernetes/pki/a.log}, " +
		"{name: audit-policy-file, value: /etc/kubernetes/p.yaml}]}"))(t)
	problems := must.Get(config.Check(t.TempDir()))(t)
	if len(problems) != 2 {
		t.Fatalf("problems are %v, want two", problems)
	}
	for _, problem := range problems {
		if problem.Fix.HostPath != problem.Path {
			t.Errorf("the fix for %s mounts %s", problem.Path, problem.Fix.HostPath)
		}
	}
}

func FuzzReadConfig(f *testing.F) {
	f.Add("etcd: {external: {caFile: /a/ca, certFile: /a2/c}}\napiServer: {extraArgs: [{name: audit-log-path, value: /a/l}], " +
		"extraVolumes: [{name: a, hostPath: /b, mountPath: /c}]}")
	f.Add("kubernetesVersion: ci/latest-1.30\netcd: {local: {extraArgs: [{name: log-outputs, value: 'stderr,/l/e'}]}}")
	root := f.TempDir()
	f.Fuzz(func(t *testing.T, body string) {
		config, err := read(body)
		if err != nil {
			return
		}
		if _, err := config.Mounts(root); err != nil {
			return
		}
		must.Get(config.Patch(root))(t)
		for _, problem := range must.Get(config.Check(root))(t) {
			if !strings.HasPrefix(problem.Path, problem.Fix.MountPath) {
				t.Errorf("the fix %+v does not cover %s", problem.Fix, problem.Path)
			}
		}
	})
}

func FuzzTheFixesOfAPodLeaveNoProblem(f *testing.F) {
	f.Add("--audit-log-path /ro/a/a.log --audit-policy-file=/etc/kubernetes/p "+
		"--tls-sni-cert-key=/c,/x/k:a.example --oidc_ca_file=$(DIR)/ca --cert-dir=certs", true)
	f.Add("--log-outputs=stderr,/ro/l --data-dir=/ro", false)
	f.Fuzz(func(t *testing.T, flags string, inShell bool) {
		pod := &corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{{Name: "ro"}}, Containers: []corev1.Container{{
			Name: "kube-apiserver", Command: strings.Split(flags, " "), Env: []corev1.EnvVar{{Name: "DIR", Value: "/env"}},
			VolumeMounts: []corev1.VolumeMount{{Name: "ro", MountPath: "/ro", ReadOnly: true}},
		}}}}
		container := &pod.Spec.Containers[0]
		if inShell {
			container.Command = []string{"sh", "-c", flags}
		}
		problems, _ := controlplane.CheckPod(pod)
		for _, problem := range problems {
			fix := problem.Fix
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: fix.Name})
			container.VolumeMounts = append(slices.DeleteFunc(container.VolumeMounts,
				func(m corev1.VolumeMount) bool { return m.Name == fix.Name }),
				corev1.VolumeMount{Name: fix.Name, MountPath: fix.MountPath, ReadOnly: fix.ReadOnly})
		}
		if left, _ := controlplane.CheckPod(pod); len(left) > 0 {
			t.Errorf("after the fixes for %+v, these are left: %+v", problems, left)
		}
	})
}
