package config

import "time"

// Bridge lists what a sandbox may call on the host.
type Bridge struct {
	Tools     map[string]HostTool `json:"tools" doc:"Commands of the host, by the name of the tool."`
	Servers   map[string]Server   `json:"servers" doc:"MCP servers of the host, by name. Their tools appear as NAME_TOOL."`
	Routes    map[string]Route    `json:"routes" doc:"Reverse proxies that add secret headers on the host, by name."`
	Tunnel    string              `json:"tunnel" enum:"none,ngrok" doc:"How a sandbox that runs elsewhere reaches the bridge."`
	Ngrok     Ngrok               `json:"ngrok" doc:"Where the ngrok tunnel connects."`
	PublicURL string              `json:"public_url" kind:"url" doc:"The bridge's address, if a tunnel or proxy of your own leads to it."`
	Timeout   time.Duration       `json:"timeout" doc:"How long a call may take, unless its tool or server says otherwise."`
}

// The tunnels.
const (
	TunnelNone  = "none"
	TunnelNgrok = "ngrok"
)

// Ngrok leads the tunnel to another address than ngrok's usual one, as the ngrok agent's own settings do.
type Ngrok struct {
	ConnectURL string `json:"connect_url" doc:"HOST:PORT, such as your account's own connect address. Nothing else is then dialled."`
	ConnectCAs string `json:"connect_cas" kind:"path" doc:"A PEM file with the authorities of that address's certificate. Empty is ngrok's own."`
}

// A HostTool is a command of the host that is published as a tool.
type HostTool struct {
	Description string            `json:"description" doc:"What the tool does, for the model."`
	Command     []string          `json:"command" kind:"command" doc:"The program and its arguments. An argument {NAME} is filled from the input."`
	Input       map[string]Param  `json:"input" doc:"The tool's arguments, by name."`
	Env         map[string]Secret `json:"env" doc:"More variables for the program."`
	Timeout     time.Duration     `json:"timeout" doc:"How long a call may take. The default is bridge.timeout."`
}

// A Param describes one argument of a [HostTool], in the words of JSON Schema.
type Param struct {
	Type        string   `json:"type" enum:"string,integer,number,boolean,array" doc:"Its type. The default is string."`
	Description string   `json:"description" doc:"What it means, for the model."`
	Enum        []string `json:"enum" doc:"The only values that it takes."`
	Pattern     string   `json:"pattern" doc:"A regular expression (RE2) that a string must match."`
	Minimum     *float64 `json:"minimum" doc:"The least value of a number."`
	Maximum     *float64 `json:"maximum" doc:"The greatest value of a number."`
	MaxLength   int      `json:"maxLength" doc:"The most characters in a string."`
	Items       Items    `json:"items" doc:"The elements of an array."`
	Default     *string  `json:"default" doc:"The value when a call leaves it out."`
	Required    *bool    `json:"required" doc:"Whether a call must give it. It must, unless it has a default."`
}

// IsRequired reports whether a call must give the argument.
func (p Param) IsRequired() bool {
	if p.Required != nil {
		return *p.Required
	}
	return p.Default == nil
}

// Items describes the elements of an array [Param].
type Items struct {
	Type string `json:"type" enum:"string,integer,number,boolean" doc:"Their type. The default is string."`
}

// A Server is one of the user's MCP servers. Exactly one of Command and URL is set.
type Server struct {
	Command []string          `json:"command" kind:"command" doc:"A server on stdio: the program and its arguments."`
	Env     map[string]Secret `json:"env" doc:"More variables for the program."`
	URL     string            `json:"url" kind:"url" doc:"A server on streamable HTTP."`
	Headers map[string]Secret `json:"headers" doc:"Headers to send to it."`
	Timeout time.Duration     `json:"timeout" doc:"How long a call may take. The default is bridge.timeout."`
}

// A Route is a reverse proxy to one fixed URL.
type Route struct {
	URL     string            `json:"url" kind:"url" doc:"Where requests go."`
	Headers map[string]Secret `json:"headers" doc:"Headers that the host adds."`
}
