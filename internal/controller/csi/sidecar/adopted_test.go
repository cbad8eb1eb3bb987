package sidecar_test

import (
	"bytes"
	"cmp"
	"flag"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/csiclient"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
	"github.com/stowage/stowage/internal/testkit/testhost"
	"github.com/stowage/stowage/internal/testkit/testworld"
)

var (
	adoptManifests = flag.String("adopt.manifests", "../../../adopt/testdata/*.yaml", "pattern of files, one for each driver")
	adoptSocket    = flag.String("adopt.socket", "", "socket of a running driver, for one manifest (default: the fault driver)")
)

// The container that adopt prints runs as a process, with the token of its account and no rights but those in the output.
func TestAnAdoptedDriverWorksUnderThePrintedRights(t *testing.T) {
	files := must.Get(filepath.Glob(*adoptManifests))(t)
	if len(files) == 0 || *adoptSocket != "" && len(files) > 1 {
		t.Fatalf("%s matches %q", *adoptManifests, files)
	}
	t.Parallel()
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			a := adoptFile(t, file)
			a.start()
			a.exercise()
			for line := range strings.Lines(a.process.Output()) {
				// Stowage tries these, and does without them.
				optional := strings.Contains(line, "csidrivers") || strings.Contains(line, "volumegroupsnapshot")
				if strings.Contains(line, "forbidden") && !optional {
					t.Errorf("a right is missing: %s", line)
				}
			}
		})
	}
}

// adopted is the output of adopt for one driver, at work.
type adopted struct {
	*testworld.World
	objects   []manifest.Object
	namespace string
	account   string
	container corev1.Container

	driver  *csiclient.Driver
	node    *corev1.Node
	process *testenv.Process
}

func adoptFile(t *testing.T, file string) *adopted {
	a := &adopted{}
	var notes bytes.Buffer
	cmd := exec.Command(testenv.Binary(t), "adopt", "-f", file)
	cmd.Stderr = &notes
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("adopt: %v\n%s", err, &notes)
	}
	a.objects = must.Get(manifest.Parse("the output", bytes.NewReader(output)))(t)
	for _, object := range a.objects {
		var workload appsv1.Deployment
		if object.GVK.Group == appsv1.GroupName {
			must.Do(t, object.DecodeKnown(&workload))
		}
		pod := workload.Spec.Template.Spec
		for _, container := range pod.Containers {
			if container.Name == "stowage" {
				a.namespace, a.container = cmp.Or(object.Namespace, "default"), container
				a.account = cmp.Or(pod.ServiceAccountName, pod.DeprecatedServiceAccount)
			}
		}
	}

	// The fault driver can do what the manifest has sidecars for, and makes the resizer look for pods.
	options := faultdriver.Options{Topology: true, Zone: "a", NodeID: "a", OfflineExpansion: true}
	if !a.replaces("attacher") {
		options.Without = append(options.Without, csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
	}
	if !a.replaces("snapshotter") {
		options.Without = append(options.Without, csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT)
	}
	a.World = testworld.Parallel(t, options)
	return a
}

func (a *adopted) replaces(sidecar string) bool {
	return slices.ContainsFunc(a.container.Args, func(arg string) bool {
		return strings.HasPrefix(arg, "--csi-sidecars=") && strings.Contains(arg, sidecar)
	})
}

// apply leaves out what the test has no use for, such as the manifest's own classes.
func (a *adopted) apply() {
	for _, object := range a.objects {
		kind := object.GVK.Kind
		if object.GVK.Group != rbacv1.GroupName && object.GVK.Group != appsv1.GroupName && kind != "ServiceAccount" && kind != "ConfigMap" {
			continue
		}
		whole := &unstructured.Unstructured{}
		must.Do(a, whole.UnmarshalJSON(object.JSON))
		if !strings.HasPrefix(kind, "Cluster") {
			whole.SetNamespace(cmp.Or(object.Namespace, a.namespace))
			namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: whole.GetNamespace()}}
			must.Do(a, client.IgnoreAlreadyExists(a.Client.Create(a.Context(), namespace)))
		}
		must.Do(a, a.Client.Create(a.Context(), whole))
	}
}

// addNode does what a kubelet does when the driver registers.
func (a *adopted) addNode() {
	info := must.Get(a.driver.NodeGetInfo(a.Context(), &csi.NodeGetInfoRequest{}))(a)
	segment := info.GetAccessibleTopology().GetSegments()
	a.node = &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: a.ID, Labels: segment, Annotations: map[string]string{attachment.ManagedAnnotation: "true"},
	}}
	a.Create(a.node, &storagev1.CSINode{ObjectMeta: a.Global(), Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{
		{Name: a.driver.Name, NodeID: info.GetNodeId(), TopologyKeys: slices.Collect(maps.Keys(segment))},
	}}})
}

func (a *adopted) start() {
	socket := cmp.Or(*adoptSocket, a.Driver.Address)
	a.driver = must.Get(csiclient.Connect(a.Context(), socket, csiclient.Options{}))(a)
	a.Cleanup(func() { must.Do(a, a.driver.Close()) })
	a.apply()
	a.addNode()

	fields := map[string]string{"metadata.namespace": a.namespace, "spec.nodeName": a.ID, "spec.serviceAccountName": a.account}
	var references []string
	for _, variable := range a.container.Env {
		if from := variable.ValueFrom; from != nil && from.FieldRef != nil {
			references = append(references, "$("+variable.Name+")", fields[from.FieldRef.FieldPath])
		}
	}
	var args []string
	for _, arg := range a.container.Args {
		switch name, _, _ := strings.Cut(arg, "="); name {
		case "--csi-address":
			arg = name + "=" + socket
		case "--health-address":
			arg = name + "=127.0.0.1:0"
		}
		args = append(args, strings.NewReplacer(references...).Replace(arg))
	}

	accounts := a.Clientset.CoreV1().ServiceAccounts(a.namespace)
	token := must.Get(accounts.CreateToken(a.Context(), a.account, &authenticationv1.TokenRequest{}, metav1.CreateOptions{}))(a)
	config := rest.AnonymousClientConfig(a.Config)
	config.BearerToken = token.Status.Token
	a.awaitRoles(config)
	a.process = testenv.Start(a, testenv.Binary(a), append(args, "--kubeconfig="+a.WriteKubeconfig(a, config))...)
}

