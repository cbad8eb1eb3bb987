package adopt

import (
	"cmp"
	"fmt"
	"net"
	"path"
	"reflect"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/endpoint"
)

const containerName = "stowage"

func isStowage(c corev1.Container) bool { return c.Name == containerName }

func (p *plan) container() (corev1.Container, error) {
	args, err := p.arguments()
	if err != nil {
		return corev1.Container{}, err
	}
	c := corev1.Container{Name: containerName, Image: p.in.Image, Args: args, Resources: p.resources(), SecurityContext: p.security()}
	for _, s := range p.sidecars {
		for _, mount := range s.VolumeMounts {
			taken := func(other corev1.VolumeMount) bool { return path.Clean(other.MountPath) == path.Clean(mount.MountPath) }
			if !slices.ContainsFunc(c.VolumeMounts, taken) {
				c.VolumeMounts = append(c.VolumeMounts, mount)
			}
		}
	}
	p.addEndpoints(&c)
	err = p.addEnvironment(&c)
	return c, err
}

// addEnvironment keeps all variables, since one may be for a library: a proxy, a kubeconfig, a time zone.
func (p *plan) addEnvironment(c *corev1.Container) error {
	var needed []string
	for _, arg := range c.Args {
		needed = append(needed, references(arg)...)
	}
	c.Env = []corev1.EnvVar{{
		Name: ownNamespace, ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.namespace"}},
	}}
	for _, s := range p.sidecars {
		for _, from := range s.EnvFrom {
			if !slices.ContainsFunc(c.EnvFrom, func(other corev1.EnvFromSource) bool { return reflect.DeepEqual(from, other) }) {
				c.EnvFrom = append(c.EnvFrom, from)
			}
		}
		earlier := c.Env
		for _, variable := range s.Env {
			variable := *variable.DeepCopy()
			if from := variable.ValueFrom; from != nil && from.ResourceFieldRef != nil && from.ResourceFieldRef.ContainerName == s.Name {
				from.ResourceFieldRef.ContainerName = ""
			}
			switch i := slices.IndexFunc(earlier, func(other corev1.EnvVar) bool { return other.Name == variable.Name }); {
			case i < 0:
				c.Env = append(c.Env, variable)
			case reflect.DeepEqual(earlier[i], variable):
			case slices.Contains(needed, variable.Name):
				return fmt.Errorf("the sidecars differ in the variable %s, which a flag refers to", variable.Name)
			default:
				p.notef("the sidecars differ in the variable %s, and that of %s is left out", variable.Name, s.Name)
			}
		}
	}
	return nil
}

// resources adds up the sidecars'. There is a limit only where each had one.
func (p *plan) resources() (sum corev1.ResourceRequirements) {
	sum.Requests, sum.Limits = corev1.ResourceList{}, corev1.ResourceList{}
	add := func(list corev1.ResourceList, name corev1.ResourceName, amount resource.Quantity) {
		total := list[name]
		total.Add(amount)
		list[name] = total
	}
	for _, s := range p.sidecars {
		for name, request := range s.Resources.Requests {
			add(sum.Requests, name, request)
		}
		for name, limit := range s.Resources.Limits {
			add(sum.Limits, name, limit)
			if _, requested := s.Resources.Requests[name]; !requested {
				add(sum.Requests, name, limit)
			}
		}
	}
	for _, s := range p.sidecars {
		for name := range sum.Limits {
			if _, limited := s.Resources.Limits[name]; !limited {
				delete(sum.Limits, name)
			}
		}
	}
	return sum
}

// security is the first sidecar's. Their images run as root, to whom a driver's socket usually belongs, and Stowage's does not.
func (p *plan) security() *corev1.SecurityContext {
	own := ptr.Deref(p.sidecars[0].SecurityContext.DeepCopy(), corev1.SecurityContext{})
	pod := ptr.Deref(p.pod.SecurityContext, corev1.PodSecurityContext{})
	if cmp.Or(own.RunAsUser, pod.RunAsUser) == nil && !ptr.Deref(cmp.Or(own.RunAsNonRoot, pod.RunAsNonRoot), false) {
		own.RunAsUser = new(int64(0))
		p.notef("it runs as root, as the stock images do, to reach the driver's socket")
	}
	return &own
}

// addEndpoints opens no port unasked but one that a sidecar had, since the pod may share the node's network.
func (p *plan) addEndpoints(c *corev1.Container) {
	if p.in.MetricsPort != 0 {
		c.Args = append(c.Args, fmt.Sprintf("--metrics-address=:%d", p.in.MetricsPort))
		c.Ports = append(c.Ports, corev1.ContainerPort{Name: "stowage-metrics", ContainerPort: int32(p.in.MetricsPort)})
	}
	for _, s := range p.sidecars {
		address := cmp.Or(s.values["http-endpoint"], s.values["metrics-address"])
		if address == "" {
			continue
		}
		p.notef("the sidecars' metrics end; Stowage's have other names, and are served at --metrics-port")
		host, digits, _ := net.SplitHostPort(address)
		port, err := strconv.ParseUint(digits, 10, 16)
		local := endpoint.OnLoopback(address)
		if err != nil || port == 0 || uint16(port) == p.in.MetricsPort || local && !p.pod.HostNetwork || c.ReadinessProbe != nil {
			continue
		}
		if !local {
			host = ""
		}
		get := func(path string) corev1.ProbeHandler {
			return corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Host: host, Port: intstr.FromInt32(int32(port)), Path: path}}
		}
		c.Args = append(c.Args, "--health-address="+address)
		c.Ports = append(c.Ports, corev1.ContainerPort{Name: "stowage-health", ContainerPort: int32(port)})
		c.ReadinessProbe = &corev1.Probe{ProbeHandler: get("/readyz"), TimeoutSeconds: 5}
		if i := slices.IndexFunc(p.sidecars, func(s *sidecar) bool { return s.LivenessProbe != nil }); i >= 0 {
			c.LivenessProbe = p.sidecars[i].LivenessProbe.DeepCopy()
			c.LivenessProbe.ProbeHandler = get("/healthz")
		}
	}
}
