package onhost

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
)

const (
	logFile = "guest.log"

	// startTimeout is generous because hundreds of guests may start at once on a busy machine.
	startTimeout = time.Minute

	// maxErrorText is how much an error quotes of what a process printed before it died.
	maxErrorText = 2000

	// readyMark is how a child says that it is ready. No error message holds this byte.
	readyMark = "\x00"
)

// Command returns a command that runs a subcommand of binary, or of this program if binary is empty.
func Command(binary, subcommand string, environ []string) (*exec.Cmd, error) {
	if binary == "" {
		var err error
		if binary, err = executable(); err != nil {
			return nil, err
		}
	}
	// A nil Env would pass on all of this process's variables.
	return &exec.Cmd{Path: binary, Args: []string{"sandbox-mcp", subcommand}, Env: append(instrumentationEnviron(), environ...), Dir: "/"}, nil
}

// A child is a process that waits to be told which environment it serves.
//
// Its control socket carries descriptors and settings to it, and [readyMark] or an error message back. The child keeps
// its end open until it exits.
type child struct {
	cmd     *exec.Cmd
	control *net.UnixConn
}

func spawn(driver Driver) (*child, error) {
	cmd, err := driver.Command()
	if err != nil {
		return nil, err
	}
	control, theirs, err := hostcmd.SocketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	cmd.Stderr = theirs
	// These copies reserve the numbers of the descriptors that the child will be sent, so that its runtime cannot take
	// them.
	for range firstFreeFD - controlFD {
		cmd.ExtraFiles = append(cmd.ExtraFiles, theirs)
	}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, control.Close())
	}
	return &child{cmd: cmd, control: control}, nil
}

func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
	_ = c.control.Close()
}

func (e *Environments) start(ctx context.Context, folder Folder, spec provider.Spec) (err error) {
	c := e.children.takeSpare()
	if c == nil {
		if c, err = spawn(e.driver); err != nil {
			return err
		}
	}
	if err := e.assign(ctx, c, folder, spec); err != nil {
		c.kill()
		return errors.Join(ctx.Err(), err)
	}
	e.children.adopt(c, e.driver)
	return nil
}

// assign tells a child which environment it serves, and waits until it is ready.
func (e *Environments) assign(ctx context.Context, c *child, folder Folder, spec provider.Spec) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = c.control.Close() })
	defer stop()

	settings, extra, settingsErr := e.driver.Settings(folder, spec, c.cmd.Process.Pid)
	socket, socketErr := listen(folder)
	alive, aliveErr := os.OpenFile(folder.Path(aliveFile), os.O_RDWR|os.O_CREATE, 0o600)
	log, logErr := os.OpenFile(folder.Path(logFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	var fds []int
	for _, file := range append([]*os.File{socket, alive, log}, extra...) {
		defer file.Close()
		fds = append(fds, int(file.Fd()))
	}
	if err := errors.Join(settingsErr, socketErr, aliveErr, logErr); err != nil {
		return err
	}
	// If the child has died, its output explains more than the failure to write to it.
	_, _, err := c.control.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	if err == nil {
		err = cbor.NewEncoder(c.control).Encode(settings)
	}
	_ = c.control.CloseWrite()
	message, ready, readErr := c.awaitReady()
	if ready {
		return nil
	}
	if len(message) > 0 {
		return errs.Unavailable.Errorf("%s", strings.TrimSpace(string(message)))
	}
	return errs.Unavailable.Errorf("the guest ended as it started, perhaps for lack of memory: %w", errors.Join(io.EOF, err, readErr))
}

// awaitReady reads until the child is ready or dead. The control socket is also its standard error, so a warning from
// the runtime or a preloaded library may come first.
func (c *child) awaitReady() (output []byte, ready bool, err error) {
	for chunk := make([]byte, maxErrorText); err == nil; {
		var n int
		n, err = c.control.Read(chunk)
		if n > 0 && bytes.Contains(chunk[:n], []byte(readyMark)) {
			return nil, true, nil
		}
		output = append(output, chunk[:min(max(n, 0), maxErrorText-len(output))]...)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return output, false, err
}

// silent reports whether the child has neither printed anything nor died.
func (c *child) silent() (silent bool) {
	if raw, err := c.control.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
			silent = errors.Is(err, unix.EAGAIN)
		})
	}
	return silent
}

// spareTimeout is how long a spare waits for an environment.
const spareTimeout = 30 * time.Second

