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
	"go.starlark.net/starlark"
	"go.starlark.net/syntax"

	"sandbox-mcp/internal/policy"
)

// maxSteps ends a rules file that loops for ever. It is far more than maxRules rules take.
const maxSteps = 1_000_000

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
	functions := starlark.StringDict{}
	for name, function := range map[string]func(starlark.Tuple, []starlark.Tuple) error{
		"prefix_rule": c.prefixRule, "network_rule": c.networkRule, "host_executable": c.hostExecutable,
	} {
		functions[name] = starlark.NewBuiltin(name, func(_ *starlark.Thread, _ *starlark.Builtin, args starlark.Tuple, named []starlark.Tuple) (starlark.Value, error) {
			return starlark.None, function(args, named)
		})
	}
	thread := &starlark.Thread{Print: func(*starlark.Thread, string) {}}
	thread.SetMaxExecutionSteps(maxSteps)
	options := &syntax.FileOptions{TopLevelControl: true, GlobalReassign: true}
	_, err := starlark.ExecFileOptions(options, thread, filepath.Base(c.file.path), text, functions)
	if failed, ok := errors.AsType[*starlark.EvalError](err); ok {
		for _, frame := range slices.Backward(failed.CallStack) {
			if frame.Pos.Line > 0 {
				return fmt.Errorf("line %d: %s", frame.Pos.Line, failed.Msg)
			}
		}
	}
	if failed, ok := errors.AsType[syntax.Error](err); ok {
		return fmt.Errorf("line %d: %s; if that is an f-string or a type, which Codex adds to Starlark, write it without", failed.Pos.Line, failed.Msg)
	}
	return err
}

func (c codexReader) prefixRule(args starlark.Tuple, named []starlark.Tuple) error {
	var places *starlark.List
	var unused starlark.Value
	decision := "allow"
	err := starlark.UnpackArgs("prefix_rule", args, named,
		"pattern", &places, "decision?", &decision, "match?", &unused, "not_match?", &unused, "justification?", &unused)
	if err != nil {
		return err
	}
	var pattern [][]string
	for place := range places.Elements() {
		alternatives, isList := place.(*starlark.List)
		if !isList {
			alternatives = starlark.NewList([]starlark.Value{place})
		}
		var words []string
		for value := range alternatives.Elements() {
			word, ok := starlark.AsString(value)
			if !ok {
				return fmt.Errorf("a pattern holds strings and lists of strings, and not this %s", value.Type())
			}
			words = append(words, word)
		}
		pattern = append(pattern, words)
	}
	return c.addPrefix(pattern, decision)
}

func (c codexReader) networkRule(args starlark.Tuple, named []starlark.Tuple) error {
	var host, protocol, word, unused string
	err := starlark.UnpackArgs("network_rule", args, named, "host", &host, "protocol", &protocol, "decision", &word, "justification?", &unused)
	if err != nil {
		return err
	}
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

func (c codexReader) hostExecutable(args starlark.Tuple, named []starlark.Tuple) error {
	var name string
	var paths *starlark.List
	if err := starlark.UnpackArgs("host_executable", args, named, "name", &name, "paths", &paths); err != nil {
		return err
	}
	return c.add(rule{
		file: c.file, written: "host_executable " + name, decision: policy.Allow,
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
