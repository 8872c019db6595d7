package e2e_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

// Each run is an ordinary user's, in a mount namespace that stands in for Ubuntu. A folder over /proc/sys/kernel holds
// Ubuntu's setting, and also makes the kernel refuse a sandbox its /proc. The stand-in for sudo moves /etc to a folder of
// the test's. The one for apparmor_parser has the real one compile the profile, and then takes the cover away.
func TestDoctorFixesUbuntu(t *testing.T) {
	t.Parallel()
	parser, busybox := testenv.NeedEnv(t, "SANDBOX_MCP_TEST_APPARMOR"), testenv.NeedProgram(t, "busybox")
	w := e2e.New(t)
	w.Configure(e2e.OpenPolicy)
	program := func(name, format string, args ...any) string {
		path := filepath.Join(w.Root, name)
		testenv.WriteProgram(t, path, fmt.Appendf([]byte("#!/bin/sh\n"), format, args...))
		return path
	}
	require.NoError(t, os.MkdirAll(w.Root+"/etc/apparmor.d", 0o755))
	program("sudo", `echo >>%[1]s/sudo.log; exec "$1" "$2" "$(echo "$3" | sed 's,/etc/,%[1]s/etc/,g')"`, w.Root)
	program("apparmor_parser", `exit 0`)
	binary := w.Binary
	w.Env = append(w.Env, "PATH="+w.Root+":"+os.Getenv("PATH"), "DOCKER_HOST=unix://"+w.Root+"/no-engine")
	w.Binary = program("ubuntu", `exec %s -m --map-user=1000 --map-group=1000 --keep-caps %s "$@"`, testenv.NeedProgram(t, "unshare"),
		program("inside", `set -e; %[1]s mount -t tmpfs none /proc/sys/kernel; %[1]s mount -t tmpfs none /proc/sys/fs
			echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns; exec %[2]s "$@"`, busybox, binary))
	defer func() { w.Binary = binary }()
	answer := func(line string) (string, error) {
		command := w.Command(t.Context(), "doctor", "--fix")
		terminal, err := pty.Start(command)
		require.NoError(t, err)
		defer terminal.Close()
		_, err = io.WriteString(terminal, line)
		require.NoError(t, err)
		shown, _ := io.ReadAll(terminal) // It ends with an error when the program has exited.
		return string(shown), command.Wait()
	}

	assert.Contains(t, w.Try("exec", "--", "true").Stderr, "sandbox-mcp doctor --fix")
	assert.Contains(t, w.Try("doctor", "--fix").Stderr, "--fix --yes")
	shown, err := answer("n\n")
	require.Error(t, err)
	assert.Regexp(t, `(?s)sudo sh -c .*userns,.*Run it\?.*Not ready`, shown)
	assert.NoFileExists(t, w.Root+"/sudo.log")

	useless := w.Try("doctor", "--fix", "--yes")
	assert.NotZero(t, useless.Code)
	assert.Contains(t, useless.Stderr, "the remedy for native did not work")

	require.NoError(t, os.Remove(w.Root+"/sudo.log"))
	require.NoError(t, os.Chmod(w.State, 0o755))
	program("apparmor_parser", `%s "$@" && %s umount /proc/sys/kernel /proc/sys/fs`, parser, busybox)
	shown, err = answer("y\ny\n")
	require.NoError(t, err, shown)
	assert.Regexp(t, `(?s)Mended: native, state folder.*would use the provider native`, shown)
	assert.Equal(t, "\n", w.Get(w.Root+"/sudo.log"), "sudo ran once")
	profiles, err := filepath.Glob(w.Root + "/etc/apparmor.d/*")
	require.NoError(t, err)
	require.Len(t, profiles, 1)
	assert.Contains(t, w.Get(profiles[0]), `"`+binary+`"`)
}
