package bench

import (
	"bufio"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/slowlink"
	"sandbox-mcp/test/testenv/sshtest"
)

func BenchmarkSlowLink(b *testing.B) {
	testenv.NeedProgram(b, "zstd")
	var relay *slowlink.Relay
	far := sshtest.Start(b, sshtest.Options{Relay: func(sshd string) string {
		relay = slowlink.New(b, "tcp", sshd)
		return relay.Address
	}})
	w := project(b)
	w.Env = append(w.Env, "PATH="+far.Path())
	w.Configure("provider: ssh\nssh: {host: " + sshtest.Host + "}\n" + e2e.OpenPolicy)
	// The guest is uploaded once for each build, and not for each copy.
	c := w.Serve()
	c.Sh("true")
	relay.SetRoundTrip(50 * time.Millisecond)

	next, flags := scratch(w, "state"), w.Flags
	var ours, theirs slowlink.Traffic
	comparison{
		work: "First copy and command, over ssh at 50 ms", peer: "`tar \\| zstd \\| ssh`", target: 1.5, rounds: 5,
		before: func() {
			c.Process.Close()
			w.Run("rm", "--force")
			w.Flags = append([]string{"--state-dir", next()}, flags...)
			relay.SetDown(false) // Both sides pay for a new connection.
			syscall.Sync()
		},
		ours: func() {
			ours = relay.Measure(func() {
				c = w.Serve()
				c.Sh("true")
			})
		},
		beforeTheirs: syscall.Sync,
		theirs: func() {
			unpack := fmt.Sprintf("mkdir %[1]s && zstd -d | tar -x -C %[1]s", filepath.Base(next()))
			theirs = relay.Measure(func() {
				run(b, w.Project, "bash", "-o", "pipefail", "-c", `tar -c . | zstd | "$0" "$1" "$2"`, far.SSH, sshtest.Host, unpack)
			})
		},
	}.run()
	reportSize("Sent for that", "`tar \\| zstd \\| ssh`", ours.Up, theirs.Up, 1.5)

	echo := exec.Command(far.SSH, sshtest.Host, "cat")
	input, err := echo.StdinPipe()
	require.NoError(b, err)
	output, err := echo.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, echo.Start())
	lines, version := bufio.NewScanner(output), 0
	roundTrip := func() {
		fmt.Fprintln(input)
		require.True(b, lines.Scan())
	}
	for _, row := range [][2]string{{"A command", ": %d"}, {"A command that edits a file", "echo %d >>" + edited}} {
		comparison{
			work: row[0] + ", over ssh at 50 ms", peer: "one round trip", target: 2.5, rounds: 21, theirs: roundTrip,
			ours: func() {
				version++
				c.Sh(fmt.Sprintf(row[1], version))
			},
		}.run()
	}
	require.NoError(b, input.Close())
	require.NoError(b, echo.Wait())
}
