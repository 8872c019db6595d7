//go:build linux

package soak

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	mainBranch = "main"
	sideBranch = "side" // for apply --branch
	inIndex    = "index"

	// logged is how many of a branch's newest commits a listing names.
	logged = 8
)

// Commits is [Crash] for the applies that move a branch, and for their undoing. The project is a git repository
// with staged and unstaged changes. Its files, branches and index must together be wholly before or wholly
// after, git must find it sound, and no lock or temporary file may be left in it.
func Commits(ctx context.Context, options Options, kills int) (*CrashReport, error) {
	var all []operation
	for _, how := range []commitApply{{name: "apply of commits"}, {name: "apply that replays", replays: true}, {name: "apply --branch", toBranch: true}} {
		all = append(all, operation{name: how.name, prepare: how.apply}, operation{name: "undo of " + how.name, prepare: how.undo, hostOnly: true})
	}
	options.repository = true
	return crash(ctx, options, all, kills, "server", "guest")
}

// A commitApply is one way in which apply brings the sandbox's commits into the project.
type commitApply struct {
	name     string
	replays  bool // the user has committed meanwhile
	toBranch bool // they go to a branch that is not checked out
}

// commit returns a script that changes an area, and commits that under a subject of its own.
func (c *crashTrial) commit(area string) string {
	return fmt.Sprintf("(%s)\ngit add -A %s\ngit commit -qm '%s %d'\n", changes(c.random, area), area, area, c.random.Uint64())
}

// stage returns a script that changes an area, and stages that.
func (c *crashTrial) stage(area string) string {
	return fmt.Sprintf("(%s)\ngit add -A %s\n", changes(c.random, area), area)
}

func (how commitApply) apply(c *crashTrial, ctx context.Context) (attempt, error) { //nolint:revive // The order is that of a method of crashTrial.
	a := attempt{tool: "apply", guests: []string{c.main}, watched: c.project}
	if _, err := shell(ctx, c.project, "set -e; git add -A; git commit -q --allow-empty -m Tidy; git update-ref -d refs/heads/"+sideBranch); err != nil {
		return a, err
	}
	if err := c.startOver(ctx); err != nil {
		return a, err
	}
	r, err := c.server.call(ctx, "exec", arguments{Command: "set -e\n" + c.commit(agentArea) + c.commit(agentArea) + c.stage(agentArea)})
	if err != nil {
		return a, err
	}
	script := "set -e\n"
	if how.replays {
		script += c.commit(userArea)
	}
	workspace, errWorkspace := list(c.workspace)
	a.before, err = shell(ctx, c.project, script+c.stage(userArea)+changes(c.random, userArea))
	if err := errors.Join(errWorkspace, err); err != nil {
		return a, err
	}
	c.remember(r.Checkpoint, workspace)

	if how.toBranch {
		a.arguments.Branch = sideBranch
		a.after = maps.Clone(a.before)
		a.after.copyPlace(workspace, inIndex, sideBranch, "")
		a.after[logOf(sideBranch)] = newest("Uncommitted changes of the sandbox "+mainSandbox+"\n", workspace[logOf(mainBranch)])
	} else {
		// What the agent only staged arrives as a change to the files.
		a.after = a.before.with(agentArea, workspace)
		a.after.copyPlace(workspace, mainBranch, inIndex, agentArea+"/")
		own := strings.SplitAfter(workspace[logOf(mainBranch)], "\n")
		a.after[logOf(mainBranch)] = newest(own[0]+own[1], a.before[logOf(mainBranch)])
	}
	again := c.repeat(a)
	a.then = func(ctx context.Context, o outcome) error { return errors.Join(c.fsck(ctx), again(ctx, o)) }
	return a, nil
}

