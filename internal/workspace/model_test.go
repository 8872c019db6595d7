package workspace_test

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/merge"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/workspace"
	"sandbox-mcp/test/testenv"
	"sandbox-mcp/test/testenv/gittest"
)

var (
	modelSeed = flag.Uint64("model.seed", 0, "the first seed of TestModel")
	modelDays = flag.Uint64("model.days", 3, "how many seeds TestModel runs, each for 100 operations")
)

// TestModel has a user and agents edit, commit, stash, switch and merge at random, between applies, undos, pulls,
// restores and forks. Each write is a word that occurs nowhere else, so real git can tell where it has gone:
//
//   - A line that one side wrote, and that nobody removed, is never lost.
//   - A line or file that the user removed comes back only if the agent writes it again.
//   - A restore to before an applied step, and an apply, take that step back.
//   - A refusal changes nothing and its way out works, and an undo takes all of an apply back.
func TestModel(t *testing.T) {
	testenv.Slow(t)
	gittest.Isolate(t)
	const operations = 100
	tally := map[string]int{}
	for seed := *modelSeed; seed < *modelSeed+*modelDays; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m := newModel(t, seed, tally)
			for m.operations < operations {
				m.step()
			}
			tally["operations"] += m.operations
			for _, dir := range m.dirs() {
				m.require(!strings.Contains(m.sh(dir, "git fsck --no-dangling --no-reflogs >&2 || echo BROKEN"), "BROKEN"), "%s is a whole repository", dir)
			}
		})
	}
	t.Log(tally)
}

const (
	modelFiles, modelSlots = 3, 4
	// slotLines keeps the slots of a file far enough apart to merge.
	slotLines = 4
)

var (
	modelWord     = regexp.MustCompile(`\b(user|agent)\d+\b`)
	modelBranches = []string{"main", "main", "topic", "fix"}
)

// words is a set of written words.
type words map[string]bool

func wordsIn(text string) words {
	found := words{}
	for _, word := range modelWord.FindAllString(text, -1) {
		found[word] = true
	}
	return found
}

func (w words) without(others ...words) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(w)), func(word string) bool {
		return slices.ContainsFunc(others, func(other words) bool { return other[word] })
	})
}

func (w words) add(list []string) {
	for _, word := range list {
		w[word] = true
	}
}

func byAgent(word string) bool { return strings.HasPrefix(word, "agent") }

type model struct {
	*world
	random *rand.Rand
	tally  map[string]int
	diary  []string
	clock  int

	operations int

	boxes []*box
	saved map[*box][]string // checkpoints to restore

	removedByAgent words // an apply may take these from the project
	removedByUser  words // an apply may not bring these back
	movedByUser    words // these left the project's files in any way but an undo, so a pull may take them
	applied        words // these came from an apply, whoever wrote them
	writtenAgain   words // by an agent's merge, pop or the like

	writer        map[string]*box   // of each word of an agent's
	emptiedByUser map[string]string // the files from which the user took a word, with nothing in its place
}

func newModel(t *testing.T, seed uint64, tally map[string]int) *model {
	m := &model{
		world: newWorld(t, nil), random: rand.New(rand.NewPCG(seed, 7)), tally: tally, saved: map[*box][]string{},
		removedByAgent: words{}, removedByUser: words{}, movedByUser: words{}, writtenAgain: words{}, applied: words{}, writer: map[string]*box{}, emptiedByUser: map[string]string{},
	}
	for file := range modelFiles {
		var text strings.Builder
		for line := range modelSlots * slotLines {
			fmt.Fprintf(&text, "line %d of file %d\n", line, file)
		}
		m.put(fmt.Sprint("src/", file), text.String())
	}
	m.sh(m.dir, "git init -qb main --template= && git add -A && git commit -qm start")
	m.boxes = []*box{m.box("default", nil)}
	return m
}

func (m *model) dirs() []string {
	dirs := []string{m.dir}
	for _, b := range m.boxes {
		dirs = append(dirs, b.dir)
	}
	return dirs
}

func (m *model) note(format string, args ...any) {
	m.diary = append(m.diary, fmt.Sprintf(format, args...))
}

// did notes an operation, and counts it.
func (m *model) did(format string, args ...any) {
	m.operations++
	m.note(format, args...)
}

func (m *model) require(ok bool, format string, args ...any) {
	m.Helper()
	if ok {
		return
	}
	for _, dir := range m.dirs() {
		m.note("\n%s\n%s", dir, m.sh(dir, `git status -sb; git log --all --graph --format='%h %d %s'; grep -rnE '(user|agent)[0-9]' --exclude-dir=.git .`))
	}
	m.Fatalf("%s\n\nnot so: %s", strings.Join(m.diary, "\n"), fmt.Sprintf(format, args...))
}

