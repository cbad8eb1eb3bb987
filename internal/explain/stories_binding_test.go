package explain

import (
	"strings"

	"github.com/stowage/stowage/internal/explain/input"
	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/manifest"
	"github.com/stowage/stowage/internal/testkit/must"
)

func misfitStories() map[string]func(scene) {
	stories := map[string]func(scene){}
	for name, c := range map[string]struct{ volume, claim, lack, fix string }{
		"size":                {"capacity: {storage: 1000M}", "", "@ offers 1000M, the claim asks for 1Gi (1074M)", "a request of 1G"},
		"access modes":        {"", "accessModes: [ReadWriteMany]", "the claim asks for [ReadWriteMany]", "accessModes ReadWriteOnce"},
		"volume mode":         {"volumeMode: Block", "", "has volume mode Block", "volumeMode Block"},
		"attributes class":    {"", "volumeAttributesClassName: gold", `asks for "gold"`, "no volumeAttributesClassName"},
		"labels":              {"", "selector: {matchLabels: {tier: gold}}", "selector {tier=gold}", "the labels that the claim selects"},
		"selector":            {"", "selector: {matchExpressions: [{key: tier, operator: Exists}]}", "does not match", "no selector"},
		"size and modes both": {"capacity: {storage: 500Mi}", "accessModes: [ReadOnlyMany]", "500Mi", "a request of 500Mi and accessModes"},
	} {
		stories["misfit/"+name] = func(s scene) {
			s.create(class("@", byHand, ""), volume("@", c.volume), claim("data", c.claim))
			s.cure(s.expect("pvc/data", report.NoVolumeFits, "Nearest volumes:\n    @ ", c.lack), c.fix)
		}
	}
	return stories
}

// released leaves the volume @ Released by the claim of the given name.
func (s scene) released(name, spec string) {
	s.create(volume("@", spec), claim(name, ""))
	s.bound(name)
	s.delete("pvc/" + name)
	s.await("pvc/"+name, "not found")
}

