package native

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv"
)

func TestInsideRights(t *testing.T) {
	t.Parallel()
	box := newMachine(t).start()
	assert.Equal(t, fmt.Sprintf("%d\n%d\nsandbox\n", os.Geteuid(), os.Getegid()), box.Sh("id -u; id -g; uname -n; whoami >/dev/null"))
	assert.Equal(t, "0000000000000000\n", box.Sh("grep -h ^Cap /proc/self/status /proc/1/task/*/status | cut -f2 | sort -u"))
	assert.Equal(t, "NoNewPrivs:\t1\nSeccomp:\t2\n", box.Sh(`grep -hE '^(NoNewPrivs|Seccomp):' /proc/self/status /proc/1/task/*/status | sort -u`))
	assert.Empty(t, box.Sh(`for path in / /dev /run /usr/bin /etc/passwd /etc/hosts /proc/sys/kernel/core_pattern /proc/sysrq-trigger /sys/kernel; do
		test -w $path && echo $path; done; true`))
	assert.Equal(t, "0\n1\n2\n3\n", box.Sh("ls /proc/self/fd"), "a command inherits no descriptor")
	assert.Equal(t, "lo\n", box.Sh("ls /sys/class/net; ls -A /run"))
	box.Sh("echo > /dev/null && head -c1 /dev/urandom > /dev/shm/file && cat <(echo) && getent hosts sandbox")
}

func TestInsideGuestIsOutOfReach(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	p := m.provider()
	box := m.start()
	_, state := p.Folders(m.spec.ID)
	m.put(state+"/private", "CANARY")
	assert.Empty(t, box.Sh(`for path in /proc/1/{exe,root,cwd} /proc/1/fd/*; do readlink $path; done
		for path in /proc/1/{mem,environ}; do (: < $path) 2>/dev/null && echo $path; done; true`))
	m.assertNoCanary(box)
	for fd := range 20 {
		dir := fmt.Sprint("/proc/self/fd/", fd)
		_, err := wire.Read.Call(t.Context(), box.Session, wire.ReadRequest{Path: wire.Path{Name: dir + "/private"}})
		require.Error(t, err, dir)
		result, _ := wire.Exec.Call(t.Context(), box.Session, wire.ExecRequest{Command: "cat private", Dir: dir})
		assert.NotContains(t, result.Stdout, "CANARY", dir)
	}
	for _, name := range []string{"/proc/self/exe", "/proc/1/exe", "/proc/1/maps"} {
		_, err := wire.Read.Call(t.Context(), box.Session, wire.ReadRequest{Path: wire.Path{Name: name}, Base64: true})
		require.Error(t, err, name)
	}

	instance := box.Info().Instance
	box.Sh("test $PPID = 1 && for signal in TERM INT HUP QUIT ABRT SEGV KILL STOP; do kill -$signal 1; done")
	box.Sh("true")
	assert.Equal(t, instance, box.Info().Instance)
}

// verdict runs the filter as the kernel would.
func verdict(filter []unix.SockFilter, arch, call uint32, arguments ...uint32) uint32 {
	data := map[uint32]uint32{offsetNumber: call, offsetArch: arch}
	for i, argument := range arguments {
		data[offsetArguments+8*uint32(i)] = argument
	}
	var value uint32
	for at := 0; ; at++ {
		step := filter[at]
		switch {
		case step.Code == unix.BPF_RET:
			return step.K
		case step.Code == load(0).Code:
			value = data[step.K]
		case step.Code == unix.BPF_JMP|unix.BPF_JEQ && value == step.K,
			step.Code == unix.BPF_JMP|unix.BPF_JGE && value >= step.K,
			step.Code == unix.BPF_JMP|unix.BPF_JSET && value&step.K != 0:
			at += int(step.Jt)
		default:
			at += int(step.Jf)
		}
	}
}

func TestSeccompFilter(t *testing.T) {
	filter, err := seccompFilter(runtime.GOARCH)
	require.NoError(t, err)
	arch, allowed, refused := filter[1].K, uint32(unix.SECCOMP_RET_ALLOW), fail(unix.EPERM).K
	for _, call := range forbiddenCalls() {
		assert.Equal(t, refused, verdict(filter, arch, call))
	}
	for _, call := range append(absentCalls(), x32Calls|unix.SYS_MOUNT) {
		assert.Equal(t, fail(unix.ENOSYS).K, verdict(filter, arch, call))
	}
	assert.Equal(t, refused, verdict(filter, arch, unix.SYS_CLONE, unix.CLONE_NEWUSER|unix.CLONE_VM))
	assert.Equal(t, refused, verdict(filter, arch, unix.SYS_UNSHARE, unix.CLONE_NEWUSER))
	assert.Equal(t, refused, verdict(filter, arch, unix.SYS_SOCKET, unix.AF_VSOCK))
	assert.Equal(t, refused, verdict(filter, arch, unix.SYS_IOCTL, 0, unix.TIOCLINUX))
	assert.Equal(t, allowed, verdict(filter, arch, unix.SYS_CLONE, unix.CLONE_VM))
	assert.Equal(t, allowed, verdict(filter, arch, unix.SYS_SOCKET, unix.AF_INET))
	assert.Equal(t, allowed, verdict(filter, arch, unix.SYS_PTRACE))
	assert.Equal(t, uint32(unix.SECCOMP_RET_KILL_PROCESS), verdict(filter, unix.AUDIT_ARCH_I386, unix.SYS_READ))
	_, err = seccompFilter("mips")
	require.Error(t, err)
}

