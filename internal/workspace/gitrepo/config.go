package gitrepo

import (
	"fmt"
	"slices"
	"strings"
)

const maxConfig = 1 << 20

// A setting is one variable of a git configuration.
type setting struct {
	section, key string // in lower case
	subsection   string
	value        string
	bare         bool // no value, which means true
	byRepository bool // and not by the user's own files
}

func (s setting) is(section, key string) bool {
	return s.section == section && s.subsection == "" && s.key == key
}

// named returns a setting from its dotted name.
func named(name, value string) setting {
	section, rest, _ := strings.Cut(name, ".")
	dot := strings.LastIndexByte(rest, '.')
	return setting{section: section, subsection: rest[:max(dot, 0)], key: rest[dot+1:], value: value}
}

type config []setting

// core returns the last value of a key in the section core.
func (c config) core(key string) string {
	for _, s := range slices.Backward(c) {
		if s.is("core", key) {
			return s.value
		}
	}
	return ""
}

func (c config) without(section, key string) config {
	return slices.DeleteFunc(slices.Clone(c), func(s setting) bool { return s.is(section, key) })
}

func (c config) encode() []byte {
	var out []byte
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	for i, s := range c {
		switch {
		case i > 0 && c[i-1].section == s.section && c[i-1].subsection == s.subsection:
		case s.subsection == "":
			out = fmt.Appendf(out, "[%s]\n", s.section)
		default:
			out = fmt.Appendf(out, "[%s \"%s\"]\n", s.section, escape.Replace(s.subsection))
		}
		switch value := escape.Replace(s.value); {
		case s.bare:
			out = fmt.Appendf(out, "\t%s\n", s.key)
		case strings.ContainsAny(value, "#; \t\r"):
			out = fmt.Appendf(out, "\t%s = \"%s\"\n", s.key, value)
		default:
			out = fmt.Appendf(out, "\t%s = %s\n", s.key, value)
		}
	}
	return out
}

// parseConfig returns the settings up to the first mistake, and whether there was none.
func parseConfig(text string) (c config, whole bool) {
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\xef\xbb\xbf"), "\r\n", "\n") + "\n"
	var s setting
	for ok := true; ok; {
		switch text = strings.TrimLeft(text, " \t\r\n"); {
		case text == "":
			return c, true
		case text[0] == '#' || text[0] == ';':
			_, text, _ = strings.Cut(text, "\n")
		case text[0] == '[':
			s.section, s.subsection, text, ok = parseHeader(text[1:])
		default:
			s.key, text = parseName(text)
			text, s.value = strings.TrimLeft(text, " \t"), ""
			if s.bare = text[0] == '\n'; !s.bare {
				s.value, text, ok = parseValue(text)
			}
			if ok = ok && s.key != "" && s.section != "" && !strings.Contains(s.key, "."); ok {
				c = append(c, s)
			}
		}
	}
	return c, false
}

// parseName reads the name of a section or key. The text ends in a newline, so something remains.
func parseName(text string) (name, rest string) {
	rest = strings.TrimLeft(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-.")
	return strings.ToLower(text[:len(text)-len(rest)]), rest
}

func parseHeader(text string) (section, subsection, rest string, ok bool) {
	section, text = parseName(text)
	if rest, ok = strings.CutPrefix(text, "]"); ok {
		section, subsection, _ = strings.Cut(section, ".")
		return section, subsection, rest, true
	}
	text, ok = strings.CutPrefix(strings.TrimLeft(text, " \t"), `"`)
	var name []byte
	for i := 0; ok && text[i] != '\n'; i++ {
		if text[i] == '"' {
			rest, ok = strings.CutPrefix(text[i+1:], "]")
			return section, string(name), rest, ok
		}
		if text[i] == '\\' && text[i+1] != '\n' {
			i++
		}
		name = append(name, text[i])
	}
	return "", "", "", false
}

// parseValue reads from the equals sign to the end of the value.
func parseValue(text string) (value, rest string, ok bool) {
	var out []byte
	keep, quoted := 0, false
	for i := 1; text[0] == '=' && i < len(text); i++ {
		switch c := text[i]; {
		case c == '\n', !quoted && (c == '#' || c == ';'):
			return string(out[:keep]), text[i:], !quoted
		case !quoted && (c == ' ' || c == '\t' || c == '\r'):
			if len(out) > 0 {
				out = append(out, c)
			}
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
			if at := strings.IndexByte(`ntb\"`, text[i]); at >= 0 {
				out = append(out, "\n\t\b\\\""[at])
			} else if text[i] != '\n' {
				return "", "", false
			}
		default:
			out = append(out, c)
		}
		keep = len(out)
	}
	return "", "", false
}
