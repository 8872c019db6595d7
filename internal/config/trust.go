package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/fileid"
)

const neverTrusted = "it is not trusted"

// A Review is what a person should see before trusting the project's file.
type Review struct {
	File     string   `json:"file"`
	Content  string   `json:"content"`            // as saved: pass it through text.Visible before showing it
	Keys     []string `json:"keys,omitempty"`     // those that only a trusted file may set, each with its line
	Commands []string `json:"commands,omitempty"` // the project's files that it would run on the host
	Trusted  bool     `json:"trusted"`            // whether exactly this is trusted already

	// These are for a devcontainer.json.
	Build   *BuildReview `json:"build,omitempty"`
	Ignored []string     `json:"ignored,omitempty"` // the keys that have no effect

	found  *foundFile
	places Places
	id     string
}

// ReviewTrust reads the project's file for a person to judge. With no such file it is [errs.NotFound].
func ReviewTrust(places Places) (*Review, error) {
	in := &inputs{}
	file, err := in.projectFile(places)
	if err != nil {
		return nil, err
	}
	if file == nil {
		return nil, errs.NotFound.Errorf("there is no %s.yaml or devcontainer.json in %s, so there is nothing to trust", productName, places.Project)
	}
	id, _ := places.KnownProjects().Identify(places.Project)
	found, err := inspect(places, id, file)
	if err != nil {
		return nil, err
	}
	change, err := found.whyUntrusted(in)
	if err != nil {
		return nil, err
	}
	review := &Review{File: file.path, Content: decodeText(file.raw), Keys: found.privileged, Trusted: change == "", found: found, places: places, id: id}
	for _, path := range found.scripts {
		if found.record.Commands[path] != "" {
			relative, _ := below(places.Project, path)
			review.Commands = append(review.Commands, relative)
		}
	}
	return review, nil
}

// Trust records what was reviewed. A change made since the review is not covered.
func (r *Review) Trust() error {
	raw, err := json.Marshal(r.found.record)
	if err == nil {
		err = atomicfile.Replace(r.found.recordPath, raw, 0o600)
	}
	if err != nil {
		return errs.Unavailable.Errorf("record the trust in %s: %w; check that the state folder is writable", r.File, err)
	}
	// Record the folder too, so that the trust follows it if it moves before any other command runs here.
	return r.places.updateKnown(func(known KnownProjects) KnownProject {
		return cmp.Or(known.Get(r.id), KnownProject{ID: r.id, Path: r.places.Project, Folder: fileid.Of(r.places.Project)})
	})
}

// Revoke forgets any trust in the file.
func (r *Review) Revoke() error {
	if err := os.Remove(r.found.recordPath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return errs.Unavailable.Errorf("forget the trust in %s: %w; check that the state folder is writable", r.File, err)
	}
	return nil
}

// CheckCommand gives [errs.Denied] if a configured command names a file of the project that has changed
// since it was trusted. Call it just before each start of a hook, host tool, server or strategy, with
// the command as configured: an apply or a git pull can change a script while a server runs.
func (l *Loaded) CheckCommand(command []string) error {
	for _, word := range commandWords(command) {
		path := l.Places.inProject(word)
		if digest, covered := l.trustedDigests[path]; covered && digestFile(path) != digest {
			return errs.Denied.Errorf("%s has changed since it was trusted, so it was not run on the host; read it, then run `sandbox-mcp trust`", path)
		}
	}
	return nil
}

// A trustRecord is the state folder's record of one trusted file.
type trustRecord struct {
	File     string            `json:"file"`
	Digest   string            `json:"digest"`
	Commands map[string]string `json:"commands"` // digests by absolute path; "" for a file that must stay absent
}

// A foundFile is the project's file, read by itself.
type foundFile struct {
	privileged []string
	scripts    []string
	record     trustRecord // as it would be now; whyUntrusted fills in its Commands
	recordPath string
}

func (p Places) trustFile(id string) string {
	return filepath.Join(p.StateDir, "trust", digestOf([]byte(id))+".json")
}

