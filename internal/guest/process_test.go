package guest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest"
	"sandbox-mcp/internal/guest/guesttest"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
)

func background(t *testing.T, s *wire.Session, request wire.ExecRequest) string {
	request.Background = true
	result := call(t, s, wire.Exec, request)
	require.True(t, result.Running)
	return result.Process
}

func awaitLine(t *testing.T, s *wire.Session, process, pattern string) wire.Result {
	t.Helper()
	result := call(t, s, wire.ProcessWait, wire.WaitRequest{Process: process, Pattern: pattern, Wait: 30 * time.Second})
	require.True(t, result.Matched, "%q is not in %+v", pattern, result)
	return result
}

func processes(t *testing.T, s *wire.Session) int {
	return call(t, s, wire.Info, wire.None{}).Processes
}

func TestAChildThatHoldsTheOutput(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	for _, tty := range []bool{false, true} {
		result := call(t, s, wire.Exec, wire.ExecRequest{TTY: tty, Secrets: []string{"secret"},
			Command: "trap '' HUP; rm -f go; mkfifo go; (cat go; sleep 600) & printf yes"})
		assert.Equal(t, "yes", result.Stdout)
		require.False(t, result.Running)
		sh(t, s, "echo later > go")
		awaitLine(t, s, result.Process, "later")
		assert.Zero(t, call(t, s, wire.ProcessKill, wire.ProcessRequest{Process: result.Process}).ExitCode)
		assert.Zero(t, processes(t, s))
	}
}

func TestASlowCommandBecomesAHandle(t *testing.T) {
	g := guesttest.New(t, guest.Options{})
	first, second := g.Connect(t), g.Connect(t)
	started := call(t, first, wire.Exec, wire.ExecRequest{
		Command: "echo early; until test -e go; do sleep 0.01; done; echo late; exit 3 # hunter2", Wait: time.Millisecond, Secrets: []string{"hunter2"}})
	require.True(t, started.Running)
	require.NoError(t, first.Close())
	assert.True(t, call(t, second, wire.ProcessWait, wire.WaitRequest{Process: started.Process, Wait: time.Millisecond}).Running)
	_, err := wire.ProcessInput.Call(t.Context(), second, wire.InputRequest{Process: started.Process})
	require.ErrorIs(t, err, errs.Conflict)

	notice := wire.Notice{Host: "example.com", Port: 443, Approval: "a1"}
	call(t, second, wire.PostNotice, notice)
	call(t, second, wire.PostNotice, notice)
	assert.Empty(t, call(t, second, wire.Exec, wire.ExecRequest{Command: "touch go"}).Notices)
	ended := call(t, second, wire.ProcessWait, wire.WaitRequest{Process: started.Process, Pattern: "never"})
	assert.Equal(t, wire.Result{Process: started.Process, ExitCode: 3, Stdout: "early\nlate\n", Notices: []wire.Notice{notice}, Duration: ended.Duration, Beside: true}, ended)

	list := call(t, second, wire.ProcessList, wire.None{})
	require.Len(t, list, 1)
	assert.True(t, strings.HasSuffix(list[0].Command, "exit 3 # ***"))
	assert.EqualValues(t, 11, list[0].OutputBytes)
}

func TestLongOutput(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	result := call(t, s, wire.Exec, wire.ExecRequest{Command: "seq 99999; echo FAIL: needle; seq 99999"})
	assert.True(t, result.Truncated && len(result.Stdout) <= wire.DefaultExcerpt)
	assert.Regexp(t, `^1\n[\d\n]+\[\.\.\. \d+ bytes left out \.\.\.\]\n[\d\n]+99999\n$`, result.Stdout)
	found := call(t, s, wire.ProcessOutput, wire.OutputRequest{Process: result.Process, Pattern: "FAIL"})
	assert.Equal(t, []any{"FAIL: needle\n", []int{100000}, false}, []any{found.Stdout, found.StdoutLines, found.Truncated})
	page := call(t, s, wire.ProcessOutput, wire.OutputRequest{Process: result.Process, Offset: 50000, Limit: 2})
	assert.Equal(t, []any{"50000\n50001\n", 50002}, []any{page.Stdout, page.NextOffset})

	for request, class := range map[wire.OutputRequest]errs.Class{
		{Process: "absent"}:                     errs.NotFound,
		{Process: result.Process, Pattern: "("}: errs.InvalidArgument,
		{Process: result.Process, Offset: -1}:   errs.InvalidArgument,
	} {
		_, err := wire.ProcessOutput.Call(t.Context(), s, request)
		require.ErrorIs(t, err, class)
	}
}

