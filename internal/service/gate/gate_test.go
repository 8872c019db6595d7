package gate_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
)

type fixture struct {
	*gate.Gate
	t      *testing.T
	dir    string
	store  *store.Store
	policy *policy.Policy
	clock  atomic.Int64
}

func setUp(t *testing.T) *fixture {
	f := &fixture{t: t, dir: t.TempDir()}
	f.clock.Store(time.Now().UnixNano())
	f.store = f.open()
	f.Gate = gate.New(f.store.Records(), f.store.Audit())
	rules := policy.Starter()
	rules.Commands = policy.Lists{Ask: []string{"touch *"}, Deny: []string{"sudo *"}}
	var err error
	f.policy, err = policy.New(policy.Spec{Rules: rules})
	require.NoError(t, err)
	return f
}

// open opens the store as another process would. Its clock ticks at each look, so that order is sure.
func (f *fixture) open() *store.Store {
	now := func() time.Time { return time.Unix(0, f.clock.Add(int64(time.Millisecond))) }
	s, err := store.Open(f.t.Context(), store.Options{Dir: f.dir, Now: now})
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, s.Close()) })
	return s
}

func scope() gate.Scope { return gate.Scope{Project: "/p", Sandbox: "default"} }

func (f *fixture) exec(line string) gate.Action {
	v, err := f.policy.Command(line, nil)
	require.NoError(f.t, err)
	return gate.Action{Scope: scope(), Client: "test", Tool: "exec", Subject: line, Digest: gate.Digest(line), Verdict: v}
}

func (f *fixture) connection(port int) gate.Action {
	return gate.Action{Scope: scope(), Subject: policy.HostPort("a.example", port), Verdict: f.policy.Host("a.example", port), Connection: true}
}

func (f *fixture) waiting(err error) gate.Approval {
	f.t.Helper()
	require.Equal(f.t, errs.ApprovalRequired, errs.ClassOf(err), err)
	asked, ok := errors.AsType[*gate.ApprovalError](err)
	require.True(f.t, ok)
	require.ErrorContains(f.t, err, "sandbox-mcp approve "+asked.ID)
	return asked.Approval
}

func (f *fixture) ask(a gate.Action) gate.Approval {
	f.t.Helper()
	return f.waiting(f.Check(f.t.Context(), a))
}

func (f *fixture) approve(a gate.Approval) {
	f.t.Helper()
	_, err := f.Approve(f.t.Context(), a.Tenant, a.ID, "cli")
	require.NoError(f.t, err)
}

func (f *fixture) pending() []gate.Approval {
	list, err := f.Pending(f.t.Context(), "", "/p")
	require.NoError(f.t, err)
	return list
}

func (f *fixture) audited() (lines []string) {
	entries, err := f.store.Audit().List(f.t.Context(), audit.Filter{})
	require.NoError(f.t, err)
	for _, e := range entries {
		lines = append(lines, fmt.Sprintf("%s %s %s [%s]", e.Kind, e.Decision, e.Subject, e.Rule))
	}
	return lines
}

func TestAllowAndDenyTouchOnlyTheLog(t *testing.T) {
	f := setUp(t)
	g := gate.New(nil, f.store.Audit())
	require.NoError(t, g.Check(t.Context(), f.exec("ls")))
	err := g.Check(t.Context(), f.exec("ls && sudo \x1b[2J"))
	require.ErrorIs(t, err, errs.Denied)
	require.ErrorContains(t, err, `sudo \x1b[2J: matches the deny rule "sudo *"`)
	require.ErrorContains(t, err, "ask the user")
	assert.Equal(t, []string{"decision allow ls [default]", "decision deny ls && sudo \x1b[2J [sudo *]"}, f.audited())
	require.ErrorIs(t, g.Check(t.Context(), gate.Action{Tool: "exec"}), errs.Internal)
}

func TestEachDenialSaysWhatToChange(t *testing.T) {
	f := setUp(t)
	p, err := policy.New(policy.Spec{Rules: policy.Rules{Default: policy.Deny}})
	require.NoError(t, err)
	for key, v := range map[string]policy.Verdict{
		"file_write": p.FileWrite("f"), "policy.hosts": p.Host("a.example", 1), "capabilities.apply": p.Apply(), "host_tools": p.HostTool("t"),
	} {
		require.ErrorContains(t, f.Check(t.Context(), gate.Action{Verdict: v}), key)
	}
}

type brokenLog struct{ audit.Log }

func (brokenLog) Append(context.Context, audit.Entry) error {
	return errs.Unavailable.Errorf("disk full")
}

