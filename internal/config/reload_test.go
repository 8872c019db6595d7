package config

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

func TestReloader(t *testing.T) {
	f := newFixture(t).found("provider: native")
	r := NewReloader(f.Places)
	current := func() *Loaded {
		l, err := r.Current()
		require.NoError(t, err)
		return l
	}
	_, err := r.Current()
	require.ErrorIs(t, err, errs.Denied)
	f.trust()
	first := current()
	assert.Same(t, first, current())

	f.user("policy: {default: deny}")
	assert.Equal(t, policy.Deny, decide(t, current(), "ls"))

	f.user("policy: {default: alow}")
	assert.Equal(t, policy.Deny, decide(t, current(), "ls"))
	assert.Contains(t, current().Stale, "config.yaml:1")

	require.NoError(t, os.Remove(f.UserFile))
	assert.Equal(t, policy.Allow, decide(t, current(), "ls"))
	assert.Empty(t, current().Stale)
}

func TestAnEditWithinOneTickOfTheClockIsSeen(t *testing.T) {
	f := newFixture(t).user("image: a")
	in := &inputs{}
	_, err := in.read(f.UserFile)
	require.NoError(t, err)
	f.user("image: b")
	seen := &in.seen[0]
	seen.stamp = stampOf(f.UserFile)
	seen.checked = time.Unix(0, seen.stamp.changed)
	assert.True(t, in.changed())
}

func BenchmarkCurrent(b *testing.B) {
	r := NewReloader(newFixture(b).user(sample(b)).found("image: a").Places)
	_, err := r.Current()
	require.NoError(b, err)
	for i := range r.inputs.seen {
		r.inputs.seen[i].checked = time.Now().Add(racyWindow)
	}
	for b.Loop() {
		_, _ = r.Current()
	}
}

func BenchmarkLoad(b *testing.B) {
	f := newFixture(b).user(sample(b))
	for b.Loop() {
		f.load()
	}
}
