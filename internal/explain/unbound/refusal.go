package unbound

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/stowage/stowage/internal/api"
	"github.com/stowage/stowage/internal/explain/remedy"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/explain/world"
)

const fsTypeKey = "csi.storage.k8s.io/fstype"

// CSI has no code for a capability that a driver lacks, so each driver has its own words for it.
var (
	refusesModes = regexp.MustCompile(`(?i)access ?modes?|multi[_ -]?node|Read(Write|Only)(Many|Once)|volume ?capabilit`)
	refusesBlock = regexp.MustCompile(`(?i)block (volume|mode|access)|volume ?mode|raw block`)
)

// misfit explains a refusal that the claim or the class brings about by what it asks for. failure is the provisioner's
// error, if it has reported one: what Stowage's own driver refuses is known beforehand.
func misfit(w *world.World, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, failure string) *report.Finding {
	provisioner := world.ProvisionerOf(class)
	finding := w.ClaimFinding(report.ProvisioningFailed, claim, report.RoleClaim, "")
	shared := slices.ContainsFunc(claim.Spec.AccessModes, func(mode corev1.PersistentVolumeAccessMode) bool {
		return mode == corev1.ReadWriteMany || mode == corev1.ReadOnlyMany
	})
	switch key := misspeltFSType(class); {
	case shared && (provisioner == api.Driver || refusesModes.MatchString(failure)):
		finding.Message = fmt.Sprintf("the claim asks for %s, and driver %s gives such a volume to one node at a time",
			world.Shape(claim.Spec.AccessModes, nil), provisioner)
		one := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
		finding.Fix(remedy.CorrectClaim(w, claim, "accessModes ReadWriteOnce", remedy.Set("/spec/accessModes", one)).
			Warn("Several pods can still share it, but only on one node."),
			report.Fix{Description: "if pods on several nodes need it, use the class of a shared filesystem, such as NFS or CephFS"})
	case world.IsBlock(claim.Spec.VolumeMode) && refusesBlock.MatchString(failure):
		finding.Message = fmt.Sprintf("the claim asks for volumeMode Block, which class %s does not give", class.Name)
		finding.Fix(report.Fix{Description: "use a class with raw devices, or a Filesystem claim under the pod's volumeMounts"})
	case key != "" && (provisioner == api.Driver || strings.HasPrefix(key, "csi.storage.k8s.io/") || strings.Contains(failure, key)):
		finding.Message = fmt.Sprintf("class %s has the parameter %s, and the filesystem is chosen by %s", class.Name, key, fsTypeKey)
		finding.At.Broken = report.RoleClass
		value := cmp.Or(class.Parameters[fsTypeKey], class.Parameters[key])
		finding.Fix(remedy.ChangeClass(w, class, fmt.Sprintf("%s: %s in place of %s", fsTypeKey, value, key),
			remedy.Remove(remedy.ParameterPath(key)), remedy.Set(remedy.ParameterPath(fsTypeKey), value)))
	default:
		return nil
	}
	if failure != "" {
		finding.Message += fmt.Sprintf("; provisioner %s reports: %s", provisioner, failure)
	}
	return finding
}

// misspeltFSType returns the parameter of a class that was meant to choose the filesystem, or "".
func misspeltFSType(class *storagev1.StorageClass) string {
	plain := strings.NewReplacer("csi.storage.k8s.io/", "", "-", "", "_", "")
	for _, key := range slices.Sorted(maps.Keys(class.Parameters)) {
		if word := strings.ToLower(plain.Replace(key)); key != fsTypeKey && (word == "fstype" || word == "filesystem") {
			return key
		}
	}
	return ""
}
