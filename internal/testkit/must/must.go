// Package must ends a test at an error.
package must

import "testing"

// Do fails the test if err is not nil.
func Do(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Get is Do for a call with a result: must.Get(os.ReadFile(path))(t).
func Get[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		Do(tb, err)
		return value
	}
}

// Value is Get for code with no test at hand, such as a benchmark's goroutines. It panics.
func Value[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
