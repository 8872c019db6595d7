package sandbox

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/config/devcontainer"
	"sandbox-mcp/internal/files/autoimage"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// An imageChoice is what comes with an image that the project's files chose, since the configuration names none. It is
// zero for any other sandbox. It holds no value of the host's variables, apart from one that names the user.
type imageChoice struct {
	Why          string `json:"why,omitempty"` // a clause that can follow "because"
	Devcontainer bool   `json:"devcontainer,omitempty"`
	User         string `json:"user,omitempty"`
	devcontainer.Inside

	// Digest is of the user and the set-up that the environment was made for, and is part of its key.
	Digest string `json:"digest,omitempty"`

	// ReadsHost is set while the devcontainer.json is trusted. Without it, the host's variables count as unset.
	ReadsHost bool `json:"reads_host,omitempty"`
}

// A projectImage is the image that a project's files ask for now.
type projectImage struct {
	name   string
	choice imageChoice
	build  *provider.Build // nil unless it is built here
}

// ChooseImage returns the image that a new sandbox of a kind gets, and a clause that can follow "because".
func ChooseImage(cfg *config.Loaded, kind provider.Kind) (image, why string, _ error) {
	if cfg.Config.Image != "" {
		return cfg.Config.Image, "the configuration names it", nil
	}
	chosen, err := chooseImage(cfg, kind)
	if err != nil {
		return "", "", err
	}
	return chosen.name, chosen.choice.Why, nil
}

func chooseImage(cfg *config.Loaded, kind provider.Kind) (projectImage, error) {
	source := cfg.Config.Workspace.Source.Path
	if source == "" {
		// A repository is cloned only once there is an environment to put it in.
		return projectImage{name: autoimage.Default, choice: imageChoice{Why: "the source is not a folder whose files could choose one"}}, nil
	}
	// On a team's server the file could hand the server's variables to every tenant, or have it build anything.
	usesDevcontainer := source == cfg.Places.Project && !cfg.Places.Team
	if usesDevcontainer {
		switch d, err := cfg.Devcontainer(); {
		case d != nil && d.Build.Dockerfile != "" && !kind.Properties.BuildsImage: // Trust would not help.
			return projectImage{}, errs.InvalidArgument.Errorf("%s has a Dockerfile, which the %s provider cannot build; "+
				"build and push it, as with `devcontainer build --push`, and set image in the configuration", d.Name, kind.Name)
		case err != nil:
			return projectImage{}, err
		case d != nil:
			return imageOfDevcontainer(cfg, kind, d)
		}
	}

	official := autoimage.Choose(source)
	chosen := projectImage{name: official.Image, choice: imageChoice{Why: official.Why}}
	if _, err := os.Stat(filepath.Join(source, ".git", "reftable")); err == nil && official.WithGit != "" {
		if kind.Properties.BuildsImage && !cfg.Places.Team {
			chosen.build = &provider.Build{Dockerfile: official.WithGit}
			chosen.name = provider.BuiltImages + digest(official.WithGit)
			chosen.choice.Why += "; it has the tools of " + official.Image + ", and a git that opens this reftable repository"
		} else {
			chosen.choice.Why += "; its git may be too old for this reftable repository, which needs 2.45"
		}
	}
	if !usesDevcontainer && cfg.HasDevcontainer() {
		chosen.choice.Why += "; devcontainer.json is not used on a team's server, or with another source"
	}
	return chosen, nil
}

