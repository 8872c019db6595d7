package policy

import (
	_ "embed"
	"strings"
)

// gitOptionTable has a line for each subcommand, such as "commit: -n,--no-verify -m,--message= -S,--gpg-sign?".
// An option that ends in = takes a value, attached or as the next word, and one that ends in ? only an attached one.
// The test of this file compares the table with the real git, and adds to it.
//
//go:embed gitoptions.txt
var gitOptionTable string

// A gitOption is an entry of [gitOptionTable].
type gitOption struct {
	short, long string // with their dashes; one may be empty
	value       string // "", "=" or "?"
}

// name returns the one spelling by which flags are compared.
func (o gitOption) name() string {
	if o.long != "" {
		return o.long
	}
	return o.short
}

// gitOptionList holds the options of one subcommand.
type gitOptionList []gitOption

// gitOptionsOf returns nil for a subcommand that the table does not have.
func gitOptionsOf(subcommand string) gitOptionList {
	_, line, _ := strings.Cut(gitOptionTable, "\n"+subcommand+": ")
	line, _, _ = strings.Cut(line, "\n")
	var options gitOptionList
	for entry := range strings.FieldsSeq(line) {
		names := strings.TrimRight(entry, "=?")
		o := gitOption{value: entry[len(names):], long: names}
		if !strings.HasPrefix(names, "--") {
			o.short, o.long, _ = strings.Cut(names, ",")
		}
		options = append(options, o)
	}
	return options
}

// findShort returns the option of a letter, if there is one.
func (list gitOptionList) findShort(letter byte) (gitOption, bool) {
	for _, o := range list {
		if o.short != "" && o.short[1] == letter {
			return o, true
		}
	}
	return gitOption{short: "-" + string(letter)}, false
}

// findLong returns the options that git may take a long flag for: the one of that name, or else each that starts
// with it. An ambiguous start counts for all, because an older git may know only one of them.
func (list gitOptionList) findLong(flag string) []gitOption {
	var found []gitOption
	for _, negated := range []bool{false, true} {
		for _, o := range list {
			if negated && o.long != "" {
				o = gitOption{long: "--" + strings.TrimPrefix("no-"+o.long[2:], "no-no-")}
			}
			if o.long == flag {
				return []gitOption{o}
			}
			// The table may list an option and also its opposite.
			if strings.HasPrefix(o.long, flag) && (len(found) == 0 || found[0].long != o.long) {
				found = append(found, o)
			}
		}
	}
	return found
}

// isGitFlag reports whether a word is a group of letters after a dash, or a long option of any subcommand.
func isGitFlag(s string) bool {
	if !strings.HasPrefix(s, "--") {
		return isShortFlags(s)
	}
	name := strings.TrimPrefix(s[2:], "no-")
	return name != "" && (strings.Contains(gitOptionTable, "--"+name) || strings.Contains(gitOptionTable, "--no-"+name))
}

// gitSynonyms returns the flags that a flag is only another name for, or nil.
func gitSynonyms(subcommand, flag string) []string {
	switch subcommand + " " + flag {
	case "branch -D":
		return []string{"--delete", "--force"}
	case "branch -M":
		return []string{"--move", "--force"}
	case "branch -C":
		return []string{"--copy", "--force"}
	case "switch --discard-changes":
		return []string{"--force"}
	case "push --branches", "add --no-ignore-removal":
		return []string{"--all"}
	case "push --exec":
		return []string{"--receive-pack"}
	case "fetch -n":
		return []string{"--no-tags"}
	case "merge -n", "pull -n":
		return []string{"--no-stat"}
	case "rebase --no-ff":
		return []string{"--force-rebase"}
	case "rebase --ignore-date":
		return []string{"--reset-author-date"}
	case "am --resolved":
		return []string{"--continue"}
	}
	return nil
}

// gitImplied returns the flags whose effect a flag includes. A rule for one of those catches this flag, but a rule
// for this flag does not catch those.
func gitImplied(subcommand, flag string) []string {
	switch subcommand + " " + flag {
	case "push " + forceWithLease:
		return []string{"--force"}
	case "push --mirror":
		return []string{"--force", "--delete", "--prune", "--all", "--tags"}
	case "push --prune":
		return []string{"--delete"}
	case "checkout -B":
		return []string{"-b"}
	case "switch --force-create":
		return []string{"--create"}
	}
	return nil
}
