package gate

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	maxStored    = 64 << 10 // bytes kept of an approval's detail, and of its grant
	maxPrompt    = 6 << 10  // bytes of the subject, and of the detail, that a prompt shows
	maxParts     = 12       // parts listed; with maxPartWidth, well under a client's cap on an error
	maxPartWidth = 240      // characters shown of a part
	lineWidth    = 160      // characters that still pass for one line of a prompt
)

// rules names what decided.
func rules(v policy.Verdict) string {
	var names []string
	for _, p := range v.Parts {
		if p.Decision == v.Decision && len(names) < maxParts && !slices.Contains(names, p.Rule) {
			names = append(names, p.Rule)
		}
	}
	return strings.Join(names, ", ")
}

// shownParts returns the parts masked and bounded, those that decided first. The last stands for any
// that are left out.
func shownParts(a Action) []policy.Part {
	parts := a.Verdict.Deciding()
	for _, p := range a.Verdict.Parts {
		if p.Decision != a.Verdict.Decision {
			parts = append(parts, p)
		}
	}
	if more := len(parts) - maxParts; more > 1 {
		rest := policy.Part{Text: fmt.Sprintf("and %d more parts", more), Reason: "not listed"}
		for _, p := range parts[maxParts:] {
			rest.Decision = policy.Stricter(rest.Decision, p.Decision)
		}
		parts = append(parts[:maxParts:maxParts], rest)
	}
	for i := range parts {
		for _, field := range []*string{&parts[i].Text, &parts[i].Rule, &parts[i].Reason} {
			*field = text.Shorten(a.Masker.Mask(*field), maxPartWidth)
		}
	}
	return parts
}

func describe(p policy.Part) string {
	return text.Shorten(text.Line(p.Text), maxPartWidth) + ": " + text.Shorten(text.Line(p.Reason), maxPartWidth)
}

func listParts(parts []policy.Part, decision policy.Decision) string {
	var lines []string
	for _, p := range parts {
		if p.Decision == decision {
			lines = append(lines, describe(p))
		}
	}
	return strings.Join(lines, "; ")
}

func table(parts []policy.Part) string {
	var out strings.Builder
	for _, p := range parts {
		fmt.Fprintf(&out, "\n  %-5s  %s", p.Decision, describe(p))
	}
	return out.String()
}

func cut(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	head, tail := text.Head(s, limit*3/4), text.Tail(s, limit/4)
	return fmt.Sprintf("%s\n[%s not shown]\n%s", head, text.Size(int64(len(s)-len(head)-len(tail))), tail)
}

func denial(parts []policy.Part, byPerson bool) error {
	var first policy.Part
	if len(parts) > 0 {
		first = parts[0]
	}
	advice := instead(first)
	if byPerson {
		advice = "To allow it, change the policy in the configuration."
	}
	if len(parts) == 1 {
		return errs.Denied.Errorf("the policy denies %s. %s", describe(first), advice)
	}
	return errs.Denied.Errorf("the policy denies this, so no part of it ran:%s\n%s", table(parts), advice)
}

func instead(p policy.Part) string {
	switch p.Kind {
	case policy.KindFileWrite:
		return "Work without writing files, or ask the user to change policy.capabilities.file_write."
	case policy.KindNetwork:
		return "Work without this connection, or ask the user to name the host under policy.hosts.allow."
	case policy.KindApply:
		return "Show the changes with diff instead, or ask the user to change policy.capabilities.apply."
	case policy.KindBuiltIn:
		return "No approval or rule can allow it."
	case policy.KindHostTool:
		return "Work without this tool, or ask the user to change policy.host_tools."
	}
	return "Do not reword it to get past the rule. Instead, leave the denied part out, " +
		"or ask the user to run it or to change policy.commands."
}

// Summary says in a few words what needs approval.
func (a Approval) Summary() string {
	subject := text.Shorten(text.Line(a.Subject), maxPartWidth)
	if a.Tool == ToolConnect {
		return "the connection to " + subject
	}
	return a.Tool + ": " + subject
}

// ErrRefused marks a person's no. It comes with [errs.Denied].
var ErrRefused = errors.New("the user refused")

// AfterRefusal tells a model what to do about [ErrRefused].
const AfterRefusal = "Do not try it again; ask what they want instead"

func (a Approval) refusal() error {
	return errs.Denied.Errorf("%w %s. %s", ErrRefused, a.Summary(), AfterRefusal)
}

// hostList names a group of hosts. A port of the loopback is in it under two names, of which one is enough to read.
func hostList(group []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(group), func(host string) bool {
		port, ok := strings.CutPrefix(host, "localhost:")
		return ok && slices.Contains(group, "127.0.0.1:"+port)
	}), ", ")
}

