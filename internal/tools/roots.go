package tools

import (
	"context"
	"net/url"
	"os"

	"github.com/mark3labs/mcp-go/mcp"
	"github.com/mark3labs/mcp-go/server"

	"sandbox-mcp/internal/tools/elicit"
)

const rootsInput = "roots"

// findProject asks the client for its roots if the server has no project, as when an IDE starts it in / or the home
// folder. It returns that question, or nil if the call can go on.
func (s *Server) findProject(ctx context.Context, request mcp.CallToolRequest) *mcp.CallToolResult {
	if s.options.Caller != nil || elicit.ClientOf(ctx).Capabilities.Roots == nil || s.service.HasProject(*s.root.Load()) {
		return nil
	}
	if _, replied := server.InputResponse(request.Params.InputResponses, rootsInput); !replied {
		return server.NewInputRequestBuilder("").Roots(rootsInput).ToolResult()
	}
	if listed := server.RootsResponse(request.Params.InputResponses, rootsInput); listed != nil {
		for _, candidate := range listed.Roots {
			if folder := localFolder(candidate.URI); folder != "" && s.service.HasProject(folder) {
				s.root.Store(&folder)
				break
			}
		}
	}
	return nil
}

func localFolder(uri string) string {
	parsed, err := url.Parse(uri)
	if err != nil || parsed.Scheme != "file" || (parsed.Host != "" && parsed.Host != "localhost") {
		return ""
	}
	if info, err := os.Stat(parsed.Path); err != nil || !info.IsDir() {
		return ""
	}
	return parsed.Path
}