// sh runs a script that may fail, at a time that depends only on the seed.
func (m *model) sh(dir, script string) string {
	m.clock++
	date := fmt.Sprintf("%d +0000", 1_700_000_000+m.clock)
	cmd := exec.CommandContext(m.Context(), "sh", "-c", script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GIT_AUTHOR_DATE="+date, "GIT_COMMITTER_DATE="+date, "GIT_EDITOR=true", "GIT_OPTIONAL_LOCKS=0")
	out, _ := cmd.Output()
	return string(out)
}

// files returns a working tree.
func (m *model) files(dir string) map[string]string {
	paths, err := filepath.Glob(dir + "/src/*")
	require.NoError(m, err)
	files := map[string]string{}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		require.NoError(m, err)
		files["src/"+filepath.Base(path)] = string(data)
	}
	return files
}

func (m *model) inFiles(dir string) words {
	return wordsIn(strings.Join(slices.Collect(maps.Values(m.files(dir))), "\n"))
}

func (m *model) inHead(dir string) words {
	return wordsIn(m.sh(dir, "git grep -h -e user -e agent HEAD"))
}

// inGit returns the words at the tips of the branches, and in the stashes.
func (m *model) inGit(dir string) words {
	return wordsIn(m.sh(dir, `git grep -h -e user -e agent $(git rev-parse --branches HEAD) $(git stash list --format='%H %P')`))
}

// project is all that an apply may change.
func (m *model) project() string {
	return fmt.Sprint(m.files(m.dir), m.sh(m.dir, "cat .git/HEAD; git show-ref --head; git ls-files --stage"))
}

func pick[T any](m *model, among ...T) T { return among[m.random.IntN(len(among))] }

func (m *model) step() {
	b := pick(m, m.boxes...)
	switch n := m.random.IntN(100); {
	case n < 18:
		m.userEdits()
	case n < 35:
		m.userRunsGit()
	case n < 60:
		m.agentEdits(b)
	case n < 78:
		m.agentRunsGit(b)
	case n < 87:
		m.applies(b)
	case n < 92:
		m.pull(b, pick(m, merge.Fail, merge.Fail, merge.KeepSource, merge.KeepTarget))
	case n < 94:
		m.undo()
	case n < 97:
		m.follow(b)
		m.restore(b, pick(m, append(m.saved[b][max(0, len(m.saved[b])-8):], workspace.NameBase)...))
	case n < 99:
		m.takesBack(b)
	case len(m.boxes) < 3:
		m.follow(b)
		m.did("fork %s", b.Name)
		m.boxes = append(m.boxes, b.fork(fmt.Sprint("fork", len(m.boxes))))
	}
}

// edit writes, empties, adds or deletes something, and returns the file and the words that went.
func (m *model) edit(dir, who string) (path string, removed []string) {
	m.clock++
	before, word := m.inFiles(dir), fmt.Sprint(who, m.clock)
	path = pick(m, append(slices.Sorted(maps.Keys(m.files(dir))), "src/0", "src/1")...)
	lines := strings.SplitAfter(m.files(dir)[path], "\n")
	// Each side mostly keeps to its own slots.
	slot := 2*m.random.IntN(modelSlots/2) + len(who)%2
	if m.random.IntN(8) == 0 {
		slot = m.random.IntN(modelSlots)
	}
	switch n, line := m.random.IntN(10), slot*slotLines+1; {
	case n == 0:
		path, lines = "src/by-"+word, []string{word + "\n"}
	case line >= len(lines) && n < 5:
		m.did("%s deletes %s in %s", who, path, m.nameOf(dir))
		require.NoError(m, os.RemoveAll(filepath.Join(dir, path)))
		return path, before.without(m.inFiles(dir))
	case line >= len(lines):
		lines = []string{word + "\n"}
	case n == 1:
		word, lines[line] = "nothing", fmt.Sprintf("line %d of file %s\n", line, filepath.Base(path))
	default:
		lines[line] = word + "\n"
	}
	require.NoError(m, os.WriteFile(filepath.Join(dir, path), []byte(strings.Join(lines, "")), 0o644))
	removed = before.without(m.inFiles(dir))
	m.did("%s writes %s in %s:%d of %s, over %v", who, word, path, slot, m.nameOf(dir), removed)
	return path, removed
}

