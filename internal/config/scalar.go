package config

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"go.yaml.in/yaml/v3"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/text"
)

const (
	// maxQuoted is how much of a key or value an error repeats.
	maxQuoted = 80
	// maxCheckedLine keeps the search for folded rules linear in a file that is one long line.
	maxCheckedLine = 4096
)

// scalar reads a value from its text as it was typed, by the key's type and never by YAML's guess:
// `ref: 1.10` stays 1.10, and `cpus: "2"` is a number.
func (d *decoder) scalar(node *yaml.Node, v reflect.Value, key string, f field) error {
	if node.Kind != yaml.ScalarNode {
		return d.errorAt(node.Line, "%s must be a single value; put text that holds \": \" or starts with { or [ in quotes", key)
	}
	var err error
	switch value := v.Addr().Interface().(type) {
	case *string:
		*value, err = d.text(node, f)
	case *bool:
		*value, err = parseBool(node.Value)
	case *Size:
		*value, err = ParseSize(node.Value)
	case *time.Duration:
		*value, err = ParseDuration(node.Value)
	case *float64:
		*value, err = parseNumber(node.Value)
	default:
		var n int64
		n, err = parseCount(node.Value)
		v.SetInt(n)
	}
	if err != nil {
		return d.errorAt(node.Line, "%s: %w", key, err)
	}
	return nil
}

func (d *decoder) text(node *yaml.Node, f field) (string, error) {
	value := node.Value
	switch {
	case strings.ContainsRune(value, 0):
		return "", errors.New("the text holds a NUL character; remove it")
	case len(f.enum) > 0:
		return chooseWord(value, f.enum)
	case f.kind == kindPath && value == "":
		return "", errors.New("the path is empty; remove it")
	case f.kind == kindPath:
		return d.hostPath(value), nil
	case f.kind == kindCommand && strings.HasPrefix(value, "~/"):
		return expandHome(value, d.places.Home), nil
	case f.kind == kindRule:
		return strings.TrimSpace(value), d.checkRule(node)
	case f.kind == kindHost:
		return strings.TrimSpace(value), policy.CheckHostPattern(value)
	}
	return value, nil
}

// checkRule refuses a rule that is valid YAML but surely not what was meant, since nobody would notice a deny rule
// that matches nothing.
func (d *decoder) checkRule(node *yaml.Node) error {
	rule := strings.TrimSpace(node.Value)
	line := d.lines[min(node.Line, len(d.lines))-1]
	folded := node.Style == 0 && len(line) < maxCheckedLine && !strings.Contains(line, rule)
	if node.Style&yaml.FoldedStyle != 0 && node.Line < len(d.lines) {
		folded = !strings.Contains(text.Head(d.lines[node.Line], maxCheckedLine), rule)
	}
	switch {
	case rule == "":
	case folded || (node.Style&yaml.LiteralStyle != 0 && strings.Contains(rule, "\n")):
		return errors.New("this one rule runs over several lines; start each rule with \"- \" at the same indentation, or put it in quotes")
	case node.Style == 0 && rule[0] == '-':
		return fmt.Errorf("the rule %q starts with a dash; put a space after the dash of a list item", text.Shorten(rule, maxQuoted))
	}
	return checkRuleText(rule, node.Style == 0)
}

// CheckRule says why a file with this pattern in quotes would be refused, or returns nil.
func CheckRule(pattern string) error { return checkRuleText(strings.TrimSpace(pattern), false) }

func checkRuleText(rule string, unquoted bool) error {
	switch {
	case rule == "":
		return errors.New("the rule is empty; remove it")
	case strings.IndexAny(rule, "“”‘’„«") == 0:
		return errors.New("the rule starts with a typographic quote; use \" or '")
	case strings.ContainsFunc(rule, invisible):
		return fmt.Errorf("the rule %+q holds an invisible character or an unusual space; type it again", text.Shorten(rule, maxQuoted))
	}
	if why := notationMistake(rule, unquoted); why != "" {
		return fmt.Errorf("the rule %q %s", text.Shorten(rule, maxQuoted), why)
	}
	return nil
}

