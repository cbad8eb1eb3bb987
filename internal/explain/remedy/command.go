// Package remedy writes fixes, and the shell commands that carry them out.
package remedy

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/world"
	"github.com/stowage/stowage/internal/terminal"
)

// Command returns a kubectl command.
func Command(w *world.World, words ...string) string { return commandOf(w, "kubectl", words...) }

// commandOf returns a command line aimed at the cluster. It is the only place where text
// becomes shell, and it quotes every word.
func commandOf(w *world.World, program string, words ...string) string {
	words = slices.Concat([]string{program}, w.Query.KubectlFlags, words)
	for i, word := range words {
		words[i] = terminal.ShellWord(word)
	}
	return strings.Join(words, " ")
}

// Kubectl returns a command that acts on an object, or "" if the object is a
// draft. The name follows its kind and a slash, so it is never read as a flag.
func Kubectl(w *world.World, verb string, object metav1.Object, args ...string) string {
	if input.Draft(object) {
		return ""
	}
	words := []string{verb, input.RefOf(object).String()}
	if namespace := object.GetNamespace(); namespace != "" {
		words = append(words, "-n", namespace)
	}
	return Command(w, append(words, args...)...)
}

// The fields that several fixes test or change.
const (
	UIDPath        = "/metadata/uid"
	VolumeNamePath = "/spec/volumeName"
	PhasePath      = "/status/phase"
	RequestPath    = "/spec/resources/requests/storage"
	policyPath     = "/spec/persistentVolumeReclaimPolicy"
	ClaimUIDPath   = "/spec/claimRef/uid"
)

// Op is an operation of a JSON patch.
type Op struct {
	Op    string          `json:"op"`
	Path  string          `json:"path"`
	Value json.RawMessage `json:"value,omitempty"`
}

// Set adds a field, or replaces its value.
func Set[T any](path string, value T) Op { return Op{"add", path, Encode(value)} }

// Replace is Set for an item of a list, where Set would insert one.
func Replace[T any](path string, value T) Op { return Op{"replace", path, Encode(value)} }

// Remove takes a field away.
func Remove(path string) Op { return Op{Op: "remove", Path: path} }

// Provided makes a patch fail if the object has moved on since it was explained.
// A command may be run days after it was printed.
func Provided[T ~string](path string, value T) Op { return Op{"test", path, Encode(value)} }

// under moves operations to a part of a larger object.
func under(prefix string, ops []Op) (moved []Op) {
	for _, o := range ops {
		o.Path = prefix + o.Path
		moved = append(moved, o)
	}
	return moved
}

// patched returns an object as the operations would leave it.
func patched[T any](object *T, ops ...Op) (*T, error) {
	patch, err := jsonpatch.DecodePatch(Encode(ops))
	if err != nil {
		return nil, err
	}
	text, err := patch.Apply(Encode(object))
	if err != nil {
		return nil, err
	}
	changed := new(T)
	return changed, json.Unmarshal(text, changed)
}

// Encode returns the JSON of a string or an API type.
func Encode[T any](value T) json.RawMessage {
	text, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encode a patch: %v", err)) // Only strings and API types get here.
	}
	return text
}

// Patch returns the command that changes an object, or "" for a draft.
func Patch(w *world.World, object metav1.Object, ops ...Op) string {
	return PatchWith(w, object, nil, ops)
}

// PatchWith puts several operations on a line each, inside one quoted word.
func PatchWith(w *world.World, object metav1.Object, flags []string, ops []Op) string {
	word := terminal.ShellWord(string(Encode(ops)))
	if len(ops) > 1 {
		// JSON escapes the quotes inside a string, so these match only between operations.
		word = strings.NewReplacer(`'[{"op":`, "'[\n  "+`{"op":`, `},{"op":`, "},\n  "+`{"op":`).Replace(word)
	}
	return join(" ", Kubectl(w, "patch", object, append(flags, "--type=json", "-p")...), word)
}

// Check fails unless an object passes the tests, and changes nothing.
func Check(w *world.World, object metav1.Object, tests ...Op) string {
	return PatchWith(w, object, []string{"--dry-run=client", "-o", "name"}, tests)
}

func changedCopy(w *world.World, object metav1.Object, ops []Op) string {
	return PatchWith(w, object, []string{"--dry-run=client", "-o", "json"}, ops)
}

func create(w *world.World, object json.RawMessage) string {
	return "printf %s " + terminal.ShellWord(string(object)) + " |\n" + Command(w, "create", "-f", "-")
}

// TimeoutFor bounds a command's wait, with time for the pods to stop. By default kubectl waits for a week.
func TimeoutFor(pods []*corev1.Pod) string {
	const patience, longestGrace = 120, 24 * 60 * 60
	var grace int64
	for _, pod := range pods {
		grace = max(grace, ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds))
	}
	return fmt.Sprintf("--timeout=%ds", patience+min(grace, longestGrace))
}

// CopyInto pipes a changed copy of a claim or pod into kubectl. It gives nothing
// once the object is no longer Pending.
func CopyInto(w *world.World, object metav1.Object, ops []Op, verb ...string) string {
	ops = append([]Op{Provided(PhasePath, "Pending")}, ops...)
	return join(" |\n", changedCopy(w, object, ops), Command(w, append(verb, "-f", "-")...))
}

// InTurn runs commands until one fails. It is "" if any of them is.
func InTurn(commands ...string) string { return join(" &&\n", commands...) }

// regardless lets the steps after a command go on if it fails.
func regardless(command string) string { return join(" ", "{", command, "|| true; }") }

// join gives no command unless it has every part.
func join(separator string, commands ...string) string {
	if slices.Contains(commands, "") {
		return ""
	}
	return strings.Join(commands, separator)
}

// Stowage returns a command of this program that acts on a claim.
func Stowage(w *world.World, verb string, claim *corev1.PersistentVolumeClaim, args ...string) string {
	return commandOf(w, "stowage", append([]string{verb, input.RefOf(claim).String(), "-n", claim.Namespace}, args...)...)
}

var pointer = strings.NewReplacer("~", "~0", "/", "~1")

func annotationPath(name string) string { return "/metadata/annotations/" + pointer.Replace(name) }

// ParameterPath is that of a class's parameter.
func ParameterPath(name string) string { return "/parameters/" + pointer.Replace(name) }
