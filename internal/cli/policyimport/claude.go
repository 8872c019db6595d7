package policyimport

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/tailscale/hujson"

	"sandbox-mcp/internal/cli/install"
	"sandbox-mcp/internal/cli/install/splice"
	"sandbox-mcp/internal/policy"
)

// fileCommands are those to which Claude Code may apply its rules for Read and Edit.
const fileCommands = "awk cat cmp cp cut diff file find grep head hexdump jq less ln ls mkdir more mv nl od rg rm rmdir sed sort stat strings " +
	"tail tee touch uniq wc xxd"

// A claudeReader reads the settings files of Claude Code, the administrator's first.
type claudeReader struct {
	*importer
	// The administrator may have switched off everyone else's allow rules, by section.
	onlyManaged map[section]bool
}

func (im *importer) readClaude(ctx context.Context, systemDir string) error {
	usual := "/etc/claude-code"
	if runtime.GOOS == "darwin" {
		usual = "/Library/Application Support/ClaudeCode"
	}
	systemDir = cmp.Or(systemDir, usual)
	files := []file{{filepath.Join(systemDir, "managed-settings.json"), machineScope}}
	fragments, err := filesIn(filepath.Join(systemDir, "managed-settings.d"), ".json")
	if err != nil {
		return err
	}
	for _, path := range fragments {
		files = append(files, file{path, machineScope})
	}
	if folder := im.userFolder("CLAUDE_CONFIG_DIR", ".claude"); folder != "" {
		files = append(files, file{filepath.Join(folder, "settings.json"), userScope})
	}
	if places := im.loaded.Places; places.CheckProject() == nil {
		files = append(files, file{filepath.Join(places.Project, ".claude/settings.json"), repositoryScope}, im.projectFile(ctx, ".claude/settings.local.json"))
	}
	reader := claudeReader{im, map[section]bool{}}
	for _, f := range files {
		text, found, err := im.read(f.path)
		if err != nil {
			return err
		}
		if !found {
			continue
		}
		if err := reader.settings(f, text); err != nil {
			return unreadable(f.path, err)
		}
	}
	return nil
}

func (c claudeReader) settings(f file, text string) error {
	doc, err := splice.ParseJSON(text)
	if err != nil {
		return err
	}
	if f.scope == machineScope && doc.Holds(splice.Path{"allowManagedPermissionRulesOnly"}, splice.Bool(true)) {
		c.onlyManaged[commands], c.onlyManaged[hostTools] = true, true
	}
	if f.scope == machineScope && doc.Holds(splice.Path{"sandbox", "network", "allowManagedDomainsOnly"}, splice.Bool(true)) {
		c.onlyManaged[hosts] = true
	}
	if raw := doc.Raw(splice.Path{"permissions"}); raw != "" && raw != "null" && raw[0] != '{' {
		return errors.New("permissions must be an object with the lists allow, ask and deny; correct it")
	}
	exclusive, err := install.ExclusiveDenials(c.loaded.Places, f.path, doc.Words(splice.Path{"permissions", "deny"}))
	if err != nil {
		return err
	}
	for _, list := range []struct {
		path     splice.Path
		decision policy.Decision
	}{
		{splice.Path{"permissions", "deny"}, policy.Deny},
		{splice.Path{"permissions", "ask"}, policy.Ask},
		{splice.Path{"permissions", "allow"}, policy.Allow},
		{splice.Path{"sandbox", "network", "deniedDomains"}, policy.Deny},
		{splice.Path{"sandbox", "network", "allowedDomains"}, policy.Allow},
	} {
		if err := c.list(doc, list.path, rule{file: f, decision: list.decision}, exclusive); err != nil {
			return err
		}
	}
	if hooks := (splice.Path{"hooks", "PreToolUse"}); doc.Has(hooks) && !doc.IsEmpty(hooks) {
		return c.add(rule{file: f, written: "hooks.PreToolUse", decision: policy.Deny, skip: "a hook is a program, and what it blocks cannot be read from it"})
	}
	return nil
}

// list adds the rules of one list, which all have the file and the decision of common.
func (c claudeReader) list(doc *splice.Document, key splice.Path, common rule, exclusive []string) error {
	if !doc.Has(key) {
		return nil
	}
	// Words would pass over what is not a string.
	standard, err := hujson.Standardize([]byte(doc.Raw(key)))
	if err != nil || json.Unmarshal(standard, new([]string)) != nil {
		return fmt.Errorf("%s must be a list of strings; correct it", key)
	}
	for _, written := range doc.Words(key) {
		r := common
		r.written = written
		switch {
		case key[0] == "sandbox":
			r.section, r.pattern = hosts, written
		case r.decision == policy.Deny && slices.Contains(exclusive, written):
			r.skip = "`install --exclusive` wrote it, to switch off the client's own tool"
		default:
			r = c.permission(r)
		}
		if r.skip == "" && r.decision == policy.Allow && r.scope != machineScope && c.onlyManaged[r.section] {
			r.skip = "your administrator lets only the managed settings allow this"
		}
		if err := c.add(r); err != nil {
			return err
		}
	}
	return nil
}

