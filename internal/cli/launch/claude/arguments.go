package claude

import (
	"regexp"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

// arguments are the user's, with what the launch needs to know of them.
type arguments struct {
	options []string // with --tools narrowed, and settingsFlag in place of each --settings and its value
	rest    []string // from the client's own -- on

	settings string   // the value of --settings
	sources  []string // of settings, by --setting-sources
	denied   []string // the rules of --disallowedTools
	hasTools bool
}

const settingsFlag = "--settings"

// refusedArgument says why an argument would let the agent out of the sandbox, or returns "".
func refusedArgument(flag string, first bool) string {
	switch {
	case flag == "--bare" || flag == "--safe-mode":
		return "switches off the hook that keeps Claude Code in the sandbox; leave it out"
	case flag == "--worktree" || flag == "--tmux" || regexp.MustCompile(`^-[cp]*w`).MatchString(flag):
		return "makes a worktree in your project; leave it out, and put --sandbox NAME before the -- for a second line of work"
	case slices.Contains([]string{"--bg", "--background", "--cloud", "--remote", "--teleport", "--desktop", "--environment"}, flag),
		first && slices.Contains([]string{"agents", "attach", "respawn", "remote-control"}, flag):
		return "runs the session outside this launch, and so outside the sandbox; leave it out"
	}
	return ""
}

func parseArguments(args []string) (arguments, error) {
	parsed := arguments{sources: []string{"user", "project", "local"}}
	for i := 0; i < len(args); i++ {
		if args[i] == "--" {
			parsed.rest = args[i:]
			break
		}
		flag, inline, hasInline := strings.Cut(args[i], "=")
		if why := refusedArgument(flag, i == 0); why != "" {
			return parsed, errs.InvalidArgument.Errorf("%s %s", flag, why)
		}
		// A flag that takes a list takes every word up to the next flag.
		values := []string{inline}
		if !hasInline {
			values = args[i+1:]
			if next := slices.IndexFunc(values, func(word string) bool { return strings.HasPrefix(word, "-") }); next >= 0 {
				values = values[:next]
			}
		}
		kept, used := args[i], 0
		switch {
		case flag == "--restricted":
			parsed.sources = nil
		case len(values) == 0 && (flag == settingsFlag || flag == "--tools"):
			return parsed, errs.InvalidArgument.Errorf("%s needs a value", flag)
		case len(values) == 0:
		case flag == settingsFlag:
			parsed.settings, kept, used = values[0], settingsFlag, 1
		case flag == "--tools":
			parsed.hasTools, kept, used = true, toolsFlag(splitRules(values)), len(values)
		case flag == "--setting-sources":
			parsed.sources = splitRules(values[:1])
		case flag == "--disallowedTools" || flag == "--disallowed-tools":
			parsed.denied = append(parsed.denied, splitRules(values)...)
		}
		parsed.options = append(parsed.options, kept)
		if !hasInline {
			i += used
		}
	}
	return parsed, nil
}

// splitRules splits lists at the commas and spaces that are outside parentheses.
func splitRules(lists []string) []string {
	return regexp.MustCompile(`[^\s,(]+(\([^)]*\))?`).FindAllString(strings.Join(lists, ","), -1)
}

// toolsFlag returns the flag for those of the wanted tools that are known.
func toolsFlag(wanted []string) string {
	known := knownTools()
	if !slices.Contains(wanted, "default") {
		known = slices.DeleteFunc(known, func(tool string) bool { return !slices.Contains(wanted, tool) })
	}
	return "--tools=" + strings.Join(known, ",")
}

// with returns the client's whole command line. Each flag of ours is one word, so that it takes none of the user's.
func (a arguments) with(settingsFile, servers string) []string {
	args := append([]string{settingsFlag}, a.options...)
	for i, arg := range args {
		if arg == settingsFlag {
			args[i] += "=" + settingsFile
		}
	}
	if !a.hasTools {
		args = slices.Insert(args, 0, toolsFlag([]string{"default"}))
	}
	// Of two servers with one name, the later counts.
	return slices.Concat(args, []string{"--mcp-config=" + servers}, a.rest)
}
