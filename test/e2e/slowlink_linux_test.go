package e2e_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/kube/kubetest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/slowlink"
	"sandbox-mcp/test/testenv/sshtest"
)

const farAway = "provider: ssh\nssh: {host: " + sshtest.Host + "}\n"

// farWorld returns a world whose sandboxes are on another machine, behind a relay.
func farWorld(t *testing.T) (w *e2e.World, relay *slowlink.Relay) {
	t.Helper()
	w = world(t)
	far := sshtest.Start(t, sshtest.Options{Relay: func(sshd string) string {
		relay = slowlink.New(t, "tcp", sshd)
		return relay.Address
	}})
	w.Env = append(w.Env, "PATH="+far.Path())
	w.Configure(farAway + e2e.OpenPolicy)
	return w, relay
}

func TestACallTakesOneOrTwoRoundTrips(t *testing.T) {
	w, relay := farWorld(t)
	w.Put(".gitignore", ".env\n")
	w.Put(".env", "API_TOKEN=made4up4secret\n")
	w.Put("a/b/c/file", "0\n")
	c := w.Serve()
	c.Sh("head -c 2000000 /dev/urandom >large")
	process := c.Call("exec", args{"command": "sleep 600", "background": true}).Process

	version := 0
	for _, step := range []struct {
		name  string
		trips int
		bytes int64
		call  func()
	}{
		{"exec", 1, 10_000, func() { c.Sh("true") }},
		{"exec with a change", 1, 10_000, func() { assert.NotEmpty(t, c.Exec("echo x >>a/b/c/file").Checkpoint) }},
		{"exec with a change to a large file", 2, 200_000, func() { assert.NotEmpty(t, c.Exec("echo x >>large").Checkpoint) }},
		{"read", 1, 2_000, func() { c.Call("read", args{"path": "a/b/c/file"}) }},
		{"search", 1, 2_000, func() { c.Call("search", args{"pattern": "x", "path": "a"}) }},
		{"write", 1, 10_000, func() {
			assert.NotEmpty(t, c.Call("write", args{"path": "a/b/c/file", "content": fmt.Sprintln("end", version)}).Checkpoint)
		}},
		{"edit", 1, 10_000, func() {
			assert.NotEmpty(t, c.Call("edit", args{"path": "a/b/c/file", "old_text": "end", "new_text": "the end"}).Checkpoint)
		}},
		{"diff", 2, 10_000, func() { c.Call("diff", nil) }},
		{"process", 1, 10_000, func() { c.Call("process", args{"action": "output", "process": process}) }},
	} {
		// The relay never counts too few trips, and counts too many only if they are short beside the work.
		var traffic slowlink.Traffic
		for try := 0; try < 8 && (try == 0 || traffic.RoundTrips > step.trips); try++ {
			version++
			relay.SetRoundTrip(20 * time.Millisecond << try)
			traffic = relay.Measure(step.call)
		}
		assert.LessOrEqual(t, traffic.RoundTrips, step.trips, step.name)
		assert.Less(t, traffic.Up+traffic.Down, step.bytes, step.name)
	}
	relay.SetRoundTrip(0)
}

func TestAFirstCopyIsCompressedAndTakesFewRoundTrips(t *testing.T) {
	w, relay := farWorld(t)
	const files, size = 50, 100_000
	for i := range files {
		w.Put(fmt.Sprintf("%d/%[1]d/file", i), strings.Repeat(fmt.Sprintf("%09d\n", i), size/10))
	}
	c := w.Serve()
	c.Sh("true") // This uploads the guest.

	var traffic slowlink.Traffic
	const trips = 20
	for try := 0; try < 5 && (try == 0 || traffic.RoundTrips > trips); try++ {
		relay.SetRoundTrip(100 * time.Millisecond << try)
		name := fmt.Sprint("box", try)
		traffic = relay.Measure(func() {
			c.Call("sandbox", args{"action": "create", "name": name})
			assert.Empty(t, c.Call("exec", args{"command": "test -s 49/49/file", "sandbox": name}).Checkpoint)
		})
	}
	relay.SetRoundTrip(0)
	assert.LessOrEqual(t, traffic.RoundTrips, trips)
	assert.Less(t, traffic.Up, int64(files*size/20))
}

