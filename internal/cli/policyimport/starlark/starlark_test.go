package starlark_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	reference "go.starlark.net/starlark"
	"go.starlark.net/syntax"

	"sandbox-mcp/internal/cli/policyimport/starlark"
)

func run(text string) (said []string, err error) {
	err = starlark.Run(text, map[string]*starlark.Function{"say": {Parameters: []string{"x"}, Call: func(args []starlark.Value) (starlark.Value, error) {
		said = append(said, fmt.Sprint(args[0]))
		return true, nil
	}}})
	return said, err
}

func TestAgreesWithTheReferenceInterpreter(t *testing.T) {
	for _, text := range []string{
		`[say(a + b) for a in ["x", "y"] if a != "x" or True for b in ("1", "2") if b not in ["2"]]`,
		"for k, (a, b) in {'p': (1, 2), 'q': [3, 4]}.items():\n  say('%s %d' % (k, a * b - -1))",
		"def f(a, b = 'd'):\n  for i in range(1, 9):\n    if i < 3:\n      continue\n    elif i >= 5:\n      break\n    say(i)\n  return a + b\nsay(f('x'))\nsay(f(b = 'y', a = 'z'))",
		"a = ['x']\nb = a\nb += ('y',)\na.append('z')\na.extend(list(b))\nsay('-'.join(b))\nsay(len(b * 2))\nsay(b[-1])",
		"a = ('x',)\nb = a\nb += ('y',)\nsay(len(a))\nsay('same' if a == ['x'] else 'other')\nsay('' or 0 or [] or 'last')",
		"for w in ' git  push '.split() + 'a,,b'.split(','):\n  say('<{}{}>'.format(w, 1))\n  say(1 if w.startswith('g') or not w.endswith('h') and 'a' in w else 0)",
		"x = 'outer'\n[x for x in [1]]\ndef f():\n  x = 'inner'\nf()\nsay(x)\nd = {'k': 1}\nsay(d['k'])\nsay(str(d.values()[0]) + d.keys()[0])",
	} {
		var want []string
		say := reference.NewBuiltin("say", func(_ *reference.Thread, _ *reference.Builtin, args reference.Tuple, _ []reference.Tuple) (reference.Value, error) {
			word, ok := reference.AsString(args[0])
			if !ok {
				word = args[0].String()
			}
			want = append(want, word)
			return reference.True, nil
		})
		_, err := reference.ExecFileOptions(&syntax.FileOptions{TopLevelControl: true, GlobalReassign: true}, &reference.Thread{}, "", text, reference.StringDict{"say": say})
		require.NoError(t, err, text)
		said, err := run(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, said, text)
	}
}

func TestNothingIsPassedOver(t *testing.T) {
	for text, want := range map[string]string{
		"\nsay('a'.upper())":                     "line 2: string.upper is not supported",
		"say([1][0:1])":                          "slice",
		"say({k: 1 for k in []})":                "dictionary comprehension",
		"say(*[1])":                              "not supported",
		"say(1, x = 2)":                          "given twice",
		"say()":                                  "missing",
		"say(nothing)":                           "not defined",
		"say('%r' % 1)":                          "not supported",
		"say([][0])":                             "no such item",
		"break":                                  "outside a loop",
		"def f():\n  f()\nf()":                   "too many steps",
		"a = []\na.append(a)\nsay(a == a)":       "too many steps",
		"s = 'x'\nfor i in range(99):\n  s += s": "too many steps",
		"say([1] * 2000000000)":                  "too many steps",
	} {
		_, err := run(text)
		assert.ErrorContains(t, err, want, text)
	}
}
