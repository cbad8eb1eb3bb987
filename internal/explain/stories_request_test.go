package explain

import (
	"errors"

	"github.com/stowage/stowage/internal/explain/report"
	"github.com/stowage/stowage/internal/testkit/testenv"
)

var requestStories = map[string]func(scene){
	"a populator has nothing to give": func(s scene) {
		s.create(class("@", "csi.@", ""), "{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: seed}}",
			claim("data", "dataSourceRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: seed}"))
		s.apply(s.expect("pvc/data", report.WaitsForPopulator, "Role seed must fill"), "see whether")
	},
	"a template's request has the unit m": func(s scene) {
		s.create(database("resources: {requests: {storage: 200m}}"))
		s.apply(s.expect("statefulset/db", report.DoubtfulSize), "correct the template")
		s.await("pvc/v-db-0", "200Mi", "spec", "resources", "requests", "storage")
	},
	"a capacity has no unit": func(s scene) {
		s.create(volume("@", "capacity: {storage: 5}"), claim("data", ""))
		s.cure(s.expect("pv/@", report.DoubtfulSize), "capacity of 5Gi")
	},
	"a LimitRange refuses a StatefulSet's claims": func(s scene) {
		s.create("{apiVersion: v1, kind: LimitRange, metadata: {name: l}, " +
			"spec: {limits: [{type: PersistentVolumeClaim, max: {storage: 1Mi}}]}}")
		testenv.Eventually(s, "the limit to hold", func() error {
			if output, err := s.shell(s.expand("echo \"---\n" + claim("probe", "") +
				"\" | kubectl create -n @ --dry-run=server -f -")); err == nil {
				return errors.New(output)
			}
			return nil
		})
		s.create(database(""))
		s.apply(s.expect("statefulset/db", report.ClaimNotCreated, "maximum storage"), "put right")
	},
}
