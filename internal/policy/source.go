package policy

import (
	"errors"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// A source is shell text, which the positions of its syntax tree point into.
type source string

var errForbiddenByte = errors.New("it holds a NUL or CR byte")

// parse returns the statements of s. On an error it returns those on the lines before the faulty
// one, which bash would run.
func (s source) parse() ([]*syntax.Stmt, error) {
	if i := strings.IndexAny(string(s), computedMark+operatorMark); i >= 0 {
		stmts, _ := s[:strings.LastIndexByte(string(s[:i]), '\n')+1].parse()
		return stmts, errForbiddenByte
	}
	var stmts []*syntax.Stmt
	var failure error
	complete := 0
	for stmt, err := range syntax.NewParser(syntax.Variant(syntax.LangBash)).StmtsSeq(strings.NewReader(string(s))) {
		if failure = errors.Join(failure, err); failure != nil {
			continue
		}
		stmts = append(stmts, stmt)
		rest := strings.TrimLeft(string(s[min(int(stmt.End().Offset()), len(s)):]), " \t")
		if strings.HasPrefix(rest, "\n") || strings.HasPrefix(rest, "#") {
			complete = len(stmts)
		}
	}
	if failure != nil {
		return stmts[:complete], failure
	}
	return stmts, nil
}

// tooDeep reports whether the parser gave up at its own limit, which it tells only in words.
func tooDeep(err error) bool {
	parseErr, ok := errors.AsType[syntax.ParseError](err)
	return ok && strings.HasPrefix(parseErr.Text, "nesting is deeper")
}

func (s source) of(n syntax.Node) string {
	end := min(int(n.End().Offset()), len(s))
	return string(s[min(int(n.Pos().Offset()), end):end])
}

// plainString returns the text of $(cat <<'EOF' … EOF).
func (s source) plainString(n syntax.Node) (string, bool) {
	subst, ok := n.(*syntax.CmdSubst)
	if !ok || len(subst.Stmts) != 1 || len(subst.Stmts[0].Redirs) != 1 {
		return "", false
	}
	call, ok := subst.Stmts[0].Cmd.(*syntax.CallExpr)
	r := subst.Stmts[0].Redirs[0]
	if !ok || len(call.Assigns) > 0 || len(call.Args) != 1 || call.Args[0].Lit() != "cat" || r.N != nil || !quotedHeredoc(r) {
		return "", false
	}
	return strings.TrimRight(s.heredoc(r).text, "\n"), true
}

func isHeredoc(r *syntax.Redirect) bool { return r.Op == syntax.Hdoc || r.Op == syntax.DashHdoc }

func quotedHeredoc(r *syntax.Redirect) bool {
	delimiter := r.Word.Lit()
	return isHeredoc(r) && (delimiter == "" || strings.Contains(delimiter, `\`))
}

// heredoc returns the body of a here-document as the command would read it.
func (s source) heredoc(r *syntax.Redirect) word {
	var body word
	switch {
	case r.Hdoc == nil || len(r.Hdoc.Parts) == 0:
	case quotedHeredoc(r):
		body.text = r.Hdoc.Lit()
	default:
		body = s.word(r.Hdoc, heredoc)
	}
	if r.Op == syntax.DashHdoc {
		var out strings.Builder
		for line := range strings.Lines(body.text) {
			out.WriteString(strings.TrimLeft(line, "\t"))
		}
		body.text = out.String()
	}
	return body
}

// decodeANSI returns the value of $'s', which ends at a NUL.
func decodeANSI(s string) string {
	const letters, values = `abeEfnrtv\'"?`, "\a\b\x1b\x1b\f\n\r\t\v\\'\"?"
	var out []byte
	for i := 0; i < len(s); i++ {
		if s[i] != '\\' || i+1 == len(s) {
			out = append(out, s[i])
			continue
		}
		c, rest := s[i+1], s[i+2:]
		if k := strings.IndexByte(letters, c); k >= 0 {
			out, i = append(out, values[k]), i+1
		} else if n, size := leadingNumber(s[i+1:], 8, 3); size > 0 {
			out, i = append(out, byte(n)), i+size
		} else if n, size := leadingNumber(rest, 16, 2); c == 'x' && size > 0 {
			out, i = append(out, byte(n)), i+1+size
		} else if n, size := leadingNumber(rest, 16, 4+4*strings.IndexByte("uU", c)); size > 0 {
			out, i = append(out, string(rune(n))...), i+1+size
		} else if c == 'c' && rest != "" {
			out, i = append(out, rest[0]&0x1f), i+2
		} else {
			out = append(out, '\\')
		}
	}
	value, _, _ := strings.Cut(string(out), "\x00")
	return value
}

func leadingNumber(s string, base, maxDigits int) (value uint64, size int) {
	for size = min(maxDigits, len(s)); size > 0; size-- {
		if n, err := strconv.ParseUint(s[:size], base, 32); err == nil {
			return n, size
		}
	}
	return 0, 0
}

const alphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

func onlyOf(s, alphabet string) bool { return s != "" && strings.Trim(s, alphabet) == "" }

func quote(s string) string {
	if onlyOf(s, alphanumeric+"_-+.,/:@%") {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

func collapse(s string) string { return strings.Join(strings.Fields(s), " ") }
