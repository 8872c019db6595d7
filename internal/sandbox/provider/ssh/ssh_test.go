package ssh

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/guestbin"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/internal/sandbox/provider/remote"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/sshtest"
)

// A machine is a real sshd, and the options that reach it.
type machine struct {
	*sshtest.Machine
	options Options
}

func bareMachine(t *testing.T, options sshtest.Options) machine {
	t.Parallel()
	m := sshtest.Start(t, options)
	host := provider.Host{StateDir: filepath.Join(t.TempDir(), strings.Repeat("Application Support ", 6)), Home: "/Users/zoë", Binary: testenv.Binary(t)}
	return machine{m, Options{Host: host, Address: sshtest.Host, Program: m.SSH}}
}

// newMachine has the guest already, since an upload is slow.
func newMachine(t *testing.T, options sshtest.Options) machine {
	m := bareMachine(t, options)
	guest, err := guestbin.Find(m.options.Binary, runtime.GOARCH)
	require.NoError(t, err)
	program, err := os.ReadFile(guest.Path)
	require.NoError(t, err)
	m.Put(t, filepath.Join(defaultFolder, remote.GuestsFolder, guest.ID), string(program))
	return m
}

func (m machine) open(t *testing.T) *Provider {
	p, err := New(m.options)
	require.NoError(t, err)
	return p
}

// configure adds to the user's ssh settings for the machine.
func (m machine) configure(t *testing.T, lines string) {
	settings, err := os.ReadFile(m.Config)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(m.Config, append(settings, lines...), 0o644))
}

func newSpec() provider.Spec {
	const project = "/Users/zoë/My Code/it's $(here)"
	return provider.Spec{ID: providertest.NewID(), Root: project, Project: project, Linger: true}
}

func TestConformance(t *testing.T) {
	m := newMachine(t, sshtest.Options{})
	providertest.Run(t, providertest.Subject{
		New: func(t *testing.T) provider.Provider { return m.open(t) }, Properties: Kind.Properties, NoNetwork: true,
	})
}

func TestTheGuestIsUploadedOnceAndAgainIfDamaged(t *testing.T) {
	m := bareMachine(t, sshtest.Options{})
	m.options.Folder = `~/it's a "$(touch oops)" folder`
	uploads := func() (count int) {
		spec := newSpec()
		spec.Progress = func(_ string, done, _ int64) {
			if done == 0 {
				count++
			}
		}
		providertest.Create(t, m.open(t), spec)
		return count
	}
	assert.Equal(t, 1, uploads())
	assert.Zero(t, uploads())
	assert.Equal(t, 1, m.Connections(), "all calls of all processes share one handshake")
	assert.NoFileExists(t, filepath.Join(m.Home, "oops"))

	guests, err := filepath.Glob(filepath.Join(m.Home, m.options.Folder[2:], remote.GuestsFolder, "*"))
	require.NoError(t, err)
	require.Len(t, guests, 1)
	require.NoError(t, os.Remove(guests[0]))
	testenv.WriteProgram(t, guests[0], []byte("cut short"))
	assert.Equal(t, 1, uploads())
}

func TestSandboxesGetTheToolchainsOfAnyLoginShell(t *testing.T) {
	t.Parallel()
	for shell, files := range map[string]map[string]string{
		"bash": {".profile": ". ~/.bashrc", ".bashrc": "printf Welcome; case $- in *i*) PATH=~/tools/bin:$PATH;; esac"},
		"dash": {".profile": "case $- in *i*) exec false;; esac; PATH=~/tools/bin:$PATH"},
		"tcsh": {".cshrc": "echo Welcome; echo news >/dev/stderr; setenv PATH ~/tools/bin:$PATH\n"},
		"fish": {".config/fish/config.fish": "echo Welcome; status is-login; and set -x PATH ~/tools/bin $PATH", ".local/share/fish/generated_completions/none": ""},
	} {
		t.Run(shell, func(t *testing.T) {
			m := newMachine(t, sshtest.Options{Shell: testenv.NeedProgram(t, shell)})
			for name, content := range files {
				m.Put(t, name, content)
			}
			m.Put(t, "tools/bin/compile", "#!/bin/sh\necho compiled")
			assert.Equal(t, "compiled\n", providertest.Start(t, m.open(t), newSpec()).Sh("compile"))
		})
	}
}

