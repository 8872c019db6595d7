//go:build linux

// Command soak puts sandbox-mcp through crashes, power cuts, load or greedy tenants, and prints the figures.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"sandbox-mcp/test/soak"
	"sandbox-mcp/test/testenv"
)

const usage = "usage: soak crash|commits|power|load|team [flags]; -h after one lists them"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) (err error) {
	if len(args) == 0 {
		return errors.New(usage)
	}
	options := soak.Options{Log: os.Stderr}
	flags := flag.NewFlagSet("soak "+args[0], flag.ExitOnError)
	flags.Uint64Var(&options.Seed, "seed", 1, "decides the files, the operations and the delays")
	flags.StringVar(&options.Binary, "binary", "", "the sandbox-mcp to try; by default it is built")
	flags.StringVar(&options.Dir, "dir", "", "where to work; by default the temporary folder")
	var trial func() (fmt.Stringer, error)
	switch args[0] {
	case "crash":
		kills := flags.Int("kills", 1000, "how many processes to kill")
		flags.StringVar(&options.Docker, "docker", "", "the `address` of a Docker engine on this machine to run on; by default sandboxes are native")
		flags.StringVar(&options.Image, "image", "localhost/busybox:test", "the image for -docker")
		trial = func() (fmt.Stringer, error) { return soak.Crash(ctx, options, *kills) }
	case "commits":
		kills := flags.Int("kills", 300, "how many processes to kill")
		trial = func() (fmt.Stringer, error) { return soak.Commits(ctx, options, *kills) }
	case "power":
		cuts := flags.Int("cuts", 200, "how often to cut the power")
		trial = func() (fmt.Stringer, error) { return soak.Power(ctx, options, *cuts) }
	case "load":
		load := soak.LoadOptions{RoundCalls: 1}
		flags.IntVar(&load.Clients, "clients", 50, "how many MCP clients")
		flags.IntVar(&load.Sandboxes, "sandboxes", 10, "how many sandboxes they share")
		flags.DurationVar(&load.Duration, "duration", 10*time.Minute, "how long")
		flags.DurationVar(&load.Pause, "pause", 2*time.Second, "the mean wait between a client's calls")
		trial = func() (fmt.Stringer, error) { return soak.Load(ctx, options, load) }
	case "team":
		team := soak.TeamOptions{Pause: 4 * time.Second}
		flags.IntVar(&team.Tenants, "tenants", 50, "how many tenants, of which five are greedy")
		flags.BoolVar(&team.Greed, "greed", true, "measure what the greedy tenants do to the others, before the outages")
		flags.IntVar(&team.AtOnce, "at-once", 48, "how many calls and sandboxes a greedy tenant has")
		flags.IntVar(&team.FileSize, "file-size", 32<<20, "the `bytes` of the file that one of them compares")
		flags.DurationVar(&team.Round, "round", 25*time.Second, "how long each way of being greedy lasts")
		flags.IntVar(&team.Outages, "outages", 200, "how often to kill a replica, the database or the bucket")
		trial = func() (fmt.Stringer, error) {
			report, err := soak.Team(ctx, options, team)
			return report, errors.Join(err, report.Missed())
		}
	default:
		return errors.New(usage)
	}
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if options.Binary == "" {
		if options.Binary, err = testenv.BuildBinary(); err != nil {
			return err
		}
	}
	report, err := trial()
	fmt.Print(report)
	return err
}
