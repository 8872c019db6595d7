// Package starlark runs the part of Starlark that files of rules use: strings, integers, lists, tuples, dictionaries,
// loops, conditions and functions. Anything else is an error that names its line, and is never passed over.
//
// It takes only the parser from go.starlark.net. That library's interpreter reserves 4 GB of address space whenever the
// program starts, for every command and in every sandbox.
package starlark

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.starlark.net/syntax"
)

// These end a file that runs or grows for ever. A step is an expression, a statement, or one item or byte of a result.
const (
	maxSteps = 5_000_000
	maxDepth = 200
)

// A Value is nil for None, a bool, an int, a string, a *[List], or of a type that only this package knows.
type Value any

// A List is a list or a tuple.
type List struct {
	Items   []Value
	isTuple bool
}

// A dict keeps its keys in the order of their arrival.
type dict struct{ keys, values []Value }

// A Function can be called from a file.
type Function struct {
	// Parameters are its names for the arguments. One that ends in "?" may be left out, and is then None.
	Parameters []string
	Call       func(args []Value) (Value, error)

	defaults map[string]Value
}

type scope struct {
	names map[string]Value
	outer *scope
}

func (s *scope) inner() *scope { return &scope{map[string]Value{}, s} }

type lineError struct {
	line int32
	err  error
}

func (e *lineError) Error() string { return fmt.Sprintf("line %d: %v", e.line, e.err) }
func (e *lineError) Unwrap() error { return e.err }

// at adds a node's line to an error that has none.
func at(node syntax.Node, err error) error {
	if _, placed := errors.AsType[*lineError](err); placed || err == nil {
		return err
	}
	return &lineError{syntax.Start(node).Line, err}
}

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s is not supported here; write the rule without it", fmt.Sprintf(format, args...))
}

type machine struct{ steps, depth int }

func (m *machine) spend(steps int) error {
	m.steps += steps
	if m.steps > maxSteps || m.depth > maxDepth {
		return errors.New("too many steps")
	}
	return nil
}

// Run runs a file, which can reach nothing but the functions.
func Run(text string, functions map[string]*Function) error {
	file, err := new(syntax.FileOptions).Parse("", text, 0)
	if failed, ok := errors.AsType[syntax.Error](err); ok {
		return fmt.Errorf("line %d: %s; if that is an f-string or a type, which Codex adds to Starlark, write it without", failed.Pos.Line, failed.Msg)
	} else if err != nil {
		return err
	}
	m := &machine{}
	given := &scope{names: m.builtins()}
	for name, function := range functions {
		given.names[name] = function
	}
	end, err := m.block(file.Stmts, given.inner())
	if err == nil && end.by != 0 {
		return fmt.Errorf("%s stands outside a loop or function", end.by)
	}
	return err
}

// An exit says how a block ended: by BREAK, CONTINUE or RETURN, or else by 0.
type exit struct {
	by     syntax.Token
	result Value
}

func (m *machine) block(statements []syntax.Stmt, s *scope) (exit, error) {
	for _, statement := range statements {
		if end, err := m.statement(statement, s); err != nil || end.by != 0 {
			return end, at(statement, err)
		}
	}
	return exit{}, m.spend(len(statements))
}

func (m *machine) statement(statement syntax.Stmt, s *scope) (end exit, err error) {
	switch n := statement.(type) {
	case *syntax.ExprStmt:
		_, err = m.eval(n.X, s)
	case *syntax.AssignStmt:
		err = m.assignment(n, s)
	case *syntax.DefStmt:
		s.names[n.Name.Name], err = m.define(n, s)
	case *syntax.IfStmt:
		condition, err := m.eval(n.Cond, s)
		if err != nil {
			return end, err
		}
		if isTrue(condition) {
			return m.block(n.True, s)
		}
		return m.block(n.False, s)
	case *syntax.ForStmt:
		return m.loop(n.Vars, n.X, s, func() (exit, error) { return m.block(n.Body, s) })
	case *syntax.BranchStmt:
		if n.Token != syntax.PASS {
			end.by = n.Token
		}
	case *syntax.ReturnStmt:
		end.by = syntax.RETURN
		if n.Result != nil {
			end.result, err = m.eval(n.Result, s)
		}
	default:
		err = unsupported("load or while")
	}
	return end, err
}

