package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/config/devcontainer"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

// orSetImage ends each refusal of a devcontainer.json.
const orSetImage = "or set image in the configuration to do without the file"

// A Devcontainer is the project's devcontainer.json.
type Devcontainer struct {
	devcontainer.File
	Name    string // its path in the project
	Trusted bool

	// These are set if it has a build. Dockerfile is the text that trust covers, and Context is a folder in the project.
	Dockerfile, Context string

	file, dockerfile *content
	found            *foundFile
	whyUntrusted     string
}

// Devcontainer reads the project's devcontainer.json as it is now, or returns nil if there is none. It is
// [errs.InvalidArgument] if a sandbox cannot follow it, and [errs.Denied], with the file, if it needs trust that it lacks.
// Unlike the rest of the configuration it is read only on demand, since only a provider that runs an image has a use for it.
func (l *Loaded) Devcontainer() (*Devcontainer, error) {
	d, err := readDevcontainer(l.Places, l.ProjectID)
	if err != nil || d == nil || d.Trusted {
		return d, err
	}
	needs, err := l.whyDevcontainerNeedsTrust(d)
	if err != nil {
		return nil, unusable(d.file.path, err)
	}
	if len(needs) > 0 {
		return d, errs.Denied.Errorf("%s cannot be used, as %s. It needs trust because %s; read it and run `sandbox-mcp trust`, %s",
			d.file.path, d.whyUntrusted, strings.Join(needs, " and "), orSetImage)
	}
	return d, nil
}

// DevcontainerVariables returns the variables of the project's devcontainer.json, without those of the host and the image.
func (l *Loaded) DevcontainerVariables() devcontainer.Variables {
	return devcontainer.Variables{Project: l.Places.Project, Root: cmp.Or(l.Config.Workspace.Root, l.Places.Project), ID: digestOf([]byte(l.ProjectID))[:32]}
}

// HasDevcontainer reports whether the project has a devcontainer.json, whether or not it could be used.
func (l *Loaded) HasDevcontainer() bool { return len(findDevcontainers(l.Places.Project)) > 0 }

// whyDevcontainerNeedsTrust holds the file to the rules for an untrusted sandbox-mcp.yaml.
func (l *Loaded) whyDevcontainerNeedsTrust(d *Devcontainer) ([]string, error) {
	var needs []string
	if uses := d.usesOfHost(); len(uses) > 0 {
		needs = append(needs, "it asks for "+strings.Join(uses, " and "))
	}
	if l.Config.Workspace.Strategy == StrategyNone {
		return append(needs, writtenInside), nil
	}
	for _, name := range sortedKeys(d.Env) {
		if why := l.whyVariableNeedsTrust(name); why != "" {
			return append(needs, fmt.Sprintf("it sets %s (%s)", text.Line(name), why)), nil
		}
	}
	users, err := l.usersPolicy()
	if err != nil {
		return nil, err
	}
	for _, step := range d.Setup {
		for _, command := range step {
			line := command.Shell(l.DevcontainerVariables())
			// The policy cannot judge what an image's variable would put in.
			if len(devcontainer.Inside{Setup: []devcontainer.Step{{command}}}.ImageVariables()) > 0 {
				return append(needs, fmt.Sprintf("it runs `%s`, which has a variable of the image", brief(line))), nil
			}
			why, err := l.whySetupNeedsTrust(users, line)
			if err != nil || why != "" {
				return append(needs, fmt.Sprintf("it runs `%s` (%s)", brief(line), why)), err
			}
		}
	}
	return needs, nil
}

func brief(command string) string { return text.Shorten(text.Line(command), 200) }

// usesOfHost says what the file asks for that needs trust under any policy.
func (d *Devcontainer) usesOfHost() (uses []string) {
	if d.dockerfile != nil {
		uses = append(uses, "a build of "+text.Line(d.Build.Dockerfile)+" outside the network policy")
	}
	if names := d.HostVariables(); len(names) > 0 {
		uses = append(uses, text.Line(strings.Join(names, ", "))+" from this machine's environment")
	}
	return uses
}

// ReviewDevcontainer is [ReviewTrust] for the project's devcontainer.json. It has a trust of its own, so that a change
// to a Dockerfile does not end the trust in sandbox-mcp.yaml.
func ReviewDevcontainer(places Places) (*Review, error) {
	id, _ := places.KnownProjects().Identify(places.Project)
	d, err := readDevcontainer(places, id)
	if err != nil {
		return nil, err
	}
	if d == nil {
		return nil, errs.NotFound.Errorf("there is no devcontainer.json in %s", places.Project)
	}
	review := &Review{
		File: d.file.path, Content: decodeText(d.file.raw), Keys: d.usesOfHost(), Ignored: d.Ignored, Trusted: d.Trusted, found: d.found, places: places, id: id,
	}
	if d.dockerfile != nil {
		review.Build = &BuildReview{Dockerfile: d.dockerfile.path, Content: d.Dockerfile, Context: d.Context}
	}
	return review, nil
}

// A BuildReview is the build that a devcontainer.json asks for.
type BuildReview struct {
	Dockerfile string `json:"dockerfile"`
	Content    string `json:"content"` // the Dockerfile's
	Context    string `json:"context"` // the folder whose files it can use
}

