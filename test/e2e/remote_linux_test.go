package e2e_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/sshtest"
)

func TestWorkGoesToAnotherMachineAndComesBack(t *testing.T) {
	const overSSH = "provider: ssh\nssh: {host: " + sshtest.Host + "}\n"
	w := world(t)
	testenv.NeedProgram(t, "curl")
	testenv.NeedProgram(t, "python3")
	far := sshtest.Start(t, sshtest.Options{})
	far.Put(t, ".profile", "PATH=~/tools/bin:$PATH")
	far.Put(t, "tools/bin/compile", "#!/bin/sh\ncat \"$@\" | tr a-z A-Z")
	w.Env = append(w.Env, "PATH="+far.Path(), "DOCKER_HOST=unix://"+w.Root+"/no-engine")
	w.Put("committed", "one\n")
	w.Commit("start")
	w.Put("committed", "one, edited\n")
	w.Put("untracked", "two\n")

	w.Configure(e2e.OpenPolicy)
	c := w.Serve()
	madeHere := c.Exec("echo three >native; echo kept >~/note").Checkpoint
	assert.NotZero(t, *c.Exec("compile").ExitCode)

	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "from the host") }))
	defer site.Close()
	w.Configure(overSSH + fmt.Sprintf("policy: {default: allow, capabilities: {apply: allow}, host_tools: {allow: [hello]}, hosts: {allow: ['%s']}}\n", site.Listener.Addr()) +
		"bridge: {tools: {hello: {command: [echo, a host tool]}}}\n")
	assert.Equal(t, sshtest.User+"\n"+w.Project+"\nkept\n", c.Sh("id -un; pwd; cat ~/note; compile committed untracked native >built"))
	assert.Equal(t, "from the host", c.Sh("curl -fsS "+site.URL))
	assert.Contains(t, c.Sh("host-tool call hello"), "a host tool")

	c.Call("exec", args{"command": "python3 -m http.server --bind 127.0.0.1 8123", "background": true})
	url := c.Call("preview", args{"port": 8123}).URL
	w.Await("the page is served", func() bool {
		reply, err := http.Get(strings.TrimSuffix(url, "/") + "/native")
		require.NoError(t, err)
		defer reply.Body.Close()
		body, _ := io.ReadAll(reply.Body)
		return string(body) == "three\n"
	})

	c.Sh("mkdir -p ~/.cache/go-build; echo warm >~/.cache/go-build/entry")
	w.Run("fork", "other")
	assert.Equal(t, "three\nwarm\n", w.Run("exec", "--sandbox", "other", "cat native ~/.cache/go-build/entry"))
	assert.Regexp(t, `other .*ssh`, w.Run("ls"))
	assert.Contains(t, w.Run("doctor"), far.Home+"/tools")
	w.Run("gc")
	w.Run("rm", "--force", "--sandbox", "other")
	c.Call("apply", nil)
	assert.Equal(t, "ONE, EDITED\nTWO\nTHREE\n", w.Get("built"))
	assert.Equal(t, 1, far.Connections())
	c.Sh("echo four >far")

	w.Configure(e2e.OpenPolicy)
	assert.Equal(t, "root\nfour\nkept\n", c.Sh("id -un; cat far ~/note"))
	c.Call("restore", args{"checkpoint": madeHere})
	assert.Equal(t, "committed\nnative\nuntracked\n", c.Sh("ls"))
	left, err := filepath.Glob(far.Home + "/.local/state/sandbox-mcp-ssh/machines/*/native/*")
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestWorkGoesOnWhileTheOtherMachineIsAway(t *testing.T) {
	const overSSH = e2e.OpenPolicy + "provider: ssh\nssh: {host: " + sshtest.Host + "}\n"
	w := world(t)
	far := sshtest.Start(t, sshtest.Options{})
	w.Env = append(w.Env, "PATH="+w.Root+"/bin:"+far.Path())
	w.Configure(overSSH)
	w.Run("exec", "echo there >work")

	putProgram(t, w, w.Root+"/bin/ssh", "echo No route to host >&2; exit 255")
	listed := w.Try("ls")
	assert.Zero(t, listed.Code)
	assert.Regexp(t, `default +stopped +ssh`, listed.Stdout)
	assert.Regexp(t, `No route to host.*with another provider`, listed.Stderr)
	w.Configure(e2e.OpenPolicy)
	w.Run("exec", "echo here >>work")

	require.NoError(t, os.Remove(w.Root+"/bin/ssh"))
	w.Configure(overSSH)
	assert.Equal(t, sshtest.User+"\nthere\nhere\n", w.Run("exec", "id -un; cat work"), "the workspace that was left there is not used")

	putProgram(t, w, w.Root+"/bin/ssh", "exit 255")
	w.Configure(e2e.OpenPolicy)
	w.Run("exec", "true")
	require.NoError(t, os.Remove(w.Root+"/bin/ssh"))
	collected := w.Try("gc")
	assert.Zero(t, collected.Code)
	assert.Regexp(t, `(?m)in ssh, was deleted\.$`, collected.Stdout+collected.Stderr)
	w.Configure(overSSH)
	assert.Equal(t, "there\nhere\n", w.Run("exec", "cat work"))
}

