package config

import (
	"slices"
	"strings"
)

// SSH holds the settings of the provider of that name.
type SSH struct {
	Host   string `json:"host" doc:"The machine, as [USER@]HOST[:PORT] or a name in your ssh settings. A pool's address replaces it."`
	Folder string `json:"folder" doc:"Where that machine keeps the sandboxes. Empty is ~/.local/state/sandbox-mcp-ssh there."`
}

// Command holds the settings of the provider of that name. Its JSON form is part of the state format.
type Command struct {
	Create   []string `json:"create" kind:"command" doc:"Makes the environment {name}, with the label {labels}."`
	Start    []string `json:"start" kind:"command" doc:"Starts the environment {name}, and returns."`
	Connect  []string `json:"connect" kind:"command" doc:"Has the guest of {name} on its standard input and output."`
	Stop     []string `json:"stop" kind:"command" doc:"Ends the processes of {name}, and keeps its files."`
	Destroy  []string `json:"destroy" kind:"command" doc:"Removes {name}, running or not."`
	List     []string `json:"list" kind:"command" doc:"Prints a line for each environment: its state, and then its label."`
	Isolated bool     `json:"isolated" doc:"Your word that commands in an environment cannot reach this machine or the network."`
	Remote   bool     `json:"remote" doc:"The environments are across a network, so compress, and reconnect after a drop."`
	Arch     string   `json:"arch" enum:"amd64,arm64" doc:"The environments' architecture. Unset, this machine's."`
}

// Verbs returns the programs by their keys.
func (c Command) Verbs() map[string][]string {
	return map[string][]string{"create": c.Create, "start": c.Start, "connect": c.Connect, "stop": c.Stop, "destroy": c.Destroy, "list": c.List}
}

// Uses reports whether any argument of any verb has a placeholder, such as {image}.
func (c Command) Uses(placeholder string) bool {
	for _, verb := range c.Verbs() {
		if slices.ContainsFunc(verb, func(argument string) bool { return strings.Contains(argument, placeholder) }) {
			return true
		}
	}
	return false
}

// commandProvider refuses scripts of the project. The verbs are stored with each sandbox and run by any process, such
// as gc in another project, which could not tell that a script has changed since it was trusted.
func (c *checker) commandProvider(settings Command) {
	verbs := settings.Verbs()
	for _, name := range sortedKeys(verbs) {
		for _, word := range commandWords(verbs[name]) {
			c.require(c.trustedDigests[c.Places.inProject(word)] == "", "command."+name,
				"runs %s, which an apply or a git pull could change; move it out of the project", word)
		}
	}
}
