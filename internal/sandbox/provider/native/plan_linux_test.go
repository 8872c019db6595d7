package native

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/support/errs"
)

func TestViewWorkspaceAnywhere(t *testing.T) {
	t.Parallel()
	for _, root := range []string{"/usr/src/no such/app", "/usr/share", "/opt/no-such-app", "/workspace", "/workspace/app", "/tmp", "/dev/shm/app", "/srv/\xff"} {
		t.Run(filepath.Base(root), func(t *testing.T) {
			m := newMachine(t)
			m.spec.Root = root
			box := m.start()
			assert.Equal(t, root, box.Info().Root)
			box.Sh(`touch file && test -d /workspace/ && test ! -w /usr && test ! -w / && test ! -w /opt && test -x /usr/bin/env`)
		})
	}
}

func TestViewOfAFolderThatChangesMeanwhile(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	shown := m.top + "/shown"
	m.spec.Root, m.spec.Mounts = shown+"/app", []string{shown}
	m.put(shown+"/stays", "data")
	var churn sync.WaitGroup
	defer churn.Wait()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	churn.Go(func() {
		const atOnce = 50
		for i := 0; ctx.Err() == nil; i++ {
			_, _ = os.Mkdir(fmt.Sprint(shown, "/", i+atOnce), 0o755), os.Remove(fmt.Sprint(shown, "/", i))
		}
	})
	m.start()
	for range 3 {
		assert.Equal(t, "data", m.restart().Sh("cat ../stays"))
	}
}

func TestViewHomeAnywhere(t *testing.T) {
	t.Parallel()
	for _, home := range []string{"", "/", "/tmp", "/nonexistent", "/usr/sbin", "/usr/home/me", "/workspace/me", "project", "linked"} {
		t.Run(filepath.Base(home), func(t *testing.T) {
			m := newMachine(t)
			m.link(m.home, "../linked")
			if special, ok := map[string]string{"project": m.project, "linked": m.top + "/linked"}[home]; ok {
				home = special
			}
			m.setenv("HOME=" + home)
			assert.Empty(t, m.start().Sh(`touch ~/mine && test -L /workspace && ls -A`))
		})
	}
}

func TestViewHidesWithinWhatIsShown(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	shown := m.top + "/shown"
	m.spec.Project, m.spec.Root, m.spec.Mounts = shown+"/project", "/elsewhere", []string{shown}
	m.link(shown, "alias")
	m.options.StateDir, m.spec.Hidden = m.home+"/alias/state", []string{shown + "/config", shown + "/config.yaml", shown + "/absent"}
	for _, name := range []string{"project/bin/tool", "state/store", "config/config.yaml", "config.yaml"} {
		m.put(filepath.Join(shown, name), "CANARY")
	}
	m.put(shown+"/data", "data")
	m.setenv("PATH=/usr/bin:/bin:" + shown + "/project/bin:" + shown + "/state")
	t.Cleanup(listenAt(t, shown+"/socket"))

	box := m.start()
	assert.Equal(t, "data", box.Sh("cat "+shown+"/data; test ! -w "+shown+"/data && test ! -S "+shown+"/socket"))
	m.assertNoCanary(box)
}

func listenAt(t *testing.T, path string) (stop func()) {
	listener, err := net.Listen("unix", path)
	require.NoError(t, err)
	return func() { _ = listener.Close() }
}

func TestViewRefusals(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	provider := m.provider()
	for _, root := range []string{"", "relative", "/", "/proc/x", "/dev"} {
		spec := m.spec
		spec.Root = root
		require.ErrorIs(t, provider.Create(t.Context(), spec), errs.InvalidArgument, root)
	}
	providertest.Create(t, provider, m.spec)
	for _, path := range []string{"/", m.project, m.options.StateDir, m.top + "/absent"} {
		m.spec.Mounts = []string{path}
		_, err := provider.Connect(t.Context(), m.spec)
		require.ErrorIs(t, err, errs.InvalidArgument, path)
	}
}

