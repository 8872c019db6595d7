package claude

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

// Our file tools stand in for the client's, so the user's rules for those hold for ours.

// parseRule splits a rule such as Read(./.env). The pattern is empty if the rule is for the whole tool.
func parseRule(rule string) (tool, pattern string) {
	tool, pattern, _ = strings.Cut(rule, "(")
	return tool, strings.TrimSuffix(pattern, ")")
}

// anchorRules makes the paths that start at a settings file absolute, so that the rules can move to another file.
func anchorRules(rules []string, anchor string) []string {
	anchored := []string{}
	for _, rule := range rules {
		tool, pattern := parseRule(rule)
		if slices.Contains([]string{"Read", "Edit", "Write"}, tool) && strings.HasPrefix(pattern, "/") && !strings.HasPrefix(pattern, "//") {
			rule = tool + "(/" + strings.TrimSuffix(anchor, "/") + pattern + ")"
		}
		anchored = append(anchored, rule)
	}
	return anchored
}

// prefersOurTools reports whether settings switch off all of the client's own tools, as install --exclusive does.
// That leaves ours as the way to work, and is no rule against them.
func prefersOurTools(files []settingsFile) bool {
	return slices.ContainsFunc(files, func(file settingsFile) bool {
		deny := file.Permissions.Deny
		return slices.Contains(deny, "Bash") && slices.Contains(deny, "Read") && slices.Contains(deny, "Edit") && slices.Contains(deny, "Write")
	})
}

// findRule returns a rule that denies, or else one that asks, when one of the client's tools is used on a path.
func (s *session) findRule(files []settingsFile, tools []string, path string) (rule string, denies bool) {
	exclusive := prefersOurTools(files)
	for _, denies := range []bool{true, false} {
		for _, file := range files {
			rules := file.Permissions.Ask
			if denies {
				rules = file.Permissions.Deny
			}
			for _, rule := range rules {
				tool, pattern := parseRule(rule)
				if slices.Contains(tools, tool) && (pattern == "" && !exclusive || s.matches(pattern, file.anchor, path)) {
					return rule, denies
				}
			}
		}
	}
	return "", false
}

// matches reports whether a rule's pattern covers a path, or a folder above it. A relative pattern counts at any
// depth, which errs on the strict side.
func (s *session) matches(pattern, anchor, path string) bool {
	switch {
	case pattern == "":
		return false
	case strings.HasPrefix(pattern, "//"):
		anchor = "/"
	case strings.HasPrefix(pattern, "~/"):
		anchor, pattern = s.Places.Home, pattern[1:]
	case strings.HasPrefix(pattern, "../"):
		anchor, pattern = "/", filepath.Join(s.start, pattern)
	case !strings.HasPrefix(pattern, "/"):
		anchor, pattern = s.Places.Project, "**/"+strings.TrimPrefix(pattern, "./")
	}
	inside, ok := below(anchor, path)
	return ok && doublestar.MatchUnvalidated(strings.Trim(pattern, "/")+"/**", inside)
}

// sandboxPath returns the absolute form of a path that one of our tools takes.
func (s *session) sandboxPath(path string) string {
	path = s.hostPath(hookCall{}, path)
	if inside, ok := below("/workspace", path); ok && !s.inProject(path) {
		return filepath.Join(s.Places.Project, inside)
	}
	return path
}

// hiddenFiles returns which files the user's rules keep out of a search or a diff.
func (s *session) hiddenFiles() func(path string) bool {
	files := s.userSettings()
	return func(path string) bool {
		_, denies := s.findRule(files, []string{"Read"}, s.sandboxPath(path))
		return denies
	}
}

func (s *session) inProject(path string) bool {
	_, inside := below(s.Places.Project, path)
	return inside
}

// below returns a path relative to a folder, if it is that folder or lies in it.
func below(folder, path string) (string, bool) {
	relative, err := filepath.Rel(folder, path)
	return relative, err == nil && filepath.IsLocal(relative)
}
