package chart

import (
	admission "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// confinement is one entry of the chart's confinement.yaml.
type confinement struct {
	Group       string                 `json:"group"`
	Resources   []string               `json:"resources"`
	Variables   []admission.Variable   `json:"variables"`
	Validations []admission.Validation `json:"validations"`
}

func policies() ([]runtime.Object, error) {
	var entries map[string]confinement
	if err := decode(filesDir+"confinement.yaml", &entries); err != nil {
		return nil, err
	}
	var objects []runtime.Object
	for key, entry := range entries {
		name := metav1.ObjectMeta{Name: "stowage-driver-" + key}
		binding := admission.ValidatingAdmissionPolicyBindingSpec{
			PolicyName: name.Name, ValidationActions: []admission.ValidationAction{admission.Deny},
		}
		objects = append(objects,
			&admission.ValidatingAdmissionPolicy{ObjectMeta: name, Spec: entry.policy()},
			&admission.ValidatingAdmissionPolicyBinding{ObjectMeta: name, Spec: binding})
	}
	return objects, nil
}

func (c confinement) policy() admission.ValidatingAdmissionPolicySpec {
	writes := admission.RuleWithOperations{
		Operations: []admission.OperationType{admission.Create, admission.Update, admission.Delete},
		Rule:       admission.Rule{APIGroups: []string{c.Group}, APIVersions: []string{"*"}, Resources: c.Resources},
	}
	spec := admission.ValidatingAdmissionPolicySpec{
		FailurePolicy:    new(admission.Fail),
		MatchConstraints: &admission.MatchResources{ResourceRules: []admission.NamedRuleWithOperations{{RuleWithOperations: writes}}},
		MatchConditions: []admission.MatchCondition{
			{Name: "from-a-driver", Expression: "request.userInfo.username == '" + User(DriverAccount) + "'"},
		},
		Variables: append([]admission.Variable{
			{Name: "node", Expression: "request.userInfo.extra['authentication.kubernetes.io/node-name'][0]"},
			{Name: "versions", Expression: "[dyn(object), dyn(oldObject)].filter(o, o != null)"},
		}, c.Variables...),
	}
	for _, validation := range c.Validations {
		validation.Reason = new(metav1.StatusReasonForbidden)
		spec.Validations = append(spec.Validations, validation)
	}
	return spec
}
