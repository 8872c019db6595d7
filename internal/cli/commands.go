package cli

import "github.com/spf13/cobra"

// A group is one heading of the help, with its commands.
type group struct {
	title    string
	commands []*cobra.Command
}

// groups lists every command.
func (a *app) groups() []group {
	return []group{
		{"Set-up", []*cobra.Command{
			a.versionCommand(),
			a.completionCommand(),
		}},
	}
}
