package service

import (
	"cmp"
	"context"
	"strings"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/service/gate"
)

// Search looks for lines, or with no pattern for files.
func (s *Service) Search(ctx context.Context, caller Caller, request SearchRequest) (SearchResult, error) {
	return perform(ctx, s, caller, operation[SearchResult]{
		tool: "search", target: request.Target, needs: needs{sandbox: true, showsContent: true},
		judge: func(*call) (gate.Action, error) {
			subject := strings.Join(strings.Fields(request.Pattern+" "+request.Glob+" "+request.Path), " ")
			return unjudged(subject), checkPath("path", cmp.Or(request.Path, "."))
		},
		run: func(c *allowedCall) (SearchResult, error) {
			found, err := wire.Search.Call(ctx, c.conn.Session, wire.SearchRequest{
				Path: c.layout.file(request.Path), Pattern: request.Pattern, Glob: request.Glob, IgnoreCase: request.IgnoreCase, Ignore: c.conn.Ignore(),
			})
			if request.Pattern == "" {
				return SearchResult{Paths: append([]string{}, found.Paths...), Truncated: found.Truncated}, err
			}
			result := SearchResult{Matches: make([]Match, len(found.Matches)), Truncated: found.Truncated}
			paths := make([]string, len(found.Matches))
			for i, match := range found.Matches {
				paths[i] = match.Path
			}
			if err == nil {
				err = c.maskNamedEnvFiles(ctx, paths...)
			}
			for i, match := range found.Matches {
				match.Text = c.masker.MaskCut(match.Text)
				result.Matches[i] = Match(match)
			}
			return result, err
		},
	})
}
