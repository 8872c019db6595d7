package config

import (
	"fmt"
	"maps"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/errs"
)

// untrustedPolicyKey is the name under which an untrusted file's policy block is shown.
const untrustedPolicyKey = "untrusted_policy"

const onlyTightens = "its policy can only tighten yours; read it, then run `sandbox-mcp trust`"

// Loaded is a configuration with all that follows from it. It never changes, and is safe for parallel use.
type Loaded struct {
	Config Config
	Places Places

	// ProjectID and SourceID identify the project, and the source if that is a folder, in all stored data. See
	// [KnownProject].
	ProjectID, SourceID string

	// Policy makes the decisions, and Spec is what it was compiled from. Neither has the hosts of the
	// registries preset: see [Loaded.PolicyWithRegistries].
	Policy *policy.Policy
	Spec   policy.Spec

	Files    []File   // those that were read, the lowest first
	Warnings []string // each starts with its file and line

	// Stale is set by a [Reloader] when the files no longer load, and this is the last configuration
	// that did. It is a message for the user.
	Stale string

	origins         origins
	known           KnownProjects
	sourceNamed     bool
	userHasPolicy   bool // the user's own file has a policy block
	untrustedPolicy Policy
	trustLapsed     bool              // the project's file was trusted, and a warning says that it no longer is
	trustedDigests  map[string]string // the digests of the project's files that trust covers, by absolute path
}

// SourceNamed reports whether a file sets workspace.source. If none does, the source is the project.
func (l *Loaded) SourceNamed() bool { return l.sourceNamed }

// A File is one layer of the configuration.
type File struct {
	Path    string `json:"path"`
	Role    Role   `json:"role"`
	Trusted bool   `json:"trusted"`
}

// A Role says how a file came to be read.
type Role string

// The roles.
const (
	RoleUser    Role = "user"    // the user's own
	RoleProject Role = "project" // found in the project
	RoleFlag    Role = "flag"    // named by --config
)

// Load reads the user's file, and over it the --config file or else the project's. A bad file is
// [errs.InvalidArgument], one that is too large [errs.LimitExceeded], and one that needs trust [errs.Denied].
func Load(places Places) (*Loaded, error) { return load(places, &inputs{}) }

func load(places Places, in *inputs) (*Loaded, error) {
	l := newLoaded(places)
	l.known = places.KnownProjects()
	l.ProjectID, _ = l.known.Identify(places.Project)
	user, err := in.userFile(places)
	if err == nil {
		err = l.addTrusted(user, RoleUser)
	}
	if err != nil {
		return nil, err
	}
	_, l.userHasPolicy = l.origins["policy"]
	l.addProjectRules()
	if places.ConfigFile != "" {
		err = l.addNamed(in)
	} else {
		err = l.addFound(in)
	}
	if err != nil {
		return nil, err
	}
	if err := l.finish(); err != nil {
		return nil, err
	}
	l.warnOfUnreadFiles()
	if l.Config.Image == "" {
		in.noteDevcontainer(places, l.ProjectID)
	}
	return l, nil
}

func newLoaded(places Places) *Loaded {
	return &Loaded{Config: Default(), Places: places, origins: origins{}}
}

func (l *Loaded) finish() error {
	if err := l.validate(); err != nil {
		return err
	}
	l.identifySource(l.known)
	if err := l.compilePolicy(); err != nil {
		return err
	}
	if !l.trustLapsed && l.untrustedPolicy.loosens(l.Config.Policy) {
		l.warn(l.origins[untrustedPolicyKey], "this allows more than your own policy, but the file is not trusted, so %s", onlyTightens)
	}
	return l.checkUntrusted()
}

func (l *Loaded) warn(at origin, format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	if at.file != "" {
		message = at.String() + ": " + message
	}
	l.Warnings = append(l.Warnings, message)
}

func (l *Loaded) addNamed(in *inputs) error {
	path := l.Places.ConfigFile
	file, err := in.read(path)
	if err != nil {
		return err
	}
	if file == nil {
		return errs.NotFound.Errorf("the --config file %s does not exist; correct the path", path)
	}
	if len(l.Files) > 0 && l.Files[0].Path == path {
		return nil
	}
	return l.addTrusted(file, RoleFlag)
}

