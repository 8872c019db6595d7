package workspace

import (
	"errors"
	"fmt"
	"strings"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

// A ConflictError lists the paths that both sides changed. It comes with [errs.Conflict].
type ConflictError struct {
	Paths  []string
	remedy string
}

func (e *ConflictError) Error() string { return e.Naming(e.Paths) }

// Naming is the message with the paths spelled another way.
func (e *ConflictError) Naming(paths []string) string {
	return fmt.Sprintf("%s in %s: %s", text.Count(len(paths), "conflict"), listPaths(paths), e.remedy)
}

func conflict(paths []string, remedy string) error {
	return errs.Conflict.Errorf("%w", &ConflictError{paths, remedy})
}

// A Audience is who reads a message. A model is told of tool arguments, and a person of commands.
type Audience struct {
	Command string // how a person's command starts, as in "sandbox-mcp --sandbox try"; "" for a model
}

// instruction spells an operation once for a model, and once for a person.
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

// explainObstacle words what git found in the way. Any other error stays as it is.
func (r Audience) explainObstacle(err error, nothing string) error {
	obstacle, ok := errors.AsType[*gitrepo.Obstacle](err)
	if !ok {
		return err
	}
	var ways []string
	if obstacle.GitRemedy != "" {
		ways = append(ways, obstacle.GitRemedy+", and try again")
	}
	for _, way := range obstacle.Remedies {
		ways = append(ways, map[gitrepo.Remedy]string{
			gitrepo.RemedyPull:      r.instruction("call pull", "pull") + ", which carries the work and its commits over to where the project is, and apply again",
			gitrepo.RemedyMarkers:   r.pullMarkers() + ", settle them in the sandbox, and apply again",
			gitrepo.RemedyBranch:    r.instruction("apply with branch", "apply --branch NAME") + " to put it all on a new branch",
			gitrepo.RemedyNoCommits: r.instruction("apply with commits false", "apply --no-commits") + " to write the files alone",
		}[way])
	}
	if len(ways) == 0 {
		ways = []string{"try again"}
	}
	remedy := strings.Join(ways, "; or ")
	message := fmt.Sprintf("%s. Nothing was %s. %s%s", obstacle.Why, nothing, strings.ToUpper(remedy[:1]), remedy[1:])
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

// Naming is the message with the path spelled another way.
func (e *AbsentError) Naming(path string) string { return fmt.Sprintf("the path %q %s", path, e.why) }

func absent(path, why string) error { return errs.NotFound.Errorf("%w", &AbsentError{path, why}) }

var errNoProject = errs.Unavailable.Errorf("this sandbox was not made from a folder of yours, so there is no project to reach; call diff for a patch")

// pathsShown is how many paths a sentence names.
const pathsShown = 20

// listPaths lists the first few of paths.
func listPaths(paths []string) string { return text.Some(paths, pathsShown) }
