package service_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/preview"
	"sandbox-mcp/internal/store/record"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// The end-to-end suite covers what the command line and a local client can reach. These tests are for
// the rest of the API.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func agent() service.Caller  { return service.Caller{Client: "test", ClientID: "agent"} }
func person() service.Caller { return service.Caller{Client: "test", User: true} }

func start(tb testing.TB, options service.Options, configuration string) (*e2e.World, *service.Service) {
	tb.Helper()
	w := e2e.New(tb)
	tb.Setenv("XDG_CONFIG_HOME", w.Home)
	w.Configure(configuration)
	options.Flags, options.Binary = config.Flags{Project: w.Project, StateDir: w.State, Config: w.Root + "/config.yaml"}, testenv.Binary(tb)
	svc := service.New(options)
	tb.Cleanup(func() { require.NoError(tb, svc.Close(context.Background(), sandbox.Ending{})) })
	return w, svc
}

func run(tb testing.TB, svc *service.Service, caller service.Caller, command string) service.ExecResult {
	tb.Helper()
	result, err := svc.Exec(tb.Context(), caller, service.ExecRequest{Command: command})
	require.NoError(tb, err)
	require.Equal(tb, new(0), result.ExitCode, result.Stderr)
	return result
}

func failure[T any](_ T, err error) error { return err }

type endpoint string

func (d endpoint) Variables(context.Context) ([]string, error) {
	return []string{"ENDPOINT=" + string(d)}, nil
}

func (endpoint) OpenRoute(context.Context, string, config.Route) (string, error) { return "", nil }

func TestAEndpointIsOpenedBeforeTheSetUp(t *testing.T) {
	var removed []string
	_, svc := start(t, service.Options{
		OpenEndpoint: func(_ context.Context, link *service.Link) (service.Endpoint, error) {
			return endpoint(link.Conn.Name), nil
		},
		Removed: func(_ context.Context, info sandbox.Info, _ record.Store) { removed = append(removed, info.Name) },
	}, "workspace: {setup: ['echo $ENDPOINT > seen']}\n")
	assert.Equal(t, "default\ndefault\n", run(t, svc, agent(), "cat seen; echo $ENDPOINT").Stdout)

	require.NoError(t, failure(svc.Destroy(t.Context(), person(), service.DestroyRequest{Force: true})))
	assert.Equal(t, []string{"default"}, removed)
}

func TestWhatOnlyAPersonMayDo(t *testing.T) {
	w, svc := start(t, service.Options{}, "policy: {default: allow, commands: {ask: [id]}}\n")
	ctx := t.Context()
	id := service.FailureOf(failure(svc.Exec(ctx, agent(), service.ExecRequest{Command: "id"}))).Approval
	run(t, svc, agent(), "touch work")
	for _, err := range []error{
		failure(svc.Approve(ctx, agent(), id, false)),
		failure(svc.Deny(ctx, agent(), id)),
		failure(svc.UndoApply(ctx, agent(), service.UndoRequest{})),
		failure(svc.CopyOut(ctx, agent(), service.CopyRequest{HostPath: w.Root, SandboxPath: "work"})),
		failure(svc.CopyIn(ctx, agent(), service.CopyRequest{HostPath: w.Root + "/absent", SandboxPath: "."})),
		failure(svc.GC(ctx, service.Caller{User: true, Tenant: "ann"}, service.GCRequest{})),
		svc.AddPool(ctx, agent(), service.Pool{Name: "mine"}),
	} {
		require.ErrorIs(t, err, errs.Denied)
	}
	require.ErrorIs(t, failure(svc.Destroy(ctx, agent(), service.DestroyRequest{Force: true})), errs.ApprovalRequired)
	require.NoError(t, failure(svc.Deny(ctx, person(), id)), "it still waits")
}

func TestATenantSeesOnlyTheirOwn(t *testing.T) {
	w, svc := start(t, service.Options{Publish: func(_ context.Context, caller service.Caller, _ preview.Target) (string, error) {
		return "https://" + caller.Tenant + ".example", nil
	}}, "policy: {default: allow, commands: {ask: [id]}}\n")
	ctx, ann, bob := t.Context(), service.Caller{Tenant: "ann", Remote: true, User: true}, service.Caller{Tenant: "bob", Remote: true, User: true}
	defer func() { require.NoError(t, failure(svc.Destroy(ctx, ann, service.DestroyRequest{Force: true}))) }()
	id := service.FailureOf(failure(svc.Exec(ctx, ann, service.ExecRequest{Command: "id"}))).Approval

	require.ErrorIs(t, failure(svc.Approve(ctx, bob, id, false)), errs.NotFound)
	entries, err := svc.Audit(ctx, bob, service.AuditRequest{AllProjects: true})
	require.NoError(t, err)
	assert.Empty(t, entries)
	waiting, err := svc.Approvals(ctx, ann)
	require.NoError(t, err)
	assert.Len(t, waiting, 1)

	for _, err := range []error{
		failure(svc.Approve(ctx, ann, id, true)),
		failure(svc.Pull(ctx, ann, service.PullRequest{})),
		failure(svc.Read(ctx, ann, service.ReadRequest{Path: ".", Checkpoint: service.CheckpointProject})),
		failure(svc.CopyIn(ctx, ann, service.CopyRequest{HostPath: w.Home, SandboxPath: "."})),
	} {
		require.ErrorIs(t, err, errs.Unavailable)
	}
	published, err := svc.Preview(ctx, ann, service.PreviewRequest{Port: 80})
	require.NoError(t, err)
	assert.Equal(t, "https://ann.example", published.URL)
}

