package hosted

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gorilla/websocket"

	"sandbox-mcp/internal/sandbox/provider/onhost"
)

// This file runs on the machine. It keeps running when a newer build replaces the guest, so what it expects of a host
// cannot change.

// PortCommand is the subcommand that must lead to [ServePort].
const PortCommand = "hosted-port"

// secretLifetime is how long a host has to use a secret that it has announced.
const secretLifetime = 5 * time.Minute

// ServePort has two forms, and returns the exit code. With a secret's digest, it admits one stream with that secret
// on [Port], and starts the other form unless that is running. The other form serves the port, on the socket that it inherits.
func ServePort(args []string) int {
	secrets := filepath.Join(os.Getenv("HOME"), Folder, "secrets")
	if len(args) == 1 {
		return onhost.Exit(admit(secrets, args[0]))
	}
	inherited := os.NewFile(3, "port")
	listener, err := net.FileListener(inherited)
	_ = inherited.Close() // Unlike the listener's copy, it would pass to every child.
	if err != nil {
		return onhost.Exit(errors.New("only sandbox-mcp itself runs this command"))
	}
	server := http.Server{Handler: port{secrets}, ReadHeaderTimeout: dialTimeout, IdleTimeout: dialTimeout, MaxHeaderBytes: bufferSize}
	return onhost.Exit(server.Serve(listener))
}

func admit(secrets, digest string) error {
	if err := os.MkdirAll(secrets, 0o700); err != nil {
		return err
	}
	unused, _ := os.ReadDir(secrets) // The next call tries again.
	for _, entry := range unused {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > secretLifetime {
			_ = os.Remove(filepath.Join(secrets, entry.Name()))
		}
	}
	if err := os.WriteFile(filepath.Join(secrets, filepath.Base(digest)), nil, 0o600); err != nil {
		return err
	}

	// Only one process can bind the port, and a connection can wait there from then on.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: Port})
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil
	} else if err != nil {
		return err
	}
	socket, err := listener.File()
	if err != nil {
		return err
	}
	server := exec.Command("/proc/self/exe", PortCommand) //nolint:noctx // It ends with the machine.
	server.Dir, server.ExtraFiles, server.SysProcAttr = "/", []*os.File{socket}, &syscall.SysProcAttr{Setsid: true}
	return server.Start()
}

// A port joins each WebSocket that has a secret to a run of [StdioScript].
type port struct {
	secrets string // a folder with an empty file for each secret, named by its digest
}

func (p port) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if os.Remove(filepath.Join(p.secrets, digest(r.Header.Get(secretHeader)))) != nil {
		http.Error(w, "only the host may connect to this port", http.StatusLocked) // To a client, 401 and 403 mean a bad token.
		return
	}
	socket, err := (&websocket.Upgrader{ReadBufferSize: bufferSize, WriteBufferSize: bufferSize}).Upgrade(w, r, nil)
	if err != nil {
		return // Upgrade has answered.
	}
	host := &stream{socket: socket}
	defer host.Close()
	cmd := exec.Command("/bin/sh", "-c", StdioScript) //nolint:noctx // It ends with its input.
	cmd.Stdout, cmd.WaitDelay = host, time.Second
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(input, host)
		_ = input.Close()
	}()
	_ = cmd.Wait() // The host notices the end, whatever caused it.
}
