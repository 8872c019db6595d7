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
		{"Run", []*cobra.Command{
			a.serveCommand(),
			a.execCommand(),
			a.shellCommand(),
			a.runCommand(),
			a.processCommand(),
			a.previewCommand(),
			a.watchCommand(),
			a.cpCommand(),
			a.bridgeCommand(),
		}},
		{"Review and undo", []*cobra.Command{
			a.diffCommand(),
			a.applyCommand(),
			a.pullCommand(),
			a.historyCommand(),
			a.snapshotCommand(),
			a.restoreCommand(),
			a.uiCommand(),
		}},
		{"Sandboxes", []*cobra.Command{
			a.lsCommand(),
			a.infoCommand(),
			a.createCommand(),
			a.forkCommand(),
			a.stopCommand(),
			a.startCommand(),
			a.rmCommand(),
			a.adoptCommand(),
			a.keyCommand(),
			a.poolCommand(),
			a.strategiesCommand(),
		}},
		{"Policy", []*cobra.Command{
			a.approvalsCommand(),
			a.approveCommand(),
			a.denyCommand(),
			a.policyCommand(),
			a.auditCommand(),
			a.trustCommand(),
		}},
		{"Operation", []*cobra.Command{
			a.tokenCommand(),
			a.gcCommand(),
			a.verifyCommand(),
		}},
		{"Set-up", []*cobra.Command{
			a.installCommand(),
			a.doctorCommand(),
			a.configCommand(),
			a.versionCommand(),
			a.completionCommand(),
		}},
	}
}
