package gate

import (
	"context"
	"slices"

	"sandbox-mcp/internal/policy"
)

// Connections returns the subjects of a sandbox's approved connections that a rule asked about, and whether another
// such connection has had no answer.
func (g *Gate) Connections(ctx context.Context, scope Scope, rule string) (subjects []string, open bool, _ error) {
	all, err := g.approvals.List(ctx, scope.Tenant, scope.prefix())
	for _, s := range all {
		switch {
		case !s.Lasting || !slices.ContainsFunc(s.Parts, func(p policy.Part) bool { return p.Rule == rule }):
		case s.Status == approved:
			subjects = append(subjects, s.Subject)
		case s.Status == pending:
			open = true
		}
	}
	return subjects, open, err
}
