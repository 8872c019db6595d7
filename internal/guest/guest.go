// Package guest is the program inside a sandbox. It runs commands and keeps their output, works on files, and carries
// connections, for any number of hosts at once. It needs no other program in the sandbox. A host is a sandbox-mcp
// process that is connected to the guest; package wire is the protocol between them.
//
// It reaps every child of its process, so code in it must not start one through os/exec.
package guest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/guest/cgroup"
	"sandbox-mcp/internal/guest/proc"
	"sandbox-mcp/internal/guest/threads"
	"sandbox-mcp/internal/guest/wire"
)

// Options configures a guest. Commands inherit its environment.
type Options struct {
	Root     string       // the workspace's absolute path
	State    string       // a private folder on a disk, for long output and the workspace's index
	Listener net.Listener // the Unix socket where hosts connect; the guest closes it
	Linger   bool         // keep running with no connection

	// Notes are what the provider has to say about this sandbox, for [wire.GuestInfo].
	Notes []string

	// Guarded refuses connections from the sandbox's own processes. Set it if they can reach the Unix socket. The guest
	// then admits only processes outside its PID namespace, and those that an engine started inside it.
	Guarded bool

	// Secret, if set, is what every connection must start with. See [wire.SecretVariable].
	Secret string

	// Hashed says that Secret is not the secret itself but its SHA-256, in hex; the secret has 64 bytes too. A pod
	// needs this, because commands there can read everything that the guest was given.
	Hashed bool

	// CloseParents removes the write permission from the folders above Root. They must be the sandbox's own.
	CloseParents bool

	// PIDs, if not zero, limits the processes and threads. Where the kernel does not enforce the limit, the guest stops
	// the command that exceeds it.
	PIDs int64

	// Own says which files count towards a [wire.Quota].
	Own proc.OwnFiles
}

const usage = `usage: sandbox-mcp guest serve --root DIR --state DIR --socket PATH|@NAME [--linger] [--guarded] [--close-parents] [--container] [--pids N]
       sandbox-mcp guest start SETTINGS FOLDER
       sandbox-mcp guest relay --socket PATH|@NAME
       sandbox-mcp guest connect HOST PORT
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
		case "start":
			err = startCommand(args[1:])
		case "relay":
			err = relayCommand(args[1:])
		case "connect":
			err = connectCommand(args[1:])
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
	container := flags.Bool("container", false, "")
	socket := flags.String("socket", "", "")
	if flags.Parse(args) != nil || flags.NArg() > 0 || !filepath.IsAbs(options.Root) || options.State == "" || *socket == "" {
		return errUsage
	}
	// Commands may write anywhere in a container. Its state folder was made with it, and no command can change that.
	var state unix.Stat_t
	if *container && unix.Stat(options.State, &state) == nil {
		options.Own = proc.OwnFiles{Folder: "/", Since: time.Unix(state.Ctim.Unix())}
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

const (
	maxProcs  = 8
	tightPIDs = 256 // under this limit, the guest's threads would crowd out commands
)

// Run makes this process the guest, and returns when the guest has ended, with every command.
//
// It hides the process from commands, adopts their orphans, and keeps its descriptors from them. As PID 1 it ignores
// every signal that it can, because commands could send them: stop it with [wire.Shutdown] or SIGKILL. Dropping
// capabilities is the provider's job.
func Run(options Options) error {
	raiseOOMScore() // Once the process is hidden, it cannot open its own score.
	adopts, err := isolateProcess()
	if err != nil {
		return err
	}
	if options.CloseParents {
		closeParents(options.Root, os.Getenv("HOME"))
	}
	ctx := context.Background()
	if os.Getpid() == 1 {
		discardSignals()
	} else {
		var stop func()
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
		defer stop()
	}
	limits := openCgroups()
	fitRuntime(options.limitsInForce(limits))
	return serve(ctx, options, limits, adopts)
}

// Prepare does a slow part of [Run] ahead of time, for a process that has yet to learn its options.
func Prepare() {
	if os.Getpid() == 1 {
		discardSignals()
	}
}

// limitsInForce combines the guest's own PID limit with the limits of the cgroups.
func (o Options) limitsInForce(group *cgroup.Group) wire.Limits {
	limits := group.Limits()
	if o.PIDs > 0 && (limits.PIDs == 0 || o.PIDs < limits.PIDs) {
		limits.PIDs = o.PIDs
	}
	return limits
}

// discardSignals catches signals and drops them. It cannot ignore them, because commands would inherit that.
func discardSignals() {
	const lastStandard = 31
	unread := make(chan os.Signal, 1)
	for number := syscall.Signal(1); number <= lastStandard; number++ {
		if number != syscall.SIGURG && number != syscall.SIGPROF && number != syscall.SIGCHLD {
			signal.Notify(unread, number)
		}
	}
}

// fitRuntime sizes the Go runtime to the sandbox's limits.
func fitRuntime(limits wire.Limits) {
	procs := min(runtime.GOMAXPROCS(0), maxProcs)
	if limits.PIDs > 0 && limits.PIDs < tightPIDs {
		procs = min(procs, 2)
	}
	if limits.Memory > 0 {
		debug.SetMemoryLimit(limits.Memory / 2)
	}
	threads.Fit(procs)
}

// oomScore is above that of the machine's other programs, and below that of commands.
const oomScore = 500

// raiseOOMScore makes the sandbox the first thing that the kernel kills when the machine runs out of memory. A command
// gets a still higher score just after it starts; a process that it starts before then inherits this one.
func raiseOOMScore() {
	const path = "/proc/self/oom_score_adj"
	current, _ := os.ReadFile(path)
	if score, err := strconv.Atoi(strings.TrimSpace(string(current))); err == nil && score < oomScore {
		_ = os.WriteFile(path, []byte(strconv.Itoa(oomScore)), 0) // Commands get theirs all the same.
	}
}

// closeParents removes the write permission from the folders above the workspace. Work there, such as a worktree at
// ../side, would be in no checkpoint, so it should fail at once. This guards only against mistakes. It works for root
// too, because root has no capabilities in a sandbox.
func closeParents(root, home string) {
	const writeBits = 0o222
	if resolved, err := filepath.EvalSymlinks(home); err == nil {
		home = resolved
	}
	for dir := filepath.Dir(root); dir != home; dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		if err == nil && info.Mode()&writeBits != 0 && info.Mode()&fs.ModeSticky == 0 && !wire.IsToolFolder(dir, home) {
			_ = os.Chmod(dir, info.Mode()&^writeBits) // If this fails, commands cannot write there either.
		}
		if filepath.Dir(dir) == "/" {
			return
		}
	}
}
