package policy

import (
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"sandbox-mcp/internal/support/errs"
)

const (
	// MaxCommand is the size in bytes of the longest line, before and after scripts are expanded.
	MaxCommand = 1 << 20
	// MaxDepth is how deeply substitutions, compound commands, wrappers and shells may nest.
	MaxDepth = 64

	// maxWork limits how many bytes an analysis reads in all. Each wrapper and shell makes it read the rest of the
	// command again.
	maxWork = 24 * MaxCommand
)

// An analysis is everything that a line would do. It depends on no rule.
type analysis struct {
	source source
	parts  []*part     // a shell comes before the parts of its text
	lists  []*sequence // the line's own is first, if it parses
	env    []word

	hasInput bool // the line is given standard input
	depth    int
	work     int
	err      error
}

// A part is a simple command, or a redirection that writes a file or opens a connection.
type part struct {
	kind    Kind
	text    string
	forms   []form // of a command: as written, and then without each wrapper
	unknown string // if it cannot be known what runs, the reason

	shell     *part // the `sh -c` or `eval` whose text holds this part
	shellForm *form // the form that runs fixed shell text, if allow rules may be tried on that text
	inherited int   // how many of the forms' assignments come from outside the command
	hasInput  bool  // it is given input, which may be what it runs, as with `python3 -`
	denyOnly  bool  // it comes from text that does not parse, so only deny rules apply
}

// A sequence is a list of statements, in which pipelines and && chains are flattened.
type sequence struct {
	source   source
	items    []item
	isLine   bool // the whole of a line or of a shell's text
	denyOnly bool
}

// An item is one command of a sequence.
type item struct {
	stmt      *syntax.Stmt
	command   *part // nil for a compound command
	redirects []redirect
	negated   bool
	next      string // the operator after it: ; & && || or |
	from, to  int    // its parts, with all that are nested in it
	prefix    []word // the assignments that it inherits
}

// A scope is what a statement inherits from those around it.
type scope struct {
	source    source
	prefix    []word
	input     *input
	readsFile bool // a redirection opens a file for reading
	shell     *part
	denyOnly  bool
}

func analyse(line string, env []word, stdin string) (*analysis, error) {
	a := &analysis{source: source(line), env: env, hasInput: stdin != ""}
	if len(line) > MaxCommand {
		return a, errTooLong()
	}
	sc := scope{prefix: env}
	if stdin != "" {
		sc.input = &input{text: stdin}
	}
	a.line(line, sc)
	return a, a.err
}

func errTooLong() error {
	return errs.LimitExceeded.Errorf("the command is longer than the limit of 1 MiB; write long text to a file, and run or read that")
}

func errTooDeep() error {
	return errs.LimitExceeded.Errorf("the command is nested more than the limit of %d deep; split it, or put it in a file and run that", MaxDepth)
}

// nested runs f one level deeper, unless a limit has been exceeded.
func (a *analysis) nested(f func()) {
	a.depth++
	if a.depth > MaxDepth && a.err == nil {
		a.err = errTooDeep()
	}
	if a.err == nil {
		f()
	}
	a.depth--
}

// spend counts bytes against maxWork, and reports whether the analysis may go on.
func (a *analysis) spend(bytes int) bool {
	a.work += bytes
	if a.work > maxWork && a.err == nil {
		a.err = errs.LimitExceeded.Errorf("the command has too many nested wrappers and shells for its size; split it, or put it in a file and run that")
	}
	return a.err == nil
}

func (a *analysis) add(p *part, sc scope) *part {
	p.shell, p.denyOnly, p.hasInput = sc.shell, sc.denyOnly, sc.input != nil || sc.readsFile
	a.parts = append(a.parts, p)
	return p
}

// line analyses a whole line, or the text of a shell.
func (a *analysis) line(text string, sc scope) {
	const parseCost = 4 // parsing a byte takes several times as long as joining it
	if !a.spend(parseCost * len(text)) {
		return
	}
	sc.source = source(text)
	stmts, err := sc.source.parse()
	switch {
	case err == nil:
		a.list(stmts, sc).isLine = true
	case tooDeep(err):
		a.err = errTooDeep()
	default:
		a.add(&part{kind: KindCommand, text: text, unknown: "it does not parse (" + err.Error() + ")"}, sc)
		sc.denyOnly = true
		a.list(stmts, sc)
		a.eachLine(text, sc)
	}
}

// eachLine analyses each line of a text that does not parse as a whole, so that deny rules still see them.
func (a *analysis) eachLine(text string, sc scope) {
	seen := map[string]bool{text: true}
	for line := range strings.SplitSeq(text, "\n") {
		if seen[line] || a.err != nil {
			continue
		}
		seen[line], sc.source = true, source(line)
		if stmts, err := sc.source.parse(); err == nil {
			a.list(stmts, sc)
		}
	}
}

func (a *analysis) list(stmts []*syntax.Stmt, sc scope) *sequence {
	seq := &sequence{source: sc.source, denyOnly: sc.denyOnly}
	a.lists = append(a.lists, seq)
	for _, stmt := range stmts {
		next := ";"
		if stmt.Background {
			next = "&"
		}
		a.statement(seq, stmt, next, sc)
	}
	return seq
}

