package policyimport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/pelletier/go-toml/v2"

	"sandbox-mcp/internal/cli/policyimport/starlark"
	"sandbox-mcp/internal/policy"
)

func (im *importer) readCodex(ctx context.Context, systemDir string) error {
	systemDir = cmp.Or(systemDir, "/etc/codex")
	requirements := file{filepath.Join(systemDir, "requirements.toml"), machineScope}
	if err := im.readCodexFile(requirements, codexReader.requirements); err != nil {
		return err
	}
	folders := []file{{systemDir, machineScope}}
	if folder := im.userFolder("CODEX_HOME", ".codex"); folder != "" {
		folders = append(folders, file{folder, userScope})
	}
	if places := im.loaded.Places; places.CheckProject() == nil {
		folders = append(folders, file{filepath.Join(places.Project, ".codex"), repositoryScope})
	}
	for _, folder := range folders {
		paths, err := filesIn(filepath.Join(folder.path, "rules"), ".rules")
		if err != nil {
			return err
		}
		for _, path := range paths {
			f := file{path, folder.scope}
			if f.scope == repositoryScope {
				f = im.projectFile(ctx, ".codex/rules/"+filepath.Base(path))
			}
			if err := im.readCodexFile(f, codexReader.run); err != nil {
				return err
			}
		}
	}
	return nil
}

func (im *importer) readCodexFile(f file, convert func(codexReader, string) error) error {
	text, found, err := im.read(f.path)
	if !found {
		return err
	}
	if err := convert(codexReader{im, f}, text); err != nil {
		return unreadable(f.path, err)
	}
	return nil
}

// A codexReader reads one file of Codex.
type codexReader struct {
	*importer
	file file
}

// requirements reads the rules that an administrator enforces.
func (c codexReader) requirements(text string) error {
	var parsed struct {
		Rules struct {
			PrefixRules []struct {
				Pattern []struct {
					Token *string  `toml:"token"`
					AnyOf []string `toml:"any_of"`
				} `toml:"pattern"`
				Decision string `toml:"decision"`
			} `toml:"prefix_rules"`
		} `toml:"rules"`
	}
	if err := toml.Unmarshal([]byte(text), &parsed); err != nil {
		return err
	}
	for _, r := range parsed.Rules.PrefixRules {
		var pattern [][]string
		for _, place := range r.Pattern {
			if place.Token != nil {
				place.AnyOf = append(place.AnyOf, *place.Token)
			}
			pattern = append(pattern, place.AnyOf)
		}
		if err := c.addPrefix(pattern, r.Decision); err != nil {
			return err
		}
	}
	return nil
}

// run evaluates a rules file. Its Starlark can reach nothing but the three functions that declare rules.
func (c codexReader) run(text string) error {
	declaration := func(declare func([]starlark.Value) error, parameters ...string) *starlark.Function {
		return &starlark.Function{Parameters: parameters, Call: func(args []starlark.Value) (starlark.Value, error) { return nil, declare(args) }}
	}
	return starlark.Run(text, map[string]*starlark.Function{
		"prefix_rule":     declaration(c.prefixRule, "pattern", "decision?", "match?", "not_match?", "justification?"),
		"network_rule":    declaration(c.networkRule, "host", "protocol", "decision", "justification?"),
		"host_executable": declaration(c.hostExecutable, "name", "paths"),
	})
}

func asStrings(values ...starlark.Value) (words []string, _ error) {
	for _, value := range values {
		word, ok := value.(string)
		if !ok {
			return nil, fmt.Errorf("a string is needed in place of this %s", starlark.TypeOf(value))
		}
		words = append(words, word)
	}
	return words, nil
}

