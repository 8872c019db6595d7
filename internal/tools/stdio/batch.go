package stdio

import (
	"bytes"
	"context"
	"encoding/json"
	"slices"
	"sync"

	"github.com/mark3labs/mcp-go/mcp"
)

// batchRevision is the only revision of MCP in which a line may hold a list of messages.
const batchRevision = "2025-03-26"

// dispatchBatch handles each message of a list as if it had come by itself, and sends their responses as one
// list once the last is known.
func (t *transport) dispatchBatch(ctx context.Context, data []byte) {
	var messages []json.RawMessage
	switch err := json.Unmarshal(data, &messages); {
	case err != nil:
		t.session.send(ctx, protocolError(nil, mcp.PARSE_ERROR, "The line is not JSON"))
		return
	case len(messages) == 0 || len(messages) > MaxCalls:
		t.session.send(ctx, protocolError(nil, mcp.INVALID_REQUEST, "The batch is empty or has too many messages"))
		return
	}
	responses := make([][]byte, len(messages))
	var pending sync.WaitGroup
	pending.Add(len(messages))
	for i, message := range messages {
		t.dispatch(ctx, message, func(response mcp.JSONRPCMessage) {
			defer pending.Done()
			if response != nil {
				responses[i] = bytes.TrimSpace(encode(response))
			}
		})
	}
	t.workers.Go(func() {
		pending.Wait()
		responses = slices.DeleteFunc(responses, func(response []byte) bool { return len(response) == 0 })
		if len(responses) > 0 {
			t.session.send(ctx, json.RawMessage("["+string(bytes.Join(responses, []byte(",")))+"]"))
		}
	})
}