func TestAnUntrustedProjectChoosesNoMachineAndNoProgram(t *testing.T) {
	w := world(t)
	ran := filepath.Join(w.Root, "ran")
	putProgram(t, w, w.Root+"/bin/ssh", "touch "+ran)
	w.Env = append(w.Env, "PATH="+w.Root+"/bin:"+os.Getenv("PATH"))
	verbs := fmt.Sprintf("command: {list: [touch, %s]}", ran)
	for _, file := range []string{"provider: ssh", "ssh: {host: far}", "ssh: {folder: /tmp/x}", "pools: [{name: a, provider: ssh, address: far}]", verbs, "command: {isolated: true}"} {
		w.Put("sandbox-mcp.yaml", file)
		assert.Contains(t, w.Try("exec", "true").Stderr, "sandbox-mcp trust", file)
		w.Try("gc")
	}
	assert.NoFileExists(t, ran)

	// Where nothing promises isolation, even a set-up needs trust.
	user := w.Put(w.Home+"/.config/sandbox-mcp/config.yaml", "provider: command")
	w.Put("sandbox-mcp.yaml", "workspace: {setup: [make]}")
	assert.Contains(t, w.Try("exec", "true").Stderr, "it would run without isolation")
	require.NoError(t, os.Remove(user))

	putProgram(t, w, "list.sh", "touch "+ran)
	w.Put("sandbox-mcp.yaml", "command: {list: [./list.sh]}")
	w.Try("trust", "--yes")
	assert.Contains(t, w.Try("exec", "true").Stderr, "move it out of the project")
}

func TestThePodmanExample(t *testing.T) {
	w := world(t)
	testenv.NeedProgram(t, "podman")
	w.Env = append(w.Env, "CONTAINER_HOST="+testenv.NeedEnv(t, "SANDBOX_MCP_TEST_PODMAN"), "DOCKER_HOST=unix://"+w.Root+"/no-engine")
	root, err := testenv.ModuleRoot()
	require.NoError(t, err)
	example := w.Get(root + "/examples/providers/podman.yaml")
	w.Put(w.Home+"/.config/sandbox-mcp/config.yaml", example)
	w.Configure(e2e.OpenPolicy + "image: localhost/busybox:test")
	w.Put("source", "text\n")

	c := w.Serve()
	result := c.Exec("pwd; cp source built")
	assert.Equal(t, w.Project+"\n", result.Stdout)
	assert.NotContains(t, result.Text+w.Run("ls")+w.Run("pool", "list"), "isolation")

	w.Put(w.Home+"/.config/sandbox-mcp/config.yaml", strings.Replace(example, "isolated: true", "", 1))
	assert.Contains(t, c.Exec("cat built").Text, "No isolation")
	assert.Contains(t, w.Run("ls"), "command (no isolation)")
	assert.Contains(t, w.Run("pool", "list"), "command (no isolation)")
	assert.Contains(t, w.Run("doctor"), "counts as having no isolation")
	c.Call("apply", nil)
	assert.Equal(t, "text\n", w.Get("built"))
}
