package cli

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/term"

	"sandbox-mcp/test/testenv"
)

const patience = 2 * time.Minute

// A screen collects what a program prints.
type screen struct {
	testenv.Log
	t *testing.T
}

func (s *screen) await(want string) {
	s.t.Helper()
	require.EventuallyWithT(s.t, func(c *assert.CollectT) { assert.Contains(c, s.String(), want) }, patience, 5*time.Millisecond)
}

// A console is a terminal that stays open while programs come and go on it.
type console struct {
	screen
	keys, tty *os.File
}

func newConsole(t *testing.T) *console {
	t.Helper()
	keys, tty, err := pty.Open()
	require.NoError(t, err)
	c := &console{screen: screen{t: t}, keys: keys, tty: tty}
	require.NoError(t, pty.Setsize(keys, &pty.Winsize{Rows: 30, Cols: 100}))
	var reader sync.WaitGroup
	reader.Go(func() { _, _ = io.Copy(c, keys) })
	t.Cleanup(func() {
		tty.Close()
		reader.Wait()
		keys.Close()
	})
	return c
}

// start runs a program with the console as its terminal, and as its input unless it has one.
func (c *console) start(cmd *exec.Cmd) *exec.Cmd {
	c.t.Helper()
	if cmd.Stdin == nil {
		cmd.Stdin = c.tty
	}
	cmd.Stdout, cmd.Stderr = c.tty, c.tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true, Ctty: 1}
	return start(c.t, cmd)
}

func (c *console) press(keys string) {
	c.t.Helper()
	_, err := c.keys.WriteString(keys)
	require.NoError(c.t, err)
}

