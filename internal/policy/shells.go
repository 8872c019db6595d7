package policy

import (
	"slices"
	"strings"
)

// shellFlags is what a shell's own options say.
type shellFlags struct {
	command  bool // -c
	stdin    bool // -s
	exits    bool // it prints something and runs nothing
	unusual  bool // an option may make it run more than its text, or read it differently
	operands []word
}

func parseShellFlags(args []word) shellFlags {
	var s shellFlags
	for len(args) > 0 && strings.IndexAny(args[0].text, "-+") == 0 {
		arg, values := args[0].text, 0
		args = args[1:]
		switch {
		case arg == "-" || arg == "--":
			s.operands = args
			return s
		case arg == "--version" || arg == "--help":
			s.exits = true
		case arg == "--rcfile" || arg == "--init-file":
			s.unusual, values = true, 1
		case strings.HasPrefix(arg, "--"):
			s.unusual = s.unusual || (arg != "--login" && arg != "--norc" && arg != "--noprofile" && arg != "--posix")
		default:
			s.command = s.command || strings.Contains(arg, "c")
			s.stdin = s.stdin || strings.Contains(arg, "s")
			s.unusual = s.unusual || !onlyOf(arg[1:], "cslefnuvxoCE")
			values = strings.Count(arg, "o") + strings.Count(arg, "O")
		}
		args = args[min(values, len(args)):]
	}
	s.operands = args
	return s
}

func (u unwrapper) shell(f form) {
	s := parseShellFlags(f.words[1:])
	f = f.with(f.words, !s.unusual)
	switch {
	case s.exits:
	case s.command && len(s.operands) > 0:
		u.runText(f, s.operands[0])
	case s.command:
	case s.stdin || len(s.operands) == 0:
		u.runInput(f, u.scope.input)
	case s.operands[0].fromXargs: // xargs may add -c as well as a file
		u.part.unknown = runsComputed
	default:
		u.runInput(f, openInput(s.operands[0], u.scope.input))
	}
}

func (u unwrapper) eval(f form) {
	args := f.words[1:]
	if len(args) > 0 && args[0].is("--") {
		args = args[1:]
	}
	u.runText(f, joined(args))
}

// joined returns words as the one text that eval makes of them.
func joined(words []word) word {
	if last := len(words) - 1; last >= 0 && words[last].fromXargs {
		text := joined(words[:last])
		text.computed, text.hasPlaceholder = true, text.hasPlaceholder || !text.computed
		return text
	}
	unseen := slices.ContainsFunc(words, func(w word) bool { return w.computed && !w.hasPlaceholder })
	computed := slices.ContainsFunc(words, isComputed)
	return word{text: texts(words), raw: raws(words), computed: computed, hasPlaceholder: computed && !unseen}
}

func (u unwrapper) runInput(f form, in *input) {
	switch {
	case in == nil:
	case in.unknown != "":
		u.part.unknown = in.unknown
	case in.read:
		u.part.unknown = "the shell reads what another has left of its input"
	default:
		in.read, u.scope.input = true, nil
		u.runText(f, word{text: in.text})
	}
}

// runText analyses the text that a form hands to a shell.
func (u unwrapper) runText(f form, text word) {
	if text.computed {
		u.part.unknown = runsComputed
		if !text.hasPlaceholder {
			return
		}
		text.text, f.harmless = text.raw, false // the text around a placeholder is known, so deny rules apply to it
	}
	if f.harmless {
		u.part.shellForm = &f
	}
	sc := u.scope
	sc.shell, sc.prefix = u.part, f.assigns
	u.nested(func() { u.line(text.text, sc) })
}
