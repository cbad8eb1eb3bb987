//go:build linux

package node

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/stowage/stowage/internal/endpoint"
	"github.com/stowage/stowage/internal/node/apiclient"
	"github.com/stowage/stowage/internal/rules/amount"
)

func (o Options) check() error {
	if faults := validation.IsDNS1123Subdomain(o.NodeName); len(faults) > 0 {
		return fmt.Errorf("--node-name %q is invalid: %s", o.NodeName, faults[0])
	}
	if o.StateDir == "" {
		return errors.New("--state-dir is empty")
	}
	if o.MaxPods < 0 || o.CSITimeout < 0 {
		return errors.New("--max-pods and --csi-timeout cannot be negative")
	}
	for _, path := range o.AllowedHostPaths {
		if !filepath.IsAbs(path) {
			return fmt.Errorf("--allow-host-path %q is not an absolute path", path)
		}
	}
	if o.MetricsAddress != "" && !endpoint.OnLoopback(o.MetricsAddress) {
		return fmt.Errorf("--metrics-address %q must be on loopback, such as 127.0.0.1:9810: "+
			"the metrics name claims, and are not authenticated", o.MetricsAddress)
	}
	if _, err := o.capacity(); err != nil {
		return err
	}
	if o.StatsAddress != "" && !strings.HasPrefix(o.StatsAddress, "127.0.0.1:") {
		return fmt.Errorf("--stats-address %q must be on 127.0.0.1, such as 127.0.0.1:0 for any port", o.StatsAddress)
	}
	return metavalidation.ValidateLabels(o.Labels, field.NewPath("--node-labels")).ToAggregate()
}

func (o Options) capacity() (corev1.ResourceList, error) {
	capacity := corev1.ResourceList{}
	for name, text := range o.Capacity {
		quantity, err := amount.Parse(text)
		if err != nil || quantity.Sign() < 0 || len(validation.IsQualifiedName(name)) > 0 {
			return nil, fmt.Errorf("--capacity %q is not a resource and its quantity, such as memory=64Gi", name+"="+text)
		}
		capacity[corev1.ResourceName(name)] = quantity
	}
	return capacity, nil
}

// ParseTaint reads a taint in kubectl's form, KEY[=VALUE]:EFFECT.
func ParseTaint(text string) (corev1.Taint, error) {
	pair, effect, _ := strings.Cut(text, ":")
	key, value, _ := strings.Cut(pair, "=")
	taint := corev1.Taint{Key: key, Value: value, Effect: corev1.TaintEffect(effect)}
	switch taint.Effect {
	case corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute:
	default:
		return taint, fmt.Errorf("taint %q must end in :NoSchedule, :PreferNoSchedule or :NoExecute", text)
	}
	if faults := append(validation.IsQualifiedName(key), validation.IsValidLabelValue(value)...); len(faults) > 0 {
		return taint, fmt.Errorf("taint %q is invalid: %s", text, faults[0])
	}
	return taint, nil
}

func describeMachine(options Options, stateDir string) (apiclient.Node, error) {
	var memory unix.Sysinfo_t
	var kernel unix.Utsname
	var disk unix.Statfs_t
	given, err := options.capacity()
	if err := errors.Join(err, unix.Sysinfo(&memory), unix.Uname(&kernel), unix.Statfs(stateDir, &disk)); err != nil {
		return apiclient.Node{}, fmt.Errorf("describe this machine: %w", err)
	}
	capacity := corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewQuantity(int64(runtime.NumCPU()), resource.DecimalSI),
		corev1.ResourceMemory:           *resource.NewQuantity(int64(memory.Totalram)*int64(memory.Unit), resource.BinarySI),
		corev1.ResourceEphemeralStorage: *resource.NewQuantity(int64(disk.Blocks*uint64(disk.Bsize)), resource.BinarySI),
		corev1.ResourcePods:             *resource.NewQuantity(cmp.Or(options.MaxPods, DefaultMaxPods), resource.DecimalSI),
	}
	maps.Copy(capacity, given)
	return apiclient.Node{
		Name: options.NodeName, Labels: options.Labels, Taints: options.Taints, Capacity: capacity,
		Info: corev1.NodeSystemInfo{
			OperatingSystem: runtime.GOOS, Architecture: runtime.GOARCH, KernelVersion: unix.ByteSliceToString(kernel.Release[:]),
		},
	}, nil
}
