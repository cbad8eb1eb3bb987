package adopt

import (
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// reference also matches the escape $$, so that $$(NAME) stays text.
var reference = regexp.MustCompile(`\$\$|\$\(([^)]*)\)`)

// environment is what a container's $(NAME) references stand for.
type environment struct {
	// known has the values that the manifest gives, and later the variables that get theirs when the pod starts.
	known map[string]string
	later map[string]corev1.EnvVar
	// open says that envFrom may define any name.
	open bool
}

func newEnvironment(c corev1.Container, namespace string) environment {
	e := environment{known: map[string]string{}, later: map[string]corev1.EnvVar{}, open: len(c.EnvFrom) > 0}
	for _, variable := range c.Env {
		switch from := variable.ValueFrom; {
		case from == nil:
			e.known[variable.Name] = e.expand(variable.Value)
		case from.FieldRef != nil && from.FieldRef.FieldPath == "metadata.namespace":
			e.known[variable.Name] = namespace
		default:
			delete(e.known, variable.Name)
			e.later[variable.Name] = variable
		}
	}
	return e
}

// expand puts in the known values, and leaves the rest to the kubelet.
func (e environment) expand(text string) string {
	return reference.ReplaceAllStringFunc(text, func(match string) string {
		if value, ok := e.known[reference.FindStringSubmatch(match)[1]]; ok {
			return value
		}
		return match
	})
}

// check refuses an expanded text that refers to a variable which will never have a value.
func (e environment) check(text string) error {
	for _, name := range references(text) {
		if _, defined := e.later[name]; !defined && !e.open {
			return fmt.Errorf("the container has no variable %s", name)
		}
	}
	return nil
}

func references(text string) (names []string) {
	for _, match := range reference.FindAllStringSubmatch(text, -1) {
		names = append(names, match[1])
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}
