package starlark

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"go.starlark.net/syntax"
)

func (m *machine) eval(e syntax.Expr, s *scope) (Value, error) {
	m.depth++
	defer func() { m.depth-- }()
	if err := m.spend(1); err != nil {
		return nil, at(e, err)
	}
	value, err := m.expression(e, s)
	return value, at(e, err)
}

func (m *machine) evalAll(expressions []syntax.Expr, s *scope) (values []Value, _ error) {
	for _, e := range expressions {
		value, err := m.eval(e, s)
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

func (m *machine) expression(e syntax.Expr, s *scope) (Value, error) {
	switch n := e.(type) {
	case *syntax.Literal:
		if number, ok := n.Value.(int64); ok {
			return integer(number)
		} else if n.Token == syntax.STRING {
			return n.Value, nil
		}
		return nil, unsupported("%s", n.Raw)
	case *syntax.Ident:
		for ; s != nil; s = s.outer {
			if value, ok := s.names[n.Name]; ok {
				return value, nil
			}
		}
		return nil, fmt.Errorf("%s is not defined, or not supported here", n.Name)
	case *syntax.ParenExpr:
		return m.eval(n.X, s)
	case *syntax.ListExpr:
		items, err := m.evalAll(n.List, s)
		return &List{Items: items}, err
	case *syntax.TupleExpr:
		items, err := m.evalAll(n.List, s)
		return &List{Items: items, isTuple: true}, err
	case *syntax.DictExpr:
		return m.dictionary(n, s)
	case *syntax.Comprehension:
		if n.Curly {
			return nil, unsupported("a dictionary comprehension")
		}
		list := &List{}
		return list, m.comprehend(n.Body, n.Clauses, s.inner(), list)
	case *syntax.CondExpr:
		condition, err := m.eval(n.Cond, s)
		if err != nil {
			return nil, err
		}
		if isTrue(condition) {
			return m.eval(n.True, s)
		}
		return m.eval(n.False, s)
	case *syntax.UnaryExpr:
		return m.unary(n, s)
	case *syntax.BinaryExpr:
		return m.binary(n, s)
	case *syntax.IndexExpr:
		sides, err := m.evalAll([]syntax.Expr{n.X, n.Y}, s)
		if err != nil {
			return nil, err
		}
		return m.index(sides[0], sides[1])
	case *syntax.DotExpr:
		receiver, err := m.eval(n.X, s)
		if err != nil {
			return nil, err
		}
		return m.method(receiver, n.Name.Name)
	case *syntax.CallExpr:
		return m.call(n, s)
	default:
		return nil, unsupported("a slice or a lambda")
	}
}

// integer keeps numbers so small that no operation on two of them overflows.
func integer(n int64) (Value, error) {
	if n < math.MinInt32 || n > math.MaxInt32 {
		return nil, unsupported("a number of this size")
	}
	return int(n), nil
}

func (m *machine) dictionary(n *syntax.DictExpr, s *scope) (Value, error) {
	d := &dict{}
	for _, e := range n.List {
		entry, _ := e.(*syntax.DictEntry) // The parser puts nothing else here.
		pair, err := m.evalAll([]syntax.Expr{entry.Key, entry.Value}, s)
		if err != nil {
			return nil, err
		}
		if i, err := m.find(d.keys, pair[0]); err != nil || i >= 0 {
			return nil, cmp.Or(err, errors.New("a key is given twice"))
		}
		d.keys, d.values = append(d.keys, pair[0]), append(d.values, pair[1])
	}
	return d, nil
}

func (m *machine) comprehend(body syntax.Expr, clauses []syntax.Node, s *scope, into *List) error {
	if len(clauses) == 0 {
		item, err := m.eval(body, s)
		into.Items = append(into.Items, item)
		return err
	}
	rest := func() (exit, error) { return exit{}, m.comprehend(body, clauses[1:], s, into) }
	var err error
	switch clause := clauses[0].(type) {
	case *syntax.ForClause:
		_, err = m.loop(clause.Vars, clause.X, s, rest)
	case *syntax.IfClause:
		var condition Value
		if condition, err = m.eval(clause.Cond, s); err == nil && isTrue(condition) {
			_, err = rest()
		}
	}
	return err
}

func (m *machine) unary(n *syntax.UnaryExpr, s *scope) (Value, error) {
	if n.Op != syntax.NOT && n.Op != syntax.MINUS {
		return nil, unsupported("this use of %s", n.Op)
	}
	x, err := m.eval(n.X, s)
	if err != nil || n.Op == syntax.NOT {
		return !isTrue(x), err
	}
	return m.operate(syntax.MINUS, 0, x)
}

func (m *machine) binary(n *syntax.BinaryExpr, s *scope) (Value, error) {
	x, err := m.eval(n.X, s)
	if err != nil || n.Op == syntax.AND && !isTrue(x) || n.Op == syntax.OR && isTrue(x) {
		return x, err
	}
	y, err := m.eval(n.Y, s)
	if err != nil || n.Op == syntax.AND || n.Op == syntax.OR {
		return y, err
	}
	return m.operate(n.Op, x, y)
}

func (m *machine) operate(op syntax.Token, x, y Value) (Value, error) {
	switch op {
	case syntax.EQL, syntax.NEQ:
		same, err := m.equal(x, y)
		return same == (op == syntax.EQL), err
	case syntax.IN, syntax.NOT_IN:
		found, err := m.contains(y, x)
		return found == (op == syntax.IN), err
	default:
	}
	switch x := x.(type) {
	case int:
		if y, ok := y.(int); ok {
			return arithmetic(op, int64(x), int64(y))
		}
	case string:
		if op == syntax.PERCENT {
			return m.interpolate(x, y)
		}
		if y, ok := y.(string); ok && op == syntax.PLUS {
			return x + y, m.spend(len(x) + len(y))
		}
	case *List:
		if y, ok := y.(*List); ok && op == syntax.PLUS && x.isTuple == y.isTuple {
			return &List{slices.Concat(x.Items, y.Items), x.isTuple}, m.spend(len(x.Items) + len(y.Items))
		}
		if times, ok := y.(int); ok && op == syntax.STAR {
			if err := m.spend(len(x.Items) * max(times, 0)); err != nil {
				return nil, err
			}
			return &List{slices.Repeat(x.Items, max(times, 0)), x.isTuple}, nil
		}
	}
	return nil, unsupported("%s %s %s", TypeOf(x), op, TypeOf(y))
}

func arithmetic(op syntax.Token, x, y int64) (Value, error) {
	switch op {
	case syntax.PLUS:
		return integer(x + y)
	case syntax.MINUS:
		return integer(x - y)
	case syntax.STAR:
		return integer(x * y)
	case syntax.LT:
		return x < y, nil
	case syntax.LE:
		return x <= y, nil
	case syntax.GT:
		return x > y, nil
	case syntax.GE:
		return x >= y, nil
	default:
		return nil, unsupported("int %s int", op)
	}
}

func (m *machine) equal(x, y Value) (bool, error) {
	m.depth++ // A list can hold itself.
	defer func() { m.depth-- }()
	if _, ok := x.(*dict); ok {
		return false, unsupported("comparing a dict")
	}
	a, isList := x.(*List)
	b, bothLists := y.(*List)
	if err := m.spend(1); err != nil || !isList || !bothLists {
		return x == y, err
	}
	same := a.isTuple == b.isTuple && len(a.Items) == len(b.Items)
	for i := 0; same && i < len(a.Items); i++ {
		var err error
		if same, err = m.equal(a.Items[i], b.Items[i]); err != nil {
			return false, err
		}
	}
	return same, nil
}

// find returns the index of a value, or -1.
func (m *machine) find(items []Value, wanted Value) (int, error) {
	for i, item := range items {
		if same, err := m.equal(item, wanted); same || err != nil {
			return i, err
		}
	}
	return -1, nil
}

func (m *machine) contains(whole, part Value) (bool, error) {
	text, isText := whole.(string)
	if part, ok := part.(string); ok && isText {
		return strings.Contains(text, part), m.spend(len(text))
	}
	items, err := m.itemsOf(whole)
	if err != nil {
		return false, err
	}
	i, err := m.find(items, part)
	return i >= 0, err
}

func (m *machine) index(whole, key Value) (Value, error) {
	switch whole := whole.(type) {
	case *List:
		if i, ok := key.(int); ok && -len(whole.Items) <= i && i < len(whole.Items) {
			return whole.Items[(i+len(whole.Items))%len(whole.Items)], nil
		}
	case *dict:
		if i, err := m.find(whole.keys, key); err != nil {
			return nil, err
		} else if i >= 0 {
			return whole.values[i], nil
		}
	default:
		return nil, unsupported("an index into a %s", TypeOf(whole))
	}
	return nil, fmt.Errorf("this %s has no such item", TypeOf(whole))
}
