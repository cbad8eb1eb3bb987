package provisioning

import (
	"fmt"
	"maps"
	"os" //nolint:depguard // Only for Expand, which works on strings.
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

// ReservedPrefix begins the class parameters that are meant for Kubernetes and not for the driver.
const ReservedPrefix = "csi.storage.k8s.io/"

// SecretRef resolves the class parameters csi.storage.k8s.io/PURPOSE-secret-name and
// -secret-namespace, and returns nil if there are none.
//
// Both may hold ${token}s. The namespace may use only tokens that end in ".namespace", and the
// names of cluster-wide objects: any other is chosen by a user, who could then reach the secrets
// of another namespace.
func SecretRef(parameters map[string]string, purpose string, tokens map[string]string) (*corev1.SecretReference, error) {
	stem := ReservedPrefix + purpose + "-secret-"
	return resolveSecret(parameters, stem+"name", stem+"namespace", tokens)
}

func resolveSecret(parameters map[string]string, nameKey, namespaceKey string, tokens map[string]string) (*corev1.SecretReference, error) {
	_, hasName := parameters[nameKey]
	_, hasNamespace := parameters[namespaceKey]
	switch {
	case !hasName && !hasNamespace:
		return nil, nil
	case !hasName || !hasNamespace:
		return nil, fmt.Errorf("parameters %s and %s must be given together", nameKey, namespaceKey)
	}

	trusted := maps.Clone(tokens)
	maps.DeleteFunc(trusted, func(token, _ string) bool {
		return !strings.HasSuffix(token, ".namespace") && token != "pv.name" && !strings.HasSuffix(token, "snapshotcontent.name")
	})
	namespace, err := expand(parameters[namespaceKey], trusted, validation.IsDNS1123Label)
	if err != nil {
		return nil, fmt.Errorf("parameter %s: %w", namespaceKey, err)
	}
	name, err := expand(parameters[nameKey], tokens, validation.IsDNS1123Subdomain)
	if err != nil {
		return nil, fmt.Errorf("parameter %s: %w", nameKey, err)
	}
	return &corev1.SecretReference{Namespace: namespace, Name: name}, nil
}

func expand(template string, tokens map[string]string, faults func(string) []string) (string, error) {
	var unknown []string
	value := os.Expand(template, func(token string) string {
		value, ok := tokens[token]
		if !ok {
			unknown = append(unknown, token)
		}
		return value
	})
	if len(unknown) > 0 {
		return "", fmt.Errorf("%q uses tokens that are unknown or not allowed here: %q", template, unknown)
	}
	if len(faults(value)) > 0 {
		return "", fmt.Errorf("%q gives %q, which is not a valid name", template, value)
	}
	return value, nil
}

// secretPurposes maps each use of a secret to the stem of its old, unprefixed parameters.
var secretPurposes = map[string]string{
	"provisioner":        "csiProvisionerSecret",
	"controller-publish": "csiControllerPublishSecret",
	"node-stage":         "csiNodeStageSecret",
	"node-publish":       "csiNodePublishSecret",
	"controller-expand":  "",
	"node-expand":        "",
	"controller-modify":  "",
}

// volumeSecret resolves one of a storage class's secrets, falling back on the class's default.
func volumeSecret(parameters map[string]string, purpose string, tokens map[string]string) (*corev1.SecretReference, error) {
	ref, err := SecretRef(parameters, purpose, tokens)
	if err != nil {
		return nil, err
	}
	if stem := secretPurposes[purpose]; stem != "" {
		old, err := resolveSecret(parameters, stem+"Name", stem+"Namespace", tokens)
		switch {
		case err != nil:
			return nil, err
		case old != nil && ref != nil:
			return nil, fmt.Errorf("parameters %sName and %s%s-secret-name exclude each other", stem, ReservedPrefix, purpose)
		case old != nil:
			return old, nil
		}
	}
	if ref != nil {
		return ref, nil
	}
	return resolveSecret(parameters, ReservedPrefix+"secret-name", ReservedPrefix+"secret-namespace", tokens)
}

func claimTokens(volumeName, namespace, name string, annotations map[string]string) map[string]string {
	tokens := map[string]string{"pv.name": volumeName, "pvc.namespace": namespace, "pvc.name": name}
	for key, value := range annotations {
		tokens["pvc.annotations['"+key+"']"] = value
	}
	return tokens
}

// DeletionSecret returns the secret for deleting a volume: the one recorded on it, or for a volume
// older than that record the one that its class's parameters name.
func DeletionSecret(volume *corev1.PersistentVolume, classParameters map[string]string) (*corev1.SecretReference, error) {
	name, recorded := volume.Annotations[annDeletionSecretName]
	switch claim := volume.Spec.ClaimRef; {
	case recorded && name != "":
		return &corev1.SecretReference{Namespace: volume.Annotations[annDeletionSecretNamespace], Name: name}, nil
	case recorded || claim == nil:
		return nil, nil
	default:
		return volumeSecret(classParameters, "provisioner", claimTokens(volume.Name, claim.Namespace, claim.Name, nil))
	}
}

// ModifySecret returns the secret for modifying a CSI volume, or nil.
func ModifySecret(volume *corev1.PersistentVolume) *corev1.SecretReference {
	ref := corev1.SecretReference{Name: volume.Annotations[annModifySecretName], Namespace: volume.Annotations[annModifySecretNamespace]}
	if ref.Name == "" || ref.Namespace == "" {
		return volume.Spec.CSI.ControllerExpandSecretRef
	}
	return &ref
}