func (how commitApply) undo(c *crashTrial, ctx context.Context) (attempt, error) { //nolint:revive // Likewise.
	applied, err := how.apply(c, ctx)
	if err == nil {
		err = c.repeat(applied)(ctx, outcome{})
	}
	a := attempt{command: []string{"apply", "--undo"}, watched: c.project, before: applied.after, after: applied.before}
	// An undo that was taken back can be made, and after one the sandbox has the work to apply again.
	a.then = func(ctx context.Context, o outcome) error {
		err := c.fsck(ctx)
		if err == nil && expect(c.project, a.after) != nil {
			_, err = c.run(ctx, a.command...)
			err = errors.Join(err, expect(c.project, a.after))
		}
		if err != nil {
			return err
		}
		return c.repeat(applied)(ctx, o)
	}
	return a, err
}

func (c *crashTrial) fsck(ctx context.Context) error {
	output, err := gitCommand(ctx, c.project, "fsck", "--strict", "--no-dangling", "--no-progress").CombinedOutput()
	if err != nil || len(output) > 0 {
		return errors.Join(fmt.Errorf("git fsck: %s", output), err)
	}
	return nil
}

func gitCommand(ctx context.Context, folder string, args ...string) *exec.Cmd {
	command := exec.CommandContext(ctx, "git", args...)
	command.Dir, command.Env = folder, plainEnv()
	return command
}

// plainEnv keeps the git settings of whoever runs a trial out of it.
func plainEnv() []string { return []string{"PATH=/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM=1"} }

// A listing has a repository's entries under "PATH in PLACE", where the place is a branch or the index.
func placed(path, place string) string { return path + " in " + place }

// logOf is the key of the subjects of a branch's newest commits. Their ids cannot be foreseen.
func logOf(branch string) string { return "the log of " + branch }

func newest(subjects, older string) string {
	lines := strings.SplitAfter(subjects+older, "\n")
	return strings.Join(lines[:min(len(lines), logged)], "")
}

// copyPlace makes the paths with a prefix in one place what they are in a place of another listing.
func (l listing) copyPlace(source listing, from, to, prefix string) {
	maps.DeleteFunc(l, func(key, _ string) bool {
		return strings.HasPrefix(key, prefix) && strings.HasSuffix(key, placed("", to))
	})
	for key, value := range source {
		if path, ok := strings.CutSuffix(key, placed("", from)); ok && strings.HasPrefix(key, prefix) {
			l[placed(path, to)] = value
		}
	}
}

// addRepository lists a repository's index and branches, and whatever a git that ended well does not leave.
func (l listing) addRepository(folder string) (err error) {
	git := func(args ...string) string {
		output, failure := gitCommand(context.Background(), folder, args...).Output()
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("git %s in %s: %w", args[0], folder, failure))
		}
		return string(output)
	}
	add := func(place, entries string, object int) {
		for line := range strings.Lines(entries) {
			about, path, _ := strings.Cut(strings.TrimSpace(line), "\t")
			fields := strings.Fields(about)
			l[placed(path, place)] += fields[0] + " " + fields[object]
		}
	}
	add(inIndex, git("ls-files", "--stage"), 1)
	for branch := range strings.FieldsSeq(git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads")) {
		add(branch, git("ls-tree", "-r", branch), 2)
		l[logOf(branch)] = git("log", fmt.Sprint(-logged), "--format=%s", branch, "--")
	}
	return errors.Join(err, filepath.WalkDir(filepath.Join(folder, ".git"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		stray := strings.HasSuffix(path, ".lock") || strings.HasPrefix(entry.Name(), "tmp_")
		if kind := filepath.Ext(path); kind == ".pack" || kind == ".idx" {
			_, errPack := os.Stat(strings.TrimSuffix(path, kind) + ".pack")
			_, errIndex := os.Stat(strings.TrimSuffix(path, kind) + ".idx")
			stray = stray || errPack != nil || errIndex != nil
		}
		if stray {
			l[path[len(folder)+1:]] = "stray"
		}
		return nil
	}))
}
