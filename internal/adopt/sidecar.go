package adopt

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/stowage/stowage/internal/rules/stock"
	"github.com/stowage/stowage/internal/socket"
)

// sidecar is a container of a stock sidecar.
type sidecar struct {
	corev1.Container
	kind stock.Sidecar
	// index is its place among the pod's containers.
	index int
	env   environment
	// values has its flags and feature gates by name. Switches and gates are "true" or "false".
	values map[string]string
}

// Vendors mirror and rebuild the sidecars, and keep this much of their names.
var sidecarName = regexp.MustCompile(`(?:^|-)csi-(?:external-)?(provisioner|attacher|resizer|snapshotter)(?:$|[-:@.])`)

func kindNamed(program string) stock.Sidecar {
	if match := sidecarName.FindStringSubmatch(path.Base(program)); match != nil {
		return stock.Sidecar(match[1])
	}
	return ""
}

// kindOf returns which sidecar a container is, if any. One image can hold several, and one that is pinned by digest may name none.
func kindOf(c corev1.Container) stock.Sidecar {
	var byCommand, byName stock.Sidecar
	if len(c.Command) > 0 {
		byCommand = kindNamed(c.Command[0])
	}
	if kind := kindNamed(c.Name); strings.HasPrefix(c.Name, "csi-") && strings.HasSuffix(c.Name, string(kind)) {
		byName = kind
	}
	return cmp.Or(byCommand, kindNamed(c.Image), byName)
}

// read fills in the values, less those to drop, and returns all that Stowage cannot take.
func (s *sidecar) read(namespace string, drop []string) (problems []error) {
	s.env, s.values = newEnvironment(s.Container, namespace), s.kind.Defaults()
	words := s.Args
	if len(s.Command) > 0 {
		if kindNamed(s.Command[0]) != s.kind {
			return []error{fmt.Errorf("it is started through %s, so its flags cannot be read", s.Command[0])}
		}
		words = slices.Concat(s.Command[1:], s.Args)
	}
	for len(words) > 0 {
		word := s.env.expand(words[0])
		words = words[1:]
		name, value, valued := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(word, "-"), "-"), "=")
		flag, known := stock.Find(stock.Flags, name)
		switch {
		case !strings.HasPrefix(word, "-"):
			problems = append(problems, fmt.Errorf("the argument %q is not a flag", word))
			continue
		case valued:
		case flag.Switch || !known && (len(words) == 0 || strings.HasPrefix(words[0], "-")):
			value = "true"
		case len(words) == 0:
			return append(problems, fmt.Errorf("--%s has no value", name))
		default:
			value, words = s.env.expand(words[0]), words[1:]
		}
		switch {
		case slices.Contains(drop, name):
		case name == "feature-gates":
			problems = append(problems, s.readGates(value, drop)...)
		default:
			if err := s.take(stock.Flags, name, value); err != nil {
				problems = append(problems, fmt.Errorf("--%s: %w", name, err))
			}
		}
	}
	return problems
}

func (s *sidecar) readGates(list string, drop []string) (problems []error) {
	for gate := range strings.SplitSeq(list, ",") {
		name, value, _ := strings.Cut(gate, "=")
		name = strings.TrimSpace(name)
		if name == "" || slices.Contains(drop, name) {
			continue
		}
		if err := s.take(stock.Gates, name, strings.TrimSpace(value)); err != nil {
			problems = append(problems, fmt.Errorf("the feature gate %s: %w", name, err))
		}
	}
	return problems
}

func (s *sidecar) take(table []stock.Flag, name, value string) error {
	flag, known := stock.Find(table, name)
	name = cmp.Or(flag.SameAs, name)
	switch {
	case !known:
		return errors.New("the stock sidecars that Stowage knows have none of this name")
	case flag.Fate == stock.Refused:
		return errors.New(flag.Reason)
	case flag.Fate == stock.Needless && flag.Check == nil:
	case len(references(value)) > 0:
		if flag.Switch || flag.Fate == stock.Summed || flag.Fate == stock.Highest {
			return fmt.Errorf("its value is needed now, and %s has one only once the pod runs", value)
		}
		s.values[name] = value
		return s.env.check(value)
	}
	if flag.Switch {
		on, err := strconv.ParseBool(value)
		if err != nil {
			return fmt.Errorf("%q is neither true nor false", value)
		}
		value = strconv.FormatBool(on)
	}
	s.values[name] = value
	if flag.Check != nil {
		return flag.Check(value)
	}
	return nil
}

func (s *sidecar) on(name string) bool  { return s.values[name] == "true" }
func (s *sidecar) off(name string) bool { return s.values[name] == "false" }

func (s *sidecar) address() string { return cmp.Or(s.values["csi-address"], "/run/csi/socket") }

// socket names the driver's socket in a way that does not depend on where a container mounts it.
func (s *sidecar) socket() string {
	file := path.Clean(socket.Path(s.address()))
	found, longest := file, 0
	for _, mount := range s.VolumeMounts {
		dir := path.Clean(mount.MountPath)
		if rest, ok := strings.CutPrefix(file+"/", dir+"/"); ok && len(dir) > longest {
			found, longest = mount.Name+":"+path.Join("/", mount.SubPath, rest), len(dir)
		}
	}
	return found
}