func imageOfDevcontainer(cfg *config.Loaded, kind provider.Kind, d *config.Devcontainer) (projectImage, error) {
	chosen := projectImage{choice: imageChoice{Devcontainer: true, Inside: d.Inside, ReadsHost: d.Trusted}}
	if len(d.Env) == 0 {
		chosen.choice.Env = nil // A record comes back from the store like this, and must compare as equal.
	}
	variables, ignored := chosen.choice.variables(cfg), slices.Clone(d.Ignored)
	if kind.Properties.SetsUser && cfg.Config.Workspace.Strategy != config.StrategyNone {
		chosen.choice.User = variables.Expand(d.User)
	} else if d.User != "" {
		ignored = append(ignored, "the user")
	}
	chosen.choice.Digest = digest([]string{chosen.choice.User, digest(d.Setup)})

	if d.Build.Dockerfile == "" {
		chosen.name, chosen.choice.Why = variables.Expand(d.Image), d.Name+" names it"
		if chosen.name == "" || strings.HasPrefix(chosen.name, provider.BuiltImages) {
			return chosen, errs.InvalidArgument.Errorf("%s has the image %q, which is empty or reserved; mend it, or set image in the configuration", d.Name, chosen.name)
		}
	} else {
		build := &provider.Build{Dockerfile: d.Dockerfile, Context: d.Context, Target: variables.Expand(d.Build.Target), Args: map[string]string{}, Omits: omitted(cfg)}
		for name, value := range d.Build.Args {
			build.Args[name] = variables.Expand(value)
		}
		// The other files of the context are not in the name, or each edit of the project would need a new image.
		context, _ := filepath.Rel(cfg.Places.Project, d.Context)
		chosen.name = provider.BuiltImages + digest([]string{cfg.ProjectID, build.Dockerfile, context, build.Target, digest(build.Args)})
		chosen.build, chosen.choice.Why = build, d.Name+" builds it"
	}
	if len(ignored) > 0 {
		chosen.choice.Why += " (ignored there: " + text.Shorten(strings.Join(ignored, ", "), 500) + ")"
	}
	chosen.choice.Why = text.Line(chosen.choice.Why)
	return chosen, nil
}

// omitted returns the test for what a build must not get, since a sandbox must not.
func omitted(cfg *config.Loaded) func(path string, isDir bool) bool {
	excluded, private := ignore.Compile(cfg.Excluded()), provider.RealPaths(cfg.PrivatePaths())
	project := cfg.Places.Project
	private = slices.DeleteFunc(private, func(path string) bool { return tree.Within(project, path) })
	return func(path string, isDir bool) bool {
		name, _ := filepath.Rel(project, path) // A context lies in the project.
		// A git folder may hold credentials, which a sandbox's copy lacks.
		return slices.Contains(private, path) || filepath.Base(path) == ".git" || excluded.Match(name, isDir)
	}
}

func (c imageChoice) variables(cfg *config.Loaded) devcontainer.Variables {
	variables := cfg.DevcontainerVariables()
	variables.Host = func(name string) (string, bool) {
		if !c.ReadsHost {
			return "", false
		}
		return os.LookupEnv(name)
	}
	return variables
}

// steps returns the set-up: that of the devcontainer.json with these variables, and then workspace.setup.
func (c imageChoice) steps(cfg *config.Loaded, variables devcontainer.Variables) (steps []config.Step) {
	for _, commands := range c.Setup {
		var step config.Step // A group gives each command a shell of its own, as the file's author expects.
		for _, command := range commands {
			step.Parallel = append(step.Parallel, command.Shell(variables))
		}
		steps = append(steps, step)
	}
	return append(steps, cfg.Config.Workspace.Setup...)
}

// settleImage decides between the image that a sandbox has and the one that the project's files ask for. Those files
// change for many reasons, such as a git pull, so unlike a change of the configuration theirs is no request for a
// rebuild: an environment keeps its image until somebody stops it. A sandbox also keeps it rather than have its work out
// of reach. The notice is "" unless the image is kept. The sandbox's lock is held.
func (m *Manager) settleImage(ctx context.Context, req request, old *record, want definition) (_ definition, notice string, _ error) {
	want.MayRebuild = false
	switch {
	case want.Chosen.Why == "" && want.refused == nil: // The project's files have no say.
		return want, "", nil
	case req.parent != nil && req.parent.record.Engine == want.Engine:
		return want.withImageOf(req.parent.record, req.cfg), "", nil
	case old == nil || old.Phase == making || want.refused == nil && want.Key == old.Key:
		return want, "", want.refused
	}
	kept := want.withImageOf(*old, req.cfg)
	canKeep := kept.Key == old.Key && kept.Engine == old.Engine
	if canKeep && want.refused == nil && old.Phase == ready && !old.MayRebuild {
		notice = "The sandbox was made before devcontainer.json got its present user and set-up."
		if want.Image != old.Image {
			notice = fmt.Sprintf("The sandbox keeps the image %s. A new one would have %s, because %s.", text.Line(old.Image), text.Line(want.Image), want.Chosen.Why)
		}
		return kept, notice + " To rebuild it with its work, use the sandbox action stop, or `sandbox-mcp stop`.", nil
	}

	// The old environment is given up only for an image that can be had.
	running, stop := m.records.untilInterrupted(ctx, old.identity)
	defer stop()
	err := want.refused
	if err == nil {
		err = m.engines.prepareImage(running, want.record, want.build)
	}
	switch {
	case running.Err() != nil:
		return want, "", context.Cause(running)
	case err == nil || !canKeep || old.Phase == evicted && m.engines.prepareImage(running, kept.record, kept.build) != nil:
		return want, "", err
	}
	return kept, fmt.Sprintf("The sandbox keeps the image %s, since the project's files now give none that works: %v", text.Line(old.Image), err), nil
}

