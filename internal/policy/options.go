package policy

import (
	"slices"
	"strings"
)

// A grammar lists a program's options, each between spaces. A name that ends in = takes a value,
// attached or as the next word, and one that ends in ? only an attached one.
type grammar string

func (g grammar) has(name string) bool { return strings.Contains(string(g), " "+name+" ") }

// An option is one that was given, without its dashes.
type option struct {
	name  string
	value word
}

// parsed is a command line read by a [grammar].
type parsed struct {
	options []option
	// starts are the places where the operands may begin. There are several if an option is unknown,
	// since it may or may not take the next word.
	starts []int
	known  bool
}

func (p parsed) find(names ...string) (option, bool) {
	for _, o := range slices.Backward(p.options) {
		if slices.Contains(names, o.name) {
			return o, true
		}
	}
	return option{}, false
}

func (p parsed) has(names ...string) bool {
	_, ok := p.find(names...)
	return ok
}

// parse reads options up to the first operand.
func (g grammar) parse(args []word) parsed {
	out := parsed{known: true}
	reached := make([]bool, len(args)+2)
	reached[0] = true
	for i := 0; i <= len(args); i++ {
		switch {
		case !reached[i]:
		case i == len(args) || len(args[i].text) < 2 || args[i].text[0] != '-':
			out.starts = append(out.starts, i)
		case args[i].text == "--":
			out.starts = append(out.starts, i+1)
		default:
			needsValue, known := g.read(args[i], &out.options)
			if needsValue && i+1 < len(args) {
				out.options[len(out.options)-1].value = args[i+1]
			}
			reached[i+1] = reached[i+1] || !needsValue
			reached[i+2] = needsValue || (!known && !strings.Contains(args[i].text, "="))
			out.known = out.known && known
		}
	}
	out.starts = slices.Compact(out.starts)
	return out
}

// read takes the options of one word.
func (g grammar) read(arg word, options *[]option) (needsValue, known bool) {
	attached := func(value string) word {
		return word{text: value, raw: value, source: quote(value), computed: arg.computed}
	}
	if long, ok := strings.CutPrefix(arg.text, "--"); ok {
		name, value, hasValue := strings.Cut(long, "=")
		*options = append(*options, option{name, attached(value)})
		known = len(name) > 1 && (g.has(name+"=") || g.has(name+"?") || (g.has(name) && !hasValue))
		return known && !hasValue && g.has(name+"="), known
	}
	known = true
	for i := 1; i < len(arg.text); i++ {
		name, rest := arg.text[i:i+1], arg.text[i+1:]
		if g.has(name+"=") || g.has(name+"?") {
			*options = append(*options, option{name, attached(rest)})
			return rest == "" && g.has(name+"="), known
		}
		if !g.has(name) {
			known = false
		} else if !slices.ContainsFunc(*options, func(o option) bool { return o.name == name }) {
			*options = append(*options, option{name: name})
		}
	}
	return false, known
}
