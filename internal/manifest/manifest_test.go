package manifest_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"

	"github.com/stowage/stowage/internal/manifest"
)

const (
	podYAML = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\nspec:\n  hostIPC: true\n  hostname: \"no\"\n  priority: 8\n"
	podJSON = `{"apiVersion":"v1","kind":"Pod","metadata":{"name":"web"},"spec":{"hostIPC":true,"hostname":"no","priority":8}}`
)

func forms() map[string]string {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(podYAML)
	return map[string]string{
		"clean":           podYAML,
		"CRLF":            strings.ReplaceAll("---\n"+podYAML+"---\n", "\n", "\r\n"),
		"BOM":             "\ufeff" + podYAML,
		"UTF-16":          utf16,
		"empty documents": "---\n# nothing\n---\n\n--- # one\n" + podYAML + "...\n---\n",
		"JSON":            "\ufeff\n\t" + podJSON + "\r\n",
		"JSON in YAML":    podJSON + "\n---\n# end\n",
		"List":            `{"apiVersion":"v1","kind":"List","items":[ ` + podJSON + `]}`,
		"empty List":      "apiVersion: v1\nkind: List\nitems:\n---\n" + podYAML,
		"typed list":      `{"apiVersion":"v1","kind":"PodList","items":[{` + podJSON[strings.Index(podJSON, `"metadata`):] + `]}`,
		"YAML 1.1":        strings.NewReplacer("true", "yes", "8", "010").Replace(podYAML),
		"merge":           strings.Replace(podYAML, "  hostIPC: true\n", "  <<: {hostIPC: true, priority: 1}\n", 1),
	}
}

func decodePods(text string) ([]corev1.Pod, error) {
	objects, err := manifest.Parse("in.yaml", strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	pods := make([]corev1.Pod, len(objects))
	for i, object := range objects {
		if err := object.Decode(&pods[i]); err != nil {
			return nil, err
		}
		pods[i].SetGroupVersionKind(object.GVK)
	}
	return pods, nil
}

func TestEveryFormOfAFileGivesTheSameObject(t *testing.T) {
	var want corev1.Pod
	if err := json.Unmarshal([]byte(podJSON), &want); err != nil {
		t.Fatal(err)
	}
	for name, text := range forms() {
		got, err := decodePods(text)
		if diff := cmp.Diff([]corev1.Pod{want}, got); err != nil || diff != "" {
			t.Errorf("%s: error %v, difference:\n%s", name, err, diff)
		}
	}
}

func TestBadInputNamesItsCause(t *testing.T) {
	bomb := "a0: &a0 [x,x,x,x,x,x,x,x,x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 9))
	}
	long := strings.Repeat("x", 1<<20)
	for name, c := range map[string]struct{ text, want string }{
		"syntax":         {podYAML + "---\na: b\nc: d: e\n", "in.yaml: yaml: line 11"},
		"fence":          {"```yaml\n" + podYAML + "```\n", "line 1 has a Markdown fence"},
		"JSON comment":   {"// saved today\n{\n \"kind\": \"Pod\"}", "line 1 has a comment that does not start with #"},
		"no-break space": {strings.Replace(podYAML, "kind: ", "kind:\u00a0", 1), "line 2 has a no-break space"},
		"tab":            {strings.Replace(podYAML, "  name", "\tname", 1), "line 4 has a tab"},
		"no separator":   {podYAML + podYAML, `in.yaml: line 9: the field "apiVersion" is given twice`},
		"unknown field":  {podYAML + "  hostnam: x\n", `in.yaml: Pod web: unknown field "spec.hostnam"`},
		"wrong case":     {podYAML + "  NodeName: x\n", `unknown field "spec.NodeName"`},
		"wrong type":     {podYAML + "  nodeName: 7\n", `in.yaml: Pod web: field "spec.nodeName": got number, want string`},
		"not a list":     {podYAML + "  containers: {name: a}\n", `field "spec.containers": got object, want array`},
		"bad quantity":   {withMemory("1GB"), `field "spec.containers[1].resources.limits.memory": quantities must`},
		"numeric name":   {"apiVersion: v1\nkind: Pod\nmetadata: {name: 1}\n", `field "metadata.name": got number`},
		"no kind":        {podYAML + "---\napiVersion: v1\n", `the document at line 10: the field "kind" is missing`},
		"text":           {"hello", "not an object"},
		"template":       {"kind: Pod\nx: {{ .Values.x }}\n", "line 2: a key must be plain text"},
		"bad item":       {`{"apiVersion":"v1","kind":"List","items":[{"kind":"Pod"}]}`, `items[0]: the field "apiVersion" is missing`},
		"alias bomb":     {bomb, "aliases expand past"},
		"long alias":     {"a: &a " + long + "\nb: [" + strings.Repeat("*a,", 1000) + "]", "aliases expand past"},
		"long key":       {"a: &a {? " + long + " : 1}\nb: [" + strings.Repeat("*a,", 1000) + "]", "aliases expand past"},
		"alias cycle":    {"a: &a [*a]", "nested more than"},
		"deep":           {strings.Repeat(`{"a":`, 20000), "depth of 10000"},
		"too large":      {strings.Repeat("#", manifest.MaxSize+1), "larger than the limit of 64 MiB"},
	} {
		if _, err := decodePods(c.text); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func withMemory(quantity string) string {
	return podYAML + "  containers: [{name: a}, {resources: {limits: {memory: " + quantity + "}}}]\n"
}

func TestAVastQuantityIsRefusedBeforeItIsParsed(t *testing.T) {
	const memory = `in.yaml: Pod web: field "spec.containers[1].resources.limits.memory": `
	withSpec := func(fields string) string { return strings.Replace(podJSON, `"priority":8`, fields, 1) }
	for text, want := range map[string]string{
		withMemory("1e999999999"):                                         memory + `the quantity "1e999999999" is out of range`,
		withMemory("'1e-999999999'"):                                      memory,
		withMemory("' -1234567890123456789E+999999999 '"):                 memory,
		withMemory("'0e99999999999999999999'"):                            memory,
		withMemory("'" + strings.Repeat("9", 1<<20) + "'"):                memory,
		withSpec(`"overhead":{"cpu":1e-999999999}`):                       `field "spec.overhead.cpu"`,
		withSpec(`"overhead":{"cpu":"1e-999999999","cpu":"1"}`):           `field "spec.overhead.cpu"`,
		withSpec(`"volumes":[{"emptyDir":{"sizeLimit":"1e-999999999"}}]`): `field "spec.volumes[0].emptyDir.sizeLimit"`,
	} {
		objects, err := manifest.Parse("in.yaml", strings.NewReader(text))
		if err != nil {
			t.Fatal(err)
		}
		for _, err := range []error{objects[0].Decode(new(corev1.Pod)), objects[0].DecodeKnown(new(corev1.Pod))} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%.200s: got %.200v, want %q", text, err, want)
			}
		}
	}
	for _, text := range []string{withMemory("8Ei"), withMemory("1E"), withMemory("'12e18'"), withSpec(`"subdomain":"1e999999999"`)} {
		if _, err := decodePods(text); err != nil {
			t.Error(err)
		}
	}
}

