package install

import (
	"slices"

	"sandbox-mcp/internal/config"
)

// ExclusiveDenials returns those of the denials in a settings file of Claude Code that --exclusive wrote. If there is
// no record of that, as in a file that a colleague committed, they are recognised by all being there.
func ExclusiveDenials(places config.Places, file string, denials []string) ([]string, error) {
	r, err := readReceipt(receiptPath(places, file))
	if err != nil || len(r.Added) > 0 {
		return r.Added, err
	}
	tools := claude(installation{}).exclusive.items
	if slices.ContainsFunc(tools, func(tool string) bool { return !slices.Contains(denials, tool) }) {
		return nil, nil
	}
	return tools, nil
}
