package bridge_test

import (
	"sync"
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/bridge"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/test/e2e"
)

const harnessPolicy = `workspace: {scripts: {test: go test ./...}}
policy:
  commands: {allow: ["go *"], deny: ["sudo *"]}
  capabilities: {file_write: deny, network: deny}
  hosts: {allow: [docs.example]}
`

func permit(t *testing.T, c *e2e.Client, arguments e2e.Args) string {
	result, err := c.MCP.CallTool(t.Context(), e2e.Request(bridge.PermissionTool, arguments))
	require.NoError(t, err)
	require.Len(t, result.Content, 1)
	return result.Content[0].(mcp.TextContent).Text
}

func use(tool, field, value string) e2e.Args {
	return e2e.Args{"tool_name": tool, "input": e2e.Args{field: value}, "tool_use_id": "1"}
}

func TestThePermissionToolFollowsThePolicy(t *testing.T) {
	t.Parallel()
	h := start(t, harnessPolicy)
	assert.Empty(t, toolNames(t, h.client()))
	c := h.connect("?permission&wait=1ms", e2e.ClientOptions{})
	assert.Equal(t, []string{bridge.PermissionTool}, toolNames(t, c))
	assert.JSONEq(t, `{"behavior": "allow", "updatedInput": {"command": "go test ./..."}}`, permit(t, c, use("Bash", "command", "test")))
	for _, allowed := range []e2e.Args{use("Read", "file_path", "/a"), use("WebFetch", "url", "https://docs.example/a")} {
		assert.Contains(t, permit(t, c, allowed), `"behavior":"allow"`, allowed)
	}
	for _, denied := range []e2e.Args{
		{}, use("Bash", "command", "go vet && sudo id"), use("Bash", "Command", "go vet"), use("Bash", "command", "make"),
		use("Write", "file_path", "/a"), use("NotebookEdit", "notebook_path", "/a"), use("Edit", "other", "/a"),
		use("apply_patch", "command", "*** Begin Patch\n  *** Delete File: a\n"), use("apply_patch", "command", "no file"),
		use("WebFetch", "url", "http://other.example"), use("WebFetch", "url", "docs"), use("WebSearch", "query", "a"),
	} {
		assert.Contains(t, permit(t, c, denied), `"behavior":"deny","message":"`, denied)
	}
	assert.JSONEq(t, `{"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "allow"}}`,
		permit(t, c, e2e.Args{"tool_name": "Bash", "input": `{"command": "go vet"}`, "hook_event_name": "PreToolUse"}))
}

func TestThePermissionToolWaitsForAPerson(t *testing.T) {
	t.Parallel()
	h := start(t, harnessPolicy)
	for _, behavior := range []string{"allow", "deny"} {
		var answering sync.WaitGroup
		answering.Go(func() {
			var waiting []gate.Approval
			if !assert.Eventually(t, func() bool { waiting, _ = h.svc.Approvals(t.Context(), person()); return len(waiting) > 0 }, e2e.Timeout, poll) {
				return
			}
			if behavior == "allow" {
				_, _ = h.svc.Approve(t.Context(), person(), waiting[0].ID, false)
			} else {
				_, _ = h.svc.Deny(t.Context(), person(), waiting[0].ID)
			}
		})
		assert.Contains(t, permit(t, h.client(), use("Bash", "command", "make")), `"behavior":"`+behavior)
		answering.Wait()
	}
}
