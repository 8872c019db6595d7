package onhost

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/fxamacker/cbor/v2"

	"sandbox-mcp/internal/errs"
	"sandbox-mcp/internal/sandbox"
)

const (
	logFile = "guest.log"

	// startTimeout is generous because hundreds of guests may start at once on a busy machine.
	startTimeout = time.Minute

	// logTail is how much of a dead guest's output an error quotes.
	logTail = 2000
)

// A Launch describes the start of a guest. The program calls [Inherit] on its side.
type Launch struct {
	// Command comes from [Command]. Its ExtraFiles start at [FirstExtraFD], and are closed on this side.
	Command *exec.Cmd

	// Settings returns what Inherit decodes. It is called once the process exists, and before that does anything.
	Settings func(pid int) (any, error)
}

// Command returns a command that runs a subcommand of binary, or of this program if binary is empty.
func Command(binary, subcommand string, environ []string) (*exec.Cmd, error) {
	if binary == "" {
		var err error
		if binary, err = executable(); err != nil {
			return nil, err
		}
	}
	// A nil Env would pass on all of this process's variables.
	return &exec.Cmd{Path: binary, Args: []string{"sandbox-mcp", subcommand}, Env: append([]string{}, environ...), Dir: "/"}, nil
}

func (e *Environments) start(ctx context.Context, folder Folder, spec sandbox.Spec) error {
	launch, err := e.driver.Launch(folder, spec)
	if err != nil {
		return err
	}
	status, err := spawn(folder, launch.Command)
	if err != nil {
		return err
	}
	cmd := launch.Command
	if err := handshake(ctx, status, launch); err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		_ = status.Close()
		if _, classed := errors.AsType[errs.Class](err); classed || ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
		log, _ := os.ReadFile(folder.Path(logFile))
		return errs.Unavailable.Errorf("the guest did not start (%w; %s): %s", err, cmd.ProcessState, log[:min(len(log), logTail)])
	}
	e.children.adopt(cmd, status)
	return nil
}

// spawn starts the process, and returns this end of the line to it.
func spawn(folder Folder, cmd *exec.Cmd) (*line, error) {
	socket, socketErr := listen(folder)
	alive, aliveErr := os.OpenFile(folder.Path(aliveFile), os.O_RDWR|os.O_CREATE, 0o600)
	log, logErr := os.OpenFile(folder.Path(logFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	settingsIn, settingsOut, settingsErr := os.Pipe()
	statusIn, statusOut, statusErr := os.Pipe()
	status := &line{settings: settingsOut, status: statusIn}

	cmd.Stderr = log
	cmd.ExtraFiles = append([]*os.File{socket, alive, settingsIn, statusOut}, cmd.ExtraFiles...)
	err := errors.Join(socketErr, aliveErr, logErr, settingsErr, statusErr)
	if err == nil {
		err = cmd.Start()
	}
	for _, file := range append(cmd.ExtraFiles, log) {
		_ = file.Close()
	}
	if err != nil {
		_ = status.Close()
		return nil, err
	}
	return status, nil
}

// A line carries the settings to a guest, and one line of text back: empty, or a quoted error.
// The guest holds its end of status until it exits.
type line struct{ settings, status *os.File }

func (l *line) Close() error {
	_ = l.settings.Close()
	return l.status.Close()
}

func handshake(ctx context.Context, l *line, launch *Launch) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = l.Close() })
	defer stop()

	settings, err := launch.Settings(launch.Command.Process.Pid)
	if err != nil {
		return err
	}
	if err := errors.Join(cbor.NewEncoder(l.settings).Encode(settings), l.settings.Close()); err != nil {
		return err
	}
	answer, err := bufio.NewReader(l.status).ReadString('\n')
	if err != nil || answer == "\n" {
		return err
	}
	message, err := strconv.Unquote(strings.TrimSpace(answer))
	if err != nil {
		return err
	}
	return errs.Unavailable.Errorf("%s", message)
}

// children reaps the guests that this process started, without a blocked thread for each.
type children struct {
	mutex   sync.Mutex
	lines   map[*line]struct{}
	waiting sync.WaitGroup
}

func (c *children) adopt(cmd *exec.Cmd, l *line) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.lines == nil {
		c.lines = map[*line]struct{}{}
	}
	c.lines[l] = struct{}{}
	c.waiting.Go(func() {
		if _, err := io.Copy(io.Discard, l.status); err == nil {
			_ = cmd.Wait()
		} else {
			_ = cmd.Process.Release()
		}
		_ = l.Close()
		c.mutex.Lock()
		defer c.mutex.Unlock()
		delete(c.lines, l)
	})
}

// abandon leaves the guests that still run to whatever adopts them when this process exits.
func (c *children) abandon() {
	c.mutex.Lock()
	for l := range c.lines {
		_ = l.Close()
	}
	c.mutex.Unlock()
	c.waiting.Wait()
}