// oddJSON has what JSON allows and YAML refuses, or reads otherwise.
var oddJSON = "{\n\t" + `"apiVersion":"v1","kind":"Pod","metadata":{"name":"web","annotations":{` +
	`"escapes":"\u001b[0m\u0000 a\/b \ud83d\ude00\t\n","raw":"` + "\x7f \u0085 \u009b \u2028 \ufeff \uffff" + `",` +
	`"<<":"no","` + strings.Repeat("k", 2000) + `":" 1 "}},"spec":{"priority":8,"hostIPC":true,"volumes":[],"os":null}}`

func TestJSONIsReadAsJSONWhateverFollowsIt(t *testing.T) {
	var want corev1.Pod
	if err := json.Unmarshal([]byte(oddJSON), &want); err != nil {
		t.Fatal(err)
	}
	for after, pods := range map[string]int{"": 1, oddJSON: 2, "\r\n" + oddJSON + oddJSON: 3, "\n# end": 1, "\n---\n" + podYAML: 2} {
		got, err := decodePods(oddJSON + after)
		if err != nil || len(got) != pods {
			t.Fatalf("before %.20q: %d pods, want %d; error %v", after, len(got), pods, err)
		}
		if diff := cmp.Diff(want, got[0]); diff != "" {
			t.Errorf("before %.20q:\n%s", after, diff)
		}
	}
	if _, err := decodePods(oddJSON + "\n---\napiVersion: v1\n"); err == nil || !strings.Contains(err.Error(), "at line 4") {
		t.Errorf("got %v, want an error at line 4", err)
	}
}

func TestTheAPIServersParserReadsAnApplyBodyUnchanged(t *testing.T) {
	var want, got map[string]any
	if err := utiljson.Unmarshal([]byte(oddJSON), &want); err != nil {
		t.Fatal(err)
	}
	body, err := manifest.ApplyBody(want)
	if err != nil {
		t.Fatal(err)
	}
	err = utilyaml.UnmarshalStrict(body, &got)
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("error %v, difference:\n%s", err, diff)
	}
}

func TestPathsAreReadInOrder(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"b.yml", "a.JSON", ".a.yaml", "notes.txt"} {
		text := strings.Replace(podJSON, "web", name, 1)
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text+text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	objects, err := manifest.Read([]string{dir, "-", filepath.Join(dir, "notes.txt")}, strings.NewReader(podYAML))
	if err != nil {
		t.Fatal(err)
	}
	var names []string
	for _, object := range objects {
		names = append(names, object.Name)
	}
	if got, want := strings.Join(names, " "), "a.JSON a.JSON b.yml b.yml web notes.txt notes.txt"; got != want {
		t.Errorf("read %s, want %s", got, want)
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range forms() {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		objects, err := manifest.Parse("in", strings.NewReader(text))
		if err != nil && !strings.HasPrefix(err.Error(), "in: ") {
			t.Errorf("the error does not name the file: %v", err)
		}
		for _, object := range objects {
			if !json.Valid(object.JSON) || object.GVK.Kind == "" {
				t.Errorf("bad object %+v", object)
			}
			if err := object.Decode(new(corev1.Pod)); err != nil && !strings.HasPrefix(err.Error(), "in: ") {
				t.Errorf("the error does not name the file: %v", err)
			}
		}
	})
}
