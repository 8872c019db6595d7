package guest_test

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

// confine makes a cgroup beneath the test's own, and returns the command that enters it.
func confine(t *testing.T, controller, file string, limit int) []string {
	testenv.NeedRoot(t)
	membership, err := os.ReadFile("/proc/self/cgroup")
	require.NoError(t, err)
	_, own, _ := strings.Cut(string(membership), ":"+controller+":")
	own, _, _ = strings.Cut(own, "\n")
	group, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup", controller, own), "guest-test")
	if err != nil {
		t.Skipf("no version 1 cgroup can be made here; the providers' tests cover limits: %v", err)
	}
	t.Cleanup(func() { eventually(t, func() bool { return os.Remove(group) == nil }) })
	require.NoError(t, os.WriteFile(filepath.Join(group, file), []byte(strconv.Itoa(limit)), 0))
	return []string{"sh", "-c", `echo $$ > "$0/cgroup.procs" && exec "$@"`, group}
}

// Any of these calls would make the runtime ask for a thread that it cannot have, if they did not take turns.
func TestAtThePIDLimit(t *testing.T) {
	const floods, callers, size = 12, 40, 100_000
	s := launch(t, append(confine(t, "pids", "pids.max", 64), asPID1(t)...)).relay(t)
	assert.EqualValues(t, 64, call(t, s, wire.Info, wire.None{}).Limits.PIDs)
	sh(t, s, "seq 100000 | fmt -w 1000 > numbers") // Few lines, since each is slow to search under the race detector.
	var flooding []string
	for range floods {
		flooding = append(flooding, background(t, s, wire.ExecRequest{Command: "read; exec yes"}))
	}
	// The shell soon gives up forking, and must keep its own PID even then.
	id := background(t, s, wire.ExecRequest{Command: "trap 'exec sleep 600' EXIT; for n in $(seq 80); do sleep 600 & done; wait"})
	result := awaitLine(t, s, id, "fork")
	require.Len(t, result.Limits, 1)
	assert.Contains(t, result.Limits[0], "PID limit of 64")
	for _, flood := range flooding {
		call(t, s, wire.ProcessInput, wire.InputRequest{Process: flood, Close: true})
	}

	ctx, port := t.Context(), echoPort(t)
	work := map[string]func(path wire.Path) error{
		"write and edit": func(path wire.Path) error {
			_, errWrite := wire.Write.Call(ctx, s, wire.WriteRequest{Path: path, Content: append(make([]byte, size), "old"...)})
			_, errEdit := wire.Edit.Call(ctx, s, wire.EditRequest{Path: path, Edits: []wire.Replacement{{Old: "old", New: "new"}}})
			return errors.Join(errWrite, errEdit)
		},
		"read": func(wire.Path) error {
			_, err := wire.Read.Call(ctx, s, wire.ReadRequest{Path: named("numbers"), Offset: 500})
			return err
		},
		"search": func(wire.Path) error {
			_, err := wire.Search.Call(ctx, s, wire.SearchRequest{Pattern: "99999"})
			return err
		},
		"info": func(wire.Path) error {
			_, err := wire.Info.Call(ctx, s, wire.None{})
			return err
		},
		"exec": func(wire.Path) error {
			if _, err := wire.Exec.Call(ctx, s, wire.ExecRequest{}); !errors.Is(err, errs.LimitExceeded) {
				return errors.Join(errors.New("not refused for the limit"), err)
			}
			return nil
		},
		"connect": func(wire.Path) error {
			conn, err := wire.Dial(ctx, s, port)
			if err != nil {
				return err
			}
			defer conn.Close()
			_, errWrite := conn.Write(make([]byte, size))
			_, errRead := io.ReadFull(conn, make([]byte, size))
			return errors.Join(errWrite, errRead)
		},
	}
	var calls sync.WaitGroup
	for name, do := range work {
		for i := range callers {
			calls.Go(func() { assert.NoError(t, do(named(strconv.Itoa(i))), name) })
		}
	}
	calls.Wait()
	for _, process := range append(flooding, id) {
		call(t, s, wire.ProcessKill, wire.ProcessRequest{Process: process})
	}
	eventually(t, func() bool { return failure(t, s, wire.Exec, wire.ExecRequest{}) == nil })
}

// echoPort serves connections that send back what they get.
func echoPort(t *testing.T) int {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func TestAtTheMemoryLimit(t *testing.T) {
	s := launch(t, append(confine(t, "memory", "memory.limit_in_bytes", 128<<20), asPID1(t)...)).relay(t)
	// Children that the shell starts before the guest has marked it would be killed only after the shell.
	result := call(t, s, wire.Exec, wire.ExecRequest{Command: awaitOOMMark + "; head -c 400000000 /dev/zero | tail -n 1 > /dev/null"})
	assert.Equal(t, 137, result.ExitCode)
	require.Len(t, result.Limits, 1)
	assert.Contains(t, result.Limits[0], "memory limit of 128 MiB")
	assert.Empty(t, call(t, s, wire.Exec, wire.ExecRequest{Command: "true"}).Limits)
}
