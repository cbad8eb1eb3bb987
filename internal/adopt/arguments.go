package adopt

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/stowage/stowage/internal/rules/stock"
)

// ownNamespace is the variable by which the arguments stay right if the workload is put in another namespace.
const ownNamespace = "STOWAGE_NAMESPACE"

// stockTiming is that of an election unless a sidecar says otherwise. Stowage's own renews far more often, and here it has several leases.
var stockTiming = map[string]string{
	"leader-election-lease-duration": "15s", "leader-election-renew-deadline": "10s", "leader-election-retry-period": "5s",
}

// arguments returns the command line of stowage controller.
func (p *plan) arguments() ([]string, error) {
	first := p.sidecars[0]
	for _, s := range p.sidecars {
		if s.socket() != first.socket() {
			return nil, fmt.Errorf("%s and %s dial different sockets, and one pod is adopted for one driver", first.Name, s.Name)
		}
	}
	args := []string{
		"controller", "--controllers=", "--csi-address=" + first.address(), "--csi-sidecars=" + stock.Join(p.kinds()),
		"--csi-namespace=" + p.spell(p.namespace),
	}
	if name := p.journalName(); name != "" {
		args = append(args, "--csi-journal=configmap/"+name)
	}
	if p.perNode() {
		node := first.env.expand("$(NODE_NAME)")
		if err := first.env.check(node); err != nil {
			return nil, fmt.Errorf("container %s: --node-deployment: %w", first.Name, err)
		}
		args = append(args, "--node-name="+node)
	}
	election, err := p.election()
	if err != nil {
		return nil, err
	}
	carried, err := p.carried()
	args = slices.Concat(args, election, carried)
	if p.replaces(stock.Resizer) != nil && !p.modifies() {
		args = append(args, "--modify-volumes=false")
	}
	if slices.ContainsFunc(p.sidecars, func(s *sidecar) bool { return s.values["logging-format"] == "json" }) {
		args = append(args, "--log-format=json")
	}
	return args, err
}

func (p *plan) spell(namespace string) string {
	if namespace == p.namespace {
		return "$(" + ownNamespace + ")"
	}
	return namespace
}

func (p *plan) election() ([]string, error) {
	namespace, err := p.leaseNamespace()
	if namespace == "" {
		return []string{"--leader-elect=false"}, err
	}
	for _, s := range p.sidecars {
		for name, usual := range stockTiming {
			s.values[name] = cmp.Or(s.values[name], usual)
		}
	}
	return []string{"--csi-sidecar-leases", "--leader-elect-resource-namespace=" + p.spell(namespace)}, nil
}

// carried returns the flags that need no more than the table says.
func (p *plan) carried() (args []string, _ error) {
	for _, flag := range slices.Concat(stock.Flags, stock.Gates) {
		var givers []*sidecar
		var values []string
		for _, s := range p.sidecars {
			if value, given := s.values[flag.Name]; given {
				givers, values = append(givers, s), append(values, value)
			}
		}
		if len(givers) == 0 {
			continue
		}
		add := func(value string) { args = append(args, "--"+flag.As+"="+value) }
		switch {
		case flag.Fate == stock.Shared && len(slices.Compact(slices.Clone(values))) > 1:
			return nil, fmt.Errorf("the sidecars differ in --%s, of which Stowage has one: %q", flag.Name, values)
		case flag.Fate == stock.Shared:
			add(values[0])
		case flag.Fate == stock.Separate:
			// A value for all would also reach a sidecar that was given none.
			forAll, usual := len(givers) == len(p.sidecars), commonest(values)
			if forAll {
				add(usual)
			}
			for i, s := range givers {
				if !forAll || values[i] != usual {
					add(string(s.kind) + "=" + values[i])
				}
			}
		case flag.Fate == stock.Highest:
			add(slices.MaxFunc(values, func(a, b string) int { return cmp.Compare(magnitude(a), magnitude(b)) }))
		case flag.Fate == stock.Summed:
			var sum float64
			for _, value := range values {
				sum += magnitude(value)
			}
			add(strconv.FormatFloat(sum, 'f', -1, 32))
		case flag.Fate == stock.Needless && flag.Reason != "" && (!flag.Switch || slices.Contains(values, "false")):
			p.notef("%s is left out: %s", flag.Name, flag.Reason)
		}
	}
	return args, nil
}

func commonest(values []string) string {
	times := map[string]int{}
	for _, value := range values {
		times[value]++
	}
	return slices.MaxFunc(values, func(a, b string) int { return cmp.Compare(times[a], times[b]) })
}

// magnitude reads a number or a duration that its flag's check has passed.
func magnitude(value string) float64 {
	if number, err := strconv.ParseFloat(value, 64); err == nil {
		return number
	}
	duration, _ := time.ParseDuration(value)
	return duration.Seconds()
}