func inspect(places Places, id string, file *content) (*foundFile, error) {
	doc, err := file.document()
	if err != nil {
		return nil, err
	}
	d := &decoder{document: doc, places: places, role: RoleProject, origins: origins{}}
	if err := d.into(&Config{}); err != nil {
		return nil, err
	}
	found := &foundFile{
		privileged: d.privileged,
		record:     trustRecord{File: file.path, Digest: digestOf(file.raw), Commands: map[string]string{}},
		recordPath: places.trustFile(id),
	}
	for _, command := range d.commands {
		found.scripts = append(found.scripts, places.scriptsOf(command)...)
	}
	slices.Sort(found.scripts)
	found.scripts = slices.Compact(found.scripts)
	return found, nil
}

// whyUntrusted says why the file is not trusted as it is now, or returns "" if it is trusted.
func (f *foundFile) whyUntrusted(in *inputs) (string, error) {
	for _, path := range f.scripts {
		f.record.Commands[path] = in.digest(path)
	}
	saved, err := in.read(f.recordPath)
	if err != nil {
		return "", err
	}
	var trusted trustRecord
	if saved == nil || json.Unmarshal(saved.raw, &trusted) != nil {
		return neverTrusted, nil //nolint:nilerr // a damaged record trusts nothing, and the next trust replaces it
	}
	if trusted.Digest != f.record.Digest {
		return "it has changed since it was trusted", nil
	}
	recorded := trusted.Commands
	trusted.Commands = map[string]string{}
	for path, digest := range recorded { // The project may have moved since.
		trusted.Commands[Rebase(path, filepath.Dir(trusted.File), filepath.Dir(f.record.File))] = digest
	}
	// A script counts even if it is no longer recognised as one, as after losing its mode.
	for path := range trusted.Commands {
		if _, known := f.record.Commands[path]; !known {
			f.record.Commands[path] = in.digest(path)
		}
	}
	for _, path := range sortedKeys(f.record.Commands) {
		if f.record.Commands[path] != trusted.Commands[path] {
			return fmt.Sprintf("%s, which it runs on the host, has changed since it was trusted", path), nil
		}
	}
	return "", nil
}

// scriptsOf returns the paths in the project that a command would run, whether or not they exist. Its
// other files, such as a log that it writes, may change freely.
func (p Places) scriptsOf(command []string) []string {
	var scripts []string
	runs := false
	for i, word := range commandWords(command) {
		if strings.HasPrefix(word, "-") {
			continue
		}
		path := p.inProject(word)
		info, err := os.Stat(path)
		isProgram := (i == 0 && strings.Contains(word, "/")) || (err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0)
		if _, inside := below(p.Project, path); inside && (isProgram || hasScriptExtension(word) || runs) {
			scripts = append(scripts, path)
		}
		runs = isInterpreter(word)
	}
	return scripts
}

// inProject resolves a word as a program that runs in the project would.
func (p Places) inProject(word string) string {
	word = expandHome(word, p.Home)
	if filepath.IsAbs(word) {
		return filepath.Clean(word)
	}
	return filepath.Join(p.Project, word)
}

// commandWords returns each argument, followed by its pieces if it could be a shell line or --option=value.
func commandWords(command []string) []string {
	var words []string
	for _, argument := range command {
		words = append(words, argument)
		pieces := strings.FieldsFunc(argument, func(r rune) bool { return strings.ContainsRune(" \t\n;&|()<>=\"'`", r) })
		if len(pieces) != 1 || pieces[0] != argument {
			words = append(words, pieces...)
		}
	}
	return words
}

func hasScriptExtension(word string) bool {
	switch filepath.Ext(word) {
	case ".sh", ".bash", ".zsh", ".fish", ".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php", ".lua", ".awk", ".ps1", ".jar", ".go", ".mk":
		return true
	}
	return false
}

func isInterpreter(word string) bool {
	switch strings.TrimRight(filepath.Base(word), "0123456789.") {
	case "sh", "bash", "dash", "zsh", "ksh", "fish", "source", "python", "node", "deno", "bun", "ruby", "perl", "php", "lua", "awk", "make", "run":
		return true
	}
	return word == "."
}

