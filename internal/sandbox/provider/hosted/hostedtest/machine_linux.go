package hostedtest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider/hosted"
	"sandbox-mcp/internal/sandbox/provider/remote"
)

const (
	ordinaryUser = 54322
	home         = "/home/user"
	path         = "PATH=/usr/local/go/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

	// bootScript is a machine's first process. It reaps orphans while it waits, and ends with its input.
	bootScript = `set -e
mount --make-rprivate /; mount -t proc proc /proc; mount --bind home /home; mount --bind tmp /tmp
mount -t tmpfs -o ro tmpfs /sys/fs/cgroup; ip link set lo up
echo ready; cat; :`
)

// A machine is guarded by its server's lock.
type machine struct {
	name, id string
	folder   string
	user     int
	tags     map[string]string
	image    string
	closed   bool // what the API says of its network
	created  time.Time

	first    *exec.Cmd // nil while it is off
	power    io.Closer
	boots    int
	bootedAt time.Time
	offAt    time.Time // zero is never
	commands int       // those that are running

	changing string // the state that the next look at it reports, as a change takes a while
	autoStop time.Duration
	ports    []int
	forgets  bool // its files go when it stops
	deleted  bool
}

func (m *machine) on() bool { return m.first != nil }

// makeDisk makes the machine's folders. Guest, if not empty, is a file that is named by its build's id.
func (m *machine) makeDisk(guest string) error {
	own := filepath.Join(m.folder, home)
	err := errors.Join(os.MkdirAll(own, 0o755), os.Mkdir(m.folder+"/tmp", 0o755), os.Chmod(m.folder+"/tmp", os.ModeSticky|0o777))
	if guests := filepath.Join(own, hosted.Folder, remote.GuestsFolder); err == nil && guest != "" {
		err = errors.Join(os.MkdirAll(guests, 0o755), os.Link(guest, filepath.Join(guests, filepath.Base(guest))))
	}
	return errors.Join(err, filepath.WalkDir(own, func(path string, entry os.DirEntry, err error) error {
		if err != nil || !entry.IsDir() { // All machines share the guest's file.
			return err
		}
		return os.Chown(path, m.user, m.user)
	}))
}

func (m *machine) boot() error {
	if m.on() {
		return nil
	}
	first := exec.Command("/bin/sh", "-c", bootScript) //nolint:noctx // It ends with its input.
	first.Dir, first.Env, first.Stderr = m.folder, []string{path}, os.Stderr
	first.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS | syscall.CLONE_NEWNET}
	power, errIn := first.StdinPipe()
	output, errOut := first.StdoutPipe()
	if err := errors.Join(errIn, errOut, first.Start()); err != nil {
		return err
	}
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		return fmt.Errorf("boot a machine: %w", errors.Join(err, first.Wait()))
	}
	m.first, m.power, m.boots, m.bootedAt = first, power, m.boots+1, time.Now()
	return nil
}

// halt ends every process at once, as the kernel does when a namespace's first process ends.
func (m *machine) halt() {
	if m.on() {
		_, _ = m.power.Close(), m.first.Wait()
		m.first = nil
		if m.forgets {
			m.deleted = true
		}
	}
}

// command returns a process that runs in the machine, which must be on.
func (m *machine) command(args ...string) *exec.Cmd {
	user := strconv.Itoa(m.user)
	enter := []string{"--target", strconv.Itoa(m.first.Process.Pid), "--mount", "--pid", "--net", "--setuid", user, "--setgid", user, "--"}
	cmd := exec.Command("nsenter", append(enter, args...)...) //nolint:noctx // It ends with its machine at the latest.
	cmd.Env, cmd.WaitDelay = []string{path, "HOME=" + home, "USER=user", "SHELL=/bin/sh", "LANG=C.UTF-8"}, time.Second
	return cmd
}

// dialer returns a function that connects to a port in the machine, which must be on.
func (m *machine) dialer(port string) func(context.Context, string, string) (net.Conn, error) {
	namespace := fmt.Sprintf("/proc/%d/ns/net", m.first.Process.Pid)
	return func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			runtime.LockOSThread() // It stays locked, so that the thread ends with this goroutine.
			var file *os.File
			if file, err = os.Open(namespace); err != nil {
				return
			}
			defer file.Close()
			if err = unix.Setns(int(file.Fd()), unix.CLONE_NEWNET); err == nil {
				conn, err = new(net.Dialer).DialContext(ctx, "tcp4", "127.0.0.1:"+port)
			}
		}()
		<-done
		return conn, err
	}
}
