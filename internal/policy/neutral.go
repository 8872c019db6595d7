package policy

import (
	"slices"
	"strings"
)

// HarmlessEnv reports whether a command that sets this variable still matches the allow rule for the bare command.
func (r Rules) HarmlessEnv(name string) bool {
	switch name {
	case "CI", "NODE_ENV", "DEBUG", "TERM", "TZ", "LANG", "NO_COLOR", "GOOS", "GOARCH", "CGO_ENABLED", "RUST_LOG":
		return true
	}
	return strings.HasPrefix(name, "LC_") || slices.ContainsFunc(r.SafeEnv, func(p string) bool { return wildcard(p, name) })
}

func (l *layer) harmlessAssign(w word) bool { return l.HarmlessEnv(assignedName(w)) }

func (l *layer) allHarmless(assigns []word) bool { return all(assigns, l.harmlessAssign) }

func assignedName(w word) string {
	name, _, _ := strings.Cut(w.text, "=")
	return strings.TrimSuffix(name, "+")
}

// neutralAssign reports whether a word, NAME or NAME=value, sets a variable that programs leave alone.
func (l *layer) neutralAssign(w word) bool {
	name := assignedName(w)
	return onlyOf(name, alphanumeric+"_") && (l.HarmlessEnv(name) || (name == strings.ToLower(name) && !affectsPrograms(name)))
}

// affectsPrograms reports whether a variable is known to change what later commands run or connect to. Setting such
// a variable through `for` or `read` is judged as an assignment. Other names need no rule there.
func affectsPrograms(name string) bool {
	lower := strings.ToLower(name)
	return name == "PATH" || name == "BASH_ENV" || strings.HasPrefix(name, "LD_") ||
		strings.HasSuffix(lower, "_proxy") || strings.HasPrefix(lower, "npm_config_")
}

// neutral reports whether a command only changes the shell's own state, as `cd` does, and so needs no rule.
func (l *layer) neutral(p *part) bool {
	return slices.ContainsFunc(p.forms, func(f form) bool {
		own := f.assigns[p.inherited:]
		if len(f.words) == 0 {
			return all(own, l.neutralAssign)
		}
		if f.words[0].is("read") { // IFS= read splits that one line, and changes nothing after it
			own = slices.DeleteFunc(slices.Clone(own), func(w word) bool { return assignedName(w) == "IFS" })
		}
		return f.harmless && l.allHarmless(own) && l.neutralWords(f.words)
	})
}

func (l *layer) neutralWords(words []word) bool {
	switch args := words[1:]; words[0].text {
	case "cd", "pushd", "popd", "pwd", "true", "false", ":", "test", "[", "[[", "((", "exit", "wait", "break", "continue", "return", "shift":
		return true
	case "read":
		return all(args, func(w word) bool { return !affectsPrograms(w.text) || l.HarmlessEnv(w.text) })
	case "command":
		return isLookup(words)
	case "set":
		return onlySetOptions(args)
	case "export", "declare", "local", "readonly", "typeset":
		// Other options print, export functions, or make one name stand for another.
		for len(args) > 0 && strings.HasPrefix(args[0].text, "-") && onlyOf(args[0].text[1:], "-aAgilrux") {
			args = args[1:]
		}
		return len(args) > 0 && all(args, l.neutralAssign)
	}
	return false
}

func onlySetOptions(args []word) bool {
	for i := 0; i < len(args); i++ {
		arg := args[i].text
		if strings.IndexAny(arg, "-+") != 0 || !onlyOf(arg[1:], alphanumeric) {
			return false
		}
		if strings.Contains(arg, "o") && i+1 < len(args) && !args[i+1].computed {
			i++
		}
	}
	return len(args) > 0
}

func all[T any](list []T, ok func(T) bool) bool {
	return !slices.ContainsFunc(list, func(v T) bool { return !ok(v) })
}
