package service

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/guest/wire/content"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/support/errs"
)

// maxContext is how many lines a search shows on each side of a match.
const maxContext = 100

// Search looks for lines, or with no pattern for files.
func (s *Service) Search(ctx context.Context, caller Caller, request SearchRequest) (SearchResult, error) {
	charset, errCharset := content.LookupCharset(request.Charset)
	return perform(ctx, s, caller, operation[SearchResult]{
		tool: "search", target: request.Target, needs: needs{sandbox: true, oneTrip: true, showsContent: true},
		judge: func(*call) (gate.Action, error) {
			if request.Context < 0 || request.Context > maxContext {
				return gate.Action{}, errs.InvalidArgument.Errorf("context must be from 0 to %d; for more lines, call read", maxContext)
			}
			subject := strings.Join(strings.Fields(request.Pattern+" "+request.Glob+" "+request.Path), " ")
			return unjudged(subject), cmp.Or(checkPath("path", cmp.Or(request.Path, ".")), errCharset)
		},
		run: func(c *allowedCall) (SearchResult, error) {
			if err := c.reserve(ctx, searchMemory); err != nil {
				return SearchResult{}, err
			}
			found, err := callGuest(ctx, c, wire.Search, wire.SearchRequest{
				Path: c.layout.file(request.Path), Pattern: request.Pattern, Glob: request.Glob, IgnoreCase: request.IgnoreCase,
				Context: request.Context, Charset: request.Charset, Ignore: c.conn.Ignore(),
			})
			if err != nil {
				return SearchResult{}, err
			}
			if caller.Hides != nil {
				hides := caller.Hides()
				found.Matches = slices.DeleteFunc(found.Matches, func(match wire.Match) bool { return hides(match.Path) })
			}
			result := SearchResult{Truncated: found.Truncated}
			if len(found.Matches)+len(found.Paths) == 0 {
				result.Searched = &Searched{Path: found.Start, Files: found.Files, Ignored: found.Ignored}
			}
			if request.Pattern == "" {
				result.Paths = append([]string{}, found.Paths...)
				return result, nil
			}
			paths := make([]string, len(found.Matches))
			for i, match := range found.Matches {
				paths[i] = match.Path
			}
			if err := c.maskNamedEnvFiles(ctx, paths...); err != nil {
				return SearchResult{}, err
			}
			c.maskIn(charset)
			if found.Unreadable > 0 || slices.ContainsFunc(found.Matches, func(m wire.Match) bool { return !utf8.ValidString(m.Text) }) {
				c.note("Some of the text is not UTF-8, and only its plain ASCII can match or be shown. Name its encoding in charset, such as windows-1252, shift_jis or gbk.")
			}
			result.Matches = c.groupMatches(found.Matches, request.Context)
			return result, nil
		},
	})
}

// groupMatches masks the lines, and gives each line of context to a match: the one before it if that is near enough.
func (c *call) groupMatches(lines []wire.Match, near int) []Match {
	matches := []Match{}
	var before []string
	for _, line := range lines {
		shown, last := shownText(c.masker.MaskCut(line.Text)), len(matches)-1
		switch {
		case !line.Context:
			matches, before = append(matches, Match{Path: line.Path, Line: line.Line, Text: shown, Before: before}), nil
		case last >= 0 && matches[last].Path == line.Path && line.Line <= matches[last].Line+near:
			matches[last].After = append(matches[last].After, shown)
		default:
			before = append(before, shown)
		}
	}
	return matches
}
