package tools

import (
	"context"
	"strings"
	"time"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/tools/elicit"
)

// longestWait returns the cap on wait_seconds for a client, or zero for none. A client cancels a call that outlasts
// its timeout, and a cancelled call kills its command. Each cap leaves room for a checkpoint within the timeout that
// the client has unless it is told otherwise, so that it holds without install too. Any other client is taken
// for a program, which chooses both its wait and its timeout.
func longestWait(client string) time.Duration {
	family, _, _ := strings.Cut(strings.ToLower(client), "-")
	switch family {
	case "cursor", "opencode", "zed": // one minute
		return service.DefaultWait
	case "codex": // five minutes
		return 4 * time.Minute
	case "gemini": // ten minutes
		return 9 * time.Minute
	case "claude": // hours
		return time.Hour
	}
	return 0
}

// capWait shortens the wait of a request to one that the client will sit out. A command that outlasts it goes
// on, and its result says how to wait again.
func capWait(ctx context.Context, request any) {
	var seconds *float64
	switch request := request.(type) {
	case service.ExecRequest:
		seconds = request.WaitSeconds
	case service.ProcessRequest:
		seconds = request.WaitSeconds
	}
	if longest := longestWait(elicit.ClientOf(ctx).Name); seconds != nil && longest > 0 {
		*seconds = min(*seconds, longest.Seconds())
	}
}
