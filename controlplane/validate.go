package controlplane

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

var pathTypes = []corev1.HostPathType{
	corev1.HostPathDirectoryOrCreate, corev1.HostPathDirectory, corev1.HostPathFileOrCreate, corev1.HostPathFile,
	corev1.HostPathSocket, corev1.HostPathCharDev, corev1.HostPathBlockDev,
}

// validate refuses what kubeadm would turn into a pod that cannot start.
func (c *Config) validate() error {
	errs := []error{absolute("certificatesDir", c.certificatesDir)}
	for _, file := range c.externalEtcd.files() {
		field := "etcd.external." + file.Name
		errs = append(errs, absolute(field, file.Value))
		if path.Dir(file.Value) == "/" {
			errs = append(errs, fmt.Errorf("%s: %q would mount the whole host; move it into a directory", field, file.Value))
		}
	}
	if dir, ok := c.flexVolumeDir(); ok {
		errs = append(errs, absolute("controllerManager.extraArgs: flex-volume-plugin-dir", dir))
	}
	for _, name := range slices.Sorted(maps.Keys(sections)) {
		for i, volume := range c.extraVolumes[name] {
			errs = append(errs, volume.validate(fmt.Sprintf("%s.extraVolumes[%d]", sections[name], i)))
		}
	}
	return errors.Join(errs...)
}

func (v ExtraVolume) validate(field string) error {
	errs := []error{absolute(field+".hostPath", v.HostPath), absolute(field+".mountPath", v.MountPath)}
	if len(validation.IsDNS1123Label(v.Name)) > 0 {
		errs = append(errs, fmt.Errorf("%s.name: %q is not a valid name: use up to 63 lower-case letters, digits and inner dashes",
			field, v.Name))
	}
	if v.PathType != corev1.HostPathUnset && !slices.Contains(pathTypes, v.PathType) {
		errs = append(errs, fmt.Errorf("%s.pathType: %q is not one of %v", field, v.PathType, pathTypes))
	}
	if path.IsAbs(v.HostPath) && climbs(v.HostPath) {
		errs = append(errs, fmt.Errorf(`%s.hostPath: %q must not contain ".."`, field, v.HostPath))
	}
	return errors.Join(errs...)
}

func absolute(field, value string) error {
	if !path.IsAbs(value) {
		return fmt.Errorf("%s: %q is not an absolute path", field, value)
	}
	return nil
}

// distinctPaths refuses two mounts at one path.
func (s mountSet) distinctPaths(section string) error {
	nameAt := map[string]string{}
	for _, mount := range s.sorted() {
		at := path.Clean(mount.MountPath)
		if other, taken := nameAt[at]; taken {
			return fmt.Errorf("%s.extraVolumes: %q and %q are both mounted at %q; give an entry a default's name to replace it",
				section, other, mount.Name, at)
		}
		nameAt[at] = mount.Name
	}
	return nil
}
