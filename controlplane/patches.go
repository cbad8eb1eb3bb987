package controlplane

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

// PatchFile is a name under which kubeadm, given --patches, applies the result
// of [Config.Patch].
const PatchFile = APIServer + "-stowage+strategic.yaml"

// Patch returns the strategic merge patch that turns kubeadm's API server
// mounts into those of [Config.Mounts], or nil if they already agree. The other
// components never need one.
func (c *Config) Patch(hostRoot string) ([]byte, error) {
	wanted, err := c.Mounts(hostRoot)
	if err != nil {
		return nil, err
	}
	made, err := c.plan(hostRoot, c.addEtcdDirsAsKubeadm)
	if err != nil {
		return nil, err
	}
	want, have := wanted[APIServer], made[APIServer].mounts()
	if reflect.DeepEqual(want, have) {
		return nil, nil
	}
	container := listPatch("volumeMounts", "mountPath", have.VolumeMounts, want.VolumeMounts,
		func(m corev1.VolumeMount) string { return m.MountPath })
	container["name"] = APIServer
	spec := listPatch("volumes", "name", have.Volumes, want.Volumes, func(v corev1.Volume) string { return v.Name })
	spec["containers"] = []patch{container}
	text, err := yaml.Marshal(patch{"spec": spec})
	if err != nil {
		return nil, fmt.Errorf("encode patch: %w", err)
	}
	return append([]byte("# Written by stowage control-plane mounts. Write it again when the configuration changes.\n"), text...), nil
}

// patch mixes fields with directives, so it has no Go type.
type patch map[string]any

// listPatch names only the items that differ, so that it composes with a user's
// own patches. It deletes and adds, where strategicpatch.CreateTwoWayMergePatch
// would edit, because kubeadm can make two mounts with one merge key.
func listPatch[T any](field, mergeKey string, have, want []T, key func(T) string) patch {
	holds := func(list []T, item T) bool {
		return slices.ContainsFunc(list, func(other T) bool { return reflect.DeepEqual(item, other) })
	}
	var items, order []any
	deleted := map[string]bool{}
	for _, item := range have {
		if !holds(want, item) {
			deleted[key(item)] = true
			items = append(items, patch{mergeKey: key(item), "$patch": "delete"})
		}
	}
	var added []any
	for _, item := range want {
		order = append(order, patch{mergeKey: key(item)})
		if deleted[key(item)] || !holds(have, item) {
			added = append(added, item)
		}
	}
	return patch{field: append(added, items...), "$setElementOrder/" + field: order}
}

// addEtcdDirsAsKubeadm predicts kubeadm. It compares string prefixes, and does
// so against the default mounts, whether or not the pod ends up with them.
func (c *Config) addEtcdDirsAsKubeadm(set mountSet) {
	prefixes := append(c.trustStores(), systemCerts, c.certificatesDir)
	n := 0
	for _, dir := range c.etcdDirs() {
		if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(dir, prefix) }) {
			continue
		}
		prefixes = append(prefixes, dir)
		if _, replaced := set[etcdMountName(n)]; !replaced {
			set.add(directory(etcdMountName(n), dir))
		}
		n++
	}
}