// children owns the processes that one provider started.
//
// Half of a guest's start is the start of the program itself, which does not depend on the environment. So a provider
// keeps one spare process ready. It does so only from its second start on, so that a one-off command does not pay for
// it.
type children struct {
	mutex      sync.Mutex
	guests     map[*child]struct{}
	starts     int
	spare      *spare
	wanted     bool // a spare is on its way, or there
	closed     bool
	goroutines sync.WaitGroup
}

type spare struct {
	*child
	mounts string // the host's mount table at its start; its namespace does not see later changes
	taken  chan struct{}
}

func mountTable() string {
	table, _ := os.ReadFile("/proc/self/mountinfo") // Only Linux has one, or needs one.
	return string(table)
}

// adopt reaps a guest when it exits. Waiting for its control socket to close blocks no thread.
func (c *children) adopt(guest *child, driver Driver) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.guests == nil {
		c.guests = map[*child]struct{}{}
	}
	c.guests[guest] = struct{}{}
	c.goroutines.Go(func() {
		if _, err := io.Copy(io.Discard, guest.control); err == nil {
			_ = guest.cmd.Wait()
		} else {
			_ = guest.cmd.Process.Release()
		}
		_ = guest.control.Close()
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(c.guests, guest)
	})
	c.starts++
	if c.starts > 1 && !c.wanted {
		c.wanted = true
		c.goroutines.Go(func() { c.keepSpare(driver) })
	}
}

// keepSpare starts a spare, and ends it unless it is taken in time.
func (c *children) keepSpare(driver Driver) {
	s := &spare{mounts: mountTable(), taken: make(chan struct{})}
	s.child, _ = spawn(driver) // The next start meets the same error, and reports it.
	c.mutex.Lock()
	offered := s.child != nil && !c.closed
	c.wanted = offered
	if offered {
		c.spare = s
	}
	c.mutex.Unlock()
	if offered {
		select {
		case <-s.taken:
			return
		case <-time.After(spareTimeout):
			s = c.withdraw(s)
		}
	}
	if s != nil && s.child != nil {
		s.kill()
	}
}

// withdraw removes the spare and returns it. It returns nil if there is none, or if expected is set and is another.
func (c *children) withdraw(expected *spare) *spare {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	s := c.spare
	if s == nil || expected != nil && s != expected {
		return nil
	}
	c.spare, c.wanted = nil, false
	close(s.taken)
	return s
}

// takeSpare returns nil unless there is a spare that is as good as a new process.
func (c *children) takeSpare() *child {
	s := c.withdraw(nil)
	if s == nil {
		return nil
	}
	if s.mounts != mountTable() || !s.silent() {
		s.kill()
		return nil
	}
	return s.child
}

// close leaves the guests that still run to whatever adopts them when this process exits.
func (c *children) close() {
	c.mutex.Lock()
	c.closed = true
	for guest := range c.guests {
		_ = guest.control.Close()
	}
	c.mutex.Unlock()
	if s := c.withdraw(nil); s != nil {
		s.kill()
	}
	c.goroutines.Wait()
}

const (
	aliveFile = "alive"

	// pollInterval paces the waits for which the system has no event that a context can interrupt.
	pollInterval = 2 * time.Millisecond
)

// A Process is a running guest, which need not be a child of this process.
type Process struct {
	process *os.Process
	exit    exitWatch
}

// lockHolder returns the process that holds the environment's lock. Its id is 0 if it runs in a PID
// namespace that this process cannot see.
func lockHolder(folder Folder) (pid int, held bool) {
	file, err := os.Open(folder.Path(aliveFile))
	if err != nil {
		return 0, false
	}
	defer file.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock); err != nil {
		return 0, false
	}
	return int(lock.Pid), lock.Type != unix.F_UNLCK
}

// findGuest returns nil if the environment is stopped.
func findGuest(folder Folder) (*Process, error) {
	pid, held := lockHolder(folder)
	if !held {
		return nil, nil
	}
	if pid <= 0 {
		return nil, errs.Unavailable.Errorf("it was started from another container or machine; stop it there")
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return nil, err
	}
	guest := &Process{process: process, exit: watchExit(pid)}
	// If the lock is still held, the id was not reused before the handles were taken.
	if again, held := lockHolder(folder); !held || again != pid {
		guest.release()
		return nil, nil
	}
	return guest, nil
}

// End sends a signal, and waits until the process has ended.
func (p *Process) End(ctx context.Context, signal syscall.Signal) error {
	if err := p.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	for !p.exit.awaitExit(pollInterval) {
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (p *Process) release() {
	p.exit.close()
	_ = p.process.Release()
}

// awaitGone stands in for a handle on a process where the system gives none.
func awaitGone(pid int, wait time.Duration) bool {
	time.Sleep(wait)
	return unix.Kill(pid, 0) != nil
}
