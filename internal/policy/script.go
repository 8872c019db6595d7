package policy

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// A script is a named line.
type script struct {
	template
	name    string
	text    string
	trusted bool
}

// compileScripts returns the trusted scripts and then the others, each in order of name.
func compileScripts(trusted, untrusted map[string]string) []*script {
	var scripts []*script
	for i, texts := range []map[string]string{trusted, untrusted} {
		for _, name := range slices.Sorted(maps.Keys(texts)) {
			text := strings.TrimSpace(texts[name])
			scripts = append(scripts, &script{template: newTemplate(text), name: name, text: text, trusted: i == 0})
		}
	}
	return scripts
}

// isCommand reports whether the script is one simple command and nothing more.
func (s *script) isCommand() bool {
	if len(s.items) != 1 || s.items[0].command == nil || len(s.items[0].command.forms[0].words) == 0 {
		return false
	}
	_, isCall := s.items[0].stmt.Cmd.(*syntax.CallExpr)
	return isCall && s.source.of(s.items[0].stmt.Cmd) == s.text
}

// A scriptUse is a command that is only a script's name.
type scriptUse struct {
	script     *script
	call       *syntax.CallExpr
	backquotes int // how many pairs are around it
}

// expand replaces each use of a script by its text. It reports whether all of them are trusted.
func (p *Policy) expand(a *analysis) (line string, trusted bool, err error) {
	uses, hasHeredoc := p.uses(a)
	line, trusted = string(a.source), all(uses, func(u scriptUse) bool { return u.script.trusted })
	if len(uses) == 0 {
		return line, true, nil
	}
	if len(uses) == 1 && len(uses[0].call.Assigns) == 0 && strings.TrimSpace(line) == a.source.of(uses[0].call) {
		return uses[0].script.text, trusted, nil
	}
	var out strings.Builder
	copied := 0
	for _, u := range uses {
		from, to := int(u.call.Pos().Offset()), int(u.call.End().Offset())
		if name := u.call.Args[0]; name.Lit() != "" && strings.HasPrefix(line[name.Pos().Offset():], name.Lit()) {
			to = int(name.Pos().Offset()) + len(name.Lit()) // the parser's end takes in the backslash of a \`
		}
		if from < copied { // within the assignment before another script's name
			continue
		}
		out.WriteString(line[copied:from])
		if strings.HasSuffix(line[:from], "(") { // "((" would start arithmetic
			out.WriteByte(' ')
		}
		out.WriteString(u.text(line[from:u.call.Args[0].Pos().Offset()], hasHeredoc))
		copied = to
		if out.Len() > MaxCommand {
			return "", false, errTooLong()
		}
	}
	return out.String() + line[copied:], trusted, nil
}

// text returns the replacement for the script's name, with prefix as its assignments. A script of more than one
// command runs in a subshell, so that operators apply to all of it and its cd or exit has no effect outside.
func (u scriptUse) text(prefix string, hasHeredoc bool) string {
	s := u.script
	var before, text, after string
	oneLine := !strings.ContainsAny(s.text, "\n#") && !strings.Contains(s.text, "<<")
	switch {
	case s.isCommand():
		before, text = prefix, s.text
	case prefix != "" || s.items == nil || strings.HasSuffix(s.text, `\`) || (hasHeredoc && !oneLine):
		// In quotes, the script can neither break the line around it nor be read as the body of that line's
		// heredoc.
		before, text, after = "( "+prefix+"eval ", quote(s.text), " )"
	case oneLine:
		before, text, after = "( ", s.text, " )"
	default:
		before, text, after = "(\n", s.text, "\n)"
	}
	for range u.backquotes {
		text = strings.NewReplacer(`\`, `\\`, "`", "\\`").Replace(text)
	}
	return before + text + after
}

// uses finds the commands to expand, in order, and whether the line has a heredoc.
func (p *Policy) uses(a *analysis) (uses []scriptUse, hasHeredoc bool) {
	named := func(part *part) bool {
		return len(part.forms) > 0 && len(part.forms[0].words) == 1 && p.scripts[part.forms[0].text] != nil
	}
	if a.items() == nil || !slices.ContainsFunc(a.parts, named) {
		return nil, false
	}
	stmts, _ := a.source.parse()
	var visit func(root syntax.Node, backquotes int)
	visit = func(root syntax.Node, backquotes int) {
		syntax.Walk(root, func(n syntax.Node) bool {
			switch n := n.(type) {
			case *syntax.TimeClause: // a wrapper
				return false
			case *syntax.Redirect:
				hasHeredoc = hasHeredoc || isHeredoc(n)
			case *syntax.CmdSubst:
				if _, plain := a.source.plainString(n); plain {
					return false
				}
				if n.Backquotes && syntax.Node(n) != root {
					visit(n, backquotes+1)
					return false
				}
			case *syntax.CallExpr:
				if len(n.Args) == 1 {
					if s := p.scripts[a.source.word(n.Args[0], unquoted).text]; s != nil {
						uses = append(uses, scriptUse{s, n, backquotes})
					}
				}
			}
			return true
		})
	}
	visit(&syntax.File{Stmts: stmts}, 0)
	slices.SortFunc(uses, func(x, y scriptUse) int { return cmp.Compare(x.call.Pos().Offset(), y.call.Pos().Offset()) })
	return uses, hasHeredoc
}

// A scriptRule is what a layer's rules say of a script, by its name or by its text.
type scriptRule struct {
	*script
	ruling ruling
}

// linkScripts makes a rule for a script's name apply to its text too, and the other way round.
func (l *layer) linkScripts(scripts []*script) {
	var derived []pattern
	for _, s := range scripts {
		r := l.scriptRuling(s)
		if r.decision == "" {
			continue
		}
		r.reason = `is the script "` + s.name + `", which ` + r.reason
		if r.decision != Allow && s.isCommand() && !strings.Contains(s.text, "*") {
			derived = append(derived, compilePattern(r, s.text))
		} else {
			l.scripts = append(l.scripts, scriptRule{s, r})
		}
	}
	l.restrictions = append(l.restrictions, derived...)
}

func (l *layer) scriptRuling(s *script) ruling {
	name := &part{forms: []form{{words: []word{fixedWord(s.name)}, text: s.name, harmless: true}}}
	r := l.restriction(name)
	if s.items != nil {
		for _, found := range l.operatorFindings(s.analysis, s.lists[0]) {
			r = r.stricter(found.ruling)
		}
	}
	if r.decision != "" || !s.trusted {
		return r
	}
	for _, exact := range l.exact {
		if exact.equalsLine(s.analysis, l) {
			return exact.ruling
		}
	}
	return l.allowance(name)
}
