package install

import (
	"slices"

	"sandbox-mcp/internal/config"
)

// ExclusiveDenials returns those of the denials in a settings file of Claude Code that --exclusive wrote. If there is
// no record of that, as in a file that a colleague committed, they are recognised by all being there.
func ExclusiveDenials(places config.Places, file string, denials []string) ([]string, error) {
	r, err := readReceipt(receiptPath(places, file))
	if err != nil {
		return nil, err
	}
	exclusive := claude(installation{}).exclusive[0]
	recorded := slices.DeleteFunc(slices.Clone(exclusive.items), func(tool string) bool {
		return !r.lists(exclusive.path, tool) && !slices.Contains(r.Added, tool)
	})
	if len(recorded) > 0 || slices.ContainsFunc(exclusive.items, func(tool string) bool { return !slices.Contains(denials, tool) }) {
		return recorded, nil
	}
	return exclusive.items, nil
}
