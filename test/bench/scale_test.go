//go:build linux

package bench

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stowage/stowage/internal/localcluster"
	"github.com/stowage/stowage/internal/rules/attachment"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

const scaleMethod = `The pairs, nodes, running pods and their attachments are copies of objects made through the API server, stored straight
in etcd. Nodes are objects only, with no heartbeats. Stowage, and then kube-controller-manager with its rate limit lifted, run all
seven volume controllers on that cluster. "First bind" runs from the start of the process until a claim that already waits is Bound.
The start-up ends when no request has come for three seconds. The burst is of claims for free volumes.`

// BenchmarkScale shows how time and memory grow with the cluster.
func BenchmarkScale(b *testing.B) {
	testenv.Binary(b)
	sizes, measured := []int{scaled(5000), scaled(50_000)}, map[int]map[contender][]scaleFigure{}
	for _, pairs := range sizes {
		b.Run(fmt.Sprint(pairs), func(b *testing.B) { measured[pairs] = measureAtScale(b, pairs) })
	}
	var rows [][]string
	for _, pairs := range sizes {
		for i, ours := range measured[pairs][stowageBind] {
			row := []string{fmt.Sprint(pairs), ours.name, "-", ours.text, "-", "-"}
			if theirs := measured[pairs][limitLifted]; theirs != nil {
				row[2] = theirs[i].text
				if theirs[i].value > 0 {
					row[4] = ratio(ours.value, theirs[i].value)
				}
			}
			if small := measured[sizes[0]][stowageBind]; pairs != sizes[0] && small != nil && small[i].value > 0 {
				row[5] = ratio(ours.value, small[i].value)
			}
			rows = append(rows, row)
		}
	}
	report(b, fmt.Sprintf("Scale, with %d nodes and %d pods", scaled(500), scaled(10_000)), scaleMethod,
		[]string{"PAIRS", "MEASURE", "LIMIT LIFTED", "STOWAGE", "RATIO", "STOWAGE'S GROWTH"}, rows)
}

type scaleFigure struct {
	name, text string
	value      float64
}

func newScaleFigure[T int | int64 | time.Duration](name string, value T) scaleFigure {
	fmt.Printf("  %s: %s\n", name, figure(value))
	return scaleFigure{name, figure(value), float64(value)}
}

func measureAtScale(b *testing.B, pairs int) map[contender][]scaleFigure {
	a := newArena(b)
	defer a.close()
	a.seedCluster(pairs, scaled(500), scaled(10_000))
	a.watchClaims()
	uncachePrograms(b)
	results := map[contender][]scaleFigure{}
	for i, who := range entered(stowageBind, limitLifted) {
		fmt.Printf("%s, %d pairs\n", who, pairs)
		singles, burst := scaled(11), scaled(300)
		volumes := a.availableVolumes(fmt.Sprint("free", i), 1+singles+burst)
		must.Do(a.b, a.submit(b.Context(), arenaClaim(volumes[0].Name), nil))
		before := a.requests()

		var p *testenv.Process
		figures := []scaleFigure{newScaleFigure("first bind", a.timeUntilBound(volumes[:1], func(context.Context, int) error {
			p = a.launch(who, strings.Join(localcluster.VolumeControllers, ","))
			return nil
		}))}
		a.awaitCalm()
		started, startCPU := a.requests(), cpuTime(p.Pid())
		idle := scaled(time.Minute)
		time.Sleep(idle)
		results[who] = append(figures,
			newScaleFigure("CPU for the start-up", startCPU),
			newScaleFigure("requests for the start-up", started.all-before.all),
			newScaleFigure(fmt.Sprintf("CPU when idle for %s", idle), cpuTime(p.Pid())-startCPU),
			newScaleFigure("writes when idle", a.requests().writes-started.writes),
			newScaleFigure("one claim, median", a.oneByOne(volumes[1:1+singles])),
			newScaleFigure(fmt.Sprintf("%d claims at once", burst), a.timeClaims(volumes[1+singles:])),
			newScaleFigure("peak memory", peakRSS(p.Pid())),
			newScaleFigure("  without the program's file", peakData(p.Pid())))
		p.Kill()
	}
	return results
}

