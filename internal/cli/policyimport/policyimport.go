// Package policyimport turns the rules of Claude Code and Codex into ours. It only reads.
//
// No rule becomes looser on the way. One that cannot be expressed is skipped with a reason, and if it is a deny or
// ask rule, so is every allow rule that it may have narrowed. A file that came with a repository can only tighten
// the policy. A file that cannot be read in full fails the import, since a denial may be in the unread part.
package policyimport

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf8"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// maxRules bounds an import. A few lists of alternatives in one of Codex's rules can stand for millions.
const maxRules = 5000

// These reasons to skip a rule are the same for both clients.
const (
	literalStar   = "it means a * as it stands, and in our patterns every * is a wildcard"
	ignoredQuotes = "our patterns ignore quotes, so it would allow more than it does in the client"
)

// Clients lists the clients whose rules can be imported.
func Clients() []string { return []string{"claude", "codex"} }

// A Result is a client's rules as ours.
type Result struct {
	Files   []string        `json:"files"`   // those that were read
	User    config.Patterns `json:"user"`    // for all projects
	Project config.Patterns `json:"project"` // for this project alone
	Skipped []Skipped       `json:"skipped"`
}

// Skipped is a rule of the client that was not imported.
type Skipped struct {
	File     string          `json:"file"`
	Decision policy.Decision `json:"decision"`
	Rule     string          `json:"rule"` // as the client has it
	Reason   string          `json:"reason"`
}

// A scope says whose a file is.
type scope int

const (
	machineScope    scope = iota // the administrator's
	userScope                    // the user's, for all projects
	projectScope                 // the user's, for this project
	repositoryScope              // anyone's: it may have come with the repository
)

type file struct {
	path  string
	scope scope
}

// A section is the part of a policy that a rule belongs in.
type section int

const (
	commands section = iota
	hosts
	hostTools
)

// A rule is one rule of the client.
type rule struct {
	file
	written  string
	decision policy.Decision

	section section
	pattern string // ours
	skip    string // why it is not imported, or ""
	// narrows holds, for a deny or ask rule that is skipped, patterns that match at least what it stops.
	narrows []string
}

type importer struct {
	loaded *config.Loaded
	files  []string
	rules  []rule
}

// Read finds and converts a client's rules. systemDir is the folder of the client's settings for the whole machine,
// or "" for the usual one.
func Read(ctx context.Context, loaded *config.Loaded, client, systemDir string) (Result, error) {
	im := &importer{loaded: loaded, files: []string{}}
	var err error
	switch client {
	case "claude":
		err = im.readClaude(ctx, systemDir)
	case "codex":
		err = im.readCodex(ctx, systemDir)
	default:
		err = errs.InvalidArgument.Errorf("there is no import for %q; use %s", client, strings.Join(Clients(), " or "))
	}
	if err != nil {
		return Result{}, err
	}
	for i := range im.rules {
		if r := &im.rules[i]; r.skip == "" {
			im.check(r)
		}
	}
	im.skipWidened()
	if err := im.skipUseless(); err != nil {
		return Result{}, err
	}
	result := Result{Files: im.files, Skipped: []Skipped{}}
	for _, r := range im.rules {
		switch {
		case r.skip != "":
			result.Skipped = append(result.Skipped, Skipped{r.path, r.decision, r.written, r.skip})
		case r.scope <= userScope:
			r.addTo(&result.User)
		case !slices.Contains(*r.listIn(&result.User), r.pattern):
			r.addTo(&result.Project)
		}
	}
	return result, nil
}

// userFolder returns the client's folder of the user's settings, or "" if there is none.
func (im *importer) userFolder(variable, usual string) string {
	if folder := os.Getenv(variable); filepath.IsAbs(folder) {
		return folder
	}
	if im.loaded.Places.Home == "" {
		return ""
	}
	return filepath.Join(im.loaded.Places.Home, usual)
}

// projectFile returns a file of the project that the client keeps out of the repository. It is the user's own unless
// someone committed it after all.
func (im *importer) projectFile(ctx context.Context, name string) file {
	project := im.loaded.Places.Project
	if gitrepo.IsUntracked(ctx, project, name) {
		return file{filepath.Join(project, name), projectScope}
	}
	return file{filepath.Join(project, name), repositoryScope}
}

// read returns a file's text. It is not found if it does not exist, or was read already, as when the project is the
// home folder.
func (im *importer) read(path string) (text string, found bool, err error) {
	if slices.Contains(im.files, path) {
		return "", false, nil
	}
	text, err = config.ReadText(path)
	switch {
	case isMissing(err):
		return "", false, nil
	case err != nil:
		return "", false, fmt.Errorf("%w, so nothing was imported", err)
	case !utf8.ValidString(text) || strings.ContainsRune(text, 0):
		return "", false, unreadable(path, errors.New("the text is neither UTF-8 nor UTF-16 with a byte-order mark; save the file as UTF-8"))
	}
	im.files = append(im.files, path)
	return text, true, nil
}

// filesIn lists the files of a folder that have an extension, in order.
func filesIn(folder, extension string) ([]string, error) {
	entries, err := os.ReadDir(folder)
	if err != nil && !isMissing(err) {
		return nil, fmt.Errorf("%w, so nothing was imported", err)
	}
	var paths []string
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == extension && !entry.IsDir() {
			paths = append(paths, filepath.Join(folder, entry.Name()))
		}
	}
	return paths, nil
}

func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func unreadable(path string, cause error) error {
	return errs.InvalidArgument.Errorf("%s cannot be read, so nothing was imported: %w", path, cause)
}

func (im *importer) add(r rule) error {
	if len(im.rules) == maxRules {
		return fmt.Errorf("there are more than %d rules; remove those that you no longer need", maxRules)
	}
	im.rules = append(im.rules, r)
	return nil
}