// RevokeDevcontainer forgets any trust in the project's devcontainer.json, even one that no longer loads.
func RevokeDevcontainer(places Places) error {
	id, _ := places.KnownProjects().Identify(places.Project)
	return (&Review{File: "devcontainer.json", found: &foundFile{recordPath: places.devcontainerTrustFile(id)}}).Revoke()
}

func (p Places) devcontainerTrustFile(id string) string { return p.trustFile(id + "\x00devcontainer") }

// usualDevcontainers are the places that come before any other, in this order.
var usualDevcontainers = []string{".devcontainer/devcontainer.json", ".devcontainer.json"}

// noteDevcontainer has a [Reloader] load again when the file or its trust changes, so that sandboxes look at it again.
func (in *inputs) noteDevcontainer(places Places, id string) {
	in.note(places.devcontainerTrustFile(id))
	for _, name := range usualDevcontainers {
		in.note(filepath.Join(places.Project, name))
	}
}

// findDevcontainers returns the path in the project of the usual file, or else of each one in a folder of its own.
func findDevcontainers(project string) (names []string) {
	exists := func(name string) bool {
		_, err := os.Lstat(filepath.Join(project, name))
		return err == nil
	}
	for _, name := range usualDevcontainers {
		if exists(name) {
			return []string{name}
		}
	}
	folders, _ := os.ReadDir(filepath.Join(project, ".devcontainer")) // Mostly there is none.
	for _, folder := range folders {
		if name := filepath.Join(".devcontainer", folder.Name(), "devcontainer.json"); exists(name) {
			names = append(names, name)
		}
	}
	return names
}

func unusable(path string, cause error) error {
	return errs.InvalidArgument.Errorf("cannot use %s: %s; mend it, %s", path, cause.Error(), orSetImage)
}

// readDevcontainer reads the file and its Dockerfile once, so that what is shown, trusted and built are the same bytes.
func readDevcontainer(places Places, id string) (*Devcontainer, error) {
	names := findDevcontainers(places.Project)
	if len(names) == 0 {
		return nil, nil
	}
	if len(names) > 1 {
		return nil, errs.InvalidArgument.Errorf("the project has several dev containers (%s); make .devcontainer/devcontainer.json a link to one, %s",
			text.Line(text.Some(names, 5)), orSetImage)
	}
	d, path := &Devcontainer{Name: names[0]}, filepath.Join(places.Project, names[0])
	if err := d.read(places.Project, path); err != nil {
		return nil, unusable(path, err)
	}

	d.found = &foundFile{
		record:     trustRecord{File: path, Digest: digestOf(d.file.raw), Commands: map[string]string{}},
		recordPath: places.devcontainerTrustFile(id),
	}
	if d.dockerfile != nil {
		// A link may come to lead to another folder while neither file changes.
		context, _ := below(places.Project, d.Context)
		d.found.record.Digest = digestOf([]byte(d.found.record.Digest + digestOf(d.dockerfile.raw) + context))
	}
	why, err := d.found.whyUntrusted(&inputs{})
	if d.dockerfile != nil && why != "" && why != neverTrusted {
		why = "it or its Dockerfile has changed since it was trusted"
	}
	d.Trusted, d.whyUntrusted = why == "", why
	return d, err
}

func (d *Devcontainer) read(project, path string) (err error) {
	if d.file, err = readInProject(project, path); err != nil {
		return err
	}
	parsed, err := devcontainer.Parse(decodeText(d.file.raw))
	if err != nil {
		return err
	}
	d.File = *parsed
	if d.Build.Dockerfile == "" {
		return nil
	}
	// The folder of a link's target counts, so that a link can choose among several dev containers.
	resolve := func(name string) string {
		if name = (devcontainer.Variables{Project: project}).Expand(name); filepath.IsAbs(name) {
			return name
		}
		return filepath.Join(filepath.Dir(d.file.path), name)
	}
	if d.dockerfile, err = readInProject(project, resolve(d.Build.Dockerfile)); err != nil {
		return fmt.Errorf("its Dockerfile: %w", err)
	}
	d.Dockerfile = decodeText(d.dockerfile.raw)
	if d.Context, err = realPathInProject(project, resolve(d.Build.Context)); err == nil {
		d.Context, err = realFolder(d.Context)
	}
	if err != nil {
		return fmt.Errorf("its build context: %w", err)
	}
	return nil
}

func readInProject(project, path string) (*content, error) {
	path, err := realPathInProject(project, path)
	if err != nil {
		return nil, err
	}
	raw, err := readRegular(path, maxFileBytes)
	return &content{path: path, raw: raw}, err
}

// realPathInProject refuses a path that leads out of the project, where the user's private files are.
func realPathInProject(project, path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if errors.Is(err, os.ErrNotExist) {
		return "", fmt.Errorf("%s does not exist", text.Line(path))
	}
	if _, inside := below(project, resolved); err == nil && !inside {
		return "", fmt.Errorf("%s leads out of the project", text.Line(path))
	}
	return resolved, err
}
