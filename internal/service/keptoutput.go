package service

import (
	"context"
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// The audit log keeps this many bytes of the start and of the end of a command's output.
const keptOutputHead, keptOutputTail = 2 << 10, 5 << 10

// keptOutput returns the start and the end of what a command printed, masked, for its entry in the audit log.
// Call it after [allowedCall.recordCommand], which learns the secrets that the command itself put in .env files. A call
// that has ended may not have learned them, and keeps nothing.
func (c *allowedCall) keptOutput(ctx context.Context, state wire.Result) string {
	if c.keepsNoOutput || ctx.Err() != nil {
		return ""
	}
	if c.stderrIsOurs {
		state.Stderr = ""
	}
	result := ExecResult{Stdout: state.Stdout, Stderr: state.Stderr, Truncated: state.Truncated}
	c.maskOutput(&result)
	if result.Stdout != "" && result.Stderr != "" && !strings.HasSuffix(result.Stdout, "\n") {
		result.Stdout += "\n"
	}
	output := c.masker.Mask(text.Plain(result.Stdout + result.Stderr))
	if len(output) <= keptOutputHead+keptOutputTail {
		return output
	}
	return text.Head(output, keptOutputHead) + "…\n[the middle of the output is not kept]\n…" + text.Tail(output, keptOutputTail)
}

// An OutputRequest names a command by its entry in the audit log.
type OutputRequest struct {
	Target
	Seq int64 `json:"seq"`
}

// An OutputResult is what was kept of a command's output.
type OutputResult struct {
	Output string `json:"output"`
}

// Output returns what a command of the timeline printed. Like [Service.Timeline] it reads only the store.
func (s *Service) Output(ctx context.Context, caller Caller, request OutputRequest) (OutputResult, error) {
	return perform(ctx, s, caller, operation[OutputResult]{
		tool: "history", target: request.Target,
		query: func(c *call) (result OutputResult, _ error) {
			if err := c.needUser("see the timeline"); err != nil {
				return result, err
			}
			filter := audit.Filter{Tenant: caller.Tenant, Project: c.scope.Project, Sandbox: c.name, Seq: request.Seq, Limit: 1}
			entries, err := c.backend.store.Audit().List(ctx, filter)
			if err != nil {
				return result, err
			}
			if len(entries) == 0 || request.Seq <= 0 {
				return result, errs.NotFound.Errorf("the audit log no longer holds that command")
			}
			return OutputResult{escapeInvalid(c.masker.MaskCut(entries[0].Output))}, nil
		},
	})
}
