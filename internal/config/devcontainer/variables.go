package devcontainer

import (
	"path/filepath"
	"slices"
	"strings"
)

// The kinds of variable that take a name.
const (
	localEnv     = "localEnv"
	containerEnv = "containerEnv"
)

// Variables give the values of ${…}. A variable that has no source here stays as it is written.
type Variables struct {
	Project string // the folder on the host
	Root    string // the workspace's path inside
	ID      string // the same for each container of the project

	Host  func(name string) (string, bool) // for ${localEnv:NAME}; may be nil
	Image func(name string) (string, bool) // for ${containerEnv:NAME}; may be nil
}

// Expand replaces the variables in a text. It does not look at the values that it puts in.
func (vs Variables) Expand(s string) string {
	return replaceVariables(s, func(v variable) (string, bool) {
		switch v.kind {
		case localEnv:
			return v.lookUp(vs.Host)
		case containerEnv:
			return v.lookUp(vs.Image)
		case "localWorkspaceFolder":
			return vs.Project, vs.Project != ""
		case "localWorkspaceFolderBasename":
			return filepath.Base(vs.Project), vs.Project != ""
		case "containerWorkspaceFolder":
			return vs.Root, vs.Root != ""
		case "containerWorkspaceFolderBasename":
			return filepath.Base(vs.Root), vs.Root != ""
		case "devcontainerId":
			return vs.ID, vs.ID != ""
		}
		return "", false
	})
}

// A variable is written ${kind}, ${kind:name} or ${kind:name:fallback}.
type variable struct{ kind, name, fallback string }

func (v variable) lookUp(source func(string) (string, bool)) (string, bool) {
	if source == nil || v.name == "" {
		return "", false
	}
	if value, ok := source(v.name); ok {
		return value, true
	}
	return v.fallback, true
}

// replaceVariables replaces each variable for which valueOf has a value.
func replaceVariables(s string, valueOf func(variable) (string, bool)) string {
	var out strings.Builder
	for {
		before, rest, _ := strings.Cut(s, "${")
		inner, after, closed := strings.Cut(rest, "}")
		if !closed {
			return out.String() + s
		}
		// As in the official tool, a fallback ends at its first colon.
		parts := append(strings.Split(inner, ":"), "", "")
		v := variable{parts[0], parts[1], parts[2]}
		if v.kind == "env" { // It is the older name.
			v.kind = localEnv
		}
		value, ok := valueOf(v)
		if !ok {
			value = "${" + inner + "}"
		}
		out.WriteString(before + value)
		s = after
	}
}

// namesIn returns the names of the variables of one kind, sorted.
func namesIn(texts []string, kind string) (names []string) {
	for _, s := range texts {
		replaceVariables(s, func(v variable) (string, bool) {
			if v.kind == kind && v.name != "" {
				names = append(names, v.name)
			}
			return "", false
		})
	}
	slices.Sort(names)
	return slices.Compact(names)
}
