package tools

import "sandbox-mcp/internal/service"

func previewTool() tool {
	return define(spec{
		name:        "preview",
		description: "Give the user a URL for a port on which a server in the sandbox listens. Start that server with exec and background.",
		effect:      idempotent,
		params: []param{
			{name: "port", required: true},
			{name: "protocol", doc: "Default http", enum: []string{"http", "tcp", "vnc"}},
			{name: "host_port", doc: "Only if the user asks for one"},
			{name: "close"},
		},
	}, (*service.Service).Preview, func(p *printer, request service.PreviewRequest, r service.PreviewResult) {
		if request.Close {
			p.line("Port %d of the sandbox has no preview now.", request.Port)
		} else {
			p.line("Port %d of the sandbox is at %s. If the sandbox stops, call preview again.", request.Port, r.URL)
		}
	})
}
