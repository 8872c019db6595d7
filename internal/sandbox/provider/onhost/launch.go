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
