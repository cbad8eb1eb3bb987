package explain

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/stowage/stowage/internal/terminal"
)

func (w *world) command(words ...string) string { return w.commandOf("kubectl", words...) }

// commandOf returns a command line aimed at the cluster. It is the only place where text
// becomes shell, and it quotes every word.
func (w *world) commandOf(program string, words ...string) string {
	words = slices.Concat([]string{program}, w.query.KubectlFlags, words)
	for i, word := range words {
		words[i] = terminal.ShellWord(word)
	}
	return strings.Join(words, " ")
}

// kubectl returns a command that acts on an object, or "" if the object is a
// draft. The name follows its kind and a slash, so it is never read as a flag.
func (w *world) kubectl(verb string, object metav1.Object, args ...string) string {
	if draft(object) {
		return ""
	}
	words := []string{verb, refOf(object).String()}
	if namespace := object.GetNamespace(); namespace != "" {
		words = append(words, "-n", namespace)
	}
	return w.command(append(words, args...)...)
}

// The fields that several fixes test or change.
const (
	uidPath        = "/metadata/uid"
	volumeNamePath = "/spec/volumeName"
	phasePath      = "/status/phase"
	requestPath    = "/spec/resources/requests/storage"
	policyPath     = "/spec/persistentVolumeReclaimPolicy"
	claimUIDPath   = "/spec/claimRef/uid"
)

// op is an operation of a JSON patch.
type op struct {
	Op    string          `json:"op"`
	Path  string          `json:"path"`
	Value json.RawMessage `json:"value,omitempty"`
}

func set[T any](path string, value T) op { return op{"add", path, encode(value)} }
func remove(path string) op              { return op{Op: "remove", Path: path} }

// provided makes a patch fail if the object has moved on since it was explained.
// A command may be run days after it was printed.
func provided[T ~string](path string, value T) op { return op{"test", path, encode(value)} }

// under moves operations to a part of a larger object.
func under(prefix string, ops []op) (moved []op) {
	for _, o := range ops {
		o.Path = prefix + o.Path
		moved = append(moved, o)
	}
	return moved
}

// patched returns an object as the operations would leave it.
func patched[T any](object *T, ops ...op) (*T, error) {
	patch, err := jsonpatch.DecodePatch(encode(ops))
	if err != nil {
		return nil, err
	}
	text, err := patch.Apply(encode(object))
	if err != nil {
		return nil, err
	}
	changed := new(T)
	return changed, json.Unmarshal(text, changed)
}

func annotationPath(name string) string {
	return "/metadata/annotations/" + strings.ReplaceAll(name, "/", "~1")
}

func encode[T any](value T) json.RawMessage {
	text, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encode a patch: %v", err)) // Only strings and API types get here.
	}
	return text
}

func (w *world) patch(object metav1.Object, ops ...op) string {
	return w.patchWith(object, nil, ops)
}

// patchWith puts several operations on a line each, inside one quoted word.
func (w *world) patchWith(object metav1.Object, flags []string, ops []op) string {
	word := terminal.ShellWord(string(encode(ops)))
	if len(ops) > 1 {
		// JSON escapes the quotes inside a string, so these match only between operations.
		word = strings.NewReplacer(`'[{"op":`, "'[\n  "+`{"op":`, `},{"op":`, "},\n  "+`{"op":`).Replace(word)
	}
	return join(" ", w.kubectl("patch", object, append(flags, "--type=json", "-p")...), word)
}

// check fails unless an object passes the tests, and changes nothing.
func (w *world) check(object metav1.Object, tests ...op) string {
	return w.patchWith(object, []string{"--dry-run=client", "-o", "name"}, tests)
}

func (w *world) changedCopy(object metav1.Object, ops []op) string {
	return w.patchWith(object, []string{"--dry-run=client", "-o", "json"}, ops)
}

func (w *world) create(object json.RawMessage) string {
	return "printf %s " + terminal.ShellWord(string(object)) + " |\n" + w.command("create", "-f", "-")
}

// timeoutFor bounds a command's wait, with time for the pods to stop. By default kubectl waits for a week.
func timeoutFor(pods []*corev1.Pod) string {
	const patience, longestGrace = 120, 24 * 60 * 60
	var grace int64
	for _, pod := range pods {
		grace = max(grace, ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds))
	}
	return fmt.Sprintf("--timeout=%ds", patience+min(grace, longestGrace))
}

// copyInto pipes a changed copy of a claim or pod into kubectl. It gives nothing
// once the object is no longer Pending.
func (w *world) copyInto(object metav1.Object, ops []op, verb ...string) string {
	ops = append([]op{provided(phasePath, "Pending")}, ops...)
	return join(" |\n", w.changedCopy(object, ops), w.command(append(verb, "-f", "-")...))
}

func inTurn(commands ...string) string { return join(" &&\n", commands...) }

// regardless lets the steps after a command go on if it fails.
func regardless(command string) string { return join(" ", "{", command, "|| true; }") }

// join gives no command unless it has every part.
func join(separator string, commands ...string) string {
	if slices.Contains(commands, "") {
		return ""
	}
	return strings.Join(commands, separator)
}
