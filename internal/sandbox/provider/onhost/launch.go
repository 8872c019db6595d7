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
	"syscall"
	"time"

	"github.com/fxamacker/cbor/v2"
	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
)

const (
	logFile = "guest.log"

	// startTimeout is generous because hundreds of guests may start at once on a busy machine.
	startTimeout = time.Minute

	// maxComplaint is how much an error quotes of what a process said before it died.
	maxComplaint = 2000

	// readyMark is in no text.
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
	return &exec.Cmd{Path: binary, Args: []string{"sandbox-mcp", subcommand}, Env: append(coverageEnviron(), environ...), Dir: "/"}, nil
}

// A child is a process that waits to be told which environment it serves.
//
// Its line carries descriptors and settings to it, and back [readyMark] or a complaint. The child
// holds its end until it exits.
type child struct {
	cmd  *exec.Cmd
	line *net.UnixConn
}

func spawn(driver Driver) (*child, error) {
	cmd, err := driver.Command()
	if err != nil {
		return nil, err
	}
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	defer theirs.Close()
	line, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}
	cmd.Stderr = theirs
	// The copies keep the child's runtime from taking the numbers of the descriptors to come.
	for range firstFreeFD - lineFD {
		cmd.ExtraFiles = append(cmd.ExtraFiles, theirs)
	}
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(err, line.Close())
	}
	return &child{cmd: cmd, line: line.(*net.UnixConn)}, nil
}

func socketPair() (a, b *os.File, err error) {
	// Not every system can make them close-on-exec in one step.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, err
	}
	unix.CloseOnExec(fds[0])
	unix.CloseOnExec(fds[1])
	return os.NewFile(uintptr(fds[0]), "line"), os.NewFile(uintptr(fds[1]), "line"), nil
}

func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
	_ = c.line.Close()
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
	stop := context.AfterFunc(ctx, func() { _ = c.line.Close() })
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
	// If the child has died, what it said explains more than the failure to write to it.
	_, _, err := c.line.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
	if err == nil {
		err = cbor.NewEncoder(c.line).Encode(settings)
	}
	_ = c.line.CloseWrite()
	complaint, ready, readErr := c.answer()
	if ready {
		return nil
	}
	if len(complaint) > 0 {
		return errs.Unavailable.Errorf("%s", strings.TrimSpace(string(complaint)))
	}
	return errs.Unavailable.Errorf("the guest ended as it started, perhaps for lack of memory: %w", errors.Join(io.EOF, err, readErr))
}

// answer reads until the child is ready or dead. The line is also its standard error, so a warning of
// the runtime or of a preloaded library may come first.
func (c *child) answer() (said []byte, ready bool, err error) {
	for chunk := make([]byte, maxComplaint); err == nil; {
		var n int
		if n, err = c.line.Read(chunk); n > 0 && bytes.Contains(chunk[:n], []byte(readyMark)) {
			return nil, true, nil
		}
		said = append(said, chunk[:min(max(n, 0), maxComplaint-len(said))]...)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return said, false, err
}

// silent reports whether the child has neither complained nor died.
func (c *child) silent() (silent bool) {
	if raw, err := c.line.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
			silent = errors.Is(err, unix.EAGAIN)
		})
	}
	return silent
}
