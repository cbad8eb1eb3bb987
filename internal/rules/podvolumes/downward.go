package podvolumes

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/stowage/stowage/internal/rules/amount"
)

func (r Resolver) downward(item corev1.DownwardAPIVolumeFile) (string, error) {
	switch {
	case item.FieldRef != nil:
		return podField(r.Pod, item.FieldRef.FieldPath)
	case item.ResourceFieldRef != nil:
		return r.resourceField(item.ResourceFieldRef)
	}
	return "", errors.New("it has neither fieldRef nor resourceFieldRef")
}

func podField(pod *corev1.Pod, field string) (string, error) {
	switch field {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "spec.nodeName":
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	}
	for prefix, values := range map[string]map[string]string{"metadata.labels": pod.Labels, "metadata.annotations": pod.Annotations} {
		if field == prefix {
			var lines []string
			for _, key := range slices.Sorted(maps.Keys(values)) {
				lines = append(lines, key+"="+strconv.Quote(values[key]))
			}
			return strings.Join(lines, "\n"), nil
		}
		if rest, ok := strings.CutPrefix(field, prefix+"['"); ok {
			if key, ok := strings.CutSuffix(rest, "']"); ok {
				return values[key], nil
			}
		}
	}
	return "", fmt.Errorf("this node does not serve the field %q", field)
}

// resourceField rounds up to the divisor. A container without a limit has that of the node.
func (r Resolver) resourceField(field *corev1.ResourceFieldSelector) (string, error) {
	all := containers(r.Pod)
	i := slices.IndexFunc(all, func(c *corev1.Container) bool { return c.Name == field.ContainerName })
	if i < 0 {
		return "", fmt.Errorf("the pod has no container %q", field.ContainerName)
	}
	list, rest, _ := strings.Cut(field.Resource, ".")
	name := corev1.ResourceName(rest)
	quantity := all[i].Resources.Requests[name]
	switch list {
	case "requests":
	case "limits":
		quantity = all[i].Resources.Limits[name]
		if quantity.IsZero() {
			node, err := r.node()
			if err != nil {
				return "", err
			}
			quantity = node.Status.Allocatable[name]
		}
	default:
		return "", fmt.Errorf("this node does not serve the resource %q", field.Resource)
	}
	var scale resource.Scale
	if name == corev1.ResourceCPU && field.Divisor.Sign() > 0 {
		scale = resource.Milli
	}
	value, valueErr := scaled(field.Resource, quantity, scale)
	divisor, divisorErr := scaled("the divisor", field.Divisor, scale)
	if err := cmp.Or(valueErr, divisorErr); err != nil {
		return "", err
	}
	return strconv.FormatFloat(math.Ceil(float64(value)/float64(max(divisor, 1))), 'f', 0, 64), nil
}

// scaled is ScaledValue for a quantity that anybody may have written.
func scaled(what string, quantity resource.Quantity, scale resource.Scale) (int64, error) {
	switch {
	case quantity.Sign() <= 0:
		return 0, nil
	case amount.Compare(quantity, *resource.NewScaledQuantity(math.MaxInt64, scale)) > 0:
		return 0, fmt.Errorf("%s is too large", what)
	}
	return quantity.ScaledValue(scale), nil
}
