package policy

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

const forceWithLease = "--force-with-lease"

// A gitCommand is a call of git, read as git reads it, so that all spellings of a flag are the same to a rule.
type gitCommand struct {
	head       []word // git, its own options and the subcommand
	subcommand string
	options    gitOptionList
	gitArguments
}

// gitArguments are the words after a subcommand.
type gitArguments struct {
	flags    []gitFlag
	operands []word
	messages []gitMessage
}

// A gitFlag is one flag that was given.
type gitFlag struct {
	names []string // what it stands for, such as --delete and --force for branch -D
	value word
}

// A gitMessage is the place of a word that git certainly takes as a message.
type gitMessage struct {
	index  int // among the arguments
	offset int // where the message starts in the word, as after --message=
}

// gitHead returns the number of words up to and including the subcommand, or 0 if that is not certain.
func gitHead(words []word) (int, parsed) {
	if len(words) < 2 || !words[0].is("git") {
		return 0, parsed{}
	}
	own := gitOptions.parse(words[1:])
	if !own.known || len(own.starts) != 1 || own.starts[0]+2 > len(words) {
		return 0, own
	}
	return own.starts[0] + 2, own
}

// parseGit returns nil unless the words are git with a subcommand.
func parseGit(words []word) *gitCommand {
	n, own := gitHead(words)
	if n == 0 {
		return nil
	}
	c := &gitCommand{head: words[:n], subcommand: words[n-1].text}
	args := words[n:]
	if len(args) > 0 {
		// A second word, as in `worktree remove`, selects the options, and stays among the operands.
		second := args[0].text
		if c.subcommand == "stash" && strings.HasPrefix(second, "-") {
			second = "push"
		}
		c.options = gitOptionsOf(c.subcommand + " " + second)
	}
	if c.options == nil {
		c.options = gitOptionsOf(c.subcommand)
	}
	c.gitArguments = c.parse(args)
	for i, flag := range c.flags {
		for _, name := range flag.names {
			c.flags[i].names = append(c.flags[i].names, gitImplied(c.subcommand, name)...)
		}
	}
	for _, o := range own.options {
		if (o.name == "c" || o.name == "config-env") && strings.HasPrefix(strings.ToLower(o.value.text), "core.hookspath=") {
			c.flags = append(c.flags, gitFlag{names: []string{"--no-verify"}})
		}
	}
	return c
}

// parse reads the arguments of this command, or those of a pattern that is compared with it.
//
// An unknown option may take the next word as its value, and a computed word may be such an option. After either,
// no word is certain to be a value or to end the options, so each later word that looks like a flag counts as one.
func (c *gitCommand) parse(args []word) gitArguments {
	var out gitArguments
	certain, ended := true, false
	for i := 0; i < len(args); i++ {
		arg := args[i]
		switch {
		case ended || len(arg.text) < 2 || arg.text[0] != '-':
			c.addOperand(&out, arg)
			certain = certain && !arg.splits && !strings.HasPrefix(arg.text, computedMark)
			continue
		case arg.is("--") || arg.is("--end-of-options"):
			ended = certain
			continue
		}
		offset, known := c.addFlags(&out, arg)
		certain = certain && known && !arg.splits
		last, at := &out.flags[len(out.flags)-1], gitMessage{i, offset}
		switch {
		case offset == noValue:
			continue
		case offset != nextWord:
			last.value = word{text: arg.text[offset:], computed: arg.computed}
			// If the value turns out empty, as in -m"$x", a short flag takes the next word.
			certain = certain && (last.value.text != computedMark || arg.text[offset-1] == '=')
		case i+1 < len(args):
			last.value, at = args[i+1], gitMessage{i + 1, 0}
			certain = certain && !last.value.splits
			if certain {
				i++
			}
		default:
			continue
		}
		if certain && slices.Equal(last.names, []string{"--message"}) {
			out.messages = append(out.messages, at)
		}
	}
	return out
}

// These stand in for the offset of a flag's value in its word.
const (
	noValue  = -1
	nextWord = -2
)

// addFlags adds the flags of one word. It returns where the value of the last one is, and whether git's reading of
// the word is known.
func (c *gitCommand) addFlags(out *gitArguments, arg word) (offset int, known bool) {
	add := func(options ...gitOption) {
		var names []string
		for _, o := range options {
			if synonyms := gitSynonyms(c.subcommand, o.name()); synonyms != nil {
				names = append(names, synonyms...)
			} else {
				names = append(names, o.name())
			}
		}
		out.flags = append(out.flags, gitFlag{names: names})
	}
	if strings.HasPrefix(arg.text, "--") {
		name, _, attached := strings.Cut(arg.text, "=")
		found := c.options.findLong(name)
		known = len(found) == 1
		if len(found) == 0 {
			found = []gitOption{{long: name}}
		}
		add(found...)
		switch {
		case attached && !strings.Contains(name, computedMark):
			return len(name) + 1, known
		case found[0].value == "=":
			return nextWord, known
		}
		return noValue, known
	}
	known = true
	var seen [256]bool
	for i := 1; i < len(arg.text); i++ {
		letter := arg.text[i]
		if seen[letter] {
			continue
		}
		seen[letter] = true
		o, found := c.options.findShort(letter)
		add(o)
		known = known && found
		switch {
		case o.value == "" || (!known && i+1 < len(arg.text)):
		case i+1 < len(arg.text):
			return i + 1, known
		case o.value == "=":
			return nextWord, known
		}
	}
	return noValue, known
}

// addOperand reads the refspecs that do the work of a flag: +main forces, and :main deletes.
func (c *gitCommand) addOperand(out *gitArguments, operand word) {
	stands := func(mark, flag string) {
		if len(operand.text) > 1 && strings.HasPrefix(operand.text, mark) {
			operand.text = operand.text[1:]
			out.flags = append(out.flags, gitFlag{names: []string{flag}})
		}
	}
	switch c.subcommand {
	case "push":
		stands("+", "--force")
		stands(":", "--delete")
	case "fetch", "pull":
		stands("+", "--force")
	}
	out.operands = append(out.operands, operand)
}

func (c *gitCommand) has(name string) bool {
	return c != nil && slices.ContainsFunc(c.flags, func(f gitFlag) bool { return slices.Contains(f.names, name) })
}

// withLeaseApart returns the command in which --force-with-lease does not count as --force.
func (c *gitCommand) withLeaseApart() *gitCommand {
	apart := *c
	apart.flags = slices.Clone(c.flags)
	for i, flag := range apart.flags {
		if slices.Equal(flag.names, []string{forceWithLease, "--force"}) {
			apart.flags[i].names = flag.names[:1]
		}
	}
	return &apart
}

var dashedWord = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\B-[\w-]+`) })

// hideMentions returns the command's words with the dashes taken from each flag that a message only mentions.
// The rest of a message stays, for rules such as `git commit *WIP*`.
func (c *gitCommand) hideMentions(words []word) []word {
	// With --edit the message goes to an editor, which may be any program.
	if c.has("--edit") {
		return words
	}
	hide := func(s string, offset int) string {
		return s[:offset] + dashedWord().ReplaceAllStringFunc(s[offset:], func(found string) string {
			if isGitFlag(found) {
				return computedMark + strings.TrimLeft(found, "-")
			}
			return found
		})
	}
	words = slices.Clone(words)
	for _, m := range c.messages {
		w := &words[len(c.head)+m.index]
		w.text, w.raw, w.isMessage = hide(w.text, m.offset), hide(w.raw, m.offset), true
	}
	return words
}