// permission converts a rule of the form Tool or Tool(specifier).
func (c claudeReader) permission(r rule) rule {
	tool, specifier, hasSpecifier := strings.Cut(strings.TrimSpace(r.written), "(")
	specifier, closed := strings.CutSuffix(specifier, ")")
	coversBash, _ := path.Match(tool, "Bash") // a deny or ask rule may have a star in the tool's name
	switch {
	case hasSpecifier && !closed:
		return r.skipped("it has no closing bracket at its end, so Claude Code ignores it too")
	case tool == "Bash" && specifier != "":
		return bashRule(r, specifier)
	case (tool == "Bash" && !hasSpecifier) || (coversBash && specifier == "" && r.decision != policy.Allow):
		r.pattern = "*"
		return r
	case tool == "WebFetch":
		return fetchRule(r, specifier)
	case strings.HasPrefix(tool, "mcp__"):
		return c.mcpRule(r, tool, hasSpecifier)
	case r.decision == policy.Allow || !slices.Contains([]string{"Read", "Edit", "Write"}, tool):
		return r.skipped("sandbox-mcp has no rules for this tool")
	case tool == "Write" && hasSpecifier:
		return r.skipped("Claude Code does not apply a path to Write either")
	}
	var narrows []string
	for program := range strings.FieldsSeq(fileCommands) {
		narrows = append(narrows, program+" *")
	}
	if tool == "Read" {
		return r.skipped("sandbox-mcp has no rules for reading; to keep files out of the sandbox, list them in workspace.exclude", narrows...)
	}
	return r.skipped("sandbox-mcp has no rules for single files; policy.capabilities.file_write decides all writes, and apply shows you each change", narrows...)
}

func bashRule(r rule, specifier string) rule {
	if parameter, value, ok := strings.Cut(specifier, ":"); ok {
		switch parameter = strings.TrimSpace(parameter); {
		case parameter == "dangerouslyDisableSandbox":
			return r.skipped("no command can leave the sandbox here")
		case parameter == "run_in_background" || parameter == "description" || parameter == "command" || (parameter == "timeout" && value != "*"):
			return r.skipped("sandbox-mcp's rules see the command, and not the tool's arguments", "*")
		}
	}
	text := strings.TrimSpace(strings.NewReplacer(`\(`, "(", `\)`, ")", `\\`, `\`).Replace(specifier))
	// `npm run test:*` means `npm run test` with any arguments. Copied, it would match test:unit and miss that.
	prefix, isPrefix := strings.CutSuffix(text, ":*")
	r.pattern = text
	if isPrefix {
		r.pattern = strings.TrimSpace(prefix) + " *"
	}
	hasQuotes := strings.ContainsAny(text, `'"\`)
	switch {
	case strings.TrimSpace(prefix) == "":
		return r.skipped("it names no command")
	case strings.Contains(text, `\*`):
		return r.skipped(literalStar, strings.ReplaceAll(r.pattern, `\*`, "*"))
	case r.decision != policy.Allow:
		if strings.Count(text, `'`)%2 == 1 || strings.Count(text, `"`)%2 == 1 {
			// Our patterns see a command without its quotes, so one that is not closed would never match.
			r.pattern = strings.NewReplacer(`'`, "", `"`, "").Replace(strings.Replace(text, ":*", "*", 1))
		}
	case isPrefix && strings.Contains(prefix, "*"):
		return r.skipped(literalStar)
	case hasQuotes && strings.Contains(text, "*"):
		return r.skipped(ignoredQuotes)
	}
	return r
}

func fetchRule(r rule, specifier string) rule {
	host, ok := strings.CutPrefix(specifier, "domain:")
	r.section, r.pattern = hosts, strings.TrimSpace(host)
	switch {
	case !ok || r.pattern == "*":
		return r.skipped("sandbox-mcp has no tool that fetches pages; policy.capabilities.network decides all connections")
	case r.decision == policy.Allow:
		return r.skipped("here it would let every program send data to that host, and not only fetch pages; if you mean that, add the host to policy.hosts.allow")
	}
	return r
}

// mcpRule converts mcp__SERVER and mcp__SERVER__TOOL. The bridge calls a server's tools SERVER_TOOL.
func (c claudeReader) mcpRule(r rule, name string, hasSpecifier bool) rule {
	server, tool, _ := strings.Cut(strings.TrimPrefix(name, "mcp__"), "__")
	r.section, r.pattern = hostTools, server+"_"+cmp.Or(tool, "*")
	bridge := c.loaded.Config.Bridge
	_, bridged := bridge.Servers[server]
	switch {
	case server == install.ServerName && !bridged:
		return r.skipped("it is about sandbox-mcp's own tools, and the client goes on applying it")
	case !bridged && (r.decision == policy.Allow || !strings.Contains(server, "*")):
		return r.skipped("no sandbox can call that server, since it is not under bridge.servers")
	case hasSpecifier:
		return r.skipped("sandbox-mcp's rules see a tool's name, and not its arguments", r.pattern)
	case r.decision != policy.Allow:
		return r
	}
	for _, other := range slices.Concat(slices.Collect(maps.Keys(bridge.Servers)), slices.Collect(maps.Keys(bridge.Tools))) {
		if strings.HasPrefix(other, server+"_") && strings.Contains(r.pattern, "*") {
			return r.skipped(fmt.Sprintf("here it would also allow %s, whose name starts the same way", other))
		}
	}
	return r
}
