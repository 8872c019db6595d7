package guest

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"sandbox-mcp/internal/guest/threads"
)

const usage = `usage: sandbox-mcp guest serve --root DIR --state DIR --socket PATH|@NAME [--linger] [--guarded] [--close-parents] [--pids N]
       sandbox-mcp guest relay --socket PATH|@NAME
       sandbox-mcp guest pod prepare VOLUME HOME SIZE
       sandbox-mcp guest pod keep --root DIR --state DIR --socket @NAME --beacon ADDRESS --digest HEX [--linger] [--pids N] [--note TEXT]...
       sandbox-mcp guest pod dial ADDRESS`

const (
	relayDialTimeout   = 10 * time.Second // for a guest that is just starting
	relayRetryInterval = 5 * time.Millisecond
	relayThreads       = 4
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
	socket := flags.String("socket", "", "")
	if flags.Parse(args) != nil || flags.NArg() > 0 || !filepath.IsAbs(options.Root) || options.State == "" || *socket == "" {
		return errUsage
	}
	err := readSecretVariable(&options)
	if err != nil {
		return err
	}
	if options.Listener, err = net.Listen("unix", *socket); err != nil {
		return err
	}
	return Run(options)
}

// relayCommand joins its standard input and output to the guest's socket. An engine runs it in a container for each
// host that connects.
func relayCommand(args []string) error {
	flags := newFlags()
	socket := flags.String("socket", "", "")
	if flags.Parse(args) != nil || flags.NArg() > 0 || *socket == "" {
		return errUsage
	}
	if err := hideProcess(); err != nil {
		return err
	}
	conn, err := dialGuest(*socket)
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

// dialGuest retries, because the guest may not be listening yet.
func dialGuest(socket string) (*net.UnixConn, error) {
	deadline := time.Now().Add(relayDialTimeout)
	for {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
		if err == nil || time.Now().After(deadline) {
			return conn, err
		}
		time.Sleep(relayRetryInterval)
	}
}