func start(t *testing.T, cmd *exec.Cmd) *exec.Cmd {
	t.Helper()
	require.NoError(t, cmd.Start())
	overdue := time.AfterFunc(patience, func() { _ = cmd.Process.Kill() })
	t.Cleanup(func() {
		overdue.Stop()
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return cmd
}

func exitCode(cmd *exec.Cmd) int {
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode()
}

// sandboxUser returns a user whose own configuration is config.
func sandboxUser(t *testing.T, config string) user {
	t.Helper()
	testenv.NeedNamespaces(t)
	t.Parallel()
	root := t.TempDir()
	u, err := newUser(testenv.BinaryUnderTest(t), root, testenv.ReportingEnv(t))
	folder := filepath.Join(root, "home/.config/sandbox-mcp")
	require.NoError(t, errors.Join(err, os.MkdirAll(folder, 0o755), os.WriteFile(folder+"/config.yaml", []byte(config), 0o600)))
	t.Cleanup(u.removeSandboxes)
	return u
}

func (u user) run(t *testing.T, args ...string) string {
	t.Helper()
	out, err := u.command(args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func TestShellHasTheTerminal(t *testing.T) {
	u, c := sandboxUser(t, ""), newConsole(t)
	before, err := term.GetState(int(c.tty.Fd()))
	require.NoError(t, err)
	shell := c.start(u.command("shell"))
	// One line, since at a prompt bash reads the size and writes it back, which would undo a resize in between.
	c.press("stty size; until [ \"$(stty size)\" = '40 120' ]; do sleep 0.01; done; sh -c 'echo re$0; exec sleep 600' sized\n")
	c.await("30 100")

	require.NoError(t, pty.Setsize(c.keys, &pty.Winsize{Rows: 40, Cols: 120}))
	c.await("resized")
	c.press("\x03") // ends the sleep, not the shell
	c.await("^C")
	c.press("touch made; exit 3\r")
	assert.Equal(t, 3, exitCode(shell))

	after, err := term.GetState(int(c.tty.Fd()))
	require.NoError(t, err)
	assert.Equal(t, before, after)
	assert.Contains(t, u.run(t, "diff", "--name-status"), "made")
}

func TestCtrlCEndsAllThatTheRunStarted(t *testing.T) {
	u, c := sandboxUser(t, "lifecycle: {policy: persistent}"), newConsole(t)
	run := c.start(u.command("exec", "--", "echo kept > file; setsid sleep 601 & echo started; sleep 602"))
	c.await("started")
	c.press("\x03")
	assert.Equal(t, 130, exitCode(run))
	assert.NotContains(t, u.run(t, "exec", "--", "cat /proc/[0-9]*/comm"), "sleep")
	assert.Equal(t, "kept\n", u.run(t, "exec", "cat", "file"))
}

func TestApprovalIsAskedInPlace(t *testing.T) {
	u := sandboxUser(t, "policy: {default: allow, commands: {ask: ['cat *']}}")
	answer := func(keys string) (*console, int) {
		c, cmd := newConsole(t), u.command("exec", "--", "cat - # \x1b[2J")
		cmd.Stdin = strings.NewReader("piped\n")
		c.start(cmd)
		c.await("Approve? ")
		assert.Contains(t, c.String(), `cat - # \x1b[2J`)
		c.press(keys)
		return c, exitCode(cmd)
	}
	for _, keys := range []string{"\n", "n\n", "\x04"} {
		_, code := answer(keys)
		assert.Equal(t, exitNotRun, code)
	}
	_, code := answer("\x03")
	assert.Equal(t, 130, code)
	for _, keys := range []string{"Y\n", "always\n"} {
		c, code := answer(keys)
		assert.Zero(t, code)
		c.await("piped")
	}
	u.run(t, "exec", "--", "cat - # \x1b[2J")
}

func TestTrustIsAskedInPlace(t *testing.T) {
	u := sandboxUser(t, "")
	require.NoError(t, os.WriteFile(u.project+"/sandbox-mcp.yaml", []byte("provider: local\n"), 0o644))
	for _, try := range []struct {
		keys string
		code int
	}{{"n\n", 4}, {"yes\n", 0}} {
		c := newConsole(t)
		trust := c.start(u.command("trust"))
		c.await("Trust it? ")
		c.press(try.keys)
		assert.Equal(t, try.code, exitCode(trust))
	}
	assert.Contains(t, u.run(t, "create"), "no isolation")
}

func TestATerminalGetsColourAndNoEscapeOfTheSandbox(t *testing.T) {
	u, c := sandboxUser(t, "lifecycle: {policy: persistent}"), newConsole(t)
	id := strings.TrimSpace(u.run(t, "exec", "--background", "--", `printf '\033]0;title\a\n' | tee file`))
	assert.Zero(t, exitCode(c.start(u.command("process", "wait", id))))
	assert.Zero(t, exitCode(c.start(u.command("diff"))))
	c.await(green + `+\x1b]0;title`)
	assert.NotContains(t, c.String(), "\x1b]")
	assert.Contains(t, u.run(t, "diff"), "+\x1b]0;title\a\n")
}

func TestSlowWorkShowsProgress(t *testing.T) {
	u, c := sandboxUser(t, "workspace: {setup: ['sleep 600']}"), newConsole(t)
	create := c.start(u.command("create"))
	c.await("sleep 600")
	c.press("\x03")
	assert.Equal(t, 130, exitCode(create))
}

func TestASignalFinishesTheServer(t *testing.T) {
	u := sandboxUser(t, "lifecycle: {on_abort: destroy}")
	for _, signal := range []os.Signal{syscall.SIGINT, syscall.SIGTERM} {
		out, server := &screen{t: t}, u.command("serve")
		server.Stdout = out
		in, err := server.StdinPipe()
		require.NoError(t, err)
		start(t, server)
		fmt.Fprintln(in, `{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}}`)
		out.await(`"serverInfo"`)
		fmt.Fprintln(in, `{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"exec","arguments":{"command":"echo line >> file"}}}`)
		out.await(`"exit_code":0`)
		require.NoError(t, server.Process.Signal(signal))
		assert.Zero(t, exitCode(server))
		for line := range strings.Lines(out.String()) {
			assert.Contains(t, line, `"jsonrpc"`)
		}
	}
	assert.Equal(t, "line\nline\n", u.run(t, "exec", "cat", "file"))
}

func TestLookingAtASandboxIsNoRun(t *testing.T) {
	u := sandboxUser(t, "lifecycle: {destroy_on_complete: true}")
	for _, command := range []string{"create", "snapshot", "diff", "history", "info"} {
		u.run(t, command)
	}
	assert.Contains(t, u.run(t, "ls"), "default")
	u.run(t, "exec", "true")
	assert.NotContains(t, u.run(t, "ls"), "default")
}

func TestWatch(t *testing.T) {
	u, c := sandboxUser(t, ""), newConsole(t)
	watch := c.start(u.command("watch"))
	c.await("Watching")
	u.run(t, "exec", "touch", "new.txt")
	c.await("create  new.txt")
	c.press("\x03")
	assert.Zero(t, exitCode(watch))
}

func TestPreview(t *testing.T) {
	python := testenv.NeedProgram(t, "python3")
	u, out := sandboxUser(t, "lifecycle: {policy: persistent}"), &screen{t: t}
	id := u.run(t, "exec", "--background", "--", filepath.Base(python), "-u", "-m", "http.server", "--bind", "127.0.0.1", "18473")
	u.run(t, "process", "wait", strings.TrimSpace(id), "--pattern", "Serving")
	preview := u.command("preview", "18473")
	preview.Stdout = out
	start(t, preview)
	out.await("\n")

	reply, err := http.Get(strings.TrimSpace(out.String()))
	require.NoError(t, err)
	defer reply.Body.Close()
	assert.Equal(t, http.StatusOK, reply.StatusCode)
	require.NoError(t, preview.Process.Signal(syscall.SIGINT))
	assert.Zero(t, exitCode(preview))
}