var bindingStories = map[string]func(scene){
	"misfit/volume being deleted": func(s scene) {
		s.create(volume("@", ""))
		s.patch("pv/@", `{"metadata":{"finalizers":["example.com/backup"]}}`)
		s.delete("pv/@")
		s.create(claim("data", ""))
		s.expect("pvc/data", report.NoVolumeFits, "@ is being deleted")
		s.apply(s.expect("pv/@", report.Terminating, "finalizer example.com/backup"), "remove the finalizer")
		s.await("pv/@", "not found")
		s.create(volume("@-new", ""))
		s.clear("")
	},
	"misspelt class": func(s scene) {
		s.node("a")
		s.create(class("@-standard", byHand, ""), volume("@", "storageClassName: '@-standard'"),
			claim("data", "storageClassName: '@-standrad'"), pod("web", ""))
		finding := s.expect("pod/web", report.ClassMissing, `did you mean "@-standard"?`, "✗ → class")
		s.cure(finding, `storageClassName "@-standard"`)

		// The same command, run later, must not delete the claim that now has data.
		uid := s.field("pvc/data", "metadata", "uid")
		if output, err := s.shell(finding.Fixes[0].Command); err == nil || s.field("pvc/data", "metadata", "uid") != uid {
			s.Errorf("a stale fix went through: %s", output)
		}
	},
	"named volume is missing": func(s scene) {
		s.create(volume("@-disk", ""), claim("data", "volumeName: '@-dsik'"))
		s.cure(s.expect("pvc/data", report.VolumeMissing, "did you mean @-disk?"), "volumeName @-disk")
	},
	"named volume serves another claim": func(s scene) {
		s.create(volume("@", ""), claim("owner", ""))
		s.bound("owner")
		s.create(volume("@-other", ""), claim("data", "volumeName: '@'"))
		finding := s.expect("pvc/data", report.VolumeTaken, "is bound to claim @/owner")
		s.noCommands(finding)
	},
	"reserved for another claim": func(s scene) {
		s.create(volume("@", "claimRef: {namespace: '@', name: other}"), claim("data", ""))
		s.await("pv/@", "Available", "status", "phase")
		s.cure(s.expect("pvc/data", report.VolumeTaken, "reserved for claim @/other", "Warning:"), "reserve @")
	},
	"reserved for an old UID": func(s scene) {
		s.released("data", "")
		s.await("pv/@", "Released", "status", "phase")
		s.create(claim("data", ""))
		finding := s.expect("pvc/data", report.ReservedForOldClaim, "an earlier claim of the same name", "Warning:")

		dump, err := s.shell(s.expand("kubectl get -n @ pvc,pv,storageclass,events -o yaml"))
		must.Do(s, err)
		objects, err := manifest.Parse("dump", strings.NewReader(dump))
		must.Do(s, err)
		result, err := Files(objects, s.query("pvc/data"))
		must.Do(s, err)
		got := result.Findings
		if len(got) != 1 || got[0].Cause != finding.Cause || got[0].Message != finding.Message ||
			got[0].Fixes[0] != finding.Fixes[0] {
			s.Errorf("from a dump:\n%s\nfrom the cluster: %+v", text(result), finding)
		}
		s.cure(finding, "reserve @")
	},
	"released, then reused by name": func(s scene) {
		s.released("data", "")
		s.apply(s.expect("", report.Released, "keeps the data"), "next claim named @/data")
		s.clear("")
		s.create(claim("data", ""))
		s.bound("data")
	},
	"released, then offered to all": func(s scene) {
		s.released("old", "")
		s.apply(s.expect("pv/@", report.Released, "in any namespace"), "Available to any claim")
		s.create(claim("data", ""))
		s.bound("data")
		s.clear("pv/@")
	},
	"reclaim fails": func(s scene) {
		s.released("data", "persistentVolumeReclaimPolicy: Delete")
		s.await("pv/@", "Failed", "status", "phase")
		s.apply(s.expect("pv/@", report.ReclaimFailed, "nothing else can delete"), "delete the volume object")
		s.clear("")
	},
	"lost": func(s scene) {
		s.create(volume("@", ""), claim("data", ""))
		s.bound("data")
		s.delete("pv/@")
		s.patch("pv/@", `{"metadata":{"finalizers":null}}`)
		s.await("pvc/data", "Lost", "status", "phase")
		s.noCommands(s.expect("pvc/data", report.Lost, "is gone", "Warning:"))
		s.create(volume("@", ""))
		s.bound("data")
		s.clear("")
	},
	"lost after a restore": func(s scene) {
		s.create(volume("@", ""), claim("data", ""))
		s.bound("data")
		s.patch("pv/@", `{"spec":{"claimRef":{"uid":"from-the-backup"}}}`)
		s.await("pvc/data", "Lost", "status", "phase")
		s.cure(s.expect("pvc/data", report.Lost, "restored from a backup"), "point the volume")
	},
	"hidden kinds": func(s scene) {
		s.create(class("@", byHand, late), volume("@", ""), claim("data", ""), claim("none", "storageClassName: null"),
			`{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: r},
  rules: [{apiGroups: [''], resources: [pods, persistentvolumeclaims, events], verbs: [list]}]}`,
			`{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: r},
  roleRef: {kind: Role, name: r}, subjects: [{kind: User, name: '@'}]}`,
			volume("@-fine", "storageClassName: '@-fine'"), claim("fine", "storageClassName: '@-fine'"))
		s.bound("fine")
		limited := *s.cluster
		limited.Config = s.cluster.ConfigFor(s, s.name)
		s.cluster = &limited
		s.expect("pvc/data", report.Undetermined, "its last event is WaitForFirstConsumer", "not seen")
		s.expect("pvc/none", report.NoClass)
		result, err := Cluster(s.Context(), limited.Config, s.query("pvc/fine"))
		must.Do(s, err)
		drawn := text(result)
		if len(result.Findings) > 0 || !strings.Contains(drawn, "Could not see: persistentvolumes, storageclasses, nodes") {
			s.Errorf("a bound claim whose volume is hidden gives\n%s", drawn)
		}
		for _, query := range []input.Query{{AllNamespaces: true}, s.query("pv/@")} {
			if _, err := Cluster(s.Context(), limited.Config, query); err == nil || !strings.Contains(err.Error(), "forbidden") {
				s.Errorf("%+v: error is %v, want forbidden", query, err)
			}
		}
	},
}
