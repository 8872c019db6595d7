package stdio_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"sandbox-mcp/internal/tools/stdio"
)

const (
	limit = 100_000
	hello = `{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"t","version":"1"}}}`
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newServer() *server.MCPServer {
	s := server.NewMCPServer("test", "1")
	add := func(name string, work func(context.Context) any) {
		s.AddTool(mcp.NewTool(name), func(ctx context.Context, _ mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return mcp.NewToolResultStructured(work(ctx), name), nil
		})
	}
	add("hang", func(ctx context.Context) any { return <-ctx.Done() })
	add("panic", func(context.Context) any { panic("bug") })
	add("nan", func(context.Context) any { return math.NaN() })
	add("notify", func(ctx context.Context) any { return s.SendNotificationToClient(ctx, "notifications/progress", nil) })
	add("elicit", func(ctx context.Context) any {
		result, _ := s.RequestElicitation(ctx, mcp.ElicitationRequest{Params: mcp.ElicitationParams{Message: "?", RequestedSchema: struct{}{}}})
		return result
	})
	add("roots", func(ctx context.Context) any {
		result, _ := s.RequestRoots(ctx, mcp.ListRootsRequest{})
		return result
	})
	return s
}

type peer struct {
	t       *testing.T
	input   io.Writer
	replies *bufio.Scanner
}

func connect(t *testing.T) *peer {
	t.Helper()
	in, input := io.Pipe()
	output, out := io.Pipe()
	done := make(chan error)
	go func() { done <- stdio.Serve(t.Context(), newServer(), limit, in, out) }()
	t.Cleanup(func() { require.NoError(t, errors.Join(<-done, input.Close(), output.Close())) })
	p := &peer{t, input, bufio.NewScanner(output)}
	p.exchange(hello)
	return p
}

func (p *peer) send(line string) {
	_, err := fmt.Fprintln(p.input, line)
	require.NoError(p.t, err)
}

func (p *peer) next() string {
	require.True(p.t, p.replies.Scan())
	return p.replies.Text()
}

func (p *peer) exchange(line string) string {
	p.send(line)
	return p.next()
}

func call(id any, tool string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%#v,"method":"tools/call","params":{"name":%q}}`, id, tool)
}

func cancel(id any) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":%#v}}`, id)
}

const ping = `{"jsonrpc":"2.0","id":"ping","method":"ping"}`

func TestABadLineCostsOnlyItsOwnRequest(t *testing.T) {
	p, long := connect(t), strings.Repeat(`x,\"id\":9,`, limit)
	for line, want := range map[string]string{
		"not json":       `"id":null,"error":{"code":-32700`,
		"\xff\x00":       `"code":-32700`,
		"[" + ping + "]": `"code":-32600`,
		"17":             `"code":-32600`,
		long:             `"id":null,"error":{"code":-32600,"message":"limit_exceeded`,
		call(1, "panic"): `"id":1,"error":{"code":-32603`,
		call(2, "nan"):   `"id":2,"error":{"code":-32603`,
		`{"jsonrpc":"2.0","id":3,"method":"ping","params":{"x":"` + long + `"}}`:                   `"id":3,"error"`,
		`{"jsonrpc":"2.0","id":4,"method":"tools/call","params":{"x":"` + long + `"}}`:             `"id":4,"result"`,
		`{"method":"tools/call","params":{"x":"` + long + `","id":8},"jsonrpc":"2.0","id":"five"}`: `"id":"five","result"`,
	} {
		assert.Contains(t, p.exchange(line), want)
		assert.Contains(t, p.exchange("\r\n \n"+ping+"\r"), `"id":"ping","result"`)
	}
}

func TestACancelledCallGetsNoResultAndFreesItsPlace(t *testing.T) {
	p := connect(t)
	for id := range stdio.MaxCalls {
		p.send(call(id+1, "hang"))
	}
	assert.Contains(t, p.exchange(call(1, "hang")), "in use")
	assert.Contains(t, p.exchange(call("one more", "hang")), "limit_exceeded")
	for id := range stdio.MaxCalls {
		p.send(cancel(id + 1))
	}
	for {
		reply := p.exchange(ping)
		if require.Contains(t, reply, `"id":"ping"`); strings.Contains(reply, `"result"`) {
			break
		}
	}
}

func TestNotificationsComeBeforeTheResult(t *testing.T) {
	p := connect(t)
	for id := range 200 {
		require.Contains(t, p.exchange(call(id, "notify")), "notifications/progress")
		require.Contains(t, p.next(), `"result"`)
	}
}

func TestRequestsToTheClient(t *testing.T) {
	p := connect(t)
	assert.Contains(t, p.exchange(call(1, "elicit")), `"id":1,"params":{"message":"?"`)
	assert.Contains(t, p.exchange(`{"jsonrpc":"2.0","id":1,"result":{"action":"accept"}}`), `"action":"accept"`)

	p.exchange(call(2, "elicit"))
	p.send(`{"jsonrpc":"2.0","id":1,"result":{"action":"accept"}}`)
	assert.Contains(t, p.exchange(`{"jsonrpc":"2.0","id":2,"error":{"code":-1,"message":"no"}}`), `"action":"cancel"`)

	assert.Contains(t, p.exchange(call(3, "roots")), "roots/list")
	assert.Contains(t, p.exchange(`{"jsonrpc":"2.0","id":3,"result":{"roots":[{"uri":"file:///a"}]}}`), "file:///a")

	p.exchange(call("gone", "elicit"))
	assert.Contains(t, p.exchange(cancel("gone")), `"notifications/cancelled","params":{"requestId":4}`)
}

func TestBatchesOnTheRevisionThatHasThem(t *testing.T) {
	p := connect(t)
	batch := func(messages ...string) string { return "[" + strings.Join(messages, ",") + "]" }
	p.exchange(strings.Replace(hello, "2025-11-25", "2025-03-26", 1))

	p.send(batch(`{"jsonrpc":"2.0","method":"notifications/initialized"}`, cancel(7)))
	p.send(batch(call(1, "hang"), ping, "17"))
	assert.Contains(t, p.exchange(call(2, "roots")), "roots/list", "a batch holds up no other call, and notifications get no answer")
	assert.Contains(t, p.exchange(batch(`{"jsonrpc":"2.0","id":1,"result":{"roots":[]}}`)), `"id":2,"result"`)
	assert.Regexp(t, `^\[\{[^{]*"id":"ping","result":\{\}\},\{[^{]*"error":\{"code":-32600[^{]*\]$`, p.exchange(cancel(1)))

	assert.Contains(t, p.exchange("[]"), `"code":-32600`)
	assert.Contains(t, p.exchange("[1,"), `"code":-32700`)
}

func TestAClientThatNeverListsItsRootsHasNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := connect(t)
		assert.Contains(t, p.exchange(call(1, "roots")), "roots/list")
		assert.Contains(t, p.next(), "notifications/cancelled")
		assert.Contains(t, p.next(), `"id":1,"result"`)
	})
}

func TestTheEndOfInput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		require.NoError(t, stdio.Serve(t.Context(), newServer(), limit, strings.NewReader(hello+"\n"+ping), &out))
		assert.Contains(t, out.String(), `"id":"ping","result"`)

		require.NoError(t, stdio.Serve(t.Context(), newServer(), limit, strings.NewReader(call(1, "hang")), io.Discard))
		require.ErrorIs(t, stdio.Serve(t.Context(), newServer(), limit, iotest.ErrReader(io.ErrNoProgress), io.Discard), io.ErrNoProgress)
	})
}
