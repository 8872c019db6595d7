package remote

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/native"
	"sandbox-mcp/internal/sandbox/provider/onhost"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/hostcmd"
	"sandbox-mcp/internal/support/text"
)

// This file runs on the other machine.

// ServeCommand is the subcommand that must lead to [Serve].
const ServeCommand = "remote-serve"

// GuestsFolder is in the provider's folder. It has a file for each build, named by its id, and those of old builds are removed.
const GuestsFolder = "guests"

// Serve carries out the request on its standard input with the native provider, and returns the exit code. Its
// arguments are the provider's folder and, optionally, a name that stands for the machine's id.
func Serve(args []string) int {
	if len(args) != 1 && len(args) != 2 {
		return onhost.Exit(errors.New("only sandbox-mcp itself runs this command"))
	}
	// A lost connection must not end this process halfway. Ignoring the signals would pass that on to commands.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE, syscall.SIGHUP)
	id, _ := os.ReadFile("/etc/machine-id") // Without one, it is taken for the only machine.
	machine := strings.TrimSpace(string(id))
	if len(args) == 2 {
		machine = args[1]
	}
	return onhost.Exit(server{folder: args[0], machine: machine, host: &Session{os.Stdout, bufio.NewReader(os.Stdin)}}.serve(context.Background()))
}

type server struct {
	folder  string
	machine string
	host    *Session
}

// provider returns the native provider. Machines that share a home folder each get environments of their own.
func (s server) provider(environ []string) *native.Provider {
	return native.New(native.Options{StateDir: filepath.Join(s.folder, "machines", s.machine), Environ: environ})
}

func (s server) serve(ctx context.Context) error {
	var r Request
	if err := s.host.receive(&r); err != nil {
		return err
	}
	if self, err := os.Executable(); err == nil {
		_ = os.Chtimes(self, time.Time{}, time.Now()) // At worst it is pruned, and uploaded again.
	}

	var reply Answer
	var err error
	switch spec, p := s.spec(r), s.provider(nil); r.Verb {
	case Create:
		return s.create(ctx, spec)
	case Connect:
		return s.connect(ctx, spec)
	case Check:
		err = p.Check(ctx, spec)
	case Inspect:
		reply.Inspection, err = s.provider(loginEnviron(ctx)).Inspect(ctx, spec.Project, spec.Resources)
	case Stop:
		err = p.Stop(ctx, spec.ID)
	case Destroy:
		err = p.Destroy(ctx, spec.ID)
	case List:
		pruneGuests(filepath.Join(s.folder, GuestsFolder), time.Now())
		reply.Environments, err = p.List(ctx)
	case DiskUse:
		reply.Size, err = p.DiskUse(ctx, spec.ID)
	case CopyCaches:
		reply.Left, err = s.provider(loginEnviron(ctx)).CopyCaches(ctx, r.Parent, spec, "")
	default:
		err = fmt.Errorf("there is no request %q", r.Verb)
	}
	return s.answer(reply, err)
}

func (s server) answer(reply Answer, err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		err = errs.Unavailable.Errorf("there is no room in %s; free some, or choose another folder", s.folder)
	}
	reply = reply.withError(err)
	// A remedy must be carried out on this machine, where the only copy of the program may be this one.
	if self, err := os.Executable(); err == nil {
		reply.Error = strings.ReplaceAll(reply.Error, "`sandbox-mcp doctor --fix`", "`"+text.Quote(self)+" doctor --fix` on that machine")
	}
	return s.host.send(reply)
}

// spec takes the paths in the host's home folder to mean those in this one.
func (s server) spec(r Request) provider.Spec {
	here := func(paths []string) (moved []string) {
		for _, path := range paths {
			if r.Home != "" {
				path = config.Rebase(path, r.Home, os.Getenv("HOME"))
			}
			moved = append(moved, path)
		}
		return moved
	}
	return provider.Spec{
		ID: r.ID, Labels: r.Labels, Root: r.Root, Project: r.Project, Resources: r.Resources, Linger: r.Linger, NoStart: r.NoStart,
		Mounts: here(r.Mounts), Hidden: slices.Concat(r.Hidden, here(r.Hidden), []string{s.folder}),
	}
}

