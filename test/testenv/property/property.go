// Package property runs property tests on the same cases every time.
package property

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

// The flags are parsed later, so -rapid.seed still gives another seed, and 0 a random one.
func init() { _ = flag.Set("rapid.seed", "1") }

// Check is [rapid.Check] with a fixed seed.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	rapid.Check(t, property) //nolint:forbidigo // The one seeded use.
}