// withImageOf returns the definition with another record's image, and what came with that.
func (d definition) withImageOf(other record, cfg *config.Loaded) definition {
	kept := definition{record: d.record}
	kept.Image, kept.Chosen = other.Image, other.Chosen
	kept.Chosen.ReadsHost = d.Chosen.ReadsHost && slices.Equal(other.Chosen.HostVariables(), d.Chosen.HostVariables())
	if kept.Image == d.Image {
		// New variables need no rebuild, and a set-up that has failed can be mended.
		kept.build, kept.Chosen.Inside, kept.Chosen.ReadsHost = d.build, d.Chosen.Inside, d.Chosen.ReadsHost
	}
	kept.Key = keyOf(kept.record, cfg)
	return kept
}

// imageNote says which image the project's files chose and why, or is "".
func (r record) imageNote() string {
	if r.Chosen.Why == "" {
		return ""
	}
	return fmt.Sprintf("The image is %s, because %s. The setting `image` chooses another.", text.Line(r.Image), r.Chosen.Why)
}

// prepareImage has the engine build or fetch an image that the project's files chose.
func (es *engines) prepareImage(ctx context.Context, r record, build *provider.Build) error {
	if r.Chosen.Why == "" {
		return nil
	}
	p, err := es.open(r.Engine)
	if err != nil {
		return err
	}
	if err = p.PrepareImage(ctx, r.spec(ctx), build); err == nil || ctx.Err() != nil {
		return err
	}
	var secrets []string // A build's output may quote its arguments.
	if build != nil {
		for name, value := range build.Args {
			secrets = append(secrets, secretsOf(name, value)...)
		}
	}
	return errs.Unavailable.Errorf("%s\nThat image was chosen because %s. To use another, set image in the configuration",
		mask.New(secrets...).Mask(err.Error()), r.Chosen.Why)
}

// A containerEnv is what a devcontainer.json gives the commands of one connection.
type containerEnv struct {
	choice    imageChoice
	variables devcontainer.Variables
	secrets   []string // those of the host's variables that look like secrets
}

// useImageChoice makes the connection's commands follow a choice.
func (c *Conn) useImageChoice(ctx context.Context, choice imageChoice) error {
	env := &containerEnv{choice: choice, variables: choice.variables(c.Config())}
	var ofImage map[string]string
	if names := choice.ImageVariables(); len(names) > 0 {
		var err error
		if ofImage, err = wire.Getenv.Call(ctx, c.Session, names); err != nil {
			return err
		}
	}
	env.variables.Image = func(name string) (string, bool) {
		value, ok := ofImage[name]
		return value, ok
	}
	for _, name := range choice.HostVariables() {
		value, _ := env.variables.Host(name)
		env.secrets = append(env.secrets, secretsOf(name, value)...)
	}
	c.container.Store(env)
	return nil
}

// secretsOf returns what to mask of a variable. Most of those that a devcontainer.json reads, such as USER, are no secret.
func secretsOf(name, value string) []string { return envfile.Secrets([]byte(name + "=" + value)) }

func (e *containerEnv) vars() map[string]string {
	vars := map[string]string{}
	for name, value := range e.choice.Env {
		vars[name] = e.variables.Expand(value)
	}
	return vars
}

// Path returns the PATH that commands have, or "" if that is unknown.
func (c *Conn) Path() string {
	container := c.container.Load()
	return cmp.Or(c.Config().Config.Workspace.Env["PATH"], container.variables.Expand(container.choice.Env["PATH"]), c.Guest.Path)
}
