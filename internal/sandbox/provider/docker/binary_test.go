package docker

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const inDocker = e2e.OpenPolicy + "provider: docker\nimage: " + busybox + "\n"

func newWorld(t *testing.T, config string) *e2e.World {
	t.Parallel()
	testenv.NeedEnv(t, "DOCKER_HOST")
	w := e2e.New(t)
	w.Configure(config)
	return w
}

func keyOf(w *e2e.World, flags ...string) string {
	return strings.TrimSpace(w.Run(append([]string{"key"}, flags...)...))
}

func TestAutoTakesDockerWhereNamespacesAreBlocked(t *testing.T) {
	w := newWorld(t, e2e.OpenPolicy+"image: "+busybox)
	// The limits are those of the new user namespace alone.
	script := fmt.Appendf(nil, `#!/bin/sh
exec %s -Ur sh -c 'echo 0 > /proc/sys/user/max_user_namespaces && echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"' - %s "$@"`,
		testenv.NeedProgram(t, "unshare"), w.Binary)
	w.Binary = filepath.Join(w.Root, "blocked")
	testenv.WriteProgram(t, w.Binary, script)
	assert.Regexp(t, `docker.*would be used`, w.Run("doctor"))
	w.Run("exec", "--", "test -e /bin/busybox && test -d "+guestFolder)
}

func TestWorkOutlivesContainersRecordsAndProviders(t *testing.T) {
	w, p := newWorld(t, e2e.OpenPolicy+"provider: native"), open(t, Options{})
	w.Run("exec", "--", "echo native > work")

	w.Configure(inDocker + "lifecycle: {policy: persistent}")
	key, server := keyOf(w), w.Serve()
	server.Sh("test -d " + guestFolder + " && echo docker >> work")
	require.NoError(t, p.api.ContainerRemove(t.Context(), containerName(key), container.RemoveOptions{Force: true}))
	w.Await("a lost container is rebuilt", func() bool { return server.Try("exec", e2e.Args{"command": "cat work"}).Stdout == "native\ndocker\n" })
	server.Sh("echo outside > /tmp/file")
	server.Process.Close()

	require.NoError(t, os.RemoveAll(w.State))
	assert.Contains(t, w.Run("ls", "--json"), "persistent", "it is found by its labels")
	assert.Equal(t, "outside\n", w.Run("exec", "--", "cat /tmp/file; echo recovered >> work"))

	w.Configure(e2e.OpenPolicy + "provider: native")
	assert.Equal(t, "native\ndocker\nrecovered\n", w.Run("exec", "--", "cat work"))
	assertNothingLeft(t, p, key)
}

func TestPoolsOverTwoEngines(t *testing.T) {
	w := newWorld(t, "")
	near, far, absent := open(t, Options{}), open(t, second(t)), filepath.Join(w.Root, "absent.sock")
	w.Configure(inDocker + fmt.Sprintf(`pools: [{name: near}, {name: far, address: %q, max_total: 1}, {name: down, address: "unix://%s"}]`, far.endpoint.host, absent))
	server := w.Serve()
	create := func(name, pool string) e2e.Result {
		return server.Try("sandbox", e2e.Args{"action": "create", "name": name, "pool": pool})
	}
	create("nowhere", "down").Refused(t, "unavailable", absent)
	for name, engine := range map[string]*Provider{"near": near, "far": far} {
		result := create(name, name)
		require.False(t, result.Failed, result.Text)
		_, err := engine.inspect(t.Context(), keyOf(w, "--sandbox", name))
		require.NoError(t, err)
	}
	create("more", "far").Refused(t, "limit_exceeded", "max_total")
	assert.Len(t, server.Call("sandbox", e2e.Args{"action": "list"}).Sandboxes, 2)
	w.Run("gc")

	key := keyOf(w, "--sandbox", "far")
	w.Run("rm", "--force", "--sandbox", "far")
	assertNothingLeft(t, far, key)
}

// BenchmarkCommand compares `sh -c true` in one container by two ways in.
func BenchmarkCommand(b *testing.B) {
	p, spec := open(b, Options{}), newSpec()
	box := providertest.Start(b, p, spec)
	b.Run("guest", func(b *testing.B) {
		for b.Loop() {
			_, err := wire.Exec.Call(b.Context(), box.Session, wire.ExecRequest{Command: "true"})
			require.NoError(b, err)
		}
	})
	b.Run("docker-exec", func(b *testing.B) {
		docker := testenv.NeedProgram(b, "docker")
		for b.Loop() {
			require.NoError(b, exec.Command(docker, "exec", containerName(spec.ID), "sh", "-c", "true").Run())
		}
	})
}

// BenchmarkNewSandbox compares the way to a first command, and removal, with the docker command's.
func BenchmarkNewSandbox(b *testing.B) {
	p := open(b, Options{})
	cycle := func(b *testing.B) {
		spec := newSpec()
		providertest.Start(b, p, spec).Sh("true")
		require.NoError(b, p.Destroy(b.Context(), spec.ID))
	}
	cycle(b) // The guest is copied once.
	b.Run("provider", func(b *testing.B) {
		for b.Loop() {
			cycle(b)
		}
	})
	b.Run("docker-run", func(b *testing.B) {
		docker := testenv.NeedProgram(b, "docker")
		for b.Loop() {
			require.NoError(b, exec.Command(docker, "run", "--rm", "--pull=never", "--network=none", busybox, "true").Run())
		}
	})
}
