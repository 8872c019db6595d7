package harness

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

const (
	// bridgeName is the bridge's name among a harness's MCP servers.
	bridgeName = "sandbox"

	bridgeURLVariable   = "SANDBOX_MCP_BRIDGE_URL"
	bridgeTokenVariable = "SANDBOX_MCP_BRIDGE_TOKEN"
)

// A server is an MCP server from the workspace's skills.
type server struct {
	name, url string
	headers   map[string]string // the variable that holds each one's value
}

// resolveServers reads the secrets of the skills' servers into the environment.
func resolveServers(_ context.Context, r *run) error {
	taken := []string{bridgeName}
	for i, skill := range r.Config.Config.Workspace.Skills {
		if skill.MCP == "" {
			continue
		}
		if slices.Contains(taken, skill.MCP) || strings.ContainsFunc(skill.MCP, oddInName) {
			return errs.InvalidArgument.Errorf("workspace.skills[%d]: an MCP server cannot be named %q; use letters, digits, - and _, and a name other than %s",
				i, skill.MCP, strings.Join(taken, ", "))
		}
		taken = append(taken, skill.MCP)
		s := server{name: skill.MCP, url: skill.URL, headers: map[string]string{}}
		for j, header := range slices.Sorted(maps.Keys(skill.Headers)) {
			value, err := skill.Headers[header].Resolve()
			if err != nil {
				return fmt.Errorf("workspace.skills[%d].headers.%s: %w", i, header, err)
			}
			s.headers[header] = fmt.Sprintf("SANDBOX_MCP_SKILL_%d_SECRET_%d", i, j)
			r.setenv(s.headers[header], value)
			r.launch.Command.Secrets = append(r.launch.Command.Secrets, strings.TrimPrefix(value, skill.Headers[header].Prefix))
		}
		r.servers = append(r.servers, s)
	}
	return nil
}

func oddInName(r rune) bool {
	return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_'
}

// A remoteServer is a server in the settings of Claude Code and of OpenCode.
type remoteServer struct {
	Type    string            `json:"type"`
	URL     string            `json:"url"`
	Headers map[string]string `json:"headers,omitempty"`
	Timeout int64             `json:"timeout,omitempty"` // in milliseconds
}

// remoteServers lists the bridge and the skills' servers. reference is the harness's format for the
// value of a variable.
func (r *run) remoteServers(kind, reference, bridgeURL string) map[string]remoteServer {
	servers := map[string]remoteServer{
		bridgeName: {Type: kind, URL: bridgeURL, Headers: map[string]string{"Authorization": "Bearer " + fmt.Sprintf(reference, bridgeTokenVariable)}},
	}
	for _, s := range r.servers {
		headers := map[string]string{}
		for header, variable := range s.headers {
			headers[header] = fmt.Sprintf(reference, variable)
		}
		servers[s.name] = remoteServer{Type: kind, URL: s.url, Headers: headers}
	}
	return servers
}

func encode(value any) string {
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // callers pass plain data
	return strings.TrimSuffix(encoded.String(), "\n")
}