func TestACommandOutlivesItsConnection(t *testing.T) {
	w, relay := farWorld(t)
	testenv.NeedProgram(t, "curl")
	// The connection is cut while the command waits for each answer.
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		relay.SetDown(false)
		fmt.Fprintln(w, r.URL.Path)
	}))
	defer site.Close()
	w.Configure(farAway + fmt.Sprintf("policy: {default: allow, host_tools: {allow: [hello]}, hosts: {allow: ['%s']}}\n", site.Listener.Addr()) +
		"bridge: {tools: {hello: {command: [echo, a host tool]}}}\n")
	c := w.Serve()
	c.Sh("true")

	var result e2e.Result
	traffic := relay.Measure(func() {
		result = c.Exec(fmt.Sprintf("echo ran >>runs; curl -fsS %[1]s/one; curl -fsS %[1]s/two; host-tool call hello >&2; exit 7", site.URL))
	})
	assert.Equal(t, new(7), result.ExitCode)
	assert.Equal(t, "/one\n/two\n", result.Stdout)
	assert.Contains(t, result.Stderr, "a host tool")
	assert.Equal(t, map[string]string{"runs": "added"}, result.Changes())
	assert.Equal(t, 2, traffic.Connections)

	cuts := rand.New(rand.NewPCG(1, 0))
	relay.CutAfter(func() int64 { return 200_000 + cuts.Int64N(2<<20) })
	traffic = relay.Measure(func() { result = c.Exec("echo ran >>runs; head -c 4000000 /dev/urandom >large; cat runs") })
	relay.CutAfter(nil)
	assert.Equal(t, "ran\nran\n", result.Stdout)
	assert.Equal(t, map[string]string{"runs": "modified", "large": "added"}, result.Changes())
	assert.Positive(t, traffic.Connections)
}

func TestACommandOutlivesItsConnectionToAnEngine(t *testing.T) {
	t.Parallel()
	relayTo := func(t *testing.T, variable string) *slowlink.Relay {
		return slowlink.New(t, "unix", strings.TrimPrefix(testenv.NeedEnv(t, variable), "unix://"))
	}
	for name, reach := range map[string]func(*testing.T) (relay *slowlink.Relay, variable, settings string){
		"docker": func(t *testing.T) (*slowlink.Relay, string, string) {
			relay := relayTo(t, "DOCKER_HOST")
			return relay, "DOCKER_HOST=tcp://" + relay.Address, onBusybox
		},
		"command": func(t *testing.T) (*slowlink.Relay, string, string) {
			testenv.NeedProgram(t, "podman")
			relay := relayTo(t, "SANDBOX_MCP_TEST_PODMAN")
			root, err := testenv.ModuleRoot()
			require.NoError(t, err)
			example, err := os.ReadFile(root + "/examples/providers/podman.yaml")
			require.NoError(t, err)
			settings := regexp.MustCompile(`(?m)^image: .*`).ReplaceAllString(string(example), "image: localhost/busybox:test")
			return relay, "CONTAINER_HOST=tcp://" + relay.Address, strings.TrimSpace(settings) + "\n  remote: true\n"
		},
		"kubernetes": func(t *testing.T) (*slowlink.Relay, string, string) {
			cluster := kubetest.New(t)
			admin := cluster.Kubectl("", "config", "view", "--raw", "--flatten")
			server := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(admin)
			relay, relayed := slowlink.New(t, "tcp", server), filepath.Join(t.TempDir(), "kubeconfig")
			require.NoError(t, os.WriteFile(relayed, []byte(strings.Replace(admin, server, relay.Address, 1)), 0o600))
			return relay, "KUBECONFIG=" + cluster.Account + ":" + relayed,
				fmt.Sprintf("provider: kubernetes\nimage: %s\nkubernetes: {namespace: %s, allow_open_network: true}\n", kubetest.Image, cluster.Name)
		},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.Slow(t)
			relay, variable, settings := reach(t)
			w := world(t)
			site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				relay.SetDown(false)
				fmt.Fprintln(w, "during")
			}))
			defer site.Close()
			w.Env = append(w.Env, variable)
			w.Configure(settings + fmt.Sprintf("policy: {default: allow, hosts: {allow: ['%s']}}\n", site.Listener.Addr()))
			c := w.Serve()
			c.Sh("true")

			var result e2e.Result
			traffic := relay.Measure(func() {
				result = c.Exec("echo before; wget -qO- " + site.URL + "; echo ran >>runs; cat runs; yes | head -c 4000000 >large")
			})
			assert.Equal(t, "before\nduring\nran\n", result.Stdout, result.Stderr)
			assert.Equal(t, map[string]string{"runs": "added", "large": "added"}, result.Changes())
			assert.Positive(t, traffic.Connections)
			assert.Less(t, traffic.Down, int64(400_000))
		})
	}
}

func TestARemoteSandboxEndsWithAKilledServer(t *testing.T) {
	w, _ := farWorld(t)
	c := w.Serve()
	c.Call("exec", args{"command": "sleep 600", "background": true})

	assert.Contains(t, w.Run("ls"), "running")
	c.Process.Signal(os.Kill)
	// Await gives up before a guest does that only waits for its link to come back.
	w.Await("the sandbox has stopped", func() bool { return strings.Contains(w.Run("ls"), "stopped") })
}

func TestARemoteSandboxThatWasStoppedStartsAgain(t *testing.T) {
	w, _ := farWorld(t)
	c := w.Serve()
	c.Sh("echo first >runs")
	w.Run("stop")
	assert.Equal(t, "first\nsecond\n", c.Sh("echo second >>runs; cat runs"))
}