func (a *analysis) statement(seq *sequence, stmt *syntax.Stmt, next string, sc scope) {
	if a.err != nil {
		return
	}
	first := len(seq.items)
	binary, isBinary := stmt.Cmd.(*syntax.BinaryCmd)
	timed, isTimed := stmt.Cmd.(*syntax.TimeClause)
	switch bare := len(stmt.Redirs) == 0; {
	case bare && isBinary && (binary.Op == syntax.AndStmt || binary.Op == syntax.OrStmt):
		a.statement(seq, binary.X, binary.Op.String(), sc)
		a.statement(seq, binary.Y, next, sc)
	case bare && isBinary:
		a.statement(seq, binary.X, "|", sc)
		sc.input = &input{unknown: readsPipe}
		a.statement(seq, binary.Y, next, sc)
	case bare && isTimed && timed.Stmt != nil && plainCall(timed.Stmt):
		seq.items = append(seq.items, a.item(timed.Stmt, next, sc, fixedWord("time")))
	case bare && isTimed && timed.Stmt != nil:
		a.nested(func() { a.statement(seq, timed.Stmt, next, sc) })
	default:
		seq.items = append(seq.items, a.item(stmt, next, sc))
	}
	if stmt.Negated && first < len(seq.items) {
		seq.items[first].negated = true
	}
}

func plainCall(stmt *syntax.Stmt) bool {
	call, ok := stmt.Cmd.(*syntax.CallExpr)
	return ok && len(call.Assigns) == 0
}

func (a *analysis) item(stmt *syntax.Stmt, next string, sc scope, wrapper ...word) item {
	it := item{stmt: stmt, next: next, from: len(a.parts), prefix: sc.prefix}
	inner := sc
	for _, r := range stmt.Redirs {
		it.redirects = append(it.redirects, sc.source.redirect(r))
		inner.input, inner.readsFile = sc.source.input(r, inner.input), inner.readsFile || r.Op == syntax.RdrIn
	}
	if assigns, words, ok := sc.source.simple(stmt.Cmd); ok {
		if len(wrapper) > 0 {
			words = append(wrapper, words...)
		}
		if len(assigns)+len(words) > 0 {
			it.command = a.command(assigns, words, inner)
		}
		if text, ok := negatedSubshell(stmt.Cmd); ok {
			a.nested(func() { a.line(text, inner) })
		}
		a.expansions(stmt.Cmd, sc)
	} else {
		a.nested(func() { a.compound(stmt.Cmd, inner) })
	}
	for i, r := range stmt.Redirs {
		if kind := it.redirects[i].kind; kind != "" {
			a.add(&part{kind: kind, text: r.Op.String() + " " + it.redirects[i].target.raw}, sc)
		}
		a.search(r, sc, isHeredoc(r))
	}
	it.to = len(a.parts)
	return it
}

// simple returns the assignments and words of anything that is matched as one command.
func (s source) simple(cmd syntax.Command) (assigns, words []word, ok bool) {
	assignments := func(list []*syntax.Assign) (out []word) {
		for _, assign := range list {
			out = append(out, s.assignment(assign))
		}
		return out
	}
	switch cmd := cmd.(type) {
	case nil:
		return nil, nil, true
	case *syntax.CallExpr:
		return assignments(cmd.Assigns), s.words(cmd.Args), true
	case *syntax.DeclClause:
		return assignments(cmd.Assigns), slices.Insert(assignments(cmd.Args), 0, fixedWord(cmd.Variant.Value)), true
	case *syntax.TestClause:
		return nil, s.expression("[[", cmd), true
	case *syntax.ArithmCmd:
		return nil, s.expression("((", cmd), true
	case *syntax.LetClause:
		return nil, s.expression("let", cmd), true
	}
	return nil, nil, false
}

func (s source) expression(keyword string, cmd syntax.Command) []word {
	rest := strings.TrimSpace(strings.TrimPrefix(s.of(cmd), keyword))
	return []word{{text: keyword, raw: keyword, source: keyword}, {text: collapse(rest), raw: collapse(rest), source: rest}}
}

func (a *analysis) compound(cmd syntax.Command, sc scope) {
	switch cmd := cmd.(type) {
	case *syntax.Subshell:
		a.list(cmd.Stmts, sc)
	case *syntax.Block:
		a.list(cmd.Stmts, sc)
	case *syntax.IfClause:
		for ; cmd != nil; cmd = cmd.Else {
			a.list(cmd.Cond, sc)
			a.list(cmd.Then, sc)
		}
	case *syntax.WhileClause:
		a.list(cmd.Cond, sc)
		a.list(cmd.Do, sc)
	case *syntax.ForClause:
		if loop, ok := cmd.Loop.(*syntax.WordIter); ok && affectsPrograms(loop.Name.Value) {
			name := loop.Name.Value + "="
			a.command([]word{{text: name + computedMark, raw: name + "…", source: name + "…", computed: true}}, nil, sc)
		}
		a.expansions(cmd.Loop, sc)
		a.list(cmd.Do, sc)
	case *syntax.CaseClause:
		a.expansions(cmd.Word, sc)
		for _, branch := range cmd.Items {
			for _, pattern := range branch.Patterns {
				a.expansions(pattern, sc)
			}
			a.list(branch.Stmts, sc)
		}
	case *syntax.FuncDecl, *syntax.CoprocClause:
		sc.input = &input{unknown: readsPipe} // it is whatever the caller gives
		a.expansions(cmd, sc)
	default:
		a.expansions(cmd, sc)
	}
}
