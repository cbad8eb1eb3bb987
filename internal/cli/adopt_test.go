package cli_test

import (
	"slices"
	"testing"

	"github.com/stowage/stowage/internal/cli"
	"github.com/stowage/stowage/internal/rules/stock"
)

func TestEveryFlagOfTheStockSidecarsLeadsToAFlagOfTheControllerOrToAReason(t *testing.T) {
	controller, _, err := cli.NewRoot().Find([]string{"controller"})
	if err != nil {
		t.Fatal(err)
	}
	for _, flag := range slices.Concat(stock.Flags, stock.Gates) {
		switch {
		case flag.As != "" && controller.Flag(flag.As) == nil:
			t.Errorf("%s becomes --%s, which the controller lacks", flag.Name, flag.As)
		case flag.As == "" && (flag.Fate < stock.Arranged || flag.Reason == "" && flag.Check == nil):
			t.Errorf("%s has neither a counterpart nor a reason", flag.Name)
		}
	}
}
