package guest_test

import (
	"context"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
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

// Each of these is tied to the command in a different way, or in one way only.
const scatter = `printf partial
(env -i setsid sleep 600 >/dev/null 2>&1 & echo $! >> pids)
(ulimit -Sx 5; sleep 600 & echo $! >> pids)
(ulimit -Sx 5; trap '' TERM; exec setsid sleep 600) & echo $! >> pids
echo $$ >> pids; wait; touch went-on`

func alive(pid string) bool {
	stat, err := os.ReadFile("/proc/" + pid + "/stat")
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func scattered(t *testing.T, root string) (pids []string) {
	eventually(t, func() bool {
		data, _ := os.ReadFile(root + "/pids")
		pids = strings.Fields(string(data))
		return len(pids) == 4
	})
	return pids
}

func TestEveryDescendantEndsAndNothingElse(t *testing.T) {
	type scene struct {
		caller, other *wire.Session
		cancel        func()
		process       string
	}
	for name, end := range map[string]func(*testing.T, scene){
		"cancel":          func(_ *testing.T, s scene) { s.cancel() },
		"lost connection": func(_ *testing.T, s scene) { _ = s.caller.Close() },
		"kill": func(t *testing.T, s scene) {
			call(t, s.other, wire.ProcessKill, wire.ProcessRequest{Process: s.process})
		},
		"owner": func(t *testing.T, s scene) { call(t, s.other, wire.KillOwned, "run") },
	} {
		for _, attached := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				root := t.TempDir()
				g := guesttest.New(t, guest.Options{Root: root})
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				s := scene{caller: g.Connect(t), other: g.Connect(t), cancel: cancel}
				bystander := strings.TrimSpace(sh(t, s.other, "setsid sleep 600 >/dev/null 2>&1 & echo $!"))
				request := wire.ExecRequest{Command: scatter, Owner: "run"}
				if attached {
					_, err := wire.Start(ctx, s.caller, request)
					require.NoError(t, err)
				} else {
					go func() { _, _ = wire.Exec.Call(ctx, s.caller, request) }()
				}
				pids := scattered(t, root)
				// The bystander's command may be listed too, and a command may run before it is listed.
				eventually(t, func() bool {
					for _, p := range call(t, s.other, wire.ProcessList, wire.None{}) {
						if p.Running && !p.Daemon {
							s.process = p.Process
						}
					}
					return s.process != ""
				})
				end(t, s)
				result := call(t, s.other, wire.ProcessWait, wire.WaitRequest{Process: s.process})
				assert.Equal(t, []any{true, 137, "partial"}, []any{result.Killed, result.ExitCode, result.Stdout})
				for _, pid := range pids {
					eventually(t, func() bool { return !alive(pid) })
				}
				assert.True(t, alive(bystander))
				assert.NoFileExists(t, root+"/went-on")
			})
		}
	}
}

func TestDaemonsAreListedAndEndedOneByOne(t *testing.T) {
	outsider := exec.CommandContext(t.Context(), "sleep", "600")
	require.NoError(t, outsider.Start())
	t.Cleanup(func() { _ = outsider.Wait() })
	s := guesttest.Start(t, t.TempDir())
	background(t, s, wire.ExecRequest{Command: "(setsid sleep 600 &); sleep 600"})
	call(t, s, wire.Exec, wire.ExecRequest{Secrets: []string{"hunter2"}, Command: `exec >/dev/null 2>&1
		setsid sleep 601 &
		nohup sleep 602 &
		(sh -c 'sleep 604; :' hunter2 &)`})
	daemons := map[string]string{}
	listed := func(commands ...string) func() bool {
		return func() bool {
			clear(daemons)
			for _, p := range call(t, s, wire.ProcessList, wire.None{}) {
				if p.Daemon {
					daemons[p.Command] = p.Process
				}
			}
			return slices.Equal(commands, slices.Sorted(maps.Keys(daemons)))
		}
	}
	const shell = "sh -c sleep 604; : ***"
	eventually(t, listed(shell, "sleep 601", "sleep 602"))

	id := daemons[shell]
	_, err := wire.ProcessWait.Call(t.Context(), s, wire.WaitRequest{Process: id})
	require.ErrorIs(t, err, errs.InvalidArgument)
	assert.True(t, call(t, s, wire.ProcessKill, wire.ProcessRequest{Process: id}).Killed)
	assert.True(t, listed("sleep 601", "sleep 602")(), "its child went too, and the daemon in the same session stayed: %v", daemons)
	_, err = wire.ProcessKill.Call(t.Context(), s, wire.ProcessRequest{Process: id})
	require.ErrorIs(t, err, errs.NotFound)
	_, err = wire.ProcessKill.Call(t.Context(), s, wire.ProcessRequest{Process: id[:strings.LastIndexByte(id, 'd')+1] + strconv.Itoa(outsider.Process.Pid)})
	require.ErrorIs(t, err, errs.NotFound, "an id cannot name just any process")
}

func TestTimeout(t *testing.T) {
	s := guesttest.Start(t, t.TempDir())
	result := call(t, s, wire.Exec, wire.ExecRequest{Command: scatter, Timeout: 300 * time.Millisecond, Wait: 300 * time.Millisecond})
	assert.Equal(t, []any{true, false, 137}, []any{result.TimedOut, result.Running, result.ExitCode})
	assert.Zero(t, processes(t, s))
}

func TestShutdownEndsOnlyTheGuestsOwn(t *testing.T) {
	outsider := exec.CommandContext(t.Context(), "sleep", "600")
	require.NoError(t, outsider.Start())
	t.Cleanup(func() { _ = outsider.Wait() })
	root := t.TempDir()
	g, neighbour := guesttest.New(t, guest.Options{Root: root, Linger: true}), guesttest.Start(t, t.TempDir())
	s := g.Connect(t)
	background(t, neighbour, wire.ExecRequest{Command: "exec sleep 600"})
	background(t, s, wire.ExecRequest{Command: scatter})
	pids := append(scattered(t, root), strings.TrimSpace(sh(t, s, "setsid sleep 600 >/dev/null 2>&1 & echo $!")))
	assert.Equal(t, 5, processes(t, s))

	if _, err := wire.Shutdown.Call(t.Context(), s, wire.None{}); err != nil {
		require.ErrorIs(t, err, wire.ErrLost)
	}
	<-g.Done
	for _, pid := range pids {
		assert.False(t, alive(pid))
	}
	assert.Equal(t, 1, processes(t, neighbour))
	assert.True(t, alive(strconv.Itoa(outsider.Process.Pid)))
}
