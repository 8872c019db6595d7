package clients

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/e2e"
	"sandbox-mcp/internal/testenv"
)

const (
	clientsVariable = "TEST_CLIENTS"
	// offlineVariable tells the test program that it is the copy in the new network namespace.
	offlineVariable = "SANDBOX_MCP_TEST_OFFLINE"
)

func TestMain(m *testing.M) {
	var err error
	switch {
	case os.Getenv(offlineVariable) != "":
		err = raiseLoopback()
	case os.Getenv(clientsVariable) != "":
		if err = rerunOffline(); err == nil {
			return
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "run the tests in a network namespace of their own:", err)
		os.Exit(1)
	}
	m.Run()
}

// rerunOffline builds the product first, since that may need the network.
func rerunOffline() error {
	binary, err := testenv.BuildBinary()
	if err != nil {
		return err
	}
	again := exec.Command("/proc/self/exe", os.Args[1:]...)
	again.Env = append(os.Environ(), offlineVariable+"=1", testenv.BinaryVariable+"="+binary)
	again.Stdout, again.Stderr = os.Stdout, os.Stderr
	again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		again.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}},
			AmbientCaps: []uintptr{unix.CAP_NET_ADMIN},
		}
	}
	return again.Run()
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	request, err := unix.NewIfreq("lo")
	if err == nil {
		request.SetUint16(unix.IFF_UP)
		err = unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
	}
	return errors.Join(err, unix.Close(socket))
}

// A world is a project with a failing check, on a machine that has the clients and no network.
type world struct {
	*e2e.World
	t        *testing.T
	programs string
}

func newWorld(t *testing.T) world {
	t.Helper()
	t.Parallel()
	w := world{t: t, programs: testenv.NeedEnv(t, clientsVariable)}
	interfaces, err := net.Interfaces()
	require.NoError(t, err)
	for _, link := range interfaces {
		require.False(t, link.Flags&net.FlagUp != 0 && link.Flags&net.FlagLoopback == 0, "%s leads out of the test", link.Name)
	}
	// PATH must never fall through to another copy.
	for _, name := range []string{"claude", "codex"} {
		_, err := os.Stat(filepath.Join(w.programs, name))
		require.NoError(t, err, "run .ci/clients.sh")
	}
	w.World = e2e.New(t)
	w.Env = slices.DeleteFunc(w.Env, func(variable string) bool { return strings.HasPrefix(variable, "PATH=") })
	w.Env = append(w.Env, "PATH="+w.programs+":/usr/bin:/bin")
	w.Put("answer.txt", "41\n")
	w.Put("check.sh", "test \"$(cat answer.txt)\" = 42 && echo check-passed || { echo check-failed; exit 1; }\n")
	w.Commit("Start")
	return w
}

// client runs one of the installed programs on the host, with nothing to read, and returns its output.
func (w world) client(env []string, name string, args ...string) string {
	w.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Patience)
	defer cancel()
	var stderr strings.Builder
	command := exec.CommandContext(ctx, filepath.Join(w.programs, name), args...)
	command.Dir, command.Env, command.Stderr, command.WaitDelay = w.Dir, slices.Concat(w.Env, env), &stderr, 5*time.Second
	output, err := command.Output()
	require.NoError(w.t, err, "%s\n%s", output, &stderr)
	return string(output)
}
