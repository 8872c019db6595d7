package guest_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

func call[Req, Res any](tb testing.TB, s *wire.Session, method wire.Method[Req, Res], request Req) Res {
	tb.Helper()
	response, err := method.Call(tb.Context(), s, request)
	require.NoError(tb, err)
	return response
}

func sh(tb testing.TB, s *wire.Session, command string) string {
	tb.Helper()
	result := call(tb, s, wire.Exec, wire.ExecRequest{Command: command})
	require.Zero(tb, result.ExitCode, result.Stderr)
	return result.Stdout
}

func eventually(tb testing.TB, condition func() bool) {
	tb.Helper()
	require.Eventually(tb, condition, 30*time.Second, 5*time.Millisecond)
}

func TestExec(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(root, "sub"), 0o755))
	s := guesttest.Start(t, root)
	body := strings.Repeat("語 $x \"0123456789\n", 50_000)
	for name, c := range map[string]struct {
		request        wire.ExecRequest
		stdout, stderr string
		code           int
	}{
		"streams":      {wire.ExecRequest{Command: `printf 'a\n\r\n\377'; printf oops >&2; exit 42`}, "a\n\r\n\xff", "oops", 42},
		"signal":       {wire.ExecRequest{Command: "kill -TERM $$"}, "", "", 143},
		"empty":        {wire.ExecRequest{}, "", "", 0},
		"no input":     {wire.ExecRequest{Command: "cat; echo ended"}, "ended\n", "", 0},
		"input":        {wire.ExecRequest{Command: "wc -c | tr -d ' '", Stdin: make([]byte, 1<<20)}, "1048576\n", "", 0},
		"unread input": {wire.ExecRequest{Command: "true", Stdin: make([]byte, 1<<20)}, "", "", 0},
		"folder":       {wire.ExecRequest{Command: "pwd", Dir: "sub"}, root + "/sub\n", "", 0},
		"environment":  {wire.ExecRequest{Command: `echo "$A $HOME"`, Env: []string{"A=1", "HOME=/h", "A=a b"}}, "a b /h\n", "", 0},
		"arguments":    {wire.ExecRequest{Argv: []string{"printf", "%s|", "a b", "$c"}}, "a b|$c|", "", 0},
		"dash":         {wire.ExecRequest{Command: "-x 2>/dev/null"}, "", "", 127},
		"terminal":     {wire.ExecRequest{Command: "test -t 0 && stty size >&2", TTY: true, Size: wire.Size{Rows: 9, Cols: 77}}, "9 77\r\n", "", 0},
		"long command": {wire.ExecRequest{Command: "wc -c <<'EOF' | tr -d ' '\n" + body + "EOF\necho $#; cat", Stdin: []byte("in")}, "950000\n0\nin", "", 0},
	} {
		t.Run(name, func(t *testing.T) {
			result := call(t, s, wire.Exec, c.request)
			result.Duration = 0
			assert.Equal(t, wire.Result{Stdout: c.stdout, Stderr: c.stderr, ExitCode: c.code}, result)
		})
	}
	assert.Empty(t, call(t, s, wire.ProcessList, wire.None{}))
}

func TestASecretInTwoWritesIsMasked(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	// The first line and the start of the secret are one write, so the guest has read both once it shows the line.
	process := background(t, s, wire.ExecRequest{Command: `printf 'first\ns3c' > start; cat start; read go; printf 'r3t s3'`, Secrets: []string{"s3cr3t"}})
	assert.Equal(t, "first\n", awaitLine(t, s, process, "first").Stdout)
	call(t, s, wire.ProcessInput, wire.InputRequest{Process: process, Data: []byte("\n")})
	result := call(t, s, wire.ProcessWait, wire.WaitRequest{Process: process})
	assert.Equal(t, "first\n*** s3", result.Stdout)
	assert.True(t, result.Masked)
}

func TestExecRefusals(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	sh(t, s, "touch plain")
	for name, c := range map[string]struct {
		request wire.ExecRequest
		class   errs.Class
	}{
		"too long":       {wire.ExecRequest{Command: strings.Repeat("x", wire.MaxCommand+1)}, errs.LimitExceeded},
		"huge variable":  {wire.ExecRequest{Env: []string{"A=" + strings.Repeat("x", 3<<20)}}, errs.LimitExceeded},
		"NUL":            {wire.ExecRequest{Command: "a\x00"}, errs.InvalidArgument},
		"nameless":       {wire.ExecRequest{Env: []string{"=x"}}, errs.InvalidArgument},
		"no folder":      {wire.ExecRequest{Dir: "absent"}, errs.NotFound},
		"file as folder": {wire.ExecRequest{Dir: "plain"}, errs.InvalidArgument},
		"no program":     {wire.ExecRequest{Argv: []string{"no-such-program"}}, errs.NotFound},
		"no such path":   {wire.ExecRequest{Argv: []string{"./absent"}}, errs.NotFound},
		"not executable": {wire.ExecRequest{Argv: []string{"./plain"}}, errs.NotFound},
	} {
		_, err := wire.Exec.Call(t.Context(), s, c.request)
		require.ErrorIs(t, err, c.class, name)
	}
}
