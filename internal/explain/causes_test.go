package explain

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/stowage/stowage/internal/controller"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/faultdriver"
	"github.com/stowage/stowage/internal/testkit/must"
	"github.com/stowage/stowage/internal/testkit/testcluster"
)

// TestCauses brings each cause about under Kubernetes' own controllers and
// scheduler, runs the command that is suggested, and sees the cause go.
func TestCauses(t *testing.T) {
	cluster, home, met := testcluster.Shared(t), t.TempDir(), new(sync.Map)
	var played atomic.Int32
	play := func(name string, story func(scene)) {
		t.Run(name, func(t *testing.T) {
			played.Add(1)
			story(scene{t, cluster, cluster.Namespace(t), home, met})
		})
	}
	s := scene{t, cluster, cluster.Namespace(t), home, met}

	s.create(volume("@", ""), claim("data", ""))
	s.apply(s.expect("", report.WaitsForBinder, "Volume @ fits"), "is running")
	cluster.StartControllerManager(t, "--pvclaimbinder-sync-period=1s", "--kube-api-qps=1000", "--kube-api-burst=1000",
		"--controllers=persistentvolume-binder,pvc-protection,pv-protection,ephemeral-volume,attachdetach,resourcequota,"+
			"statefulset,deployment,replicaset,daemonset,job,garbagecollector")
	cluster.StartScheduler(t)
	cluster.InstallDefinitions(s)
	s.runController(controller.Options{Controllers: []string{"snapshot-controller", "snapshot-schedule-controller"}})
	s.bound("data")
	s.clear("")

	// A default class changes the whole cluster, so this story runs alone.
	play("default class", defaultClassStory)
	// So does this one, since any provisioner would remove the finalizer.
	play("an abandoned restore", abandonedRestoreStory)

	// The stories mostly wait, so more of them run at once than t.Parallel would allow.
	var group errgroup.Group
	group.SetLimit(12)
	stories := map[string]func(scene){"a schedule fails": scheduleStory, "a group is stuck": groupStory}
	for _, some := range []map[string]func(scene){
		bindingStories, misfitStories(), provisioningStories, lifecycleStories, podStories, laterFixStories, ownerStories(),
		{"a move": moveStory}, nodeStories, deletionStories, requestStories,
	} {
		maps.Copy(stories, some)
	}
	for _, name := range slices.Sorted(maps.Keys(stories)) {
		group.Go(func() error {
			play(name, stories[name])
			return nil
		})
	}
	must.Do(s, group.Wait())

	whole := int(played.Load()) == len(stories)+2
	for cause := range report.Titles {
		if _, ok := met.Load(cause); !ok && whole {
			t.Errorf("no story brings about %s", cause)
		}
	}
}

func defaultClassStory(s scene) {
	s.driver(faultdriver.Options{}, "")
	s.node("a", "csi.@")
	s.create(claim("first", "storageClassName: null"))
	s.apply(s.expect("pvc/first", report.NoClass, "there is no default class"), "give the claim")
	s.bound("first")

	s.create(claim("second", "storageClassName: null"))
	s.apply(s.expect("pvc/second", report.NoClass), "the default for the whole cluster")
	s.bound("second")

	s.create(claim("data", "storageClassName: ''"))
	s.cure(s.expect("pvc/data", report.EmptyClass, "leaving it unset asks for the default"), `storageClassName "@"`)

	s.create(volume("@", "storageClassName: ''"), claim("named", "storageClassName: null, volumeName: '@'"))
	s.apply(s.expect("pvc/named", report.VolumeMismatch, `only "" means no class`), `storageClassName ""`)
	s.bound("named")

	s.create(class("@-idle", "idle.@", ""), claim("moved", "storageClassName: '@-idle'"))
	s.await("pvc/moved", "idle.@", "metadata", "annotations", "volume.kubernetes.io/storage-provisioner")
	s.apply(s.expect("pvc/moved", report.ProvisionerAbsent), `storageClassName "@"`)
	s.bound("moved")
	s.clear("")

	output, err := s.shell(s.expand("kubectl annotate storageclass/@ storageclass.kubernetes.io/is-default-class-"))
	if err != nil {
		s.Fatal(err, output)
	}
}
