package attachment

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"
)

var disk = Disk{"example.com", "disk-1"}

// place builds a place from words that say how it differs from a healthy node with nothing on it.
func place(d Disk, name, words string) Place {
	p := Place{NodeName: name, Node: &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{ManagedAnnotation: "true"}},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}}
	for word := range strings.FieldsSeq(words) {
		switch word {
		case "wanted":
			p.Wanted = true
		case "attaching", "attached":
			p.Attachment = &storagev1.VolumeAttachment{
				ObjectMeta: metav1.ObjectMeta{Name: d.AttachmentName(name)},
				Status:     storagev1.VolumeAttachmentStatus{Attached: word == "attached"},
			}
		case "detaching":
			p.Attachment.DeletionTimestamp = &metav1.Time{}
		case "hand-made":
			p.Attachment.Name = "mine"
		case "listed":
			p.Node.Status.VolumesAttached = []corev1.AttachedVolume{{Name: corev1.UniqueVolumeName(d.String())}}
		case "mounted":
			p.Node.Status.VolumesInUse = []corev1.UniqueVolumeName{corev1.UniqueVolumeName(d.String())}
		case "down":
			p.Node.Status.Conditions[0].Status = corev1.ConditionUnknown
		case "out-of-service":
			p.Node.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}
		case "unmanaged":
			p.Node.Annotations = nil
		case "gone":
			p.Node = nil
		case "long":
			p.UnwantedFor = UnmountPatience
		default:
			panic(word)
		}
	}
	return p
}

func TestOneNode(t *testing.T) {
	for words, want := range map[string]Step{
		"":                                       None,
		"wanted":                                 Attach,
		"wanted unmanaged":                       None,
		"wanted attaching":                       WaitForDriver,
		"wanted attached":                        Report,
		"wanted attached listed":                 None,
		"wanted attached detaching":              WaitForDriver,
		"wanted attached detaching listed":       Withdraw,
		"wanted listed":                          Withdraw,
		"attaching":                              Detach,
		"attached listed":                        Detach,
		"attached hand-made":                     None,
		"attached listed mounted":                WaitForUnmount,
		"attached listed mounted long":           WaitForUnmount,
		"attached listed mounted down":           WaitForUnmount,
		"attached listed mounted down long":      ForceDetach,
		"attached listed mounted out-of-service": ForceDetach,
		"wanted attached listed mounted down out-of-service long": None,
		"attached gone":      WaitForUnmount,
		"attached gone long": ForceDetach,
	} {
		got := Decide(disk, []Place{place(disk, "a", words)}, Policy{SingleNode: true})[0]
		if got.Step != want || !strings.Contains(got.Reason, "node a") {
			t.Errorf("%s: got %+v, want step %d", words, got, want)
		}
	}
}

func TestTheSixMinutesRunOutByThemselvesUnlessTurnedOff(t *testing.T) {
	down := place(disk, "a", "attached listed mounted down")
	down.UnwantedFor = time.Minute
	if got := Decide(disk, []Place{down}, Policy{})[0]; got.RetryIn != 5*time.Minute {
		t.Errorf("got %+v", got)
	}
	down.UnwantedFor = time.Hour
	if got := Decide(disk, []Place{down}, Policy{NeverTimeOut: true})[0]; got.Step != WaitForUnmount || got.RetryIn != 0 {
		t.Errorf("got %+v", got)
	}
}

// Pods come and go, and the attacher and the nodes take their steps in any order.
func TestASingleNodeDiskIsNeverOnTwoNodesNorTakenFromUnderAMount(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		if err := flag.Set("rapid.seed", "1"); err != nil {
			t.Fatal(err)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		d := rapid.SampledFrom([]Disk{disk, {iscsiPlugin, "portal:iqn:0"}}).Draw(t, "disk")
		places := []Place{place(d, "a", ""), place(d, "b", ""), place(d, "c", "")}
		name, mounted := corev1.UniqueVolumeName(d.String()), map[string]bool{}
		some := func(t *rapid.T) *Place { return &places[rapid.IntRange(0, 2).Draw(t, "node")] }
		t.Repeat(map[string]func(*rapid.T){
			"pod": func(t *rapid.T) { p := some(t); p.Wanted = !p.Wanted },
			"kubelet": func(t *rapid.T) {
				switch p := some(t); {
				case !p.Wanted:
					p.Node.Status.VolumesInUse, mounted[p.NodeName] = nil, false
				case p.Node.Status.VolumesInUse == nil:
					p.Node.Status.VolumesInUse = []corev1.UniqueVolumeName{name}
				case Listed(p.Node, d):
					mounted[p.NodeName] = true
				}
			},
			"attacher": func(t *rapid.T) {
				if p := some(t); p.Attachment != nil && p.Attachment.DeletionTimestamp != nil {
					p.Attachment = nil
				} else if p.Attachment != nil {
					p.Attachment.Status.Attached = true
				}
			},
			"controller": func(*rapid.T) {
				for i, plan := range Decide(d, places, Policy{SingleNode: true}) {
					switch p := &places[i]; plan.Step {
					case Attach:
						p.Attachment = place(d, p.NodeName, "attaching").Attachment
					case Report:
						p.Node.Status.VolumesAttached = []corev1.AttachedVolume{{Name: name}}
					case Withdraw, Detach, ForceDetach:
						p.Node.Status.VolumesAttached = nil
						if p.Attachment != nil && plan.Step != Withdraw {
							p.Attachment.DeletionTimestamp = &metav1.Time{}
						}
					}
				}
			},
			"": func(t *rapid.T) {
				holders := 0
				for _, p := range places {
					if p.Attachment != nil || Listed(p.Node, d) {
						holders++
					}
					if mounted[p.NodeName] && !Listed(p.Node, d) {
						t.Fatalf("the disk was taken from node %s while mounted", p.NodeName)
					}
				}
				if holders > 1 {
					t.Fatalf("the disk is on %d nodes", holders)
				}
			},
		})
	})
}

func TestATerminatingPodNeedsItsDisksWhileAContainerRuns(t *testing.T) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{DeletionTimestamp: &metav1.Time{}}, Spec: corev1.PodSpec{NodeName: "a"}}
	pod.Status.InitContainerStatuses = []corev1.ContainerStatus{{State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}}
	running := NeedsDisks(pod)
	pod.Status.InitContainerStatuses[0].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{}}
	if !running || NeedsDisks(pod) {
		t.Errorf("running: %t, ended: %t", running, NeedsDisks(pod))
	}
}

func TestTheFinalizerIsTheStockAttachers(t *testing.T) {
	if got := fmt.Sprint(Finalizer("ebs.csi.aws.com"), " ",
		Finalizer("odd.")); got != "external-attacher/ebs-csi-aws-com external-attacher/odd-X" {
		t.Error(got)
	}
}

func FuzzParseDisk(f *testing.F) {
	for _, name := range []string{
		"kubernetes.io/csi/a.b^c^d/e", "kubernetes.io/fc/[a b]:1", "kubernetes.io/csi/kubernetes.io/fc^x", "other/x",
	} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if d, ok := ParseDisk(corev1.UniqueVolumeName(name)); ok && d.String() != name {
			t.Errorf("%q came back as %q", name, d)
		}
	})
}
