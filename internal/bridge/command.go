package bridge

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"sandbox-mcp/internal/bridge/hosttool"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

func planCommand(loaded *config.Loaded, name string, arguments json.RawMessage) (plan, error) {
	tool := loaded.Config.Bridge.Tools[name]
	call, err := hosttool.Bind(tool, arguments)
	if err != nil {
		return plan{}, fmt.Errorf("%s: %w", name, err)
	}
	run := func(ctx context.Context, masker *mask.Masker) (output, error) {
		result, err := call.Run(ctx, loaded, masker)
		if err != nil {
			return output{}, fmt.Errorf("%s: %w", name, err)
		}
		return output{Command: &result}, nil
	}
	return plan{arguments: call.Input, target: "Runs on the host: " + text.Join(call.Argv), timeout: tool.Timeout, run: run}, nil
}

// staleNotice leaves out why the file does not load, since that may quote it.
func staleNotice(loaded *config.Loaded) []string {
	if loaded.Stale == "" {
		return nil
	}
	return []string{"The host's configuration no longer loads, so the last good one stays in force."}
}

// commandText is the standard output alone, unless the command failed.
func commandText(result hosttool.Result, timeout time.Duration) string {
	if result.ExitCode == 0 && !result.TimedOut {
		return cmp.Or(result.Stdout, "(no output)")
	}
	var lines []string
	if result.Stdout != "" {
		lines = append(lines, strings.TrimSuffix(result.Stdout, "\n"))
	}
	if result.Stderr != "" {
		lines = append(lines, "[stderr]", strings.TrimSuffix(result.Stderr, "\n"))
	}
	if result.TimedOut {
		lines = append(lines, fmt.Sprintf("[timed out after %s]", timeout))
	}
	return strings.Join(append(lines, fmt.Sprintf("[exit code %d]\n", result.ExitCode)), "\n")
}