func TestViewBind(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.options.StateDir = m.project + "/.state"
	m.spec.Hidden = []string{m.put(m.project+"/shared.yaml", "settings")}
	m.put(m.project+"/.state/store", "CANARY")
	m.put(m.project+"/.git/config", "config")
	m.put(m.project+"/tree/.git", "gitdir: ../.git")
	require.NoError(t, os.Symlink("shared.yaml", m.project+"/sandbox-mcp.yaml"))
	m.spec.Bind, m.spec.ReadOnly = m.project, []string{".git/config", ".git/hooks/", "tree/.git/config", m.project + "/sandbox-mcp.yaml"}
	box := m.start()
	assert.Equal(t, "settings", box.Sh("touch .git/index new && cat sandbox-mcp.yaml"))
	for _, command := range []string{"touch .git/hooks/pre-commit", "mv .git old", "echo x > tree/.git", "rm sandbox-mcp.yaml", "echo x > shared.yaml"} {
		assert.NotZero(t, box.Try(command).ExitCode, command)
	}
	m.assertNoCanary(box)
}

func TestViewToolchains(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	script := func(text string) string { return "#!/bin/sh\n" + text + "\n" }
	m.put(".cargo/bin/one", script("echo 1"))
	m.put("apps/two/bin/two", script(`cat "$(dirname "$(readlink -f "$0")")/../lib/data"`))
	m.put("apps/two/lib/data", "2\n")
	m.link("../../apps/current/bin/two", ".local/bin/two")
	m.link("two", "apps/current")
	m.put(m.top+"/other/.cargo/bin/three", script(`cat "$RUSTUP_HOME/data"`))
	m.put(m.top+"/other/.rustup/data", "3\n")
	m.put("python/bin/python3", script("echo 4"))
	m.put("python/lib/python3.12/os.py", "")
	m.link(m.home+"/python/bin/python3", "src/project/.venv/bin/python")
	m.link(m.put("private/script", "CANARY"), "src/project/.venv/bin/from-a-stranger")
	m.link(m.home+"/.ssh", ".local/bin/folder")
	for _, path := range []string{".cargo/credentials.toml", "apps/two/token", ".local/share/keyrings/login", ".ssh/id", "../other/.cargo/credentials", "src/project/bin/tool"} {
		m.put(path, "CANARY")
	}
	m.setenv("API_KEY=CANARY", "JAVA_HOME="+m.home,
		"PATH=/usr/bin:/bin::.:/:/tmp:"+m.top+":"+m.home+":"+m.project+"/bin:"+m.home+"/.cargo/bin:"+m.home+"/.local/bin:"+m.top+"/other/.cargo/bin")

	box := m.start()
	assert.Equal(t, "1\n2\n3\n4\n", box.Sh("one; two; three; ~/python/bin/python3; test ! -w ~/.cargo/bin"))
	m.assertNoCanary(box)
}

func TestViewDoesNotTrustTheProjectsLinks(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.put("documents/bin/diary", "CANARY")
	m.link(m.home+"/documents", "src/project/venv")
	m.link(m.home+"/documents", "src/project/bin")
	m.link(m.home+"/documents", "src/project/.cache")
	m.put("envs/mine/pyvenv.cfg", "")
	m.put("envs/mine/bin/tool", "tool")
	m.link(m.home+"/envs/mine", "src/project/.venv")
	m.setenv("PATH=/usr/bin:/bin:"+m.project+"/bin", "GOCACHE="+m.project+"/.cache")
	box := m.start()
	assert.Equal(t, "tool", box.Sh("cat ~/envs/mine/bin/tool"))
	m.assertNoCanary(box)
}

func TestViewCaches(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	cached := m.put("go/pkg/mod/example/file", "warm")
	require.NoError(t, os.Chmod(filepath.Dir(cached), 0o555))
	m.put(m.top+"/xdg,with:marks/pip/file", "pip")
	m.put(m.top+"/cargo/registry/file", "cargo")
	m.put(m.top+"/cargo/credentials.toml", "CANARY")
	m.setenv("XDG_CACHE_HOME="+m.top+"/xdg", "CARGO_HOME="+m.top+"/cargo")
	m.link(m.top+"/xdg,with:marks", "../xdg")

	box := m.start()
	assert.Empty(t, box.Info().Notes)
	assert.Equal(t, "warmpipcargo", box.Sh(`cat ~/go/pkg/mod/example/file "$PIP_CACHE_DIR/file" "$CARGO_HOME/registry/file"`))
	box.Sh(`echo changed > ~/go/pkg/mod/example/file && touch "$CARGO_HOME/lock" "$GOCACHE/new" ~/mine /tmp/mine`)
	m.assertNoCanary(box)
	assert.Equal(t, "changed\n", m.restart().Sh(`cat ~/go/pkg/mod/example/file "$CARGO_HOME/lock" "$GOCACHE/new" ~/mine /tmp/mine`))
	assert.Equal(t, "warm", read(cached))
	assert.NoFileExists(t, m.top+"/cargo/lock")
	assert.NoFileExists(t, m.home+"/mine")
}