// awaitRoles waits until the API server's authorizer has caught up, which it has once it knows the last role and binding of each kind.
func (a *adopted) awaitRoles(config *rest.Config) {
	account := must.Get(client.New(config, client.Options{}))(a)
	subjects := []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: a.namespace, Name: a.account}}
	mark := func(resource string) []rbacv1.PolicyRule {
		return []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{resource}, Verbs: []string{"list"}}}
	}
	a.Create(
		&rbacv1.ClusterRole{ObjectMeta: a.Global(), Rules: mark("limitranges")},
		&rbacv1.ClusterRoleBinding{ObjectMeta: a.Global(), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: a.ID}, Subjects: subjects},
		&rbacv1.Role{ObjectMeta: a.Local(a.ID), Rules: mark("podtemplates")},
		&rbacv1.RoleBinding{ObjectMeta: a.Local(a.ID), RoleRef: rbacv1.RoleRef{Kind: "Role", Name: a.ID}, Subjects: subjects},
	)
	for _, list := range []client.ObjectList{&corev1.LimitRangeList{}, &corev1.PodTemplateList{}} {
		testenv.Eventually(a, "the roles to take effect", func() error { return account.List(a.Context(), list, client.InNamespace(a.ID)) })
	}
}

func (a *adopted) exercise() {
	a.Create(&storagev1.StorageClass{
		ObjectMeta: a.Global(), Provisioner: a.driver.Name, AllowVolumeExpansion: new(true),
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	})
	data := a.AddClaim("data", testworld.On(a.node))
	volume := a.Bound(data)
	a.Told(data, "ProvisioningSucceeded", volume.Name)
	done := []string{"provisioned"}

	reports := a.driver.ControllerCan(csi.ControllerServiceCapability_RPC_GET_CAPACITY)
	if reports && slices.Contains(a.container.Args, "--enable-capacity=true") {
		testenv.Eventually(a, "capacity to be published", func() error {
			var all storagev1.CSIStorageCapacityList
			must.Do(a, a.Client.List(a.Context(), &all, client.MatchingLabels{"csi.storage.k8s.io/drivername": a.driver.Name}))
			return testworld.AtLeast(len(all.Items), 1)
		})
		done = append(done, "capacity published")
	}
	if a.driver.ControllerCan(csi.ControllerServiceCapability_RPC_CLONE_VOLUME) {
		a.copy(testhost.FromClaim(data.Name))
		done = append(done, "cloned")
	}
	if a.replaces("snapshotter") {
		a.snapshot(data)
		done = append(done, "snapshotted", "restored")
	}
	if a.replaces("resizer") {
		testworld.Edit(a.World, data, func(c *claim) { c.Spec.Resources.Requests = testworld.Storage("2Gi") })
		a.Until(volume, "the volume to grow", func() bool { return volume.Spec.Capacity.Storage().Value() == 2*testworld.GiB })
		done = append(done, "grown")
	}
	if a.replaces("attacher") {
		pod := a.AddPod(data, a.node)
		a.AttachedTo(a.node, attachment.Disk{Driver: a.driver.Name, Handle: volume.Spec.CSI.VolumeHandle})
		a.Delete(pod)
		done = append(done, "attached")
	}
	a.Delete(data)
	a.Gone(volume)
	if !a.driver.ControllerCan(csi.ControllerServiceCapability_RPC_LIST_VOLUMES) {
		a.Log("the driver cannot list what it has left")
	} else if left := must.Get(a.driver.ListVolumes(a.Context(), &csi.ListVolumesRequest{}))(a).GetEntries(); len(left) > 0 {
		a.Errorf("the driver still has %v", left)
	}
	a.Logf("a volume of %s was %s and deleted", a.driver.Name, strings.Join(done, ", "))
}

func (a *adopted) copy(source *corev1.TypedLocalObjectReference) {
	copied := a.AddClaim("copy-of-"+source.Name, testworld.On(a.node), func(c *claim) { c.Spec.DataSource = source })
	volume := a.Bound(copied)
	a.Delete(copied)
	a.Gone(volume)
}

func (a *adopted) snapshot(data *claim) {
	a.Create(&snapshotv1.VolumeSnapshotClass{ObjectMeta: a.Global(), Driver: a.driver.Name, DeletionPolicy: "Delete"})
	snapshot := testhost.Snapshot("before", data)
	snapshot.Spec.VolumeSnapshotClassName = &a.ID
	a.Create(snapshot)
	a.Until(snapshot, "it to be ready", func() bool { return snapshot.Status != nil && ptr.Deref(snapshot.Status.ReadyToUse, false) })
	a.copy(testhost.FromSnapshot(snapshot.Name))
	a.Delete(snapshot)
	a.Gone(snapshot)
	a.Gone(&snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: *snapshot.Status.BoundVolumeSnapshotContentName}})
}
