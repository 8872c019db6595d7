// Command standin runs a command beside a stand-in for a hosted service, with the variables that lead sandbox-mcp to
// it. It needs root.
//
//	go run ./test/cmd/standin [-guest PROGRAM] sprites|daytona|vercel COMMAND...
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"

	"sandbox-mcp/internal/sandbox/provider/hosted/hostedtest"
)

func main() {
	guest := flag.String("guest", "", "a static sandbox-mcp that the machines have already, to save its upload")
	flag.Parse()
	if err := run(*guest, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "standin:", err)
		os.Exit(1)
	}
}

func run(guest string, args []string) (err error) {
	if len(args) < 2 {
		return errors.New("usage: standin [-guest PROGRAM] sprites|daytona|vercel COMMAND [ARGUMENT]")
	}
	server, err := hostedtest.Start(hostedtest.Options{Provider: args[0], Guest: guest})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	certificate, err := server.WriteCertificate()
	if err != nil {
		return err
	}
	cmd := exec.Command(args[1], args[2:]...) //nolint:noctx // The user ends it.
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), "SSL_CERT_FILE="+certificate)
	for name, value := range server.Variables() {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // The command gets it too, and the machines must be removed after it.
	return cmd.Run()
}
