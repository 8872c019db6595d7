package guest_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

const awaitOOMMark = "until grep 1000 /proc/$$/oom_score_adj; do :; done"

// A sandbox is a guest in a process of its own.
type sandbox struct {
	*exec.Cmd
	self, root, socket string
}

// launch starts a guest, behind the given command if there is one.
func launch(t *testing.T, before []string, flags ...string) sandbox {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	self, err := os.Executable()
	require.NoError(t, err)
	folder, err := os.MkdirTemp("", "guest")
	require.NoError(t, err)
	b := sandbox{self: self, root: folder + "/root", socket: folder + "/socket"}
	argv := append(append(before, self, "guest", "serve", "--root", b.root, "--state", folder+"/state", "--socket", b.socket), flags...)
	b.Cmd = exec.Command(argv[0], argv[1:]...)
	b.Stderr = os.Stderr
	require.NoError(t, b.Start())
	t.Cleanup(func() {
		_, _ = b.Process.Kill(), b.Wait()
		_ = os.RemoveAll(folder)
	})
	return b
}

// asPID1 is the command that gives a guest namespaces of its own, and no capabilities.
func asPID1(t *testing.T) []string {
	testenv.NeedNamespaces(t)
	return []string{
		testenv.NeedProgram(t, "unshare"), "--map-root-user", "--pid", "--mount-proc", "--kill-child",
		testenv.NeedProgram(t, "setpriv"), "--bounding-set=-all", "--inh-caps=-all",
	}
}

// relay connects through `guest relay`, behind the given command if there is one.
func (b sandbox) relay(t *testing.T, before ...string) *wire.Session {
	argv := slices.Concat(before, []string{b.self, "guest", "relay", "--socket", b.socket})
	relay := exec.Command(argv[0], argv[1:]...)
	in, err := relay.StdinPipe()
	require.NoError(t, err)
	out, err := relay.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, relay.Start())
	session, err := wire.Connect(t.Context(), struct {
		io.Reader
		io.WriteCloser
	}{out, in})
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = session.Close()
		assert.NoError(t, relay.Wait())
	})
	return session
}

func TestAsPID1(t *testing.T) {
	b := launch(t, asPID1(t), "--guarded")
	s := b.relay(t)
	require.Equal(t, "1\n", sh(t, s, "echo $PPID"))
	assert.Equal(t, "0 1 2 3\n", sh(t, s, "cd /proc/self/fd; echo *"), "3 is the listing itself")
	assert.Equal(t, "1000\n", sh(t, s, awaitOOMMark))
	assert.Empty(t, sh(t, s, "for f in environ mem fd/0 exe; do : < /proc/1/$f && echo $f; done; true"))
	sh(t, s, "for n in $(seq 64); do kill -$n 1; done; (true &)")
	eventually(t, func() bool { return sh(t, s, "cd /proc; set -- [0-9]*; echo $#") == "2\n" })
	assert.Zero(t, processes(t, s))

	// A command can reach the socket, however it detaches, but gets no further.
	for _, how := range []string{"%s", "(setsid %s &) | cat"} {
		assert.Equal(t, "refused: only the host may connect to the guest\n", sh(t, s, fmt.Sprintf(how, b.self+" guest relay --socket "+b.socket)))
	}

	// An engine's exec enters the PID namespace from outside.
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", b.Process.Pid))
	require.NoError(t, err)
	entered := b.relay(t, testenv.NeedProgram(t, "nsenter"), "--target", strings.TrimSpace(string(children)), "--user", "--pid", "--preserve-credentials")
	assert.Equal(t, 2, call(t, entered, wire.Info, wire.None{}).Connections)
	require.NoError(t, entered.Close())

	sh(t, s, "sleep 600 &")
	_, _ = wire.Shutdown.Call(t.Context(), s, wire.None{})
	require.NoError(t, b.Wait())
}

func TestTheGuestsDescriptorsAreOutOfReach(t *testing.T) {
	private := t.TempDir()
	require.NoError(t, os.WriteFile(private+"/tool", []byte("#!/bin/sh\necho private\n"), 0o755))
	// The guest holds the folder as descriptor 9, and a mount then hides it.
	before := asPID1(t)
	before = append(append(before[:5:5], "sh", "-c", `exec 9<"$0"; mount -t tmpfs none "$0" && exec "$@"`, private), before[5:]...)
	s := launch(t, before).relay(t)
	sh(t, s, "ln -s /proc/self/fd/9 link; printf '#!/proc/self/fd/9/tool' > script; chmod +x script")
	for _, folder := range []string{"link", "/proc/1/fd/9", "/proc/thread-self/fd/9", "/dev/fd/9"} {
		require.ErrorIs(t, failure(t, s, wire.Read, wire.ReadRequest{Path: named(folder + "/tool")}), errs.InvalidArgument)
		require.ErrorIs(t, failure(t, s, wire.Write, wire.WriteRequest{Path: named(folder + "/new")}), errs.InvalidArgument)
		require.ErrorIs(t, failure(t, s, wire.Search, wire.SearchRequest{Path: named(folder)}), errs.InvalidArgument)
		assert.Empty(t, call(t, s, wire.Exec, wire.ExecRequest{Command: "ls", Dir: folder}).Stdout)
		assert.Empty(t, call(t, s, wire.Exec, wire.ExecRequest{Argv: []string{folder + "/tool"}}).Stdout)
	}
	assert.Empty(t, call(t, s, wire.Exec, wire.ExecRequest{Argv: []string{"./script"}}).Stdout)
	require.ErrorIs(t, failure(t, s, wire.Read, wire.ReadRequest{Path: named("/proc/self/mem")}), errs.InvalidArgument)
	assert.Empty(t, call(t, s, wire.Search, wire.SearchRequest{Path: named("/proc/1"), Pattern: "PATH="}).Matches)
}

func TestWithoutNamespacesASignalEndsEveryCommand(t *testing.T) {
	b := launch(t, nil, "--linger")
	s := b.relay(t)
	pid := strings.TrimSpace(sh(t, s, "ulimit -Sx 5; setsid sleep 600 >/dev/null 2>&1 & echo $!"))
	assert.Equal(t, 1, processes(t, s))
	require.NoError(t, b.Process.Signal(syscall.SIGTERM))
	require.NoError(t, b.Wait())
	assert.False(t, alive(pid))
}