func TestBlockedNamespaces(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	if os.Getenv("NAMESPACES_BLOCKED") == "" {
		// The limit belongs to the new user namespace alone.
		cmd := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "unshare"), "-Ur", os.Args[0], "-test.run=^TestBlockedNamespaces$")
		cmd.Env = append(os.Environ(), "NAMESPACES_BLOCKED=1")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	require.True(t, strings.HasSuffix(read("/proc/self/uid_map"), " 1\n"), "not in a user namespace of the test's own")
	require.NoError(t, os.WriteFile("/proc/sys/user/max_user_namespaces", []byte("0"), 0))
	p := m.provider()
	require.NoError(t, p.Create(t.Context(), m.spec))
	_, err := p.Connect(t.Context(), m.spec)
	for _, err := range []error{err, p.Check(t.Context(), provider.Spec{})} {
		require.ErrorIs(t, err, errs.Unavailable)
		require.ErrorContains(t, err, "sysctl -w user.max_user_namespaces=")
	}
}

func TestRemedy(t *testing.T) {
	setting := func(name, value string) fstest.MapFS {
		return fstest.MapFS{"proc/sys/kernel/" + name: {Data: []byte(value + "\n")}}
	}
	assert.Contains(t, remedy(setting("apparmor_restrict_unprivileged_userns", "1"), "permission denied"), "AppArmor restricts")
	assert.Contains(t, remedy(setting("unprivileged_userns_clone", "0"), ""), "unprivileged_userns_clone=1")
	assert.Contains(t, remedy(fstest.MapFS{}, unix.ENOSYS.Error()), "5.12")
	assert.Contains(t, remedy(fstest.MapFS{}, unix.ENOSPC.Error()), "stop some")
	assert.Contains(t, remedy(fstest.MapFS{}, unix.EPERM.Error()), "container")
}

func TestInitRefusesToRunByHand(t *testing.T) { require.Error(t, ownNamespaces()) }

func TestInspect(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	m.put(".nvm/node", "")
	m.put(".cache/uv/file", "")
	m.put(".npmrc", "registry=https://mirror.example/")
	found, err := m.provider().Inspect(t.Context(), m.project, provider.Resources{PIDs: 200})
	require.NoError(t, err)
	assert.Equal(t, []string{m.home + "/.nvm"}, found.Toolchains)
	assert.Equal(t, []string{m.home + "/.cache/uv"}, found.Caches)
	assert.Equal(t, []string{m.home + "/.npmrc"}, found.Settings)
	assert.EqualValues(t, 200, found.Limits.PIDs)
	left, err := os.ReadDir(m.options.StateDir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

// A folder of plain files stands in for the kernel's.
func TestCgroupVersion2(t *testing.T) {
	root, folder := t.TempDir(), onhost.Folder(t.TempDir())
	m := &machine{tb: t}
	m.put(root+"/user/app/cgroup.subtree_control", "memory pids")
	m.put(root+"/user/app/terminal/cgroup.subtree_control", "")
	h := hierarchy{root: root, membership: "0::/user/app/terminal\n"}
	resources := provider.Resources{Memory: 1 << 30, CPUs: 0.5, PIDs: 64}

	groups, notes := h.limit(folder, 42, resources)
	assert.Empty(t, groups)
	assert.Len(t, notes, 2, "a limit whose file is missing is not in force")
	path, _, _ := strings.Cut(read(folder.Path(groupsFile)), "\n")
	assert.Equal(t, root+"/user/app", filepath.Dir(path))

	want := map[string]string{"memory.max": "1073741824", "cpu.max": "50000 100000", "pids.max": "64", "cgroup.procs": "42"}
	for name := range want {
		m.put(filepath.Join(path, name), "")
	}
	groups, notes = h.limit(folder, 42, resources)
	assert.Equal(t, []group{{Path: path}}, groups)
	assert.Empty(t, notes)
	for name, value := range want {
		assert.Equal(t, value, read(filepath.Join(path, name)))
	}
}
