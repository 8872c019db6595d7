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
	return fmt.Sprintf("%s in %s: %s", text.Count(len(paths), "conflict"), some(paths), e.remedy)
}

func conflict(paths []string, remedy string) error {
	return errs.Conflict.Errorf("%w", &ConflictError{paths, remedy})
}

// A Audience is who reads a message. A model is told of tool arguments, and a person of commands.
type Audience struct {
	Command string // how a person's command starts, as in "sandbox-mcp --sandbox try"; "" for a model
}

// say spells an operation once for a model, and once for a person.
func (r Audience) say(call, command string) string {
	if r.Command == "" {
		return call
	}
	return "run `" + r.Command + " " + command + "`"
}

func (r Audience) pullMarkers() string {
	return r.say(`call pull with on_conflict "markers"`, "pull --on-conflict markers")
}

func (r Audience) pullOneSide() string {
	return r.say(`pull those paths with on_conflict "project" or "sandbox"`, "pull --on-conflict project|sandbox PATH")
}

func (r Audience) applyByName() string { return r.say("name it in paths", "apply PATH") }

// refusal words what git found in the way. Any other error stays as it is.
func (r Audience) refusal(err error, nothing string) error {
	obstacle, ok := errors.AsType[*gitrepo.Obstacle](err)
	if !ok {
		return err
	}
	var ways []string
	if obstacle.Git != "" {
		ways = append(ways, obstacle.Git+", and try again")
	}
	for _, way := range obstacle.Ways {
		ways = append(ways, map[gitrepo.Way]string{
			gitrepo.WayPull:      r.say("call pull", "pull") + ", which carries the work and its commits over to where the project is, and apply again",
			gitrepo.WayMarkers:   r.pullMarkers() + ", settle them in the sandbox, and apply again",
			gitrepo.WayBranch:    r.say("apply with branch", "apply --branch NAME") + " to put it all on a new branch",
			gitrepo.WayNoCommits: r.say("apply with commits false", "apply --no-commits") + " to write the files alone",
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
