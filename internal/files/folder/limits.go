package folder

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	largestShown = 3  // how many paths an error about a limit names
	negligible   = 20 // it leaves out one that is this many times smaller than the first
)

func (r Rules) check(root *node) error {
	size, count := root.entries.Totals()
	switch {
	case r.MaxFiles > 0 && count > r.MaxFiles:
		return errs.LimitExceeded.Errorf("the workspace has more than %d files (workspace.max_files); add the largest folders to workspace.exclude: %s",
			r.MaxFiles, largest(root, func(e tree.Entry) int64 { return e.Count }, func(n int64) string { return fmt.Sprintf("at least %d files", n) }))
	case r.MaxSize > 0 && size > r.MaxSize:
		return errs.LimitExceeded.Errorf("the workspace holds %s, more than %s (workspace.max_size); add the largest folders to workspace.exclude: %s",
			text.Size(size), text.Size(r.MaxSize), largest(root, func(e tree.Entry) int64 { return e.Size }, text.Size))
	}
	return nil
}

// largest names the heaviest entries of the root. It goes down while one subfolder holds nearly all of one.
func largest(root *node, weight func(tree.Entry) int64, show func(int64) string) string {
	heaviest := func(n *node) []int {
		order := make([]int, len(n.entries))
		for i := range order {
			order[i] = i
		}
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(weight(n.entries[b]), weight(n.entries[a])) })
		return order
	}
	var named []string
	order := heaviest(root)
	for _, i := range order {
		e, at := root.entries[i], root.slots[i].dir
		if weight(e) <= weight(root.entries[order[0]])/negligible || len(named) == largestShown {
			break
		}
		path := e.Name
		for at != nil && len(at.entries) > 0 {
			j := heaviest(at)[0]
			if at.entries[j].Kind != tree.Dir || weight(at.entries[j]) < weight(e)-weight(e)/10 || weight(at.entries[j]) == 0 {
				break
			}
			e, path, at = at.entries[j], path+"/"+at.entries[j].Name, at.slots[j].dir
		}
		if e.Kind == tree.Dir {
			path += "/"
		}
		named = append(named, fmt.Sprintf("%s (%s)", text.Visible(path), show(weight(e))))
	}
	if named == nil {
		return "the files lie in the top folder"
	}
	return strings.Join(named, ", ")
}