func (m *model) nameOf(dir string) string {
	if i := slices.IndexFunc(m.boxes, func(b *box) bool { return b.dir == dir }); i >= 0 {
		return m.boxes[i].Name
	}
	return "the project"
}

func (m *model) userEdits() {
	before := m.inFiles(m.dir)
	path, removed := m.edit(m.dir, "user")
	if len(m.inFiles(m.dir).without(before)) == 0 {
		for _, word := range removed {
			m.emptiedByUser[word] = path
		}
	}
	m.removedByUser.add(removed)
	m.movedByUser.add(removed)
}

// gitScript returns something that either side may do. What does not go through cleanly is taken back.
func (m *model) gitScript() string {
	branch := pick(m, modelBranches...)
	return pick(m,
		"git commit -qam work", "git commit -qam work", "git add -A; git commit -qm all", "git add -A; git commit -qm all", "git add -A; git commit -qm all",
		"git add src/0", "git stash -q", "git stash -qu", "git diff --quiet HEAD && { git stash pop -q || git reset -q --hard; }",
		"git switch -q "+branch+" || git switch -qc "+branch, "git switch -q main",
		"git diff --quiet HEAD && { git merge -q "+branch+" || git merge --abort; }",
		"git diff --quiet HEAD && { git rebase -q "+branch+" || git rebase --abort; }",
		"git commit -qa --amend --no-edit",
	)
}

func (m *model) userRunsGit() {
	script, other := m.gitScript(), pick(m, "topic", "fix", "delivered")
	switch m.random.IntN(12) {
	case 0, 1:
		script = "git diff --quiet HEAD && { git merge -q --squash " + other + " && git commit -qm squash && git branch -qD " + other + " || git reset -q --hard; }"
	case 2:
		script = "git diff --quiet HEAD && { git merge -q " + other + " || git merge --abort; }"
	case 3:
		script = pick(m, "git reset -q --hard", "git gc -q --prune=now")
	}
	before := m.inFiles(m.dir)
	if strings.Contains(script, "branch -qD") || strings.Contains(script, "pop") || strings.Contains(script, "rebase") {
		maps.Copy(before, m.inGit(m.dir))
	}
	m.did("user: %s", script)
	m.sh(m.dir, script)
	after := m.inFiles(m.dir)
	m.movedByUser.add(before.without(after))
	// What the user has again counts as theirs again.
	maps.DeleteFunc(m.removedByUser, func(word string, _ bool) bool { return after[word] })
}

// agentStep is a call: the sandbox follows, changes, and is checkpointed.
func (m *model) agentStep(b *box, change func()) {
	m.follow(b)
	change()
	m.saved[b] = append(m.saved[b], b.write().Head)
}

func (m *model) agentEdits(b *box) {
	m.agentStep(b, func() {
		path, removed := m.edit(b.dir, "agent")
		m.writer[fmt.Sprint("agent", m.clock)] = b
		m.removedByAgent.add(removed)
		maps.DeleteFunc(m.emptiedByUser, func(_, in string) bool { return in == path })
	})
}

func (m *model) agentRunsGit(b *box) {
	script := m.gitScript()
	if m.random.IntN(8) == 0 {
		script = pick(m, "git reset -q --hard", "git clean -qfd", "git checkout -q HEAD~", "git reset -q --hard HEAD~", "git checkout -q -- src/1", "git gc -q")
	}
	m.agentStep(b, func() {
		before, committed := m.inFiles(b.dir), words{}
		if strings.Contains(script, "--hard HEAD~") || strings.Contains(script, "git merge") || strings.Contains(script, "rebase") {
			committed = m.inHead(b.dir)
		}
		m.agentRuns(b, script)
		after := m.inFiles(b.dir)
		// The user's uncommitted work is not the agent's to throw away, but a pop may bring an edit of it.
		m.removedByAgent.add(slices.DeleteFunc(before.without(after), func(word string) bool {
			return !byAgent(word) && !m.applied[word] && !committed[word] && !strings.Contains(script, "pop")
		}))
		// To drop the user's uncommitted removal of a line is not to write that line.
		drops := !regexp.MustCompile(`pop|merge|rebase|HEAD~`).MatchString(script)
		m.writtenAgain.add(slices.DeleteFunc(after.without(before), func(word string) bool { return drops && m.emptiedByUser[word] != "" }))
	})
}

