package tools

import (
	"testing"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
	"github.com/stretchr/testify/assert"

	"sandbox-mcp/internal/service"
)

func TestAWaitEndsBeforeTheClientCancelsTheCall(t *testing.T) {
	for name, want := range map[string]float64{"codex-mcp-client": 240, "Zed": 45, "opencode": 45, "gemini-cli-mcp-client": 540, "a-program": 1000} {
		session := server.NewInProcessSession("id", nil)
		session.SetClientInfo(mcp.Implementation{Name: name})
		ctx := server.NewMCPServer("test", "1").WithContext(t.Context(), session)
		long, longer, short := 1000.0, 1000.0, 5.0
		capWait(ctx, service.ExecRequest{WaitSeconds: &long})
		capWait(ctx, service.ProcessRequest{WaitSeconds: &longer})
		capWait(ctx, service.ExecRequest{WaitSeconds: &short})
		capWait(ctx, service.ExecRequest{})
		assert.Equal(t, []float64{want, want, 5}, []float64{long, longer, short}, name)
	}
}
