// Signer is an MCP server on stdio that holds a key, and signs with it. It knows nothing of sandboxes:
// sandbox-mcp.yaml beside this file puts it behind the bridge.
package main

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"log"
	"os"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"
)

func main() {
	s := server.NewMCPServer("signer", "1")
	s.AddTool(mcp.NewTool("sign", mcp.WithDescription("Return the HMAC-SHA256 of a text."), mcp.WithString("text", mcp.Required())), sign)
	if err := server.ServeStdio(s); err != nil {
		log.Fatal(err)
	}
}

func sign(_ context.Context, request mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	mac := hmac.New(sha256.New, []byte(os.Getenv("KEY")))
	mac.Write([]byte(request.GetString("text", "")))
	return mcp.NewToolResultText(hex.EncodeToString(mac.Sum(nil)) + "\n"), nil
}
