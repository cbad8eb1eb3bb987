package provisioner

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/stowage/stowage/internal/rules/locality"
)

// The API server allows a ConfigMap 1 MiB, and an object's annotations 256 KiB.
const (
	roomInConfigMap = 900 << 10
	roomInLease     = 220 << 10
)

// JournalPlace says which object holds the open orders. The zero value is a ConfigMap that is named after the driver.
type JournalPlace struct {
	// InLease is for a role that may write no ConfigMap.
	InLease bool
	Name    string
}

// ParseJournalPlace reads KIND or KIND/NAME.
func ParseJournalPlace(text string) (JournalPlace, error) {
	kind, name, named := strings.Cut(text, "/")
	if kind != "configmap" && kind != "lease" || named && len(validation.IsDNS1123Subdomain(name)) > 0 {
		return JournalPlace{}, fmt.Errorf("%q is not configmap, lease, configmap/NAME or lease/NAME", text)
	}
	return JournalPlace{InLease: kind == "lease", Name: name}, nil
}

// shelf is where a journal is stored.
type shelf struct {
	configMaps
	kind, namespace, name string
	room                  int
}

func (s shelf) String() string { return fmt.Sprintf("%s %s/%s", s.kind, s.namespace, s.name) }

type configMaps interface {
	Get(context.Context, string, metav1.GetOptions) (*corev1.ConfigMap, error)
	Create(context.Context, *corev1.ConfigMap, metav1.CreateOptions) (*corev1.ConfigMap, error)
	Update(context.Context, *corev1.ConfigMap, metav1.UpdateOptions) (*corev1.ConfigMap, error)
}

func (p JournalPlace) shelf(cluster kubernetes.Interface, namespace, driver string, node *locality.Node) shelf {
	name := p.Name
	if name == "" {
		name = journalName(driver, node)
	}
	if p.InLease {
		return shelf{leases{cluster.CoordinationV1().Leases(namespace)}, "Lease", namespace, name, roomInLease}
	}
	return shelf{cluster.CoreV1().ConfigMaps(namespace), "ConfigMap", namespace, name, roomInConfigMap}
}

func journalName(driver string, node *locality.Node) string {
	name := "stowage-orders-" + strings.ToLower(driver)
	if node != nil {
		// The node's name is in plain, so that an admission policy can keep each node to its own.
		name += "-" + node.Name
	}
	switch {
	case len(name) <= validation.DNS1123SubdomainMaxLength:
		return name
	case driver == locality.LocalDriver && node != nil:
		return "stowage-orders-" + driver + "." + locality.Digest(node.Name)
	}
	return fmt.Sprintf("stowage-orders-%x", sha256.Sum256([]byte(name)))
}

// orderAnnotation starts the keys under which a Lease holds orders.
const orderAnnotation = "orders.stowage.local/"

// leases shows Leases as ConfigMaps.
type leases struct {
	client coordinationv1client.LeaseInterface
}

func (l leases) Get(ctx context.Context, name string, options metav1.GetOptions) (*corev1.ConfigMap, error) {
	return asConfigMap(l.client.Get(ctx, name, options))
}

func (l leases) Create(ctx context.Context, orders *corev1.ConfigMap, options metav1.CreateOptions) (*corev1.ConfigMap, error) {
	return asConfigMap(l.client.Create(ctx, asLease(orders), options))
}

func (l leases) Update(ctx context.Context, orders *corev1.ConfigMap, options metav1.UpdateOptions) (*corev1.ConfigMap, error) {
	return asConfigMap(l.client.Update(ctx, asLease(orders), options))
}

func asLease(orders *corev1.ConfigMap) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{ObjectMeta: orders.ObjectMeta}
	lease.Annotations = maps.Clone(orders.Annotations)
	for claim, order := range orders.Data {
		metav1.SetMetaDataAnnotation(&lease.ObjectMeta, orderAnnotation+claim, order)
	}
	return lease
}

func asConfigMap(lease *coordinationv1.Lease, err error) (*corev1.ConfigMap, error) {
	if err != nil {
		return nil, err
	}
	orders := &corev1.ConfigMap{ObjectMeta: lease.ObjectMeta, Data: map[string]string{}}
	for key, order := range orders.Annotations {
		if claim, ok := strings.CutPrefix(key, orderAnnotation); ok {
			orders.Data[claim] = order
			delete(orders.Annotations, key)
		}
	}
	return orders, nil
}
