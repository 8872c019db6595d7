package bridge

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"strings"

	"github.com/mark3labs/mcp-go/mcp"

	"sandbox-mcp/internal/bridge/upstream"
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// maxMedia is how many bytes of images and audio, in base64, one result passes on.
const maxMedia = 5 << 20

// A proxiedResult is the object of a server's result.
type proxiedResult struct {
	Server    string `json:"server"`
	Truncated bool   `json:"truncated,omitempty"`
}

func (d *door) planProxied(ctx context.Context, loaded *config.Loaded, name string, arguments json.RawMessage) (plan, error) {
	server := serverOf(&loaded.Config.Bridge, name)
	settings, tool := loaded.Config.Bridge.Servers[server], strings.TrimPrefix(name, server+"_")
	ctx, cancel := context.WithTimeout(ctx, max(settings.Timeout, listTimeout))
	defer cancel()
	definition, err := d.servers.Find(ctx, loaded, server, tool)
	if err != nil {
		return plan{}, err
	}
	if definition == nil {
		return plan{}, unknownTool(name, nil)
	}
	checked, err := upstream.Check(*definition, arguments)
	if err != nil {
		return plan{}, fmt.Errorf("%s: %w", name, err)
	}
	run := func(ctx context.Context, masker *mask.Masker) (output, error) {
		result, err := d.servers.Call(ctx, loaded, server, tool, checked)
		if err != nil {
			return output{}, err
		}
		body, media := flatten(result)
		if result.IsError {
			return output{}, errs.Internal.Errorf("%s failed: %s", name, masker.Mask(body)) // This goes in the audit log too.
		}
		return output{Text: body, Media: media}, nil
	}
	return plan{arguments: checked, target: "Goes to the MCP server " + server + ": " + whereIs(settings), timeout: settings.Timeout, run: run}, nil
}

func whereIs(server config.Server) string {
	if address, err := url.Parse(server.URL); err == nil && server.URL != "" {
		return address.Scheme + "://" + address.Host + address.Path
	}
	return text.Join(server.Command)
}

// flatten splits a server's result into text, which can be masked and cut, and media.
func flatten(result *mcp.CallToolResult) (body string, media []mcp.Content) {
	var parts []string
	room := maxMedia
	keep := func(content mcp.Content, kind, data string) {
		if len(data) > room {
			parts = append(parts, fmt.Sprintf("[%s was left out: a result holds at most %s of media]", kind, text.Size(maxMedia)))
			return
		}
		room, media = room-len(data), append(media, content)
	}
	for _, content := range result.Content {
		switch c := content.(type) {
		case mcp.TextContent:
			parts = append(parts, c.Text)
		case mcp.ImageContent:
			keep(mcp.NewImageContent(c.Data, c.MIMEType), "an image", c.Data)
		case mcp.AudioContent:
			keep(mcp.NewAudioContent(c.Data, c.MIMEType), "a sound", c.Data)
		case mcp.ResourceLink:
			parts = append(parts, cmp.Or(c.Name, "link")+": "+c.URI)
		case mcp.EmbeddedResource:
			if resource, ok := c.Resource.(mcp.TextResourceContents); ok {
				parts = append(parts, resource.Text)
			} else {
				parts = append(parts, "[a binary resource was left out]")
			}
		}
	}
	if len(parts) == 0 && result.StructuredContent != nil {
		encoded, _ := json.Marshal(result.StructuredContent) // It came from JSON.
		parts = append(parts, string(encoded))
	}
	return strings.Join(parts, "\n"), media
}

// maskedDefinition keeps only what holds through the bridge. An output schema, for one, would promise
// structured content.
func maskedDefinition(tool mcp.Tool, masker *mask.Masker) mcp.Tool {
	schema := json.RawMessage(masker.Mask(string(upstream.Schema(tool))))
	if !json.Valid(schema) {
		schema = json.RawMessage(`{"type":"object"}`)
	}
	tool.Annotations.Title = masker.Mask(tool.Annotations.Title)
	return mcp.Tool{
		Name: tool.Name, Title: masker.Mask(tool.Title), Description: masker.Mask(tool.Description), RawInputSchema: schema, Annotations: tool.Annotations,
	}
}
