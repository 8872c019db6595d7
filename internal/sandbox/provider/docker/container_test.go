package docker

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func TestCommandsCannotReachTheGuest(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]func(testing.TB) Options{
		"docker": func(testing.TB) Options { return Options{} }, "podman": podman,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, spec := open(t, options(t)), newSpec()
			box := providertest.Start(t, p, spec)
			c, err := p.inspect(t.Context(), spec.ID)
			require.NoError(t, err)
			secret, _ := lookUpEnv(c.Config.Env, wire.SecretVariable)
			require.NotEmpty(t, secret)

			assert.Contains(t, box.Sh("cat /proc/self/status"), "CapBnd:\t0000000000000000")
			assert.NotContains(t, box.Try(`env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/self/mountinfo; ls -l /proc/1/fd/; find /.sandbox-mcp*`).Stdout, secret)
			for _, command := range []string{
				"rm -f " + guestPath, "touch " + guestFolder + "/new", "mv " + guestFolder + " /moved",
				"ls " + stateFolder + "/" + privateFolder, "chmod 777 " + stateFolder + "/" + privateFolder,
			} {
				assert.NotZero(t, box.Try(command).ExitCode, command)
			}
			assert.Contains(t, box.Sh("yes | "+guestPath+" guest relay --socket "+socketName+"; true"), "refused")

			// Whatever comes of this, the next start must run the real guest.
			box.Try("for top in /.sandbox-mcp*; do mv $top $top.moved; done; mkdir -p " + guestFolder + "; cp /bin/busybox " + guestPath)
			assert.Equal(t, "same\n", providertest.Connect(t, p, spec).Sh("echo same"))
			require.NoError(t, p.Stop(t.Context(), spec.ID))
			assert.Equal(t, "again\n", providertest.Connect(t, p, spec).Sh("echo again"))
		})
	}
}

func TestAnImageWithOpinions(t *testing.T) {
	t.Parallel()
	p := open(t, Options{})
	files := func(more ...item) []item {
		return append(append(shellItems(t, p), fileItem("etc/passwd", "app:x:1000:1001::/home/app:/bin/sh\ndaemon:x:1:1::/:/bin/sh\n"),
			fileItem("etc/group", "staff:x:50:\n"), folderItem("home/app", 0o700, 1000, 1001)), more...)
	}
	const who = `echo $(busybox id -u):$(busybox id -g) $HOME; : > $HOME/new; : > /workspace/new; busybox ls -A`
	for name, c := range map[string]struct {
		lines []string
		more  []item
		want  string
	}{
		"a user and an entry point": {
			[]string{"USER app", `ENTRYPOINT ["false"]`, `CMD ["x"]`, "WORKDIR /workspace", "VOLUME /data", "HEALTHCHECK CMD false"},
			[]item{fileItem("workspace/old", ""), fileItem("home/someone/project/old", "")}, "1000:1001 /home/app",
		},
		"a number and a volume":    {[]string{"USER 4242:staff", "VOLUME /workspace"}, nil, "4242:50 /home/sandbox"},
		"the state folder's owner": {[]string{"USER daemon"}, nil, "1:1 /home/sandbox"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			spec := newSpec()
			spec.Image = importImage(t, p, c.lines, files(c.more...)...)
			box := providertest.Start(t, p, spec)
			assert.Equal(t, c.want+"\nnew\n", box.Sh(who))
			assert.NotZero(t, box.Try("busybox ls "+stateFolder+"/"+privateFolder).ExitCode)

			made, err := p.inspect(t.Context(), spec.ID)
			require.NoError(t, err)
			require.NoError(t, p.Destroy(t.Context(), spec.ID))
			for _, m := range made.Mounts {
				_, err := p.api.VolumeInspect(t.Context(), m.Name)
				assert.Equal(t, m.Destination == guestFolder, err == nil, "only the guest's volume stays, not %s", m.Destination)
			}
		})
	}
}

func TestAnImageWithNothing(t *testing.T) {
	t.Parallel()
	p, spec := open(t, Options{}), newSpec()
	spec.Image = importImage(t, p, []string{"USER ghost"}, fileItem("note", ""))
	err := p.Create(t.Context(), spec)
	require.ErrorIs(t, err, errs.InvalidArgument)
	require.ErrorContains(t, err, "ghost")
	assertNothingLeft(t, p, spec.ID)

	spec.Image = importImage(t, p, nil, fileItem("note", ""))
	box := providertest.Start(t, p, spec)
	_, err = wire.Write.Call(t.Context(), box.Session, wire.WriteRequest{Path: wire.Path{Name: "file"}})
	require.NoError(t, err)
	_, err = wire.Exec.Call(t.Context(), box.Session, wire.ExecRequest{Command: "true"})
	require.ErrorContains(t, err, "use an image with a shell")
}