// replacingKeys are those where an untrusted file's value takes the place of the user's.
const replacingKeys = "image resources.memory resources.cpus resources.pids resources.min_free_disk workspace.exclude workspace.caches workspace.instructions"

const writtenInside = "under the strategy none a command in the sandbox may have written it"

// checkUntrusted refuses the settings of an untrusted file that would get round the user's own. Its env and setup
// are harmless only if the sandbox is isolated and the user's policy would allow what they can run.
func (l *Loaded) checkUntrusted() error {
	for _, name := range sortedKeys(l.Config.Workspace.Env) {
		if key := "workspace.env." + name; l.origins[key].untrusted {
			if why := l.whyVariableNeedsTrust(name); why != "" {
				return l.needsTrust(key, why)
			}
		}
	}
	if l.Config.Workspace.Strategy == StrategyNone {
		for _, key := range strings.Fields(replacingKeys) {
			if l.origins[key].untrusted {
				return l.needsTrust(key, writtenInside)
			}
		}
	}
	if !l.origins["workspace.setup"].untrusted {
		return nil
	}
	users, err := l.usersPolicy()
	if err != nil {
		return err
	}
	for i, step := range l.Config.Workspace.Setup {
		for _, command := range step.Commands() {
			why, err := l.whySetupNeedsTrust(users, command)
			if err != nil {
				return err
			}
			if why != "" {
				return l.needsTrust(itemKey("workspace.setup", i), why)
			}
		}
	}
	return nil
}

// usersPolicy is the policy without anything from an untrusted file.
func (l *Loaded) usersPolicy() (*policy.Policy, error) {
	return policy.New(policy.Spec{Rules: l.Spec.Rules, Grants: l.Spec.Grants})
}

func (l *Loaded) whySetupNeedsTrust(users *policy.Policy, command string) (string, error) {
	if !l.Config.isolated() {
		return "it would run without isolation", nil
	}
	verdict, err := users.Command(command, nil)
	if err != nil || verdict.Decision == policy.Allow {
		return "", err
	}
	return "your policy's answer to it is " + string(verdict.Decision), nil
}

func (l *Loaded) needsTrust(key, why string) error {
	return errs.Denied.Errorf("%s: only a trusted file may set %s, because %s; read the file, then run `sandbox-mcp trust`", l.origins.near(key), key, why)
}

func (l *Loaded) whyVariableNeedsTrust(name string) string {
	_, secret := l.Config.Workspace.Secrets[name]
	rules := l.Spec.Rules
	restricts := rules.Default != policy.Allow || len(rules.Commands.Ask)+len(rules.Commands.Deny) > 0 ||
		policy.Stricter(rules.Capabilities.FileWrite, policy.Allow) != policy.Allow
	switch {
	case secret || strings.HasPrefix(name, "SANDBOX_MCP_"):
		return "it would replace a variable that you or sandbox-mcp set"
	case rules.HarmlessEnv(name):
	case !l.Config.isolated():
		return "it would apply without isolation"
	case restricts && matchesAny(strings.ToUpper(name), codeSelectingVariables):
		return "it can make an allowed command run something that your policy does not allow"
	}
	return ""
}

// codeSelectingVariables choose which code a shell, the loader or a common tool runs.
const codeSelectingVariables = "*PATH ENV BASH* SHELL* PS[0-4] PROMPT_COMMAND IFS GLOBIGNORE POSIXLY_CORRECT *HOME ZDOTDIR XDG_* LD_* DYLD_* " +
	"GIT_* SSH_* *ASKPASS *PAGER *EDITOR VISUAL BROWSER LESS* *OPTS *OPT *OPTIONS *FLAGS *CONFIG* *RC *WRAPPER *COMMAND " +
	"PYTHON* PERL* RUBY* GEM_* BUNDLE_* YARN_* PIP_* UV_* CARGO_* RUSTC* RUSTUP_* MAKE* CC CXX AR LD GOENV GOROOT GOTOOLCHAIN GOCACHEPROG *PROXY"

func matchesAny(name, patterns string) bool {
	return slices.ContainsFunc(strings.Fields(patterns), func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // a malformed pattern matches nothing
		return matched
	})
}
