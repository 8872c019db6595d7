package launch

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// exitSignal plus a signal's number is the exit code of a program that the signal ended.
const exitSignal = 128

// runClient runs the client in this process's group, so that it has the terminal as if the user had started it.
// On Ctrl-Z the client suspends that whole group.
func runClient(ctx context.Context, program string, command Command) (int, error) {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // nohup keeps its meaning
		signal.Notify(signals, syscall.SIGHUP)
	}
	defer signal.Stop(signals)
	if err := ctx.Err(); err != nil {
		return 0, err
	}

	// The attributes tie the client to the thread that starts it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	client := exec.Command(program, command.Args...)
	client.Dir, client.SysProcAttr = command.Dir, clientAttributes()
	client.Env = append(client.Environ(), command.Env...)
	client.Stdin, client.Stdout, client.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := client.Start(); err != nil {
		return 0, fmt.Errorf("start %s: %w", program, err)
	}
	exited := make(chan error, 1)
	go func() { exited <- client.Wait() }()

	for interrupted := ctx.Done(); ; {
		select {
		case <-interrupted:
			// The command line gives SIGINT back to the system after the first signal, but the client still needs us.
			signal.Notify(signals, syscall.SIGINT)
			interrupted = nil
		case received := <-signals:
			// The terminal sends the signals of its keys to the client too.
			if fromKey := received == syscall.SIGINT || received == syscall.SIGQUIT; !fromKey || !inForeground() {
				_ = client.Process.Signal(received) // It fails only if the client has just exited.
			}
		case err := <-exited:
			if client.ProcessState == nil {
				return 0, err
			}
			if status, _ := client.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
				return exitSignal + int(status.Signal()), nil
			}
			return client.ProcessState.ExitCode(), nil
		}
	}
}

// inForeground reports whether this process has a terminal, and is in its foreground.
func inForeground() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer terminal.Close()
	group, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && group == syscall.Getpgrp()
}
