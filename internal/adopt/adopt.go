// Package adopt rewrites a CSI driver's manifests so that one Stowage container does the work of the stock sidecars.
// It reads no file and asks no cluster.
package adopt

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/stock"
)

// Options configures Rewrite.
type Options struct {
	// Image is Stowage's.
	Image string
	// Namespace is for workloads that name none. If it is empty too, the bindings of a workload's account tell.
	Namespace string
	// Keep lists the sidecars that stay.
	Keep []stock.Sidecar
	// Drop lists the flags and feature gates to leave out, whatever they do.
	Drop []string
	// MetricsPort, if set, is where Stowage serves its metrics.
	MetricsPort uint16
}

// Result is the rewritten manifest.
type Result struct {
	// Objects are all of the input, in its order. What a workload newly needs comes just before it.
	Objects []unstructured.Unstructured
	// Notes say what was replaced, and what to know about it.
	Notes []string
}

// Rewrite replaces the sidecars of every workload, or says what stands in the way.
func Rewrite(objects []manifest.Object, options Options) (Result, error) {
	if options.Namespace != "" && len(validation.IsDNS1123Label(options.Namespace)) > 0 {
		return Result{}, fmt.Errorf("%q is not the name of a namespace", options.Namespace)
	}
	in, err := survey(objects, options)
	if err != nil {
		return Result{}, err
	}
	var result Result
	var failures []error
	for i, object := range objects {
		var whole unstructured.Unstructured
		if err := json.Unmarshal(object.JSON, &whole.Object); err != nil {
			return Result{}, object.Errorf("%w", err)
		}
		// The items of a typed list have no kind of their own.
		whole.SetGroupVersionKind(object.GVK)
		if w := in.workloads[i]; w != nil {
			added, err := in.adopt(w, whole.Object)
			failures = append(failures, err)
			result.Objects = append(result.Objects, added...)
			for _, note := range w.notes {
				result.Notes = append(result.Notes, fmt.Sprintf("%s: %s", object, note))
			}
		}
		result.Objects = append(result.Objects, whole)
	}
	if len(result.Notes) == 0 && errors.Join(failures...) == nil {
		return Result{}, errors.New("no Deployment, StatefulSet or DaemonSet in the input runs a CSI provisioner, attacher, resizer or " +
			"snapshotter; if an operator creates the sidecars, it would also put them back")
	}
	return result, errors.Join(failures...)
}

// input is what the objects say of each other.
type input struct {
	Options
	// workloads are by their place among the objects.
	workloads map[int]*workload
	grants    grants
}

func survey(objects []manifest.Object, options Options) (*input, error) {
	in := &input{Options: options, workloads: map[int]*workload{}}
	for i, object := range objects {
		w, err := readWorkload(object)
		if err := errors.Join(err, in.grants.read(object)); err != nil {
			return nil, err
		}
		if w != nil {
			in.workloads[i] = w
		}
	}
	return in, nil
}

// runs reports whether any workload has such a sidecar, which shows that the driver has its calls.
func (in *input) runs(kind stock.Sidecar) bool {
	for _, w := range in.workloads {
		if slices.ContainsFunc(w.found, func(s *sidecar) bool { return s.kind == kind }) {
			return true
		}
	}
	return false
}

// adopt changes a workload's whole object, and returns the objects that it newly needs.
func (in *input) adopt(w *workload, whole map[string]any) ([]unstructured.Unstructured, error) {
	if slices.ContainsFunc(w.pod.Containers, isStowage) {
		w.notef("it runs Stowage already, and is left as it is")
		return nil, nil
	}
	if len(w.found) == 0 {
		return nil, nil
	}
	p, err := in.plan(w)
	if p == nil || err != nil {
		return nil, err
	}
	container, err := p.container()
	if err != nil {
		return nil, w.Errorf("%w", err)
	}
	w.notef("the container %s replaces the %s", containerName, strings.ReplaceAll(stock.Join(p.kinds()), ",", ", "))
	if err := p.apply(whole, container); err != nil {
		return nil, w.Errorf("%w", err)
	}

	var added []unstructured.Unstructured
	for _, object := range append(p.journal(), p.lackingRights()...) {
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
		if err != nil {
			return nil, err
		}
		added = append(added, unstructured.Unstructured{Object: fields})
	}
	return added, nil
}