func TestNothingRunsUnaudited(t *testing.T) {
	f := setUp(t)
	g := gate.New(f.store.Records(), brokenLog{})
	assert.Equal(t, errs.Unavailable, errs.ClassOf(g.Check(t.Context(), f.exec("ls"))))
	assert.Equal(t, errs.Denied, errs.ClassOf(g.Check(t.Context(), f.exec("sudo ls"))))
}

func TestApprovalCoversOneCallOnce(t *testing.T) {
	f := setUp(t)
	call := f.exec("touch a")
	first := f.ask(call)
	assert.Equal(t, first.ID, f.ask(call).ID)
	assert.Equal(t, []string{"touch a"}, first.Always.Commands)
	assert.Len(t, f.pending(), 1)
	_, err := f.Approve(t.Context(), "someone else", first.ID, "cli")
	require.ErrorIs(t, err, errs.NotFound)
	f.approve(first)
	assert.Empty(t, f.pending())
	_, err = f.Get(t.Context(), "", first.ID)
	require.ErrorIs(t, err, errs.NotFound)

	for _, change := range []func(*gate.Action){
		func(a *gate.Action) { a.Tenant = "x" }, func(a *gate.Action) { a.Project = "/q" }, func(a *gate.Action) { a.Sandbox = "x" },
		func(a *gate.Action) { a.Tool = "x" }, func(a *gate.Action) { a.Digest = "x" }, func(a *gate.Action) { a.Verdict.Command = "x" },
	} {
		other := call
		change(&other)
		assert.NotEqual(t, first.ID, f.ask(other).ID)
	}
	denied := call
	denied.Verdict.Decision = policy.Deny
	require.ErrorIs(t, f.Check(t.Context(), denied), errs.Denied)
	require.NoError(t, f.Check(t.Context(), call))
	assert.NotEqual(t, first.ID, f.ask(call).ID)
	assert.Subset(t, f.audited(), []string{"decision ask touch a [touch *]", "approval approved touch a []", "decision approved touch a [touch *]"})
	assert.NotEqual(t, gate.Digest("ab", "c"), gate.Digest("a", "bc"))
}