func TestAClientThatLeftNoLongerGuardsItsChange(t *testing.T) {
	_, svc := start(t, service.Options{}, e2e.OpenPolicy)
	other, previous := service.Caller{ClientID: "other"}, service.RestoreRequest{Checkpoint: service.CheckpointPrevious}
	run(t, svc, other, "touch theirs")
	require.ErrorIs(t, failure(svc.Restore(t.Context(), agent(), previous)), errs.Conflict)
	svc.Disconnect(other)
	require.NoError(t, failure(svc.Restore(t.Context(), agent(), previous)))
}

// A cue acts once the output holds a word.
type cue struct {
	output bytes.Buffer
	acts   map[string]func()
}

func (c *cue) Write(p []byte) (int, error) {
	c.output.Write(p)
	for word, act := range c.acts {
		if strings.Contains(c.output.String(), word) {
			delete(c.acts, word)
			act()
		}
	}
	return len(p), nil
}

func TestATerminalIsResizedAndSignalled(t *testing.T) {
	_, svc := start(t, service.Options{Run: true}, e2e.OpenPolicy)
	resize, signals := make(chan wire.Size, 1), make(chan string, 1)
	output := &cue{acts: map[string]func(){
		"10 20": func() { resize <- wire.Size{Rows: 30, Cols: 40} },
		"30 40": func() { signals <- "SIGTERM" },
	}}
	stdin, typing := io.Pipe()
	defer typing.Close()
	result, err := svc.Stream(t.Context(), person(), service.StreamRequest{
		Command: "touch made; while :; do stty size; sleep 0.02; done", TTY: true, Size: wire.Size{Rows: 10, Cols: 20},
		Stdin: stdin, Stdout: output, Resize: resize, Signals: signals,
	})
	require.NoError(t, err)
	assert.Equal(t, new(143), result.ExitCode)
	assert.Equal(t, []service.Change{{Path: "made", Operation: service.Added}}, result.Changed)
	assert.Empty(t, result.Stdout)
}

func TestOnlyATerminalShellNeedsNoApproval(t *testing.T) {
	_, svc := start(t, service.Options{Run: true}, "policy: {default: ask}\n")
	require.ErrorIs(t, failure(svc.Stream(t.Context(), person(), service.StreamRequest{})), errs.ApprovalRequired)
	result, err := svc.Stream(t.Context(), person(), service.StreamRequest{TTY: true, Stdin: strings.NewReader("exit 5\n")})
	require.NoError(t, err)
	assert.Equal(t, new(5), result.ExitCode)
}

func TestWatchEndsWithItsSandbox(t *testing.T) {
	w, svc := start(t, service.Options{}, e2e.OpenPolicy)
	enough := errors.New("enough")
	require.ErrorIs(t, svc.Watch(t.Context(), agent(), service.Target{}, func([]service.Event) error { return enough }), enough)
	require.ErrorIs(t, svc.Watch(t.Context(), agent(), service.Target{}, func([]service.Event) error {
		w.Try("rm", "--force")
		return nil
	}), errs.NotFound)
	w.Configure("workspace: {file_events: false}\n")
	require.ErrorContains(t, svc.Watch(t.Context(), agent(), service.Target{}, nil), "file_events")
}

func TestAfterCloseEveryCallIsUnavailable(t *testing.T) {
	w, svc := start(t, service.Options{Serving: true}, e2e.OpenPolicy)
	run(t, svc, agent(), "true")
	w.Configure("store: {database: 'postgres://127.0.0.1:1/never-dialled'}\n")
	assert.Contains(t, run(t, svc, agent(), "true").Notices[0], "restarted")
	w.Configure(e2e.OpenPolicy)
	require.NoError(t, svc.Close(t.Context(), sandbox.Ending{}))
	require.ErrorIs(t, failure(svc.Store(t.Context(), agent())), errs.Unavailable)
}

// BenchmarkCommand shows what the service adds to the call that runs a command in the guest.
func BenchmarkCommand(b *testing.B) {
	_, svc := start(b, service.Options{}, "{}\n")
	conn, err := service.ConnOf(b.Context(), svc, agent())
	require.NoError(b, err)
	b.Run("wire", func(b *testing.B) {
		for b.Loop() {
			require.NoError(b, failure(wire.Exec.Call(b.Context(), conn.Session, wire.ExecRequest{Command: "true"})))
		}
	})
	b.Run("service", func(b *testing.B) {
		for b.Loop() {
			run(b, svc, agent(), "true")
		}
	})
}
