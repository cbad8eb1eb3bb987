package amount

import (
	"cmp"
	"math"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// With the library's own methods, these tests would not end.

func TestQuantitiesKeepTheirOrderWhateverTheirSize(t *testing.T) {
	ascending := [][]string{
		{"-1e999999999"}, {"-1"}, {"0", "0e999999999", "0e-999999999"}, {"1m"}, {"1G", "1e9"}, {"1Gi", "1073741824"}, {"1.5Gi"},
		{"9223372036854775806"}, {"8Ei"}, {"1e19"}, {"1e25"}, {"1e999999999", "2e999999990", "12345678901234567890e400"},
	}
	for i, lower := range ascending {
		for j, upper := range ascending {
			for _, a := range lower {
				for _, b := range upper {
					if got := Compare(resource.MustParse(a), resource.MustParse(b)); got != cmp.Compare(i, j) {
						t.Errorf("%s against %s gives %d", a, b, got)
					}
				}
			}
		}
	}
	list := func(size string) corev1.ResourceList { return corev1.ResourceList{"storage": resource.MustParse(size)} }
	if Semantic.DeepEqual(list("1e999999999"), list("1Gi")) || !Semantic.DeepEqual(list("1024Mi"), list("1Gi")) {
		t.Error("objects are not compared by their quantities' values")
	}
}

func TestBytesStopAtTheEndsOfAnInt64(t *testing.T) {
	for text, want := range map[string]int64{
		"1Gi": 1 << 30, "1500m": 2, "0e999999999": 0, "1e19": math.MaxInt64, "1e999999999": math.MaxInt64, "-1e30": -math.MaxInt64,
	} {
		if got := Bytes(resource.MustParse(text)); got != want {
			t.Errorf("%s is %d bytes, want %d", text, got, want)
		}
	}
}

func TestParseRefusesWhatWouldTakeMinutes(t *testing.T) {
	for text, good := range map[string]bool{
		"1Ei": true, "1E": true, "2e9": true, "1.5Gi": true,
		"1e-999999999": false, "12345678901234567890E+999999999": false, "1e99999999999999999999": false, "large": false,
	} {
		if _, err := Parse(text); (err == nil) != good {
			t.Errorf("%s: %v", text, err)
		}
	}
}