func TestOldCommandsAreForgotten(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	running := background(t, s, wire.ExecRequest{Command: "cat"})
	for range 110 {
		call(t, s, wire.ProcessWait, wire.WaitRequest{Process: background(t, s, wire.ExecRequest{})})
	}
	list := call(t, s, wire.ProcessList, wire.None{})
	assert.Less(t, len(list), 105)
	assert.Equal(t, running, list[0].Process)
}

func TestInput(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	for _, tty := range []bool{false, true} {
		id := background(t, s, wire.ExecRequest{TTY: tty, Stdin: []byte("one\n"), Command: `while read -r w; do echo "got $w"; done; echo "rest $w"`})
		awaitLine(t, s, id, "^got one$")
		call(t, s, wire.ProcessInput, wire.InputRequest{Process: id, Data: []byte("two\n"), Wait: time.Minute})
		awaitLine(t, s, id, "^got two$")
		assert.False(t, call(t, s, wire.ProcessWait, wire.WaitRequest{Process: id, Pattern: "got one", Wait: time.Millisecond}).Matched)
		call(t, s, wire.ProcessInput, wire.InputRequest{Process: id, Data: []byte("end"), Close: true})
		assert.Contains(t, call(t, s, wire.ProcessWait, wire.WaitRequest{Process: id}).Stdout, "rest end")
		_, err := wire.ProcessInput.Call(t.Context(), s, wire.InputRequest{Process: id, Data: []byte("late")})
		require.ErrorIs(t, err, errs.Conflict)
	}
}

func TestInputThatIsNotReadCanBeCancelled(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	id := background(t, s, wire.ExecRequest{Command: "sleep 600"})
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := wire.ProcessInput.Call(ctx, s, wire.InputRequest{Process: id, Data: make([]byte, 1<<20)})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.True(t, call(t, s, wire.ProcessInput, wire.InputRequest{Process: id, Close: true}).Running)
}

func TestAttachStreamsEverything(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	command, err := wire.Start(t.Context(), s, wire.ExecRequest{Command: "cat; echo done >&2; exit 5"})
	require.NoError(t, err)
	sent := bytes.Repeat([]byte("\x00\xff1234567"), 500_000)
	written := make(chan error, 1)
	go func() {
		_, err := command.Write(sent)
		written <- errors.Join(err, command.CloseWrite())
	}()
	var stdout, stderr bytes.Buffer
	result, err := command.Wait(&stdout, &stderr)
	require.NoError(t, errors.Join(err, <-written))
	assert.Equal(t, []any{5, true, "done\n"}, []any{result.ExitCode, bytes.Equal(sent, stdout.Bytes()), stderr.String()})

	_, err = wire.Start(t.Context(), s, wire.ExecRequest{Dir: "absent"})
	require.ErrorIs(t, err, errs.NotFound)
}

func TestAttachWithATerminal(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	command, err := wire.Start(t.Context(), s, wire.ExecRequest{TTY: true, Command: "read -r; stty size; exec sleep 600"})
	require.NoError(t, err)
	require.NoError(t, command.Resize(t.Context(), wire.Size{Rows: 11, Cols: 22}))
	_, err = io.WriteString(command, "\n")
	require.NoError(t, err)
	awaitLine(t, s, command.Process, "^11 22$")
	require.ErrorIs(t, command.Signal(t.Context(), "loud"), errs.InvalidArgument)
	require.NoError(t, command.Signal(t.Context(), "SIGTERM"))
	result, err := command.Wait(io.Discard, io.Discard)
	require.NoError(t, err)
	assert.Equal(t, 143, result.ExitCode)
}