func TestPnpmFindsItsStoreWithoutVariablesThatNpmWarnsOf(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.put(".local/share/pnpm/store/file", "warm")
	box := m.start()
	assert.Equal(t, "warm", box.Sh(`cat "$(sed -n s/^store-dir=//p ~/.config/pnpm/rc)/file"`))
	assert.NotRegexp(t, "npm_config_(store|cache)_dir", box.Sh("env"))
}

func TestViewCacheWithoutOverlay(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.put(".cache/pip/file", "warm")
	m.put("go/bin/tool", "")
	m.start()
	// An overlay refuses an upper layer on another file system than its work folder.
	uppers, err := filepath.Glob(m.options.StateDir + "/native/*/layer-*/upper")
	require.NoError(t, err)
	elsewhere, err := os.MkdirTemp("/dev/shm", "upper")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(elsewhere)) })
	for _, upper := range uppers {
		require.NoError(t, os.Remove(upper))
		require.NoError(t, os.Symlink(elsewhere, upper))
	}
	box := m.restart()
	assert.Equal(t, "tool\n", box.Sh("ls -A ~/.cache/pip; ls ~/go/bin; touch ~/.cache/pip/new"))
	require.Len(t, box.Info().Notes, 1)
	assert.Contains(t, box.Info().Notes[0], "no overlayfs")
}

func TestViewAfterCommandsMovedMountPoints(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.put(".cargo/bin/tool", "")
	outside := t.TempDir()
	m.start().Sh("touch kept; cd; mv .cargo .old; ln -s " + outside + " .cargo; mv src old; ln -s " + outside + " src")
	box := m.restart()
	assert.Equal(t, "kept\n", box.Sh("ls"))
	assert.Equal(t, "tool\n", box.Sh("ls ~/.cargo/bin"))
	entries, err := os.ReadDir(outside)
	require.NoError(t, err)
	assert.Empty(t, entries)
}

func TestViewFollowsAToolchainThatBecomesALinkAndBack(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.setenv("PATH=/usr/bin:/bin:" + m.home + "/tools/bin")
	m.put("tools/bin/tool", "#!/bin/sh\necho 1\n")
	assert.Equal(t, "1\n", m.start().Sh("tool"))

	require.NoError(t, os.RemoveAll(m.home+"/tools"))
	m.put("tools-2/bin/tool", "#!/bin/sh\necho 2\n")
	m.link("tools-2", "tools")
	assert.Equal(t, "2\n", m.restart().Sh("tool"))

	require.NoError(t, os.Remove(m.home+"/tools"))
	m.put("tools/bin/tool", "#!/bin/sh\necho 3\n")
	assert.Equal(t, "3\n", m.restart().Sh("tool"))
}

func TestRootOnlyFiles(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("only root owns the system's files")
	}
	for _, mapped := range []bool{true, false} {
		m := newMachine(t)
		dir := "/opt/.sandbox-mcp-test-" + rand.Text()
		t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
		m.put(dir+"/public", "public")
		m.put(dir+"/closed/file", "CANARY")
		require.NoError(t, os.Chmod(m.put(dir+"/secret", "CANARY"), 0o640))
		require.NoError(t, os.Chmod(dir+"/closed", 0o700))
		m.spec.Project = filepath.Dir(m.put(dir+"/closed/project/file", "CANARY"))
		m.spec.Root = m.spec.Project
		provider := m.provider()
		if !mapped {
			provider.driver.idMapper.refused = map[string]error{"/opt": os.ErrInvalid, "/etc": os.ErrInvalid}
		}
		box := providertest.Start(t, provider, m.spec)
		assert.Equal(t, "public", box.Sh("touch mine || exit; cat /etc/shadow "+dir+"/*/file "+dir+"/* file; true"))
	}
}
