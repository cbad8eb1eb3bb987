package input

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"

	"github.com/stowage/stowage/internal/kube"
)

const (
	PageSize      = 1000
	listsInFlight = 4
)

// FromCluster takes in the objects of a cluster. It only lists: a few requests for
// each kind, however many objects there are.
func FromCluster(ctx context.Context, config *rest.Config, query Query) (*Objects, error) {
	r, err := newReader(config, query)
	if err != nil {
		return nil, err
	}
	if err := r.readAll(ctx); err != nil {
		return nil, err
	}
	in := r.in
	if !in.Sees(KindClaim) && !in.Sees(KindPod) && !in.Sees(KindVolume) {
		return nil, fmt.Errorf("nothing to explain from: %s", in.Unseen[KindClaim])
	}
	return in, nil
}

type reader struct {
	config *rest.Config
	client *http.Client

	mu sync.Mutex
	in *Objects
}

// readAll reads pods, then claims, then the rest. Lists are not taken at one
// instant, and in this order what an object names is never missing merely
// because it was created between two of them.
func (r *reader) readAll(ctx context.Context) error {
	in := r.in
	stages := [][]kind{Kinds[:1], Kinds[1:2], Kinds[2:]}
	named := fields.OneTermEqualSelector("metadata.name", in.Query.Target.Name).String()
	if in.Query.Target.Kind == KindVolume {
		// A volume's claim, not the user's context, says which namespace matters.
		if err := r.read(ctx, Kinds[2], "", named); err != nil {
			return err
		}
		if volume := in.Volumes[in.Query.Target.Name]; volume != nil && volume.Spec.ClaimRef != nil &&
			volume.Spec.ClaimRef.Namespace != "" {
			in.Query.Namespace = volume.Spec.ClaimRef.Namespace
		}
	}
	if i := slices.IndexFunc(workloads, func(k kind) bool { return k.Name == in.Query.Target.Kind }); i >= 0 {
		if err := r.read(ctx, workloads[i], in.Query.Namespace, named); err != nil {
			return err
		}
	}
	for _, stage := range stages {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(listsInFlight)
		for _, kind := range stage {
			namespace := ""
			if kind.local && !in.Query.AllNamespaces {
				namespace = in.Query.Namespace
			}
			group.Go(func() error {
				if kind.Name == KindEvent {
					return r.readEvents(ctx, kind, namespace)
				}
				return r.read(ctx, kind, namespace, "")
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) readEvents(ctx context.Context, events kind, namespace string) error {
	for _, selector := range []string{"type=Warning", "type=Normal,involvedObject.kind=" + KindClaim} {
		if err := r.read(ctx, events, namespace, selector); err != nil {
			return err
		}
	}
	if namespace == "" || namespace == metav1.NamespaceDefault {
		return nil
	}
	// The events of volumes and contents are kept in the default namespace. They only add
	// detail, and users of one namespace rarely may read them.
	if err := r.list(ctx, events, metav1.NamespaceDefault, "type=Warning,involvedObject.namespace="); !apierrors.IsForbidden(err) {
		return err
	}
	return nil
}

func (r *reader) read(ctx context.Context, kind kind, namespace, fieldSelector string) error {
	switch err := r.list(ctx, kind, namespace, fieldSelector); {
	case apierrors.IsForbidden(err):
		r.mu.Lock()
		defer r.mu.Unlock()
		r.in.Unseen[kind.Name] = errors.Unwrap(err).Error()
		// A user of one namespace rarely may list these, and few diagnoses need them.
		r.in.Missed[kind.Name] = kind.Name != KindNamespace && kind.Name != KindAttributesClass && kind.Name != KindGroup
		return nil
	case apierrors.IsNotFound(err) && kind.version == groupv1.SchemeGroupVersion:
		kind.version.Version = "v1beta2"
		return r.read(ctx, kind, namespace, fieldSelector)
	case apierrors.IsNotFound(err) && kind.version.Group != "":
		return nil // A cluster that does not serve a kind has none of it.
	default:
		return err
	}
}

func (r *reader) list(ctx context.Context, kind kind, namespace, fieldSelector string) error {
	config := rest.CopyConfig(r.config)
	config.GroupVersion, config.APIPath = &kind.version, "/apis"
	if kind.version.Group == "" {
		config.APIPath = "/api"
	}
	client, err := rest.RESTClientForConfigAndClient(config, r.client)
	if err != nil {
		return err
	}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		result := client.Get().NamespaceIfScoped(namespace, namespace != "").Resource(kind.Resource).
			SpecificallyVersionedParams(&options, metav1.ParameterCodec, metav1.SchemeGroupVersion).Do(ctx)
		if kind.Name != KindGroup || result.Error() != nil {
			return result.Get()
		}
		// The types of v1 stand for each version.
		text, _ := result.Raw()
		groups := &groupv1.VolumeGroupSnapshotList{}
		return groups, json.Unmarshal(text, groups)
	})
	pages.PageBufferSize = 1
	err = pages.EachListItem(ctx, metav1.ListOptions{Limit: PageSize, FieldSelector: fieldSelector}, func(object runtime.Object) error {
		accessor, err := meta.Accessor(object)
		if err != nil {
			return err
		}
		accessor.SetManagedFields(nil)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.in.Add(object)
		return nil
	})
	if err != nil {
		return fmt.Errorf("list %s: %w", kind.Resource, err)
	}
	return nil
}

func newReader(config *rest.Config, query Query) (*reader, error) {
	config = rest.CopyConfig(config)
	config.QPS = -1 // listsInFlight is the limit.
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.NegotiatedSerializer = serializer.NewCodecFactory(kube.Scheme).WithoutConversion()
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("reach the cluster: %w", err)
	}
	return &reader{config: config, client: client, in: New(query)}, nil
}

// LoadsOf tallies the pods of some nodes, in every namespace. It gives none to a user who may not list them.
func LoadsOf(ctx context.Context, config *rest.Config, nodes []string) (map[string]*Load, error) {
	r, err := newReader(config, Query{})
	if err != nil {
		return nil, err
	}
	for _, node := range nodes {
		r.in.Loads[node] = &Load{Requests: corev1.ResourceList{}}
		err := r.list(ctx, Kinds[0], "", fields.OneTermEqualSelector("spec.nodeName", node).String())
		if apierrors.IsForbidden(err) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
	}
	return r.in.Loads, nil
}

// workloads are read only as a target.
var workloads = []kind{
	{KindDeployment, "deployments", appsv1.SchemeGroupVersion, true},
	{KindDaemonSet, "daemonsets", appsv1.SchemeGroupVersion, true},
	{KindJob, "jobs", batchv1.SchemeGroupVersion, true},
}