func TestASandboxHasTheHostsPathAndTheOtherMachinesUser(t *testing.T) {
	m := newMachine(t, sshtest.Options{})
	m.Put(t, "shown/file", "shown")
	m.Put(t, "shown/token", "HUSH")
	m.Put(t, "private", "HUSH")
	spec := newSpec()
	spec.Mounts, spec.Hidden = []string{"/Users/zoë/shown"}, []string{"/Users/zoë/shown/token"}
	box := providertest.Start(t, m.open(t), spec)
	assert.Equal(t, spec.Root+"\n"+sshtest.User+"\n"+m.Home+"\nshown", box.Sh("pwd -P; id -un; echo ~; cat ~/shown/* ~/private; true"))

	spec = newSpec()
	spec.Root = "/usr/local/no such folder/project"
	assert.Equal(t, spec.Root+"\n", providertest.Start(t, m.open(t), spec).Sh("touch file && pwd -P"))
}

func TestNothingIsForwardedWhateverTheUsersSettings(t *testing.T) {
	m := newMachine(t, sshtest.Options{Shell: testenv.NeedProgram(t, "bash")})
	socket := filepath.Join(t.TempDir(), "agent")
	agent := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "ssh-agent"), "-D", "-a", socket)
	require.NoError(t, agent.Start())
	t.Cleanup(func() { _ = agent.Wait() })
	require.Eventually(t, func() bool { _, err := os.Stat(socket); return err == nil }, time.Minute, 10*time.Millisecond)
	m.Put(t, ".bashrc", `echo "$SSH_AUTH_SOCK" >>~/agents`)
	m.configure(t, "ForwardAgent "+socket+"\nIdentityAgent "+socket+"\n")
	agents := func() string {
		seen, err := os.ReadFile(filepath.Join(m.Home, "agents"))
		require.NoError(t, err)
		require.NoError(t, os.Remove(filepath.Join(m.Home, "agents")))
		return strings.TrimSpace(string(seen))
	}
	require.NoError(t, exec.CommandContext(t.Context(), m.SSH, sshtest.Host, "true").Run())
	require.NotEmpty(t, agents(), "the user's own ssh forwards it")

	m.configure(t, "RequestTTY force\nRemoteCommand tmux\nRemoteForward "+m.Home+"/forwarded "+socket+"\n")
	assert.Equal(t, "\n", providertest.Start(t, m.open(t), newSpec()).Sh(`echo "$SSH_AUTH_SOCK"`))
	assert.Empty(t, agents())
	assert.NoFileExists(t, filepath.Join(m.Home, "forwarded"))
}

func TestAConnectionThatTheUserOpenedIsUsed(t *testing.T) {
	m := newMachine(t, sshtest.Options{})
	m.configure(t, "ControlPath "+filepath.Join(filepath.Dir(m.Config), "mine")+"\n")
	require.NoError(t, exec.CommandContext(t.Context(), m.SSH, "-fNM", sshtest.Host).Run())
	require.NoError(t, m.open(t).Check(t.Context(), provider.Spec{}))
	assert.Equal(t, 1, m.Connections())
}

func TestTheGuestOutlivesADrop(t *testing.T) {
	m := newMachine(t, sshtest.Options{})
	p, spec := m.open(t), newSpec()
	box := providertest.Start(t, p, spec)
	box.Sh("sleep 300 >/dev/null 2>&1 &")
	instance := box.Info().Instance
	m.Drop()
	<-box.Done()
	_, err := wire.Info.Call(t.Context(), box.Session, wire.None{})
	require.ErrorIs(t, err, wire.ErrLost)

	spec.NoStart = true
	info := providertest.Connect(t, p, spec).Info()
	assert.Equal(t, instance, info.Instance)
	assert.Positive(t, info.Processes)
}