func TestRacingProcessesUseAnApprovalOnce(t *testing.T) {
	f := setUp(t)
	call, other := f.exec("touch a"), f.open()
	gates := []*gate.Gate{f.Gate, gate.New(other.Records(), other.Audit())}
	f.approve(f.ask(call))
	var ran atomic.Int32
	var wg sync.WaitGroup
	for i := range 12 {
		wg.Go(func() {
			if err := gates[i%2].Check(t.Context(), call); err == nil {
				ran.Add(1)
			} else {
				assert.ErrorIs(t, err, errs.ApprovalRequired)
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 1, ran.Load())
	assert.Len(t, f.pending(), 1)
}

func TestDenyAndExpiry(t *testing.T) {
	f := setUp(t)
	call := f.exec("touch a")
	refused := f.ask(call)
	_, err := f.Deny(t.Context(), "", refused.ID, "cli")
	require.NoError(t, err)
	_, err = f.Approve(t.Context(), "", refused.ID, "cli")
	require.ErrorIs(t, err, errs.NotFound)
	require.ErrorIs(t, f.Check(t.Context(), call), errs.Denied)

	stale := f.ask(call)
	f.clock.Add(int64(gate.Lifetime))
	assert.Empty(t, f.pending())
	_, err = f.Approve(t.Context(), "", stale.ID, "cli")
	require.ErrorIs(t, err, errs.NotFound)
	f.approve(f.ask(call))
	f.clock.Add(int64(gate.Lifetime))
	f.ask(f.exec("touch b"))
	rows, err := f.store.Records().ListAll(t.Context(), "approval")
	require.NoError(t, err)
	assert.Len(t, rows, 1)
	f.ask(call)
}

func TestAReplyCountsOnlyForWhatWasAsked(t *testing.T) {
	f := setUp(t)
	call := f.exec("touch a")
	asked, other := f.ask(call), f.ask(f.exec("touch b"))
	offer := func() string {
		state, err := f.Offer(t.Context(), asked)
		require.NoError(t, err)
		return state
	}
	counts := func(a gate.Approval, state string, reply gate.Reply) bool {
		ok, err := f.Answer(t.Context(), a, state, reply)
		require.NoError(t, err)
		return ok
	}
	expired := offer()
	f.clock.Add(int64(gate.Lifetime * 2 / 3))
	state, dismissed := offer(), offer()
	assert.False(t, counts(other, state, gate.Yes))
	f.clock.Add(int64(gate.Lifetime * 2 / 3))
	assert.False(t, counts(asked, dismissed, gate.Dismissed))
	for _, bad := range []string{"", asked.ID, expired, dismissed, gate.Digest(state)} {
		assert.False(t, counts(asked, bad, gate.Yes))
	}
	assert.True(t, counts(asked, state, gate.Yes))
	require.NoError(t, f.Check(t.Context(), call))

	asked = f.ask(call)
	assert.False(t, counts(asked, state, gate.Yes))
	_, err := f.Answer(t.Context(), asked, offer(), gate.No)
	require.ErrorIs(t, err, errs.Denied)
	assert.Empty(t, f.pending())
	assert.Contains(t, f.audited(), "approval denied touch a []")
}

func TestConnectionGrantLastsAsLongAsTheSandbox(t *testing.T) {
	f := setUp(t)
	ctx := t.Context()
	f.approve(f.waiting(f.Check(ctx, f.connection(443))))
	f.clock.Add(int64(100 * gate.Lifetime))
	_, err := f.Deny(ctx, "", f.waiting(f.Check(ctx, f.connection(80))).ID, "cli")
	require.NoError(t, err)
	for range 2 {
		require.NoError(t, f.Check(ctx, f.connection(443)))
		require.ErrorIs(t, f.Check(ctx, f.connection(80)), errs.Denied)
	}
	assert.Contains(t, f.audited(), "connection approved a.example:443 [network]")
	neighbour := f.connection(443)
	neighbour.Sandbox = "other"
	kept := f.waiting(f.Check(ctx, neighbour))
	f.ask(f.exec("touch a"))
	require.NoError(t, f.Forget(ctx, scope()))
	require.Len(t, f.pending(), 1)
	assert.Equal(t, kept.ID, f.pending()[0].ID)
	f.waiting(f.Check(ctx, f.connection(443)))
}

func TestPendingIsBounded(t *testing.T) {
	f := setUp(t)
	command := f.ask(f.exec("touch a"))
	for port := 1; port <= gate.MaxPending+2; port++ {
		f.waiting(f.Check(t.Context(), f.connection(port)))
	}
	list := f.pending()
	require.Len(t, list, gate.MaxPending+1)
	assert.Equal(t, command.ID, list[0].ID)
	assert.Equal(t, "a.example:3", list[1].Subject)
}

func TestSecretsAreNeverStoredOrShown(t *testing.T) {
	f := setUp(t)
	var seen []string
	for _, line := range []string{"ls Hunter2", "sudo Hunter2", "touch Hunter2", "touch " + strings.Repeat("x", 228) + "Hunter2"} {
		a := f.exec(line)
		a.Detail, a.Masker = "with Hunter2", mask.New("Hunter2")
		seen = append(seen, fmt.Sprint(f.Check(t.Context(), a)))
	}
	assert.True(t, f.pending()[0].Always.IsZero())
	entries, err := f.store.Audit().List(t.Context(), audit.Filter{})
	require.NoError(t, err)
	stored, err := json.Marshal([]any{seen, entries, f.pending()})
	require.NoError(t, err)
	assert.NotContains(t, string(stored), "Hunt") // No random id has a capital.
}

func TestFirstThreeLinesOfAPromptAreEnough(t *testing.T) {
	f := setUp(t)
	prompt := func(line string) []string { return strings.Split(f.ask(f.exec(line)).Prompt(), "\n") }
	assert.Equal(t, []string{`Run this command in sandbox "default"?`, `touch \x1b\u202e`, `Why: matches the ask rule "touch *"`}, prompt("touch \x1b\u202e"))
	for _, line := range []string{"ls\nls\nls\ntouch hidden", "ls " + strings.Repeat("x", 100_000) + "; touch hidden", "ls" + strings.Repeat(" ", 300) + "; touch hidden"} {
		lines := prompt(line)
		assert.Regexp(t, `^Long command .* Needs approval: touch hidden$`, lines[0])
		assert.Less(t, len(strings.Join(lines, "\n")), 10_000)
	}
	var many strings.Builder
	for i := range 500 {
		fmt.Fprintf(&many, "touch %d-%s\n", i, strings.Repeat("x", 50))
	}
	assert.Contains(t, prompt(many.String())[0], "and more")
	assert.Less(t, len(f.Check(t.Context(), f.exec(many.String())).Error()), 10_000)
	for _, tool := range []string{"write", "apply", gate.ToolConnect, "ticket"} {
		assert.Regexp(t, `(?s)^[^\n]*"box"[^\n]*\?\nsubject\n.*detail$`, gate.Approval{Scope: gate.Scope{Sandbox: "box"}, Tool: tool, Subject: "subject", Detail: "detail"}.Prompt())
	}
}