// agentRuns runs git in a sandbox. To commit a line is to write it, and to commit its removal is to remove it.
func (m *model) agentRuns(b *box, script string) {
	m.did("agent in %s: %s", b.Name, script)
	if !strings.Contains(script, "git commit") {
		m.sh(b.dir, script)
		return
	}
	before := m.inHead(b.dir)
	m.sh(b.dir, script)
	after := m.inHead(b.dir)
	m.removedByAgent.add(before.without(after))
	m.writtenAgain.add(after.without(before))
}

func (m *model) restore(b *box, name string) {
	before := m.inFiles(b.dir)
	restored := b.restore(name)
	m.did("restore %s to %s: %s", b.Name, name, restored.Notice)
	m.tally["restore"]++
	m.saved[b] = append(m.saved[b], restored.Undo)
	m.removedByAgent.add(slices.DeleteFunc(before.without(m.inFiles(b.dir)), func(word string) bool { return !byAgent(word) && !m.applied[word] }))
}

// keepsTheAgentsWork runs something that may pull, which can take from a sandbox only what the user took away.
func (m *model) keepsTheAgentsWork(b *box, before words, pull func() (overruled []string)) {
	files := m.files(b.dir)
	for _, path := range pull() {
		before = wordsIn(strings.Join(before.without(wordsIn(files[path])), " "))
		m.removedByAgent.add(wordsIn(files[path]).without())
	}
	lost := slices.DeleteFunc(before.without(m.inFiles(b.dir), m.movedByUser, m.removedByAgent), func(word string) bool { return !byAgent(word) })
	if len(lost) > 0 {
		for _, dir := range m.dirs() { // It may be another fork's, and have been undone.
			lost = wordsIn(strings.Join(lost, " ")).without(m.inGit(dir), m.inFiles(dir))
		}
		m.require(len(lost) == 0, "a pull into %s keeps %v", b.Name, lost)
	}
}

func (m *model) follow(b *box) {
	m.keepsTheAgentsWork(b, m.inFiles(b.dir), func() []string {
		notice := b.prepare()
		m.require(!strings.Contains(notice, "does not follow"), "%s can look at the project: %s", b.Name, notice)
		if notice != "" {
			m.note("  %s: %s", b.Name, notice)
		}
		return nil
	})
}

func (m *model) refused(operation string, err error) bool {
	m.require(err == nil || errors.Is(err, errs.Conflict), "%s ends well or with a conflict: %v", operation, err)
	if err != nil {
		operation += " refused"
	}
	m.tally[operation]++
	return err != nil
}

func (m *model) pull(b *box, onConflict merge.Resolution) bool {
	before, files, project := m.inFiles(b.dir), m.files(b.dir), m.files(m.dir)
	maps.Copy(before, m.inGit(b.dir))
	var pulled workspace.Pulled
	var err error
	m.keepsTheAgentsWork(b, before, func() []string {
		pulled, err = b.Pull(m.Context(), workspace.PullRequest{OnConflict: onConflict}, workspace.Cause{})
		m.did("pull into %s with %d: %v %v %v %v", b.Name, onConflict, pulled.Changed, pulled.Conflicts, pulled.Notes, err)
		if onConflict == merge.KeepSource {
			return pulled.Conflicts
		}
		return nil
	})
	if m.refused("pull", err) {
		m.require(maps.Equal(files, m.files(b.dir)), "a refused pull changes nothing")
		return false
	}
	if onConflict == merge.KeepTarget {
		for _, path := range pulled.Conflicts {
			m.removedByAgent.add(wordsIn(project[path]).without(m.inFiles(b.dir)))
			committed := m.sh(b.dir, "git show HEAD:"+path)
			m.removedByAgent.add(wordsIn(m.sh(m.dir, "git show HEAD:"+path)).without(wordsIn(committed)))
			m.writtenAgain.add(wordsIn(files[path] + committed).without())
		}
	}
	return true
}

func (m *model) applies(b *box) {
	request := pick(m, workspace.ApplyRequest{}, workspace.ApplyRequest{}, workspace.ApplyRequest{}, workspace.ApplyRequest{}, workspace.ApplyRequest{},
		workspace.ApplyRequest{NoCommits: true}, workspace.ApplyRequest{Paths: []string{"src"}}, workspace.ApplyRequest{Branch: "delivered"})
	m.follow(b)
	before := m.project()
	err := m.apply(b, request)
	switch {
	case err == nil && m.random.IntN(5) == 0 && m.project() != before:
		m.require(m.undo() && m.project() == before, "an undo takes all of an apply back; before, the project was\n%s", before)
	case err != nil:
		m.require(m.project() == before, "a refused apply changes nothing")
		if strings.Contains(strings.ToLower(err.Error()), "call pull") && m.pull(b, pick(m, merge.KeepSource, merge.KeepTarget)) {
			err = cmp.Or(m.apply(b, request), errors.New(""))
			m.require(!strings.Contains(strings.ToLower(err.Error()), "call pull"), "a pull is the way out that the refusal named")
		}
	}
}

