// Package audittest holds an [audit.Log] to its contract.
package audittest

import (
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/store/audit"
)

const bound = 40

// Run runs the suite on storage that starts empty. Each call of open opens it as one more process
// would, to keep that many entries for each tenant.
func Run(t *testing.T, open func(entries int) audit.Log) {
	a, b := open(bound), open(bound)
	t.Run("entries are kept", func(t *testing.T) { entriesAreKept(t, a, b) })
	t.Run("long text is cut", func(t *testing.T) { longTextIsCut(t, a) })
	t.Run("filters", func(t *testing.T) { filters(t, a) })
	t.Run("output is dropped", func(t *testing.T) { outputIsDropped(t, a, b) })
	t.Run("the oldest are dropped", func(t *testing.T) { oldestAreDropped(t, a, b) })
}

func list(t *testing.T, log audit.Log, f audit.Filter) []audit.Entry {
	entries, err := log.List(t.Context(), f)
	require.NoError(t, err)
	return entries
}

func entriesAreKept(t *testing.T, a, b audit.Log) {
	want := audit.Entry{
		Time: time.Unix(1e9, 7).UTC(), Project: "/p\xff", Sandbox: "s", Kind: audit.Command, Client: "c", Tool: "exec",
		Subject: "echo \x00\xfe", Decision: "allow", Rule: "r", Detail: "d", Approval: "a", ExitCode: new(0), DurationMS: 5,
	}
	require.NoError(t, a.Append(t.Context(), want))
	require.NoError(t, a.Append(t.Context(), audit.Entry{}))
	got := list(t, b, audit.Filter{})
	require.Len(t, got, 2)
	want.Seq = got[0].Seq
	require.Equal(t, want, got[0])
	require.Greater(t, got[1].Seq, got[0].Seq)
	require.Nil(t, got[1].ExitCode)
	require.WithinDuration(t, time.Now(), got[1].Time, time.Hour)
	require.Empty(t, list(t, b, audit.Filter{Tenant: "stranger"}))
}

func outputIsDropped(t *testing.T, a, b audit.Log) {
	for _, e := range []audit.Entry{{Project: "p", Sandbox: "gone"}, {Project: "p", Sandbox: "kept"}, {Project: "q", Sandbox: "gone"}} {
		e.Tenant, e.Kind, e.Subject, e.Output = "printer", audit.Command, "cat login", "made-up"
		require.NoError(t, a.Append(t.Context(), e))
	}
	want := list(t, a, audit.Filter{Tenant: "printer"})
	require.NoError(t, a.DropOutput(t.Context(), "stranger", "p", "kept"))
	require.NoError(t, a.DropOutput(t.Context(), "printer", "p", "gone"))
	want[0].Output = ""
	require.Equal(t, want, list(t, b, audit.Filter{Tenant: "printer"}))
}

func longTextIsCut(t *testing.T, log audit.Log) {
	long, fits := strings.Repeat("€", audit.MaxText), strings.Repeat("x", audit.MaxText)
	require.NoError(t, log.Append(t.Context(), audit.Entry{Tenant: "long", Subject: long, Detail: long, Rule: fits}))
	e := list(t, log, audit.Filter{Tenant: "long"})[0]
	require.Equal(t, fits, e.Rule)
	for _, text := range []string{e.Subject, e.Detail} {
		require.InDelta(t, audit.MaxText, len(text), 50)
		require.True(t, utf8.ValidString(text))
		require.Contains(t, text, "cut")
	}
}

func filters(t *testing.T, log audit.Log) {
	for i, e := range []audit.Entry{
		{Project: "p", Sandbox: "s", Kind: audit.Decision, Decision: "deny"},
		{Project: "p", Sandbox: "z", Kind: audit.Decision, Decision: "allow"},
		{Project: "q", Sandbox: "s", Kind: audit.Command},
	} {
		e.Tenant, e.Subject, e.Time = "filters", strconv.Itoa(i), time.Unix(int64(100+i), 0)
		require.NoError(t, log.Append(t.Context(), e))
	}
	for f, want := range map[audit.Filter]string{
		{}: "012", {Project: "p"}: "01", {Sandbox: "s"}: "02", {Kind: audit.Command}: "2", {Decision: "deny"}: "0",
		{Since: time.Unix(101, 0)}: "12", {Limit: 2}: "12", {Project: "p", Limit: 1}: "1", {Project: "q", Sandbox: "z"}: "",
	} {
		f.Tenant = "filters"
		got := ""
		for _, e := range list(t, log, f) {
			got += e.Subject
		}
		require.Equal(t, want, got, "%+v", f)
	}
}

func oldestAreDropped(t *testing.T, a, b audit.Log) {
	require.NoError(t, a.Append(t.Context(), audit.Entry{Tenant: "quiet"}))
	var group errgroup.Group
	for _, log := range []audit.Log{a, b, a} {
		group.Go(func() (err error) {
			for i := 0; i < bound/2 && err == nil; i++ {
				err = log.Append(t.Context(), audit.Entry{Tenant: "loud"})
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
	require.NoError(t, a.Append(t.Context(), audit.Entry{Tenant: "loud", Subject: "last"}))
	entries := list(t, a, audit.Filter{Tenant: "loud"})
	require.Len(t, entries, bound)
	require.Equal(t, "last", entries[bound-1].Subject)
	require.Len(t, list(t, a, audit.Filter{Tenant: "quiet"}), 1)
}
