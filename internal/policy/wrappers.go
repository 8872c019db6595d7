package policy

import (
	"slices"
	"strings"
)

// The options of the wrappers. A harmless wrapper lists only its harmless options, since any unknown option makes
// it not harmless.
const (
	timeoutOptions grammar = " k= s= v f p kill-after= signal= verbose foreground preserve-status "
	timeOptions    grammar = " p v q f= portability verbose quiet format= "
	niceOptions    grammar = " n= adjustment= 0 1 2 3 4 5 6 7 8 9 "
	stdbufOptions  grammar = " i= o= e= input= output= error= "
	commandOptions grammar = " p v V "
	execOptions    grammar = " c l a= "
	xargsOptions   grammar = " 0 a= d= E= e? I= i? L= l? n= o P= p r s= t x null arg-file= delimiter= eof? replace? max-lines? " +
		"max-args= open-tty max-procs= interactive no-run-if-empty max-chars= verbose exit show-limits "
	envOptions  grammar = " i 0 v u= C= S= a= ignore-environment null debug unset= chdir= split-string= argv0= "
	sudoOptions grammar = " A b B E H i k K n N P s S a= c= C= D= g= p= r= R= t= T= u= U= askpass background bell preserve-env? " +
		"set-home login non-interactive preserve-groups shell stdin chdir= group= host= prompt= chroot= user= "
	doasOptions   grammar = " n s L a= C= u= "
	setsidOptions grammar = " c f w ctty fork wait "
	flockOptions  grammar = " s x e u n o F w= E= c= shared exclusive unlock nonblock nb close no-fork verbose timeout= wait= " +
		"conflict-exit-code= command= "
	watchOptions grammar = " b c C d? e g n= p q= r t w x beep color no-color differences? errexit chgexit interval= precise " +
		"equexit= no-title no-wrap exec "
	npxOptions  grammar = " y q p= c= w= yes no no-install quiet package= call= workspace= "
	pnpmOptions grammar = " r w s c C= F= recursive workspace-root silent parallel shell-mode dir= filter= "
	uvOptions   grammar = " q v n m s p= w= quiet verbose frozen locked no-sync isolated active offline all-extras no-dev no-project " +
		"module script python= with= extra= group= package= project= directory= env-file= "
	gitOptions grammar = " C= c= p P no-pager paginate bare git-dir= work-tree= namespace= config-env= super-prefix= attr-source= " +
		"exec-path? no-replace-objects no-optional-locks no-lazy-fetch no-advice literal-pathspecs glob-pathspecs " +
		"noglob-pathspecs icase-pathspecs "
	npmOptions     grammar = " g s y q p= c= w= C= global silent quiet yes no workspaces package= call= workspace= prefix= registry= loglevel= "
	yarnOptions    grammar = " s q p= silent quiet verbose cwd= package= "
	uvxOptions             = uvOptions + "from= "
	poetryOptions  grammar = " q v n C= P= quiet verbose no-interaction directory= project= "
	cargoOptions   grammar = " q v C= Z= quiet verbose locked offline frozen color= config= "
	dockerOptions  grammar = " D c= H= l= debug config= context= host= log-level= "
	kubectlOptions grammar = " n= s= v= namespace= context= kubeconfig= cluster= user= server= as= "
	makeOptions    grammar = " B i k n s w C= f= I= always-make keep-going silent no-print-directory directory= file= "
	ioniceOptions  grammar = " t c= n= class= classdata= "
	tasksetOptions grammar = " a c all-tasks cpu-list "
	straceOptions  grammar = " c f q t T v y e= o= s= "
	xvfbOptions    grammar = " a e= f= n= s= auto-servernum server-args= "
	foreachOptions grammar = " q quiet recursive "
	noOptions      grammar = " "
)

