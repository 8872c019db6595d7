package guest

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/threads"
)

const usage = `usage: sandbox-mcp guest serve --root DIR --state DIR (--fd N | --socket PATH|@NAME) [--linger] [--guarded] [--close-parents] [--pids N]
       sandbox-mcp guest relay --socket PATH|@NAME
       sandbox-mcp guest pod prepare VOLUME HOME SIZE
       sandbox-mcp guest pod keep --root DIR --state DIR --socket @NAME --beacon ADDRESS --digest HEX [--linger] [--pids N] [--note TEXT]...
       sandbox-mcp guest pod dial ADDRESS`

const (
	relayPatience = 10 * time.Second // for a guest that is just starting
	relayPause    = 5 * time.Millisecond
	relayThreads  = 4
)

var errUsage = errors.New(usage)

// Main runs `sandbox-mcp guest` with the arguments after that word, and returns the exit code.
func Main(args []string) int {
	err := errUsage
	if len(args) > 0 {
		switch args[0] {
		case "serve":
			err = serveCommand(args[1:])
		case "relay":
			err = relayCommand(args[1:])
		case "pod":
			err = podCommand(args[1:])
		}
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errUsage):
		fmt.Fprintln(os.Stderr, err)
		return 2
	}
	fmt.Fprintln(os.Stderr, "sandbox-mcp guest:", err)
	return 1
}

func newFlags() *flag.FlagSet {
	flags := flag.NewFlagSet("guest", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	return flags
}

func serveCommand(args []string) error {
	var options Options
	flags := newFlags()
	flags.StringVar(&options.Root, "root", "", "")
	flags.StringVar(&options.State, "state", "", "")
	flags.BoolVar(&options.Linger, "linger", false, "")
	flags.BoolVar(&options.Guarded, "guarded", false, "")
	flags.BoolVar(&options.CloseParents, "close-parents", false, "")
	flags.Int64Var(&options.PIDs, "pids", 0, "")
	fd, socket := flags.Int("fd", -1, ""), flags.String("socket", "", "")
	if flags.Parse(args) != nil || flags.NArg() > 0 || !filepath.IsAbs(options.Root) || options.State == "" || (*fd < 0) == (*socket == "") {
		return errUsage
	}
	err := takeSecret(&options)
	if err != nil {
		return err
	}
	if *socket != "" {
		options.Listener, err = listen(*socket)
	} else {
		inherited := os.NewFile(uintptr(*fd), "listener")
		options.Listener, err = net.FileListener(inherited)
		_ = inherited.Close()
	}
	if err != nil {
		return err
	}
	return Run(options)
}

// listen takes over the socket of a guest that was killed, but not that of a live one.
func listen(socket string) (net.Listener, error) {
	if info, err := os.Lstat(socket); err == nil && info.Mode()&fs.ModeSocket != 0 && !strings.HasPrefix(socket, "@") {
		if conn, err := net.Dial("unix", socket); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(socket)
		}
	}
	return net.Listen("unix", socket)
}

func relayCommand(args []string) error {
	flags := newFlags()
	socket := flags.String("socket", "", "")
	if flags.Parse(args) != nil || flags.NArg() > 0 || *socket == "" {
		return errUsage
	}
	if err := hide(); err != nil {
		return err
	}
	conn, err := dialPatiently(*socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	discardSignals() // A command's careless killall must not cut the host off.
	runtime.GOMAXPROCS(1)
	threads.Reserve(relayThreads)
	// Reading standard input cannot be interrupted, so this goroutine ends with the process.
	go func() {
		_, _ = io.Copy(conn, os.Stdin)
		_ = conn.CloseWrite()
	}()
	if _, err := io.Copy(os.Stdout, conn); err != nil && !errors.Is(err, syscall.ECONNRESET) {
		return err
	}
	return nil
}

func dialPatiently(socket string) (*net.UnixConn, error) {
	deadline := time.Now().Add(relayPatience)
	for {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
		if err == nil || time.Now().After(deadline) {
			return conn, err
		}
		time.Sleep(relayPause)
	}
}