// create takes the environment back unless the host confirms that it knows of it. A later call would take an empty
// workspace that was left behind for the user's work.
func (s server) create(ctx context.Context, spec provider.Spec) error {
	pruneGuests(filepath.Join(s.folder, GuestsFolder), time.Now())
	p := s.provider(loginEnviron(ctx))
	err := p.Check(ctx, spec)
	if err == nil {
		err = p.Create(ctx, spec)
	}
	if err != nil {
		return s.answer(Answer{}, err)
	}
	if err = s.answer(Answer{}, nil); err == nil {
		err = s.awaitKeep()
	}
	if err != nil {
		return errors.Join(err, p.Destroy(ctx, spec.ID))
	}
	return s.answer(Answer{}, nil)
}

// keepTimeout is far more than a round trip. A connection that has died in silence must not hold an environment in doubt
// for hours, by when it may be in use.
const keepTimeout = 20 * time.Second

func (s server) awaitKeep() error {
	received := make(chan error, 1)
	go func() { received <- s.host.receive(&Request{}) }()
	select {
	case err := <-received:
		return err
	case <-time.After(keepTimeout):
		return errors.New("the new sandbox was not confirmed in time")
	}
}

// connect joins standard input and output to the guest.
func (s server) connect(ctx context.Context, spec provider.Spec) error {
	// One name may lead to several machines in turn, as to a cluster's login nodes.
	all, err := s.provider(nil).List(ctx)
	if err == nil && slices.ContainsFunc(all, func(e provider.Environment) bool { return e.ID == spec.ID && spec.Supersedes(e.Labels) }) {
		err = errs.NotFound.Errorf("the sandbox %s has the files of an earlier time", spec.ID)
	}
	if err != nil {
		return s.answer(Answer{}, err)
	}
	// Only a start needs the login shell's variables, which take long to get.
	running := spec
	running.NoStart = true
	guest, err := s.provider(nil).Connect(ctx, running)
	if errors.Is(err, provider.ErrStopped) && !spec.NoStart {
		guest, err = s.provider(loginEnviron(ctx)).Connect(ctx, spec)
	}
	if err != nil {
		return s.answer(Answer{}, err)
	}
	defer guest.Close()
	if err := s.answer(Answer{}, nil); err != nil {
		return err
	}
	// Reading standard input cannot be interrupted, so this goroutine ends with the process.
	go func() {
		_, _ = io.Copy(guest, s.host)
		_ = guest.Close()
	}()
	_, _ = io.Copy(os.Stdout, guest) // The host notices the end, whichever side caused it.
	return nil
}

// shellTimeout bounds the user's start-up files.
const shellTimeout = 10 * time.Second

// loginEnviron returns the variables that the user has after logging in, or nil for those that sshd gave. A command
// that sshd runs has read neither ~/.profile nor most of ~/.bashrc, where toolchains are put on PATH.
func loginEnviron(ctx context.Context) []string {
	shell := os.Getenv("SHELL")
	// An interactive shell may never get to the command, as when it hands over to tmux.
	for _, flags := range [][]string{{"-i", "-c"}, {"-c"}} {
		ctx, cancel := context.WithTimeout(ctx, shellTimeout)
		cmd := hostcmd.New(ctx, syscall.SIGKILL, slices.Concat([]string{shell}, flags, []string{"echo " + Mark + "; exec cat /proc/self/environ"}))
		cmd.Args[0] = "-" + filepath.Base(shell) // This is how every shell knows a login.
		output, _ := cmd.Output()                // The mark shows whether it worked.
		cancel()
		if _, variables, _ := strings.Cut(string(output), strings.TrimSpace(Mark)+"\n"); strings.Contains(variables, "\x00") {
			return strings.Split(variables, "\x00")
		}
	}
	return nil
}

const (
	// keptGuests are spared whatever their age, for an account that hosts with several builds use.
	keptGuests = 3
	// guestInUse spares any guest that was used, or was being uploaded, this recently.
	guestInUse = time.Hour
)

// pruneGuests removes the guests of old builds. A sandbox that runs one goes on, and a host that needs one uploads it again.
func pruneGuests(folder string, now time.Time) {
	entries, _ := os.ReadDir(folder) // The next call tries again.
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && IsGuest(filepath.Join(folder, entry.Name())) {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for i, file := range files {
		unfinished := strings.Contains(file.Name(), ".")
		if (i >= keptGuests || unfinished) && now.Sub(file.ModTime()) > guestInUse {
			_ = os.Remove(filepath.Join(folder, file.Name()))
		}
	}
}

// IsGuest reports whether a path is that of an uploaded guest, finished or not, and no file of the user's.
func IsGuest(path string) bool {
	id, _, _ := strings.Cut(filepath.Base(path), ".")
	return filepath.Base(filepath.Dir(path)) == GuestsFolder && len(id) >= 16 && strings.Trim(id, "0123456789abcdef") == ""
}
