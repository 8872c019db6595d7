package workspace

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// A ConflictError lists the paths that both sides changed. It comes with [errs.Conflict].
type ConflictError struct {
	Paths  []string
	kind   ConflictKind
	remedy string
}

// A ConflictKind says how a conflict can be settled.
type ConflictKind string

// The kinds.
const (
	ConflictInFiles   ConflictKind = "files"   // a pull of the file chooses a side
	ConflictInCommits ConflictKind = "commits" // only a pull of everything does
	ConflictHeld      ConflictKind = "held"    // there is no side to choose, and the message says what to do
)

func (k ConflictKind) hasSides() bool { return k == ConflictInFiles || k == ConflictInCommits }

func (e *ConflictError) Error() string { return e.Naming(e.Paths) }

// Naming returns the message with other spellings of the paths, such as those relative to the caller's folder.
func (e *ConflictError) Naming(paths []string) string {
	return fmt.Sprintf("%s in %s: %s", text.Count(len(paths), "conflict"), listPaths(paths), e.remedy)
}

func conflict(paths []string, remedy string) error { return ConflictHeld.in(paths, remedy) }

func (k ConflictKind) in(paths []string, remedy string) error {
	return errs.Conflict.Errorf("%w", &ConflictError{paths, k, remedy})
}

// A LimitError says that the workspace is past a size limit. It comes with [errs.LimitExceeded].
type LimitError struct {
	Head  string // the last checkpoint from before
	cause error
}

// Error says what an agent can do, since it may not change the configuration.
func (e *LimitError) Error() string {
	return fmt.Sprintf("%v. Only the user can change that setting. Or delete what was added there with exec (those paths start at the "+
		"workspace's root), and diff and apply work again; or restore %s, the last checkpoint from before", e.cause, e.Head)
}

func (e *LimitError) Unwrap() error { return e.cause }

// ForPerson returns the message for the user.
func (e *LimitError) ForPerson() string {
	return fmt.Sprintf("%v. Or delete what was added in the sandbox, or restore %s, the last checkpoint from before", e.cause, e.Head)
}

// An Audience is who reads a message. A remedy names tool arguments for a model, and a command for a person.
type Audience struct {
	Command string // how a person's command starts, as in "sandbox-mcp --sandbox try"; "" for a model
}

// instruction returns the tool call for a model, or the command for a person.
func (r Audience) instruction(call, command string) string {
	if r.Command == "" {
		return call
	}
	return "run `" + r.Command + " " + command + "`"
}

func (r Audience) pullMarkers() string {
	return r.instruction(`call pull with on_conflict "markers"`, "pull --on-conflict markers")
}

func (r Audience) pullOneSide() string {
	return r.instruction(`pull those paths with on_conflict "project" or "sandbox"`, "pull --on-conflict project|sandbox PATH")
}

func (r Audience) applyByName() string { return r.instruction("name it in paths", "apply PATH") }

func (r Audience) applyAll() string {
	return r.instruction("apply with no paths, and commits true", "apply")
}

// Reword returns one of [Plan.Notes] for this audience, when the plan was made for a model.
func (r Audience) Reword(note string) string {
	for _, remedy := range []func(Audience) string{Audience.applyByName, Audience.applyAll} {
		if start, ok := strings.CutSuffix(note, remedy(Audience{})+"."); ok {
			return start + remedy(r) + "."
		}
	}
	return note
}

// explainObstacle turns a [gitrepo.Obstacle] into a conflict that names its remedies. Nothing completes the sentence
// "Nothing was". Any other error is returned as it is.
func (r Audience) explainObstacle(err error, nothing string) error {
	obstacle, ok := errors.AsType[*gitrepo.Obstacle](err)
	if !ok {
		return err
	}
	var remedies []string
	if obstacle.GitRemedy != "" {
		remedies = append(remedies, obstacle.GitRemedy+", and try again")
	}
	for _, kind := range obstacle.Remedies {
		remedies = append(remedies, map[gitrepo.Remedy]string{
			gitrepo.RemedyPull:      r.instruction("call pull", "pull") + ", which carries the work and its commits over to where the project is, and apply again",
			gitrepo.RemedyMarkers:   r.pullMarkers() + " (project or sandbox for a deleted or binary file), settle them in the sandbox, and apply again",
			gitrepo.RemedyBranch:    r.instruction("apply with branch", "apply --branch NAME") + " to put it all on a new branch",
			gitrepo.RemedyNoCommits: r.instruction("apply with commits false", "apply --no-commits") + " to write the files alone",
		}[kind])
	}
	if len(remedies) == 0 {
		remedies = []string{"try again"}
	}
	remedy := strings.Join(remedies, "; or ")
	message := fmt.Sprintf("%s. Nothing was %s. %s%s", obstacle.Why, nothing, strings.ToUpper(remedy[:1]), remedy[1:])
	if len(obstacle.Paths) > 0 && slices.Contains(obstacle.Remedies, gitrepo.RemedyMarkers) {
		return ConflictInCommits.in(obstacle.Paths, message)
	}
	if len(obstacle.Paths) > 0 {
		return conflict(obstacle.Paths, message)
	}
	return errs.Conflict.Errorf("%s", message)
}

// An AbsentError names a path that a state lacks. It comes with [errs.NotFound].
type AbsentError struct {
	Path string
	why  string
}

func (e *AbsentError) Error() string { return e.Naming(e.Path) }

// Naming returns the message with another spelling of the path.
func (e *AbsentError) Naming(path string) string { return fmt.Sprintf("the path %q %s", path, e.why) }

// absent returns an [AbsentError].
func absent(path, why string) error { return errs.NotFound.Errorf("%w", &AbsentError{path, why}) }

var errNoProject = errs.Unavailable.Errorf("this sandbox was not made from a folder of yours, so there is no project to reach; call diff for a patch")

// pathsShown is how many paths a sentence names.
const pathsShown = 20

// listPaths lists the first few of paths.
func listPaths(paths []string) string { return text.Some(paths, pathsShown) }