// seedCluster gives each pod a claim, whose volume is attached to the pod's node. If
// there are more pods than claims, those that share a claim share a node.
func (a *arena) seedCluster(pairs, nodeCount, podCount int) {
	claim, volume := a.modelPair()
	node, pod, attached := a.modelNode(), a.modelPod(), a.modelAttachment()
	nodes := make([]*corev1.Node, nodeCount)
	for i := range nodes {
		nodes[i] = node.DeepCopy()
		nodes[i].Name, nodes[i].UID = fmt.Sprint("node-", i), ""
	}
	a.Seed(a.b, func(yield func(client.Object) bool) {
		for i := range pairs {
			c, v := clonePair(claim, volume, i)
			_ = yield(c) && yield(v)
			if i >= podCount {
				continue
			}
			n, disk := nodes[i%nodeCount], attachment.Disk{Driver: arenaDriver, Handle: v.Spec.CSI.VolumeHandle}
			n.Status.VolumesInUse = append(n.Status.VolumesInUse, corev1.UniqueVolumeName(disk.String()))
			n.Status.VolumesAttached = append(n.Status.VolumesAttached, corev1.AttachedVolume{Name: corev1.UniqueVolumeName(disk.String())})
			va := attached.DeepCopy()
			va.Name, va.UID, va.Spec.NodeName, va.Spec.Source.PersistentVolumeName = disk.AttachmentName(n.Name), "", n.Name, &v.Name
			yield(va)
			for j := i; j < podCount; j += pairs {
				p := pod.DeepCopy()
				p.Name, p.UID, p.Spec.NodeName = fmt.Sprint("app-", j), "", n.Name
				p.Spec.Volumes[0].PersistentVolumeClaim.ClaimName = c.Name
				yield(p)
			}
		}
		for _, n := range nodes {
			yield(n)
		}
	})
}

// model creates an object, gives it a status and deletes it again.
func (a *arena) model(object client.Object, setStatus func()) {
	ctx := a.b.Context()
	must.Do(a.b, a.Client.Create(ctx, object))
	setStatus()
	must.Do(a.b, a.Client.Status().Update(ctx, object))
	must.Do(a.b, a.Client.Delete(ctx, object, client.GracePeriodSeconds(0)))
}

func (a *arena) modelNode() *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name:        "model",
		Labels:      map[string]string{corev1.LabelOSStable: "linux", corev1.LabelArchStable: "amd64", corev1.LabelTopologyZone: "zone-a"},
		Annotations: map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
	}}
	a.model(node, func() {
		node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
		for i := range 20 {
			node.Status.Images = append(node.Status.Images, corev1.ContainerImage{
				Names: []string{fmt.Sprintf("images.example.com/app-%d@sha256:%064d", i, i)},
			})
		}
	})
	return node
}

func (a *arena) modelPod() *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceDefault, Name: "model", Labels: map[string]string{"app": "database", "tier": "storage"},
		},
		Spec: corev1.PodSpec{
			NodeName: "model",
			Volumes: []corev1.Volume{
				{
					Name:         "data",
					VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "model"}},
				},
			},
			Containers: []corev1.Container{{
				Name: "database", Image: "images.example.com/database:1",
				Env: []corev1.EnvVar{{Name: "DATA_DIRECTORY", Value: "/data"}},
				Resources: corev1.ResourceRequirements{
					Requests: corev1.ResourceList{
						corev1.ResourceCPU: resource.MustParse("1"), corev1.ResourceMemory: resource.MustParse("1Gi"),
					},
				},
				VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}},
			}},
		},
	}
	a.model(pod, func() {
		pod.Status.Phase = corev1.PodRunning
		for _, condition := range []corev1.PodConditionType{
			corev1.PodScheduled, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady,
		} {
			pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{
				Type: condition, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(),
			})
		}
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{
			{Name: "database", Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}}},
		}
	})
	return pod
}

func (a *arena) modelAttachment() *storagev1.VolumeAttachment {
	attached := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: "model"}, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: arenaDriver, NodeName: "model", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new("model")}}}
	a.model(attached, func() { attached.Status.Attached = true })
	return attached
}