func (m *model) apply(b *box, request workspace.ApplyRequest) error {
	before, inSandbox := m.inFiles(m.dir), m.inFiles(b.dir)
	var applied workspace.Applied
	var err error
	m.keepsTheAgentsWork(b, inSandbox, func() []string {
		applied, err = b.Apply(m.Context(), request, workspace.Cause{})
		m.did("apply %s %v %v %q: %v %v %v %v", b.Name, request.Paths, request.NoCommits, request.Branch, applied.Changed, applied.Surprises, applied.Notes, err)
		return nil
	})
	if m.refused("apply", err) {
		return err
	}
	after := m.inFiles(m.dir)
	lost := before.without(after, m.removedByAgent)
	m.require(len(lost) == 0, "an apply keeps %v in the project", lost)
	back := slices.DeleteFunc(after.without(before, m.writtenAgain), func(word string) bool { return !m.removedByUser[word] })
	m.require(len(back) == 0, "an apply does not bring back %v, which the user removed", back)
	m.movedByUser.add(before.without(after))
	m.applied.add(after.without(before))

	left := slices.DeleteFunc(inSandbox.without(after, m.movedByUser, m.removedByAgent), func(word string) bool { return !byAgent(word) })
	if len(left) > 0 && len(request.Paths) == 0 && !request.NoCommits && request.Branch == "" {
		// What another sandbox wrote, and this one only pulled, is not its work.
		left = slices.DeleteFunc(wordsIn(strings.Join(left, " ")).without(m.inGit(m.dir)), func(word string) bool { return m.applied[word] && m.writer[word] != b })
		m.require(len(left) == 0, "an apply brings %v to the project", left)
	}
	for _, branch := range applied.Branches {
		m.note("  %s: %v, replayed %v", branch.Title(), branch.Commits, branch.Replayed)
		m.tally["landing"]++
		if branch.Replayed {
			m.tally["replay"]++
		}
		if branch.CheckedOut && m.sh(b.dir, "git branch --show-current") == branch.Name+"\n" {
			m.require(m.sh(b.dir, "git rev-parse HEAD") == m.sh(m.dir, "git rev-parse HEAD"), "both sides are on one commit")
		}
	}
	return nil
}

func (m *model) undo() bool {
	before, inFiles := m.project(), m.inFiles(m.dir)
	undone, err := m.world.project.UndoApply(m.Context(), m.checkpoints, m.rules, workspace.UndoRequest{})
	m.did("undo: %v %v", undone.Changed, err)
	if errors.Is(err, errs.NotFound) || m.refused("undo", err) {
		m.require(m.project() == before, "a refused undo changes nothing")
		return false
	}
	after, committed := m.inFiles(m.dir), m.inGit(m.dir)
	maps.DeleteFunc(m.removedByUser, func(word string, _ bool) bool { return after[word] })
	// To undo what the user has committed meanwhile is an edit of theirs.
	m.movedByUser.add(slices.DeleteFunc(inFiles.without(after), func(word string) bool { return !committed[word] }))
	return true
}

// takesBack applies a step, restores to before it, and applies again.
func (m *model) takesBack(b *box) {
	m.follow(b)
	if m.apply(b, workspace.ApplyRequest{}) != nil {
		return
	}
	m.agentStep(b, func() {})
	start, before := m.saved[b][len(m.saved[b])-1], m.inFiles(m.dir)
	m.agentEdits(b)
	if m.random.IntN(2) == 0 {
		m.agentStep(b, func() { m.agentRuns(b, "git add -A; git commit -qm step") })
	}
	if m.apply(b, workspace.ApplyRequest{}) != nil {
		return
	}
	step := m.inFiles(m.dir).without(before)
	if m.random.IntN(2) == 0 {
		m.did("user adds a file")
		m.sh(m.dir, fmt.Sprintf(pick(m, "echo %d >src/more%[1]d", "echo %d >>other; git add other; git commit -qm other other"), m.clock))
	}
	m.follow(b)
	m.restore(b, start)
	if m.apply(b, workspace.ApplyRequest{}) == nil {
		m.tally["taken back"]++
		m.require(len(wordsIn(strings.Join(step, " ")).without(m.inFiles(m.dir))) == len(step), "the step that wrote %v is taken back", step)
	}
}
