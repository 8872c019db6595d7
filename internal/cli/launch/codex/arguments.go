package codex

import (
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

// arguments are what matters to us in the user's arguments for Codex.
type arguments struct {
	keys        []string // of the settings that they give
	configFlags []string // those that bear on the configuration, in a form that every subcommand takes
	noUserFile  bool     // Codex is to ignore the user's configuration
}

// parseArguments refuses arguments with which Codex would work elsewhere, or approve for the user.
func parseArguments(args []string) (parsed arguments, _ error) {
	firstWord := true
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		flag, value, attached := splitFlag(args[i])
		if flag == "" {
			if firstWord && worksElsewhere(args[i]) {
				return parsed, errs.InvalidArgument.Errorf("`codex %s` does not work in the sandbox; give a prompt, or exec, review, resume or fork", args[i])
			}
			firstWord = false
			continue
		}
		if takesValue(flag) && !attached && i+1 < len(args) {
			i++
			value = args[i]
		}
		if err := checkFlag(flag, value); err != nil {
			return parsed, err
		}
		switch flag {
		case "-c", "--config":
			key, _, _ := strings.Cut(value, "=")
			parsed.keys = append(parsed.keys, strings.NewReplacer(" ", "", `"`, "", "'", "").Replace(key))
			parsed.configFlags = append(parsed.configFlags, flag, value)
		case "--enable", "--disable":
			parsed.keys = append(parsed.keys, "features."+value)
			parsed.configFlags = append(parsed.configFlags, flag, value)
		case "-p", "--profile":
			parsed.configFlags = append(parsed.configFlags, flag, value)
		case "--ignore-user-config":
			parsed.noUserFile = true
		}
	}
	return parsed, nil
}

// splitFlag takes apart --name=value, -nvalue and -n=value. For a word that is no flag, flag is empty.
func splitFlag(word string) (flag, value string, attached bool) {
	switch {
	case strings.HasPrefix(word, "--"):
		return strings.Cut(word, "=")
	case len(word) >= 2 && word[0] == '-':
		return word[:2], strings.TrimPrefix(word[2:], "="), len(word) > 2
	}
	return "", "", false
}

func takesValue(flag string) bool {
	return slices.Contains([]string{
		"-c", "--config", "--enable", "--disable", "-p", "--profile", "-s", "--sandbox", "-a", "--ask-for-approval",
		"-m", "--model", "-i", "--image", "--local-provider", "--add-dir", "-o", "--output-last-message",
	}, flag)
}

// worksElsewhere reports whether a subcommand runs a command or an agent other than through our exec-server.
func worksElsewhere(subcommand string) bool {
	return slices.Contains([]string{
		"a", "agents", "app", "app-server", "apply", "cloud", "debug", "exec-server", "mcp-server", "queue", "remote-control", "sandbox",
	}, subcommand)
}

func checkFlag(flag, value string) error {
	switch flag {
	case "--remote", "--cloud":
		return errs.InvalidArgument.Errorf("with %s, Codex would work outside the sandbox; leave it out", flag)
	case "--worktree":
		return errs.InvalidArgument.Errorf("--worktree would make a checkout outside the sandbox; for separate work, put --sandbox NAME before --")
	case "-C", "--cd":
		return errs.InvalidArgument.Errorf("%s would move Codex, but not its sandbox; change to that folder first", flag)
	case "--approve-for-me":
		return errs.InvalidArgument.Errorf("only you can give an approval; leave out %s, and allow what you trust in the policy", flag)
	case "-s", "--sandbox":
		if value != "danger-full-access" {
			return errs.InvalidArgument.Errorf("our sandbox and policy take the place of Codex's; leave out %s %s, "+
				"or put --sandbox before -- if it is to name one of ours", flag, value)
		}
	}
	return nil
}

// checkSettings refuses an argument that would replace one of the launch's settings, or a part of one.
func (a arguments) checkSettings(settings []setting) error {
	for _, key := range a.keys {
		for _, own := range settings {
			if strings.HasPrefix(own.key+".", key+".") || strings.HasPrefix(key, own.key+".") {
				return errs.InvalidArgument.Errorf("%s is set for you, to keep Codex in the sandbox; leave out the argument that sets %s", own.key, key)
			}
		}
	}
	return nil
}
