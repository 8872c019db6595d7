package team

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheModelIsNotToldToApply(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	told := d.replica(Options{}).as(d.token("ann")).Hello.Instructions
	require.Contains(t, told, "apply and pull are unavailable")
	require.NotContains(t, told, "then apply")
}

func TestTheOperatorIsWarnedOfADatabaseWithNoBucket(t *testing.T) {
	t.Parallel()
	const warning = "store.blobs is not set"
	d := shared(t)
	require.NotContains(t, d.replica(Options{}).log.String(), warning)
	d.blobs = ""
	d.configure("")
	require.Contains(t, d.replica(Options{}).log.String(), warning)
}