func TestLimitsAndLingerFollowTheSpec(t *testing.T) {
	t.Parallel()
	p, spec := open(t, Options{}), newSpec()
	limits := providertest.Start(t, p, spec).Info().Limits
	assert.Positive(t, limits.Memory)
	assert.Positive(t, limits.CPUs)
	assert.Equal(t, provider.DefaultPIDs(runtime.NumCPU()), limits.PIDs)

	spec.Resources = provider.Resources{Memory: 256 << 20, CPUs: 0.5, PIDs: 200}
	assert.Equal(t, wire.Limits(spec.Resources), providertest.Connect(t, p, spec).Info().Limits, "while it runs")

	require.NoError(t, p.Stop(t.Context(), spec.ID))
	spec.Resources, spec.Linger = provider.Resources{}, false
	info := providertest.Connect(t, p, spec).Info()
	assert.Equal(t, limits, info.Limits)
	assert.False(t, info.Linger)

	require.NoError(t, p.api.ContainerPause(t.Context(), containerName(spec.ID)))
	assert.Equal(t, info.Instance, providertest.Connect(t, p, spec).Info().Instance)
}

func TestALossNamesItsCause(t *testing.T) {
	t.Parallel()
	p, spec := open(t, Options{}), newSpec()
	spec.Resources.Memory = 64 << 20
	box := providertest.Start(t, p, spec)
	// Shared memory belongs to no process, so killing the writers frees none of it.
	var err error
	for range 1000 { // The guest goes when it happens to need memory while no command is left to kill.
		if _, err = wire.Exec.Call(t.Context(), box.Session, wire.ExecRequest{Command: "echo kept > file; head -c 100000000 /dev/zero >> /dev/shm/full"}); err != nil {
			break
		}
	}
	require.ErrorContains(t, err, "memory")

	require.NoError(t, p.Stop(t.Context(), spec.ID))
	box = providertest.Connect(t, p, spec)
	box.Sh("test -e file")
	require.NoError(t, p.api.ContainerRemove(t.Context(), containerName(spec.ID), container.RemoveOptions{Force: true}))
	require.ErrorContains(t, p.whyRelayEnded(t.Context(), containerName(spec.ID), "relay"), "the container was removed", "for one who asks late")
	_, err = wire.Exec.Call(t.Context(), box.Session, wire.ExecRequest{Command: "true"})
	require.ErrorIs(t, err, wire.ErrLost)
	require.ErrorContains(t, err, "the container was")
	assert.Empty(t, providertest.Start(t, p, spec).Sh("ls -A"), "the volumes that were left are not taken over")
}

func TestAGuestThatFailsIsQuoted(t *testing.T) {
	t.Parallel()
	p, spec := open(t, Options{}), newSpec()
	providertest.Create(t, p, spec)
	require.NoError(t, p.put(t.Context(), containerName(spec.ID), stateFolder, fileItem(privateFolder, "")))
	_, err := p.Connect(t.Context(), spec)
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, "open the state")

	c, err := p.inspect(t.Context(), spec.ID)
	require.NoError(t, err)
	c.State.StartedAt = c.State.FinishedAt
	assert.Contains(t, p.lastStderr(t.Context(), c), "open the state", "though the engine noted the start late")
}

func TestARefusedCreateLeavesNothing(t *testing.T) {
	t.Parallel()
	linked := t.TempDir()
	require.NoError(t, os.Symlink("elsewhere", filepath.Join(linked, ".git")))
	for words, change := range map[string]func(*provider.Spec){
		"not the name of an image": func(s *provider.Spec) { s.Image = "Not An Image" },
		"workspace.root":           func(s *provider.Spec) { s.Root = "/" },
		"workspace.mounts":         func(s *provider.Spec) { s.Mounts = []string{linked + "/absent"} },
		"is a link":                func(s *provider.Spec) { s.Bind, s.ReadOnly = linked, []string{".git/config"} },
		"not in the workspace":     func(s *provider.Spec) { s.Bind, s.ReadOnly = linked, []string{"../other"} },
		"memory":                   func(s *provider.Spec) { s.Resources.Memory = 1024 },
		"not a directory":          func(s *provider.Spec) { s.Root = "/bin/busybox/below" },
	} {
		p, spec := open(t, Options{}), newSpec()
		change(&spec)
		require.ErrorContains(t, p.Create(t.Context(), spec), words)
		assertNothingLeft(t, p, spec.ID)
	}
	require.ErrorContains(t, open(t, Options{Runtime: "absent"}).Check(t.Context(), provider.Spec{}), "runc")
}

func TestMountsAndAFolderInPlace(t *testing.T) {
	t.Parallel()
	spec, shown := newSpec(), t.TempDir()
	spec.Bind, spec.Mounts = t.TempDir(), []string{shown}
	spec.ReadOnly = []string{".git/config", ".git/hooks/", "tree/.git/config"}
	for _, file := range []string{shown + "/file", spec.Bind + "/.git/config", spec.Bind + "/tree/.git"} {
		require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o755))
		require.NoError(t, os.WriteFile(file, []byte("mine"), 0o644))
	}
	box := providertest.Start(t, open(t, Options{}), spec)
	assert.Equal(t, "mine", box.Sh("touch .git/index; cat "+shown+"/file"))
	for _, command := range []string{"touch " + shown + "/new", "mv .git other", "touch .git/hooks/new", "echo >> .git/config", "rm -f tree/.git"} {
		assert.NotZero(t, box.Try(command).ExitCode, command)
	}
}