func (l *Loaded) addFound(in *inputs) error {
	file, err := in.projectFile(l.Places)
	if err != nil || file == nil {
		return err
	}
	found, err := inspect(l.Places, l.ProjectID, file)
	if err != nil {
		return err
	}
	change, err := found.whyUntrusted(in)
	switch {
	case err != nil:
		return err
	case change == "":
		l.trustedDigests = found.record.Commands
		return l.addTrusted(file, RoleProject)
	case len(found.privileged) > 0:
		return errs.Denied.Errorf("%s sets %s, which only a trusted file may, and %s; read it, then run `sandbox-mcp trust`",
			file.path, strings.Join(found.privileged, ", "), change)
	case change != neverTrusted:
		l.trustLapsed = true
		l.warn(origin{file: file.path}, "%s, so %s", change, onlyTightens)
	}
	return l.addUntrusted(file)
}

func (l *Loaded) addTrusted(file *content, role Role) error {
	if file == nil {
		return nil
	}
	// The last block alone says what it extends, or the user's could loosen a project's that counts on asking.
	extends := l.Config.Policy.Extends
	l.Config.Policy.Extends = ""
	if err := l.add(file, File{Path: file.path, Role: role, Trusted: true}, l.origins); err != nil {
		return err
	}
	if l.origins["policy"].file != file.path {
		l.Config.Policy.Extends = extends
	}
	l.Spec.Scripts = maps.Clone(l.Config.Workspace.Scripts)
	return nil
}

// addUntrusted lays a file of harmless keys on top, but keeps its policy and scripts apart from the user's.
func (l *Loaded) addUntrusted(file *content) error {
	users, set := l.Config.Policy, origins{}
	l.Config.Policy = Policy{}
	if err := l.add(file, File{Path: file.path, Role: RoleProject}, set); err != nil {
		return err
	}
	l.untrustedPolicy, l.Config.Policy = l.Config.Policy, users
	l.Spec.UntrustedScripts = map[string]string{}
	for key, at := range set {
		if rest, ok := strings.CutPrefix(key, "policy"); ok {
			key = untrustedPolicyKey + rest
		} else if name, ok := strings.CutPrefix(key, "workspace.scripts."); ok {
			l.Spec.UntrustedScripts[name] = l.Config.Workspace.Scripts[name]
		}
		at.untrusted = true
		l.origins[key] = at
	}
	return nil
}

func (l *Loaded) add(file *content, layer File, set origins) error {
	doc, err := file.document()
	if err != nil {
		return err
	}
	d := &decoder{document: doc, places: l.Places, role: layer.Role, origins: set}
	if err := d.into(&l.Config); err != nil {
		return err
	}
	l.Files = append(l.Files, layer)
	l.Warnings = append(l.Warnings, d.warnings...)
	return nil
}

// userFile returns the user's own file, or nil.
func (in *inputs) userFile(places Places) (*content, error) {
	if places.UserFile == "" {
		return nil, nil
	}
	return in.readAny(strings.TrimSuffix(places.UserFile, ".yaml"))
}

// projectFile returns the file at the top of the project, or nil.
func (in *inputs) projectFile(places Places) (*content, error) {
	file, err := in.readAny(filepath.Join(places.Project, productName))
	if err != nil || file == nil {
		return nil, err
	}
	// Errors quote parts of the file, so a link to a private file could leak its content.
	resolved, err := filepath.EvalSymlinks(file.path)
	if _, inside := below(places.Project, resolved); err != nil || !inside {
		return nil, errs.Denied.Errorf("%s is a link that leaves the project; copy the file in, or name it with --config", file.path)
	}
	return file, nil
}

// readAny reads the one file that has this stem and a known extension, or returns nil.
func (in *inputs) readAny(stem string) (*content, error) {
	var found *content
	for _, extension := range []string{".yaml", ".yml"} {
		file, err := in.read(stem + extension)
		switch {
		case err != nil:
			return nil, err
		case file != nil && found != nil:
			return nil, errs.InvalidArgument.Errorf("both %s and %s exist; keep one", found.path, file.path)
		case file != nil:
			found = file
		}
	}
	return found, nil
}
