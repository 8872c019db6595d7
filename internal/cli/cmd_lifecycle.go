package cli

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/service"
)

func newCreateCommand(g *globals) *cobra.Command {
	var request service.CreateRequest
	cmd := &cobra.Command{
		Use:   "create [NAME]",
		Short: "Make a sandbox from the project",
		Long:  "Make a sandbox from the project and run its set-up. What no flag sets follows the configuration.",
		Example: `  sandbox-mcp create review
  sandbox-mcp create db --image postgres:17 --lifecycle longrunning --idle-timeout 2h --label team=web`,
		Args: needs(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name = cmp.Or(optional(args), g.sandbox)
			return perform(cmd.Context(), g, (*service.Service).Create, request, writeDone("Created"))
		},
	}
	placementFlags(cmd, &request.Pool, &request.Lifecycle)
	cmd.Flags().StringVar(&request.Image, "image", "", "the `image`, for docker and kubernetes")
	cmd.Flags().Var(pairsValue{to: &request.Labels}, "label", "a label to find it by (repeatable)")
	cmd.Flags().Var(durationValue{&request.IdleTimeout}, "idle-timeout", "how long it may go unused")
	return cmd
}

func newForkCommand(g *globals) *cobra.Command {
	var request service.ForkRequest
	cmd := &cobra.Command{
		Use:   "fork NAME",
		Short: "Make a sandbox from a checkpoint of another",
		Long:  "Make the sandbox NAME from the files of the one that --sandbox names, as they are now or at a checkpoint.",
		Example: `  sandbox-mcp fork try-2
  sandbox-mcp fork try-3 --sandbox try-2 --checkpoint green`,
		Args: needs(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			request.Name = args[0]
			return perform(cmd.Context(), g, (*service.Service).Fork, request, writeDone("Forked"))
		},
	}
	placementFlags(cmd, &request.Pool, &request.Lifecycle)
	cmd.Flags().StringVar(&request.Checkpoint, "checkpoint", "", "the `checkpoint` to start from (default: now)")
	_ = cmd.RegisterFlagCompletionFunc("checkpoint", complete(g, checkpointNames))
	return cmd
}

func placementFlags(cmd *cobra.Command, pool, lifecycle *string) {
	cmd.Flags().StringVar(pool, "pool", "", "the `name` of the pool to run in")
	choiceFlag(cmd, lifecycle, "lifecycle", "how long it lives",
		config.LifecycleOneshot, config.LifecycleSession, config.LifecycleLongRunning, config.LifecyclePersistent)
}

func newStopCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:               "stop [NAME...]",
		Short:             "End a sandbox's processes and keep its files",
		Example:           "  sandbox-mcp stop",
		ValidArgsFunction: complete(g, sandboxNames),
		RunE:              forEachSandbox(g, "Stopped", (*service.Service).Stop),
	}
}

func newStartCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "start [NAME...]",
		Short: "Start a stopped sandbox",
		Long: `Start a stopped sandbox, as any other use of it would. One with the session lifecycle stops again a few
seconds after its last user leaves.`,
		Example:           "  sandbox-mcp start db",
		ValidArgsFunction: complete(g, sandboxNames),
		RunE:              forEachSandbox(g, "Started", (*service.Service).Start),
	}
}

func newRmCommand(g *globals) *cobra.Command {
	var force bool
	destroy := func(svc *service.Service, ctx context.Context, caller service.Caller, target service.Target) (service.Sandbox, error) {
		return svc.Destroy(ctx, caller, service.DestroyRequest{Target: target, Force: force})
	}
	cmd := &cobra.Command{
		Use:               "rm [NAME...]",
		Short:             "Destroy a sandbox and its history",
		Long:              "Destroy a sandbox and its history. One that holds work which was not applied needs --force.",
		Example:           "  sandbox-mcp rm try-2 try-3\n  sandbox-mcp rm --force",
		ValidArgsFunction: complete(g, sandboxNames),
		RunE:              forEachSandbox(g, "Destroyed", destroy),
	}
	cmd.Flags().BoolVarP(&force, "force", "f", false, "give up work that was not applied")
	return cmd
}

// forEachSandbox returns a run function that calls op for each sandbox that is named, or for the default
// one. One failure does not stop the rest. Each sandbox is released before the next is used.
func forEachSandbox(g *globals, done string, op operation[service.Target, service.Sandbox]) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, names []string) error {
		if err := needs(0, len(names))(cmd, names); err != nil {
			return usageError(cmd, err)
		}
		if len(names) == 0 {
			names = []string{g.sandbox}
		}
		var failures []error
		for _, name := range names {
			err := perform(cmd.Context(), g, op, service.Target{Sandbox: name}, writeDone(done))
			failures = append(failures, err, g.closeService(cmd.Context(), sandbox.Ending{}))
		}
		return errors.Join(failures...)
	}
}

func writeDone(done string) func(io.Writer, service.Sandbox) {
	return func(w io.Writer, s service.Sandbox) {
		if s.Unisolated {
			writeLine(w, "%s %s, on %s.", done, s.Name, providerOf(s))
		} else {
			writeLine(w, "%s %s.", done, s.Name)
		}
	}
}

func newAdoptCommand(g *globals) *cobra.Command {
	var request service.AdoptStoreRequest
	cmd := &cobra.Command{
		Use:   "adopt [PATH]",
		Short: "Take over the sandboxes of a project that moved, or of a lost store",
		Long: `Make this folder the project that was at PATH, with its sandboxes, trust and approvals. They follow a project
that moves by themselves; this is for when that could not be told, or you want a copy to have them instead.

With --store, take over the environments of a store that is gone; ls gives its id. A store that was restored or
copied from that one also takes over its packs.`,
		Example: "  sandbox-mcp adopt ~/src/old-name\n  sandbox-mcp adopt --store 5f3a9c1e7b2d4680",
		Args: func(cmd *cobra.Command, args []string) error {
			if request.Store != "" {
				return needs(0, 0)(cmd, args)
			}
			if request.Force {
				return errors.New("--force needs --store")
			}
			return needs(1, 1)(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if request.Store != "" {
				return runAdoptStore(cmd.Context(), g, request)
			}
			return runAdopt(cmd.Context(), g, args[0])
		},
	}
	cmd.Flags().StringVar(&request.Store, "store", "", "take over from the store with this `id`")
	cmd.Flags().BoolVar(&request.Force, "force", false, "with --store, do so although that store was in use a moment ago")
	return cmd
}

func runAdoptStore(ctx context.Context, g *globals, request service.AdoptStoreRequest) error {
	return perform(ctx, g, (*service.Service).AdoptStore, request, func(w io.Writer, r service.AdoptStoreResult) {
		writeLine(w, "Took over from the store %s.", request.Store)
		if len(r.Sandboxes) > 0 {
			writeLine(w, "Adopted %s.", strings.Join(r.Sandboxes, ", "))
		}
	})
}

func runAdopt(ctx context.Context, g *globals, path string) error {
	former, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	return perform(ctx, g, (*service.Service).Adopt, former, func(w io.Writer, r service.AdoptResult) {
		writeLine(w, "Adopted %s.", strings.Join(r.Sandboxes, ", "))
	})
}