func (u unwrapper) unwrap(name string, f form) {
	switch name {
	case "timeout":
		u.wrapper(f, timeoutOptions, 1, true)
	case "time":
		u.wrapper(f, timeOptions, 0, true)
	case "nice":
		u.wrapper(f, niceOptions, 0, true)
	case "nohup":
		u.wrapper(f, noOptions, 0, true)
	case "stdbuf":
		u.wrapper(f, stdbufOptions, 0, true)
	case "exec":
		u.wrapper(f, execOptions, 0, true)
	case "command":
		if !isLookup(f.words) {
			u.wrapper(f, commandOptions, 0, true)
		}
	case "builtin", "busybox":
		u.wrapper(f, noOptions, 0, false)
	case "doas":
		u.wrapper(f, doasOptions, 0, false)
	case "setsid":
		u.wrapper(f, setsidOptions, 0, false)
	case "env":
		u.env(f)
	case "sudo":
		u.assigning(f, u.options(sudoOptions, f.words[1:]), false)
	case "xargs":
		u.xargs(f)
	case "find":
		u.find(f)
	case "flock":
		u.flock(f)
	case "watch":
		u.watch(f)
	case "ionice":
		u.wrapper(f, ioniceOptions, 0, false)
	case "taskset":
		u.wrapper(f, tasksetOptions, 1, false)
	case "strace":
		u.wrapper(f, straceOptions, 0, false)
	case "xvfb-run":
		u.wrapper(f, xvfbOptions, 0, false)
	case "su":
		u.su(f)
	case "trap":
		u.trap(f)
	case "git":
		u.git(f)
	case "eval":
		u.eval(f)
	case "source", ".":
		if len(f.words) > 1 {
			u.runInput(f.with(f.words, false), openInput(f.words[1], u.scope.input))
		}
	case "sh", "bash", "dash":
		u.shell(f)
	case "zsh", "ksh", "mksh", "ash": // parsed as bash, which is close enough for deny and ask rules, but not for allow rules
		u.shell(f.with(f.words, false))
	default:
		u.tool(name, f)
	}
}

// isLookup reports whether the words are `command -v`, which runs nothing.
func isLookup(words []word) bool {
	p := commandOptions.parse(words[1:])
	return p.known && p.has("v", "V")
}

// options reads a program's options. The words are read again for each further place where the operands may begin,
// so that work is counted here in advance.
func (u unwrapper) options(g grammar, args []word) parsed {
	const wordCost = 16
	p, size := g.parse(args), 0
	for _, arg := range args {
		size += wordCost + len(arg.text)
	}
	if !u.spend(len(args) + size*max(len(p.starts)-1, 0)) {
		p.starts = nil
	}
	return p
}

// wrapper unwraps a program that takes options, a number of operands, and then a command.
func (u unwrapper) wrapper(f form, g grammar, operands int, harmless bool) {
	args := f.words[1:]
	p := u.options(g, args)
	for _, start := range p.starts {
		if start+operands < len(args) {
			u.inner(f.with(args[start+operands:], harmless && p.known))
		} else if start < len(args) && args[start].splits {
			u.part.unknown = "the command's name is computed at run time"
		}
	}
}

func (u unwrapper) env(f form) {
	args := f.words[1:]
	p := u.options(envOptions, args)
	if o, ok := p.find("S", "split-string"); ok && len(p.starts) > 0 {
		text := o.value
		text.text = "env " + text.text + " " + sources(args[p.starts[0]:])
		u.runText(f.with(f.words, false), text)
		return
	}
	u.assigning(f, p, p.known && len(p.options) == 0)
}

// assigning unwraps a program that takes NAME=value words before its command.
func (u unwrapper) assigning(f form, p parsed, harmless bool) {
	for _, start := range p.starts {
		args := f.words[1+start:]
		if len(args) > 0 && args[0].is("-") { // env's old spelling of -i
			args, harmless = args[1:], false
		}
		n := slices.IndexFunc(args, func(w word) bool { _, ok := w.variable(); return !ok })
		if n >= 0 {
			inner := f.with(args[n:], harmless)
			inner.assigns = slices.Concat(f.assigns, args[:n])
			u.inner(inner)
		}
	}
}

