package docker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

const maxErrorText = 300

// sshDialer reaches an engine as the docker command does: through that command on the other machine.
func sshDialer(address *url.URL) (func(context.Context, string, string) (net.Conn, error), error) {
	if _, hasPassword := address.User.Password(); hasPassword || address.Hostname() == "" {
		return nil, errors.New("write it as ssh://[USER@]HOST[:PORT][/SOCKET], and log in with a key")
	}
	// Nobody is there to answer a prompt, and a dead peer must end the connection.
	args := []string{"-T", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=15"}
	if user := address.User.Username(); user != "" {
		args = append(args, "-l", user)
	}
	if port := address.Port(); port != "" {
		args = append(args, "-p", port)
	}
	args = append(args, "--", address.Hostname(), "docker")
	if strings.Trim(address.Path, "/") != "" {
		args = append(args, "--host", "'unix://"+strings.ReplaceAll(address.Path, "'", `'\''`)+"'")
	}
	args = append(args, "system", "dial-stdio")
	return func(context.Context, string, string) (net.Conn, error) { return startSSH(args) }, nil
}

// An sshConn is a socket whose other end is the standard input and output of ssh.
type sshConn struct {
	net.Conn
	process *os.Process
	ended   chan struct{}
	failure error // set before ended is closed
}

func startSSH(args []string) (net.Conn, error) {
	conn, theirs, err := hostcmd.SocketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	var stderr bytes.Buffer
	ssh := exec.Command("ssh", args...) //nolint:noctx // The connection outlives the dial.
	ssh.Stdin, ssh.Stdout, ssh.Stderr, ssh.WaitDelay = theirs, theirs, &stderr, time.Second
	// Ctrl-C at the terminal must not end ssh, since the last checkpoint needs the connection.
	ssh.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := ssh.Start(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c := &sshConn{Conn: conn, process: ssh.Process, ended: make(chan struct{})}
	go func() {
		defer close(c.ended)
		if err := ssh.Wait(); err != nil {
			c.failure = fmt.Errorf("ssh: %w: %s", err, text.Head(strings.TrimSpace(stderr.String()), maxErrorText))
		}
	}()
	return c, nil
}

func (c *sshConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return n, c.explain(err)
}

func (c *sshConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, c.explain(err)
}

// explain replaces a bare end of the stream with the error of ssh, if it has one.
func (c *sshConn) explain(err error) error {
	if err == nil || errors.Is(err, net.ErrClosed) {
		return err
	}
	select {
	case <-c.ended:
		if c.failure != nil {
			return c.failure
		}
	case <-time.After(time.Second):
	}
	return err
}

func (c *sshConn) Close() error {
	err := c.Conn.Close()
	_ = c.process.Kill() // It may have ended.
	<-c.ended
	return err
}