// otherBuild is the real program with another build id.
func otherBuild(t *testing.T) string {
	content, err := os.ReadFile(testenv.Binary(t))
	require.NoError(t, err)
	note := bytes.Index(content, []byte("Go\x00\x00"))
	require.Positive(t, note)
	copy(content[note+4:], providertest.NewID())
	path := filepath.Join(t.TempDir(), "sandbox-mcp")
	require.NoError(t, os.WriteFile(path, content, 0o755))
	return path
}

func TestAStartBringsTheGuestUpToDate(t *testing.T) {
	t.Parallel()
	old, p, spec := open(t, Options{Binary: otherBuild(t)}), open(t, Options{}), newSpec()
	var steps []string
	spec.Progress = func(step string, _, _ int64) { steps = append(steps, step) }
	providertest.Start(t, old, spec).Sh("echo kept > /tmp/file")
	for range 2 {
		require.NoError(t, p.Stop(t.Context(), spec.ID))
		assert.Equal(t, "kept\n", providertest.Connect(t, p, spec).Sh("cat /tmp/file"))
	}
	assert.Len(t, steps, 2, "each build is copied once")

	guest, err := guestbin.Find(p.options.Binary, p.info.Load().Architecture)
	require.NoError(t, err)
	assert.Contains(t, providertest.Connect(t, p, spec).Sh("find "+guestFolder+" -type f -size +0"), guest.ID)
	oldGuest, err := guestbin.Find(old.options.Binary, p.info.Load().Architecture)
	require.NoError(t, err)
	require.NoError(t, p.Destroy(t.Context(), spec.ID))
	require.NoError(t, p.api.VolumeRemove(t.Context(), p.guestVolume(oldGuest, p.info.Load(), ""), false))
}

// A nameFilter adds a name to the filters of each listing.
type nameFilter struct {
	http.RoundTripper
	name string
}

func (f nameFilter) RoundTrip(request *http.Request) (*http.Response, error) {
	if query := request.URL.Query(); query.Has("filters") {
		query.Set("filters", strings.Replace(query.Get("filters"), "{", fmt.Sprintf(`{"name":{%q:true},`, f.name), 1))
		request = request.Clone(request.Context())
		request.URL.RawQuery = query.Encode()
	}
	return f.RoundTripper.RoundTrip(request)
}

// listOnly hides from the provider's listings all that lacks name in its name.
func listOnly(t *testing.T, p *Provider, name string) {
	original := p.api
	t.Cleanup(func() { assert.NoError(t, original.Close()) })
	var err error
	p.api, err = client.NewClientWithOpts(client.WithHost(original.DaemonHost()), client.WithVersion(original.ClientVersion()),
		client.WithHTTPClient(&http.Client{Transport: nameFilter{original.HTTPClient().Transport, name}}))
	require.NoError(t, err)
}

func TestWhatAKilledProcessLeftIsCleared(t *testing.T) {
	t.Parallel()
	p := open(t, Options{})
	require.NoError(t, p.Check(t.Context(), provider.Spec{}))
	name := p.guestVolume(guestbin.Binary{ID: providertest.NewID()}, p.info.Load(), "ours")
	helperContainer, remove, err := p.createHelperContainer(t.Context(), "nobody", name+"-aide", busybox, guestMount(name, false))
	require.NoError(t, err)
	defer remove()
	listOnly(t, p, name) // Other tests' helper containers are at work on this engine.
	p.prune(t.Context(), "ours", time.Now().Add(-keepUnused))
	_, err = p.api.ContainerInspect(t.Context(), helperContainer)
	require.NoError(t, err, "a helper container that may be at work stays")

	require.NoError(t, p.awaitHelperContainer(t.Context(), name+"-aide", time.Now().Add(pollInterval)))
	_, err = p.api.ContainerInspect(t.Context(), helperContainer)
	require.Error(t, err)

	_, _, err = p.createHelperContainer(t.Context(), "nobody", name+"-aide", busybox, guestMount(name, false))
	require.NoError(t, err)
	p.prune(t.Context(), "theirs", time.Now().Add(time.Minute))
	_, err = p.api.VolumeInspect(t.Context(), name)
	require.NoError(t, err, "another store leaves the guest")
	p.prune(t.Context(), "ours", time.Now().Add(time.Minute))
	assertNothingLeft(t, p, name)
}

func TestDestroyTakesTheHelperContainersOfAKilledProcess(t *testing.T) {
	t.Parallel()
	p, spec := open(t, Options{}), newSpec()
	_, remove, err := p.createHelperContainer(t.Context(), spec.ID, containerName(spec.ID)+"-aide", busybox)
	require.NoError(t, err)
	defer remove()
	require.NoError(t, p.Destroy(t.Context(), spec.ID))
	assertNothingLeft(t, p, spec.ID)
}
