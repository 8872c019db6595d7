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

func TestOnlyTheOperatorLearnsWhyTheConfigurationBroke(t *testing.T) {
	t.Parallel()
	d := embedded(t)
	r := d.replica(Options{})
	c := r.as(d.token("ann"))
	d.configure("policy: {default: private}")
	told := c.Exec("true").Text
	require.Contains(t, told, "Tell its operator")
	require.NotContains(t, told, "private")
	require.Contains(t, r.log.String(), "private")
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