func (c codexReader) prefixRule(args []starlark.Value) error {
	places, ok := args[0].(*starlark.List)
	if !ok {
		return fmt.Errorf("a pattern is a list, and not a %s", starlark.TypeOf(args[0]))
	}
	decision, err := asStrings(cmp.Or[starlark.Value](args[1], "allow"))
	if err != nil {
		return err
	}
	var pattern [][]string
	for _, place := range places.Items {
		alternatives := []starlark.Value{place}
		if list, ok := place.(*starlark.List); ok {
			alternatives = list.Items
		}
		words, err := asStrings(alternatives...)
		if err != nil {
			return err
		}
		pattern = append(pattern, words)
	}
	return c.addPrefix(pattern, decision[0])
}

func (c codexReader) networkRule(args []starlark.Value) error {
	words, err := asStrings(args[:3]...)
	if err != nil {
		return err
	}
	host, protocol, word := words[0], words[1], words[2]
	if word == "deny" {
		word = "forbidden"
	}
	decision, err := codexDecision(word)
	if err != nil {
		return err
	}
	r := rule{file: c.file, written: protocol + "://" + host, decision: decision, section: hosts}
	// Codex drops a port, and we know no protocols. So a denial holds for all ports, and an allow for the usual one.
	if bare, _, err := net.SplitHostPort(host); err == nil {
		host = bare
	}
	r.pattern = host
	if decision == policy.Allow {
		port := map[string]string{"http": "80", "https": "443", "https_connect": "443", "http-connect": "443"}[protocol]
		r.pattern = net.JoinHostPort(strings.Trim(host, "[]"), port)
		if port == "" || strings.Contains(host, "*") {
			r.skip = "our rules name a host and a port, and this one gives no such pair; add one to policy.hosts.allow"
		}
	}
	return c.add(r)
}

func (c codexReader) hostExecutable(args []starlark.Value) error {
	name, err := asStrings(args[0])
	if err != nil {
		return err
	}
	return c.add(rule{
		file: c.file, written: "host_executable " + name[0], decision: policy.Allow,
		skip: "its paths are this machine's; in a sandbox, an allow rule holds for the bare name, /bin and /usr/bin",
	})
}

func codexDecision(word string) (policy.Decision, error) {
	decision, ok := map[string]policy.Decision{"allow": policy.Allow, "prompt": policy.Ask, "forbidden": policy.Deny}[word]
	if !ok {
		return "", fmt.Errorf("there is no decision %q; use allow, prompt or forbidden", word)
	}
	return decision, nil
}

// addPrefix adds a rule for each combination of a pattern's alternatives.
func (c codexReader) addPrefix(pattern [][]string, word string) error {
	decision, err := codexDecision(word)
	if err != nil {
		return err
	}
	if len(pattern) == 0 || slices.ContainsFunc(pattern, func(words []string) bool { return len(words) == 0 }) {
		return errors.New("a pattern, or a list of alternatives in it, is empty")
	}
	chosen := make([]int, len(pattern))
	for place := 0; place >= 0; {
		words := make([]string, len(pattern))
		for i := range pattern {
			words[i] = pattern[i][chosen[i]]
		}
		if err := c.add(c.prefix(words, decision)); err != nil {
			return err
		}
		// Count on to the next combination, with the last place changing fastest.
		for place = len(pattern) - 1; place >= 0; place-- {
			chosen[place] = (chosen[place] + 1) % len(pattern[place])
			if chosen[place] > 0 {
				break
			}
		}
	}
	return nil
}

func (c codexReader) prefix(words []string, decision policy.Decision) rule {
	quoted := slices.Clone(words)
	for i, word := range words {
		// An = in the first word would make it an assignment.
		if word == "" || strings.ContainsFunc(word, needsQuotes) || (i == 0 && strings.Contains(word, "=")) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	r := rule{file: c.file, written: strings.Join(quoted, " "), decision: decision}
	r.pattern = r.written + " *"
	switch {
	case strings.Contains(r.written, "*"):
		return r.skipped(literalStar, r.pattern)
	case decision == policy.Allow && slices.ContainsFunc(words, func(word string) bool { return word == "" || strings.ContainsFunc(word, unicode.IsSpace) }):
		return r.skipped(ignoredQuotes)
	}
	return r
}

func needsQuotes(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-+=.,/:@%", r)
}
