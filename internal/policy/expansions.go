package policy

import (
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// expansions finds the commands anywhere below a node.
func (a *analysis) expansions(root syntax.Node, sc scope) { a.search(root, sc, isArithmetic(root)) }

// search finds the commands below a node. If expandsQuotes is set, it also looks inside single quotes: in
// arithmetic, and in a default value within double quotes, bash expands what they hold although the parser treats
// it as plain text.
func (a *analysis) search(root syntax.Node, sc scope, expandsQuotes bool) {
	if root == nil {
		return
	}
	syntax.Walk(root, func(n syntax.Node) bool {
		switch n := n.(type) {
		case *syntax.Stmt:
			a.list([]*syntax.Stmt{n}, sc)
		case *syntax.CmdSubst:
			if _, plain := sc.source.plainString(n); !plain {
				a.nested(func() { a.list(n.Stmts, sc) })
			}
		case *syntax.ProcSubst:
			inner := sc
			if n.Op == syntax.CmdOut {
				inner.input = &input{unknown: readsPipe}
			}
			a.nested(func() { a.list(n.Stmts, inner) })
		case *syntax.ExtGlob:
			a.unparsed(n.Pattern.Value, sc)
		case *syntax.SglQuoted:
			if expandsQuotes {
				a.unparsed(n.Value, sc)
			}
		default:
			return a.err == nil && (n == root || !a.enter(n, sc, expandsQuotes))
		}
		return false
	})
}

// enter searches below a node that nests or changes what quotes mean, and reports whether n is one.
func (a *analysis) enter(n syntax.Node, sc scope, expandsQuotes bool) bool {
	switch n := n.(type) {
	case *syntax.DblQuoted:
		a.search(n, sc, true)
	case *syntax.ArithmExp, *syntax.ParenArithm, *syntax.ParenTest:
		_, isTest := n.(*syntax.ParenTest)
		a.nested(func() { a.search(n, sc, !isTest) })
	case *syntax.ParamExp:
		isDefault := n.Exp != nil && strings.ContainsAny(n.Exp.Op.String(), "-+=?")
		if n.Exp != nil || n.Repl != nil || n.Index != nil || n.Slice != nil {
			a.nested(func() { a.search(n, sc, (expandsQuotes && isDefault) || n.Index != nil || n.Slice != nil) })
		}
	case *syntax.Assign:
		a.search(n, sc, n.Index != nil)
	default:
		return false
	}
	return true
}

func isArithmetic(n syntax.Node) bool {
	switch n.(type) {
	case *syntax.ArithmCmd, *syntax.CStyleLoop, *syntax.LetClause:
		return true
	}
	return false
}

// unparsed analyses text that the parser leaves alone although bash expands it.
func (a *analysis) unparsed(text string, sc scope) {
	if !strings.Contains(text, "$(") && !strings.Contains(text, "`") {
		return
	}
	sc.source = source(text)
	w, err := syntax.NewParser().Document(strings.NewReader(text))
	if err != nil || w == nil {
		a.add(&part{kind: KindCommand, text: text, unknown: "it does not parse"}, sc)
	} else if a.spend(len(text)) {
		a.nested(func() { a.search(w, sc, true) })
	}
}

// negatedSubshell returns the inside of `!(…)`. The parser reads that as a glob, but bash runs it as commands
// unless extglob is on.
func negatedSubshell(cmd syntax.Command) (string, bool) {
	if call, ok := cmd.(*syntax.CallExpr); ok && len(call.Args) > 0 {
		if g, ok := call.Args[0].Parts[0].(*syntax.ExtGlob); ok && g.Op == syntax.GlobExcept {
			return g.Pattern.Value, true
		}
	}
	return "", false
}