// skipped returns the rule with a reason to skip it, and with the patterns that it would have narrowed.
func (r rule) skipped(why string, narrows ...string) rule {
	r.skip, r.narrows = why, narrows
	return r
}

func (r rule) listIn(patterns *config.Patterns) *[]string {
	rules := []*config.Rules{&patterns.Commands, &patterns.Hosts, &patterns.HostTools}[r.section]
	return map[policy.Decision]*[]string{policy.Allow: &rules.Allow, policy.Ask: &rules.Ask, policy.Deny: &rules.Deny}[r.decision]
}

func (r rule) addTo(patterns *config.Patterns) {
	if list := r.listIn(patterns); !slices.Contains(*list, r.pattern) {
		*list = append(*list, r.pattern)
	}
}

// check skips or narrows a rule that would allow more here than in the client, or that is not the user's to give.
func (im *importer) check(r *rule) {
	own := im.loaded.Spec.Rules
	fallback := own.Default
	if r.section == hosts && own.Capabilities.Network != "" {
		fallback = own.Capabilities.Network
	}
	switch {
	case r.scope == repositoryScope && r.decision == policy.Allow:
		r.skip = "anyone may have written a file that comes with a repository; if you want the rule, copy it into your own settings"
	case r.scope == repositoryScope && r.decision == policy.Ask && fallback == policy.Deny:
		*r = r.skipped("your policy denies what no rule matches, and a repository's file may not loosen that", r.pattern)
	case r.section == hosts && policy.CheckHostPattern(r.pattern) != nil:
		*r = r.skipped("it is not a host name or address", "*")
	case r.section != hosts && config.CheckRule(r.pattern) != nil:
		*r = r.skipped(config.CheckRule(r.pattern).Error(), "*")
	case r.section == hosts && r.decision != policy.Deny && isPrivateHost(r.pattern):
		r.skip = "it would open a private address, which is denied now; if you mean that, add it with its port to policy.hosts"
	case r.decision == policy.Allow && strings.ContainsFunc(r.pattern, unicode.IsControl):
		r.skip = "it has a line end or a control character"
	case r.decision == policy.Allow && r.section == commands && endsInCode(r.pattern):
		r.pattern = strings.TrimSuffix(r.pattern, " *")
	}
}

// endsInCode reports whether a pattern's last word before its star may be a program's text, as in `sh -c ls *`. Our
// patterns ignore quotes, so that one would also match `sh -c 'ls ; rm x'`.
func endsInCode(pattern string) bool {
	matched, _ := regexp.MatchString(` (-[a-zA-Z]*[ce]|--eval|--command) [^ *]+ \*$`, pattern)
	return matched
}

func isPrivateHost(pattern string) bool {
	if host, _, err := net.SplitHostPort(pattern); err == nil {
		pattern = host
	}
	pattern, _, _ = strings.Cut(strings.Trim(strings.ToLower(pattern), "[]. "), "/")
	addr, _ := netip.ParseAddr(pattern)
	return pattern == "localhost" || policy.Private(addr)
}

// skipWidened skips each allow rule to which a skipped deny or ask rule may have been an exception.
func (im *importer) skipWidened() {
	own := im.loaded.Config.Policy
	present := config.Patterns{Commands: own.Commands, Hosts: own.Hosts, HostTools: own.HostTools}
	for _, lost := range im.rules {
		if lost.decision == policy.Allow || len(lost.narrows) == 0 {
			continue
		}
		for i := range im.rules {
			r := &im.rules[i]
			overlaps := func(pattern string) bool { return mayOverlap(pattern, r.pattern) }
			if r.skip != "" || r.decision != policy.Allow || r.section != lost.section || !slices.ContainsFunc(lost.narrows, overlaps) {
				continue
			}
			r.skip = fmt.Sprintf("without the skipped %s rule %s it would allow more than it does in the client", lost.decision, lost.written)
			if slices.Contains(*r.listIn(&present), r.pattern) {
				r.skip += fmt.Sprintf("; your policy has %q already, so consider removing it", r.pattern)
			}
		}
	}
}

// mayOverlap reports whether some text could match both patterns, going by what they have before their first stars.
func mayOverlap(a, b string) bool {
	start := func(pattern string) string {
		// The space ends the last word, so that `rm *` does not overlap `rmdir`.
		before, _, _ := strings.Cut(strings.NewReplacer(`'`, "", `"`, "", `\`, "").Replace(pattern)+" ", "*")
		return before
	}
	a, b = start(a), start(b)
	return strings.HasPrefix(a, b) || strings.HasPrefix(b, a)
}

// skipUseless skips the allow rules that the policy would warn about each time it loads. A rule for all projects is
// judged without this project's rules.
func (im *importer) skipUseless() error {
	for _, widest := range []scope{userScope, repositoryScope} {
		var all config.Patterns
		for _, r := range im.rules {
			if r.skip == "" && r.scope <= widest {
				r.addTo(&all)
			}
		}
		compiled, err := policy.New(policy.Spec{Rules: policy.Rules{
			Commands: policy.Lists(all.Commands), Hosts: policy.Lists(all.Hosts), HostTools: policy.Lists(all.HostTools),
		}})
		if err != nil {
			return err
		}
		for _, warning := range compiled.Warnings() {
			for i := range im.rules {
				r := &im.rules[i]
				key := []string{"commands", "hosts", "host_tools"}[r.section] + ".allow"
				if r.skip == "" && r.decision == policy.Allow && warning.Key == key && warning.Pattern == r.pattern && (r.scope <= userScope) == (widest == userScope) {
					r.skip = warning.Message
				}
			}
		}
	}
	return nil
}