// notationMistake says what is wrong with a rule that is in another program's notation or was changed by an editor.
// It returns "" for any other rule.
func notationMistake(rule string, unquoted bool) string {
	has := func(pieces ...string) bool {
		return slices.ContainsFunc(pieces, func(piece string) bool { return strings.Contains(rule, piece) })
	}
	tool, inside, _ := strings.Cut(rule, "(")
	inside, closed := strings.CutSuffix(inside, ")")
	switch {
	case closed && (tool == "Bash" || tool == "Shell" || tool == "run_shell_command"):
		if prefix, open := strings.CutSuffix(inside, ":*"); open {
			inside = prefix + " *"
		}
		return fmt.Sprintf("is in a client's own notation; write the command alone, as %q", text.Shorten(inside, maxQuoted))
	case closed && isName(tool) && unicode.IsUpper(rune(tool[0])):
		return "names a client's own tool, which this policy does not judge; remove it"
	case rule[0] == '^' || strings.HasPrefix(rule, "/^"):
		return `is a regular expression; write a pattern such as "git push *", in which only * is special`
	case strings.HasPrefix(rule, "$ "):
		return "starts with a shell's prompt; remove the $"
	case has(" –", " —", " −", "＊", " …"):
		return "holds a typographic dash, star or ellipsis; type - and * in their place"
	case unquoted && (strings.HasSuffix(rule, ",") || has("*,")):
		return `has a comma that YAML takes as part of it; give each rule a line that starts with "- ", or put the one rule in quotes`
	case unquoted && has("*#", " // "):
		return "seems to end in a comment; start one with a space and #, or put the rule in quotes"
	}
	return ""
}

func invisible(r rune) bool {
	return r > unicode.MaxASCII && (unicode.IsSpace(r) || unicode.Is(unicode.Cf, r))
}

// hostPath makes a path absolute. A relative path in the user's own file is never resolved in the project, which
// may be untrusted.
func (d *decoder) hostPath(path string) string {
	path = expandHome(path, d.places.Home)
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	beside := filepath.Join(filepath.Dir(d.path), path)
	if _, err := os.Lstat(beside); err != nil && d.role == RoleFlag {
		return filepath.Join(d.places.Project, path)
	}
	return beside
}

// chooseWord matches a word in any letter case, with or without its hyphens and underscores.
func chooseWord(value string, words []string) (string, error) {
	plain := strings.NewReplacer("-", "", "_", "", " ", "")
	for _, word := range words {
		if strings.EqualFold(plain.Replace(value), plain.Replace(word)) {
			return word, nil
		}
	}
	value, hint := text.Shorten(value, maxQuoted), ""
	if nearest := text.Nearest(value, words); nearest != "" {
		hint = fmt.Sprintf("; did you mean %q?", nearest)
	}
	return "", fmt.Errorf("%q is not one of %s%s", value, strings.Join(words, ", "), hint)
}

func parseBool(value string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(value)) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither true nor false", text.Shorten(value, maxQuoted))
}

func parseNumber(value string) (float64, error) {
	n, err := strconv.ParseFloat(strings.ReplaceAll(strings.TrimSpace(value), "_", ""), 64)
	if err != nil || math.IsNaN(n) || math.IsInf(n, 0) {
		return 0, fmt.Errorf("%q is not a number; write one such as 2 or 0.5", text.Shorten(value, maxQuoted))
	}
	return n, nil
}

func parseCount(value string) (int64, error) {
	n, err := parseNumber(value)
	// 1.000 is a thousand in much of the world.
	if err != nil || n < 0 || n > 1<<53 || n != math.Trunc(n) || strings.HasSuffix(value, ".000") {
		return 0, fmt.Errorf("%q is not a whole number of 0 or more; write digits alone", text.Shorten(value, maxQuoted))
	}
	return int64(n), nil
}