func (m *machine) loop(variables, over syntax.Expr, s *scope, body func() (exit, error)) (exit, error) {
	sequence, err := m.eval(over, s)
	if err != nil {
		return exit{}, err
	}
	items, err := m.itemsOf(sequence)
	if err != nil {
		return exit{}, err
	}
	for _, item := range items {
		if err := m.assign(variables, item, s); err != nil {
			return exit{}, err
		}
		if end, err := body(); err != nil || end.by == syntax.RETURN {
			return end, err
		} else if end.by == syntax.BREAK {
			break
		}
	}
	return exit{}, nil
}

func (m *machine) assignment(n *syntax.AssignStmt, s *scope) error {
	if n.Op == syntax.EQ {
		value, err := m.eval(n.RHS, s)
		if err != nil {
			return err
		}
		return m.assign(n.LHS, value, s)
	}
	if _, isName := n.LHS.(*syntax.Ident); !isName || n.Op != syntax.PLUS_EQ {
		return unsupported("this use of %s", n.Op)
	}
	sides, err := m.evalAll([]syntax.Expr{n.LHS, n.RHS}, s)
	if err != nil {
		return err
	}
	if list, ok := sides[0].(*List); ok && !list.isTuple {
		return m.extend(list, sides[1])
	}
	sum, err := m.operate(syntax.PLUS, sides[0], sides[1])
	if err != nil {
		return err
	}
	return m.assign(n.LHS, sum, s)
}

func (m *machine) assign(target syntax.Expr, value Value, s *scope) error {
	var targets []syntax.Expr
	switch n := target.(type) {
	case *syntax.Ident:
		s.names[n.Name] = value
		return nil
	case *syntax.ParenExpr:
		return m.assign(n.X, value, s)
	case *syntax.TupleExpr:
		targets = n.List
	case *syntax.ListExpr:
		targets = n.List
	default:
		return unsupported("assigning to an item or a field")
	}
	items, err := m.itemsOf(value)
	if err == nil && len(items) != len(targets) {
		return fmt.Errorf("%d values do not fit %d names", len(items), len(targets))
	}
	for i := 0; err == nil && i < len(items); i++ {
		err = m.assign(targets[i], items[i], s)
	}
	return err
}

func (m *machine) define(n *syntax.DefStmt, s *scope) (*Function, error) {
	f := &Function{defaults: map[string]Value{}}
	for _, parameter := range n.Params {
		name, initial := named(parameter)
		if plain, ok := parameter.(*syntax.Ident); ok {
			f.Parameters = append(f.Parameters, plain.Name)
			continue
		}
		if name == "" {
			return nil, unsupported("a parameter with * or **")
		}
		value, err := m.eval(initial, s)
		if err != nil {
			return nil, err
		}
		f.Parameters, f.defaults[name] = append(f.Parameters, name+"?"), value
	}
	f.Call = func(args []Value) (Value, error) {
		local := s.inner()
		for i, parameter := range f.Parameters {
			local.names[strings.TrimSuffix(parameter, "?")] = args[i]
		}
		end, err := m.block(n.Body, local)
		return end.result, err
	}
	return f, nil
}

// named splits name=value. For any other expression, the name is "".
func named(e syntax.Expr) (name string, value syntax.Expr) {
	if pair, ok := e.(*syntax.BinaryExpr); ok && pair.Op == syntax.EQ {
		if ident, ok := pair.X.(*syntax.Ident); ok {
			return ident.Name, pair.Y
		}
	}
	return "", e
}

func (m *machine) call(n *syntax.CallExpr, s *scope) (Value, error) {
	callee, err := m.eval(n.Fn, s)
	if err != nil {
		return nil, err
	}
	f, ok := callee.(*Function)
	if !ok {
		return nil, fmt.Errorf("this %s is not a function", TypeOf(callee))
	}
	args, given := make([]Value, len(f.Parameters)), make([]bool, len(f.Parameters))
	for i, arg := range n.Args {
		name, e := named(arg)
		if name != "" {
			i = slices.IndexFunc(f.Parameters, func(p string) bool { return strings.TrimSuffix(p, "?") == name })
		}
		if i < 0 || i >= len(args) || given[i] {
			return nil, fmt.Errorf("an argument is unknown or given twice; the function takes %q", f.Parameters)
		}
		if args[i], err = m.eval(e, s); err != nil {
			return nil, err
		}
		given[i] = true
	}
	for i, parameter := range f.Parameters {
		if name, optional := strings.CutSuffix(parameter, "?"); !given[i] && !optional {
			return nil, fmt.Errorf("the argument %s is missing", name)
		} else if !given[i] {
			args[i] = f.defaults[name]
		}
	}
	return f.Call(args)
}
