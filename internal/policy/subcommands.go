package policy

import (
	"slices"
	"strings"
)

// tool unwraps the programs that have subcommands, and those that run a package. None of them is harmless.
func (u unwrapper) tool(name string, f form) {
	f.harmless = false
	switch name {
	case "npx", "bunx":
		u.runner(f, npxOptions, false)
	case "uvx":
		u.runner(f, uvxOptions, false)
	case "npm":
		u.subcommand(f, npmOptions, "exec", "x")
	case "pnpm":
		u.subcommand(f, pnpmOptions, "exec", "dlx")
	case "yarn":
		u.subcommand(f, yarnOptions, "exec", "dlx")
	case "uv":
		u.subcommand(f, uvOptions, "run")
	case "poetry", "pipenv":
		u.subcommand(f, poetryOptions, "run")
	case "bundle":
		u.subcommand(f, noOptions, "exec")
	case "cargo":
		if len(f.words) > 2 && strings.HasPrefix(f.words[1].text, "+") {
			u.inner(f.with(slices.Concat(f.words[:1], f.words[2:]), false))
		}
		u.subcommand(f, cargoOptions)
	case "docker":
		u.subcommand(f, dockerOptions)
	case "kubectl":
		u.subcommand(f, kubectlOptions)
	case "make":
		u.subcommand(f, makeOptions)
	case "terraform":
		u.subcommand(f, noOptions)
	}
}

// subcommand takes off the options before a subcommand, and unwraps the subcommands that run a program.
func (u unwrapper) subcommand(f form, g grammar, runners ...string) {
	before := u.options(g, f.words[1:])
	for i, at := range before.starts {
		rest := f.words[1+at:]
		// A computed word after an unknown option is far more often its value than the subcommand.
		if len(rest) == 0 || (rest[0].computed && i < len(before.starts)-1) {
			continue
		}
		if at > 0 {
			u.record(f.with(slices.Concat(f.words[:1], rest), false))
		}
		if slices.ContainsFunc(runners, rest[0].is) {
			u.runner(f.with(rest, false), g, before.has("c", "shell-mode"))
		}
	}
}

// runner unwraps `npx` and similar programs. Their -c either takes shell text as its value, or makes the remaining
// words shell text.
func (u unwrapper) runner(f form, g grammar, shellMode bool) {
	p := u.options(g, f.words[1:])
	if g.has("c=") {
		u.textOption(f, p, "c", "call")
	}
	for _, start := range p.starts {
		words := f.words[1+start:]
		if g.has("c") && (shellMode || p.has("c", "shell-mode")) {
			u.runText(f, joined(words))
			continue
		}
		u.inner(f.with(words, false))
		if len(words) > 0 && !words[0].computed {
			if name, _, versioned := strings.Cut(words[0].text, "@"); versioned && name != "" {
				u.inner(f.with(slices.Concat([]word{fixedWord(name)}, words[1:]), false))
			}
		}
	}
}

func (u unwrapper) git(f form) {
	if len(f.words) < 2 {
		return
	}
	if !strings.HasPrefix(f.words[1].text, "-") {
		u.gitSubcommand(f.with(f.words, false))
		return
	}
	p := u.options(gitOptions, f.words[1:])
	harmless := p.known && !slices.ContainsFunc(p.options, func(o option) bool { return o.name != "C" && o.name != "no-pager" })
	for _, start := range p.starts {
		// With no subcommand the options are the command, as in `git --version`.
		if rest := f.words[1+start:]; len(rest) > 0 && start > 0 && u.err == nil {
			u.inner(f.with(slices.Concat(f.words[:1], rest), harmless))
		}
	}
}

// gitSubcommand unwraps the subcommands that run a command.
func (u unwrapper) gitSubcommand(f form) {
	switch words := f.words[1:]; {
	case len(words) < 2:
	case words[0].is("rebase"):
		for _, flag := range parseGit(f.words).flags {
			if slices.Contains(flag.names, "--exec") && flag.value.text != "" {
				u.runText(f, flag.value)
			}
		}
	case words[0].is("bisect") && words[1].is("run"):
		u.inner(f.with(words[2:], false))
	case words[0].is("submodule") && words[1].is("foreach"):
		for _, start := range u.options(foreachOptions, words[2:]).starts {
			if rest := words[2+start:]; len(rest) == 1 {
				u.runText(f, rest[0])
			} else {
				u.inner(f.with(rest, false))
			}
		}
	}
}
