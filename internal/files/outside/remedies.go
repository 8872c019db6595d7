package outside

import "fmt"

// SudoRemedy says how a sandbox gets what sudo would have installed.
const SudoRemedy = "install the package on the machine for the providers native and ssh, or else set `image` to one that has it"

// Remedy returns the setting that shows the path in a sandbox.
func (p Path) Remedy() string { return fmt.Sprintf("`workspace.mounts: [%q]`", p.Target) }

// VariableRemedy returns the setting that passes a variable to a sandbox.
func VariableRemedy(name string) string {
	return fmt.Sprintf("`workspace.secrets: {%s: {env: %[1]s}}`", name)
}