func TestAMachineThatCannotBeUsedSaysWhy(t *testing.T) {
	t.Parallel()
	const ownHome = `mount -t tmpfs -o uid=54321,`
	const banner = `echo Authorised users only >/run/banner; echo Banner /run/banner >>sshd_config`
	for name, c := range map[string]struct {
		options  sshtest.Options
		hasGuest bool
		change   func(*testing.T, *machine)
		want     string
	}{
		"unknown host key": {want: "run `ssh far true`, and accept the key", change: func(t *testing.T, m *machine) {
			require.NoError(t, os.Remove(m.KnownHosts))
			m.configure(t, "LogLevel QUIET\n")
		}},
		"changed host key": {want: "has another host key than the one in your known hosts", change: func(t *testing.T, m *machine) {
			other, err := os.ReadFile(filepath.Join(filepath.Dir(m.KnownHosts), "user.pub"))
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(m.KnownHosts, append([]byte(sshtest.Host+" "), other...), 0o644))
		}},
		"only a password": {
			want: "refused the login: other@127.0.0.1: Permission denied", options: sshtest.Options{Prepare: banner},
			change: func(_ *testing.T, m *machine) { m.options.Address = "other@" + sshtest.Host },
		},
		"unreachable":      {want: "check that `ssh nowhere true` works", change: func(_ *testing.T, m *machine) { m.options.Address = "nowhere" }},
		"no ssh":           {want: "install OpenSSH", change: func(_ *testing.T, m *machine) { m.options.Program = "no-such-ssh" }},
		"no shell":         {want: "no shell answered", options: sshtest.Options{Shell: "/bin/false"}},
		"noexec":           {want: "mounted noexec; mend that, or set ssh.folder", options: sshtest.Options{Prepare: ownHome + `noexec tmpfs "$HOME"`}},
		"full":             {want: "No space left", options: sshtest.Options{Prepare: ownHome + `size=64k tmpfs "$HOME"`}},
		"read-only":        {want: "cannot write to", options: sshtest.Options{Prepare: ownHome + `ro tmpfs "$HOME"`}},
		"another's folder": {want: "belongs to another user", change: func(_ *testing.T, m *machine) { m.options.Folder = "/var/tmp" }},
		"not Linux":        {want: `runs "Darwin"`, options: sshtest.Options{Prepare: replace("uname", "echo Darwin arm64")}},
		"no guest for it":  {want: "linux/s390x", options: sshtest.Options{Prepare: replace("uname", "echo Linux s390x")}},
		"damaged on the way": {
			want: "did not arrive whole", options: sshtest.Options{Prepare: replace("gzip", "head -c 1000")},
		},
		// A folder over /proc/sys/kernel holds Ubuntu's setting, and makes the kernel refuse a sandbox its /proc.
		"stock Ubuntu": {want: " doctor --fix` on that machine", hasGuest: true, options: sshtest.Options{
			Prepare: `mount -t tmpfs none /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns`,
		}},
		// The kernel refuses user namespaces in a chroot.
		"no namespaces": {want: "cannot use Linux namespaces", hasGuest: true, options: sshtest.Options{
			Prepare: `mkdir /run/root; mount --rbind / /run/root; exec chroot /run/root /usr/sbin/sshd -i -f "$PWD/sshd_config"`,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			start := bareMachine
			if c.hasGuest {
				start = newMachine
			}
			m := start(t, c.options)
			if c.change != nil {
				c.change(t, &m)
			}
			p := m.open(t)
			err := p.Create(t.Context(), newSpec())
			require.ErrorIs(t, err, errs.Unavailable)
			require.ErrorContains(t, err, c.want)
			t.Log(err)

			assert.False(t, p.control(context.Background(), p.ownConnection(), "check"), "no connection stays open")
			for _, pattern := range []string{"guests/*.*", "machines"} {
				left, _ := filepath.Glob(filepath.Join(m.Home, defaultFolder, pattern))
				assert.Empty(t, left)
			}
		})
	}
}

// replace returns shell code that puts a script in the place of a program.
func replace(program, script string) string {
	return `printf '#!/bin/sh\n%s\n' '` + script + `' >/run/script; chmod 755 /run/script; mount --bind /run/script "$(command -v ` + program + `)"`
}

func TestAddressesAreNeverOptionsOrShellCode(t *testing.T) {
	for address, want := range map[string]string{
		"big": "big", "me@big.example": "me@big.example", "ssh://big": "big", "me@corp@big:2222": "ssh://me@corp@big:2222", "[::1]": "ssh://[::1]",
	} {
		p, err := New(Options{Address: address})
		require.NoError(t, err)
		assert.Equal(t, want, p.destination)
	}
	for _, address := range []string{"", "-oProxyCommand=x", "me@-oProxyCommand=x", "big -v", "big;x", "$(x)@big", "big\n", "ssh://me:HUSH@big", "big:/folder"} {
		_, err := New(Options{Address: address})
		require.ErrorIs(t, err, errs.InvalidArgument, address)
		assert.NotContains(t, err.Error(), "HUSH")
	}
	for _, folder := range []string{"/", "~", "~/", "~other/x", "a\nb"} {
		_, err := New(Options{Address: "big", Folder: folder})
		require.ErrorIs(t, err, errs.InvalidArgument, folder)
	}
}
