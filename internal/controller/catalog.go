package controller

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/stowage/stowage/internal/controller/cluster/attachdetach"
	"github.com/stowage/stowage/internal/controller/cluster/binder"
	"github.com/stowage/stowage/internal/controller/cluster/ephemeral"
	"github.com/stowage/stowage/internal/controller/cluster/expander"
	"github.com/stowage/stowage/internal/controller/cluster/grower"
	"github.com/stowage/stowage/internal/controller/cluster/mover"
	"github.com/stowage/stowage/internal/controller/cluster/protection"
	"github.com/stowage/stowage/internal/controller/cluster/schedules"
	"github.com/stowage/stowage/internal/controller/cluster/snapshotbinder"
	"github.com/stowage/stowage/internal/rules/binding"
)

const (
	binderName           = "persistentvolume-binder-controller"
	claimProtectionName  = "persistentvolumeclaim-protection-controller"
	volumeProtectionName = "persistentvolume-protection-controller"
)

// entry is a controller that can be turned on by name.
type entry struct {
	name string
	// alias is the older name, which kube-controller-manager still accepts.
	alias string
	setup func(context.Context, manager.Manager, Options) error
}

func catalog() []entry {
	return []entry{
		{binderName, "persistentvolume-binder", func(ctx context.Context, mgr manager.Manager, o Options) error {
			return binder.Setup(ctx, mgr, binder.Options{
				Options: binding.Options{
					Migration: o.Migration, ProtectClaims: o.runs(claimProtectionName), ProtectVolumes: o.runs(volumeProtectionName),
				},
				// A burst of binds leaves room for the other controllers' requests.
				Workers:       max(1, o.MaxRequestsInFlight/2),
				SyncPeriod:    o.SyncPeriod,
				RecyclerImage: o.RecyclerImage,
			})
		}},
		{"persistentvolume-attach-detach-controller", "attachdetach", func(ctx context.Context, mgr manager.Manager, o Options) error {
			return attachdetach.Setup(ctx, mgr, attachdetach.Options{Migration: o.Migration, DisableForceDetach: o.DisableForceDetach})
		}},
		{"persistentvolume-expander-controller", "persistentvolume-expander",
			func(ctx context.Context, mgr manager.Manager, o Options) error {
				return expander.Setup(ctx, mgr, expander.Options{Migration: o.Migration, Drives: o.drives, Workers: o.ExpandWorkers})
			}},
		{claimProtectionName, "pvc-protection", func(ctx context.Context, mgr manager.Manager, o Options) error {
			return protection.SetupClaims(ctx, mgr, protection.Options{BinderAdds: o.runs(binderName), MarkUnused: o.MarkUnusedClaims})
		}},
		{volumeProtectionName, "pv-protection", func(ctx context.Context, mgr manager.Manager, o Options) error {
			return protection.SetupVolumes(ctx, mgr, protection.Options{BinderAdds: o.runs(binderName)})
		}},
		{"volumeattributesclass-protection-controller", "", func(ctx context.Context, mgr manager.Manager, _ Options) error {
			return protection.SetupAttributesClasses(ctx, mgr)
		}},
		{"ephemeral-volume-controller", "ephemeral-volume", func(ctx context.Context, mgr manager.Manager, o Options) error {
			return ephemeral.Setup(ctx, mgr, ephemeral.Options{Workers: o.EphemeralWorkers})
		}},
		{"snapshot-schedule-controller", "", func(ctx context.Context, mgr manager.Manager, _ Options) error {
			return schedules.Setup(ctx, mgr)
		}},
		{"snapshot-controller", "", func(ctx context.Context, mgr manager.Manager, _ Options) error {
			return snapshotbinder.Setup(ctx, mgr)
		}},
		{"volume-move-controller", "", func(_ context.Context, mgr manager.Manager, _ Options) error { return mover.Setup(mgr) }},
		{grower.Name, "", func(ctx context.Context, mgr manager.Manager, _ Options) error {
			return grower.Setup(ctx, mgr, grower.DefaultInterval)
		}},
	}
}

// Names lists the controllers that Options.Controllers can name.
func Names() []string {
	var names []string
	for _, e := range catalog() {
		names = append(names, e.name)
	}
	return names
}

func (e entry) is(name string) bool {
	return name == e.name || (name != "" && name == e.alias)
}

func checkNames(picks []string) error {
	for _, pick := range picks {
		name := strings.TrimPrefix(pick, "-")
		if pick != "*" && !slices.ContainsFunc(catalog(), func(e entry) bool { return e.is(name) }) {
			return fmt.Errorf("unknown controller %q: choose from %s", pick, strings.Join(Names(), ", "))
		}
	}
	return nil
}

// enabled follows kube-controller-manager: the first mention of a controller
// decides, and "*" covers those that are not mentioned.
func (o Options) enabled() []entry {
	return slices.DeleteFunc(catalog(), func(e entry) bool {
		for _, pick := range o.Controllers {
			if name, off := strings.CutPrefix(pick, "-"); e.is(name) {
				return off
			}
		}
		return !slices.Contains(o.Controllers, "*")
	})
}

func (o Options) runs(name string) bool {
	return slices.ContainsFunc(o.enabled(), func(e entry) bool { return e.name == name })
}