// Remedy returns the command with which a person approves.
func (a Approval) Remedy() string { return "sandbox-mcp approve " + a.ID }

// Advice says whom to ask for the [Approval.Remedy]. A tenant has no terminal on the server.
func (a Approval) Advice() string {
	if a.Tenant != "" {
		return fmt.Sprintf("Ask the user to have the server's operator run `%s` on the server", a.Remedy())
	}
	return fmt.Sprintf("Ask the user to run `%s` in their own terminal", a.Remedy())
}

func (e *ApprovalError) explain() string {
	a := e.Approval
	if e.byPerson {
		return fmt.Sprintf("this needs your approval, so nothing was done:%s\nRun `%s`, and then the same command again.", table(a.Parts), a.Remedy())
	}
	if a.Tool == ToolConnect {
		return fmt.Sprintf("%s needs approval. %s, then try again", a.Summary(), a.Advice())
	}
	return fmt.Sprintf("this %s call needs a person's approval, so nothing was done:%s\n"+
		"%s, then repeat exactly the same call.", a.Tool, table(a.Parts), a.Advice())
}

// Prompt returns the question for a person, with hidden characters made visible. Its first three lines
// are enough to decide, as some clients show no more: they hold the whole subject, or else the first
// says that they do not, and names what needs approval.
func (a Approval) Prompt() string {
	asking := slices.DeleteFunc(slices.Clone(a.Parts), func(p policy.Part) bool { return p.Decision != policy.Ask })
	subject := text.Visible(strings.TrimRight(a.Subject, "\n"))
	why := "Why: " + text.Shorten(listParts(asking, policy.Ask), 2*lineWidth)
	if len(asking) == 1 && (asking[0].Text == a.Subject || asking[0].Text == a.Tool) {
		why = "Why: " + text.Line(asking[0].Reason)
	}
	if a.Command != "" {
		why = "For the command: " + text.Line(a.Command) + "\n" + why
	}
	if a.Gist != "" {
		why = text.Line(a.Gist) + "\n" + why
	}
	lines := []string{a.question(), subject, why}
	switch count, width := strings.Count(subject, "\n")+1, utf8.RuneCountInString(subject); {
	case a.Tool == "apply":
		// Its subject only sums up the detail, and starts with what matters most.
		lines[1] = text.Shorten(text.Line(a.Subject), 3*lineWidth)
	case a.Tool == ToolConnect && count == 1 && width <= 4*lineWidth: // A group of hosts is worth a longer line.
	case count > 1 || width > lineWidth:
		lines = []string{
			fmt.Sprintf("Long %s (%s, %s), too long to show in three lines. %s",
				a.noun(), text.Count(count, "line"), text.Count(width, "character"), needs(asking)),
			a.question() + " Read all of it first: below, or with `sandbox-mcp approvals`.",
			why, "", cut(subject, maxPrompt),
		}
	}
	if len(a.Parts) > 1 {
		lines = append(lines, "", "Parts:"+table(a.Parts))
	}
	if a.Detail != "" {
		lines = append(lines, "", cut(text.Visible(a.Detail), maxPrompt))
	}
	return strings.Join(lines, "\n")
}

func needs(asking []policy.Part) string {
	var shown []string
	room := lineWidth
	for i, p := range asking {
		part := text.Shorten(text.Line(p.Text), lineWidth)
		room -= utf8.RuneCountInString(part)
		if room < 0 {
			shown = append(shown, fmt.Sprintf("and more (%d listed below)", len(asking)-i))
			break
		}
		shown = append(shown, part)
	}
	return "Needs approval: " + cmp.Or(strings.Join(shown, "; "), "all of it")
}

func (a Approval) noun() string {
	if a.Tool == "exec" {
		return "command"
	}
	return "request"
}

func (a Approval) question() string {
	if a.Question != "" {
		return text.Line(a.Question)
	}
	switch a.Tool {
	case "exec":
		return fmt.Sprintf("Run this command in sandbox %q?", a.Sandbox)
	case "write", "edit", "remove":
		return fmt.Sprintf("Change this file in sandbox %q?", a.Sandbox)
	case "apply":
		return fmt.Sprintf("Apply the changes of sandbox %q to your project?", a.Sandbox)
	case ToolConnect:
		return fmt.Sprintf("Let sandbox %q and its forks connect here from now on?", a.Sandbox)
	}
	return fmt.Sprintf("Allow this call of %s for sandbox %q?", text.Line(a.Tool), a.Sandbox)
}