func (u unwrapper) xargs(f form) {
	p := u.options(xargsOptions, f.words[1:])
	replace, replaces := p.find("I", "i", "replace")
	if replaces && replace.value.computed {
		u.part.unknown = runsComputed
	}
	u.scope.input = nil // xargs reads it itself
	for _, start := range p.starts {
		words := f.words[1+start:]
		switch {
		case len(words) == 0 || u.err != nil:
			continue
		case replaces && replace.value.text == "":
			words = fill(words, "{}")
		case replaces:
			words = fill(words, replace.value.text)
		}
		// A later -L or -n cancels -I, and the words are appended after all.
		last, _ := p.find("I", "i", "replace", "L", "l", "max-lines", "n", "max-args")
		if appends := !replaces || (last.name != replace.name && !last.value.is("1")); appends && !words[len(words)-1].fromXargs {
			words = append(slices.Clip(words), word{text: computedMark, raw: "…", computed: true, splits: true, fromXargs: true})
		}
		u.inner(f.with(words, p.known))
	}
}

// fill marks the words that hold a placeholder as computed.
func fill(words []word, placeholder string) []word {
	words = slices.Clone(words)
	for i, w := range words {
		if first := strings.Index(w.text, placeholder); first >= 0 && !w.computed {
			words[i].text = w.text[:first] + computedMark + w.text[strings.LastIndex(w.text, placeholder)+len(placeholder):]
			words[i].computed, words[i].hasPlaceholder = true, true
		}
	}
	return words
}

func (u unwrapper) find(f form) {
	for i := 1; i < len(f.words); i++ {
		if w := f.words[i]; !w.is("-exec") && !w.is("-execdir") && !w.is("-ok") && !w.is("-okdir") {
			continue
		}
		start := i + 1
		for i = start; i < len(f.words); i++ {
			if f.words[i].is(";") || (f.words[i].is("+") && f.words[i-1].raw == "{}") {
				break
			}
		}
		u.inner(f.with(fill(f.words[start:i], "{}"), false))
	}
}

func (u unwrapper) flock(f form) {
	args := f.words[1:]
	p := u.options(flockOptions, args)
	u.textOption(f, p, "c", "command")
	for _, start := range p.starts {
		switch rest := args[min(start+1, len(args)):]; {
		case len(rest) > 1 && (rest[0].is("-c") || rest[0].is("--command")):
			u.runText(f.with(f.words, false), rest[1])
		case len(rest) > 0 && rest[0].is("--"):
			u.inner(f.with(rest[1:], false))
		default:
			u.inner(f.with(rest, false))
		}
	}
}

// watch hands its words, joined, to a shell.
func (u unwrapper) watch(f form) {
	p := u.options(watchOptions, f.words[1:])
	for _, start := range p.starts {
		words := f.words[1+start:]
		if text := joined(words); p.has("x", "exec") || (text.computed && !text.hasPlaceholder) {
			u.inner(f.with(words, false))
		} else {
			u.runText(f.with(f.words, false), text)
		}
	}
}

// textOption unwraps an option whose value is shell text.
func (u unwrapper) textOption(f form, p parsed, names ...string) {
	if o, ok := p.find(names...); ok {
		u.runText(f.with(f.words, false), o.value)
	}
}

// su takes options after its operands too.
func (u unwrapper) su(f form) {
	for i, w := range f.words {
		if (w.is("-c") || w.is("--command")) && i+1 < len(f.words) {
			u.runText(f.with(f.words, false), f.words[i+1])
		} else if value, ok := strings.CutPrefix(w.text, "--command="); ok {
			u.runText(f.with(f.words, false), word{text: value, computed: w.computed})
		}
	}
}

// trap treats expansions in its text as ordinary words, since they are usually ids and paths, as in `trap "kill
// $pid" EXIT`.
func (u unwrapper) trap(f form) {
	args := f.words[1:]
	if len(args) > 0 && args[0].is("--") {
		args = args[1:]
	}
	if len(args) > 1 {
		u.runText(f.with(f.words, false), word{text: args[0].raw})
	}
}
