package gitrepo

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	maxPushedRefs   = 1000
	maxPushOptions  = 32
	maxPushedName   = 1000 // bytes of a ref's name or an option
	maxListed       = 50   // commits of one ref
	maxRemoteOutput = 32 << 10
)

// A Push is what a sandbox's git wants to do to a remote. None of it is trusted before [Mirror.Examine].
type Push struct {
	Updates []Update
	Options []string // for the remote's hooks
	Atomic  bool

	Forbidden string // [Mirror.Examine] sets it to the reason if no approval may allow the push
}

// An Update is a push's change to one ref. Old is "" for a new ref, and New for a deletion.
type Update struct {
	Ref, Old, New string

	// [Mirror.Examine] sets these.
	Forced       bool
	NoCommit     bool // New leads to a file or a folder
	Gained, Lost Commits
}

// Commits is the newest few of some commits, and their number.
type Commits struct {
	Newest []Commit
	Count  int
}

// Name returns the ref as one would type it.
func (u Update) Name() string {
	return strings.TrimPrefix(strings.TrimPrefix(u.Ref, branches), "refs/tags/")
}

// check refuses what git could take for more than a ref, an object or an option.
func (p *Push) check() error {
	if len(p.Updates) > maxPushedRefs || len(p.Options) > maxPushOptions {
		return errs.LimitExceeded.Errorf("a push may have %d refs and %d options; push fewer at a time", maxPushedRefs, maxPushOptions)
	}
	isLine := func(s string) bool { return len(s) <= maxPushedName && !strings.ContainsFunc(s, unicode.IsControl) }
	seen := map[string]bool{}
	for _, u := range p.Updates {
		isRef := strings.HasPrefix(u.Ref, "refs/") && isLine(u.Ref) && !strings.ContainsAny(u.Ref, ` ~^:?*[\`) && !containsAny(u.Ref, "..", "@{")
		if !isRef || seen[u.Ref] || u.Old != "" && !isObjectName(u.Old) || u.New != "" && !isObjectName(u.New) || u.Old == u.New {
			return errs.InvalidArgument.Errorf("the push has a bad or repeated ref, %q", text.Shorten(u.Ref, maxSubject))
		}
		seen[u.Ref] = true
	}
	if slices.ContainsFunc(p.Options, func(option string) bool { return !isLine(option) }) {
		return errs.InvalidArgument.Errorf("a push option must be one line of at most %d bytes", maxPushedName)
	}
	return nil
}

// Examine takes a push's pack into the mirror through git's checks, and works out what each update does. It fetches
// what it needs for that, and changes nothing on the remote.
func (m *Mirror) Examine(ctx context.Context, push *Push, pack io.Reader) error {
	if err := push.check(); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(m.dir, "incoming"))
	if err != nil {
		return err
	}
	defer file.Close()
	limit := int64(maxPack)
	if m.Remote.shared != nil {
		limit = maxSharedPack
	}
	size, err := io.Copy(file, io.LimitReader(pack, limit+1))
	if err != nil {
		return err
	}
	if size > limit {
		return errs.LimitExceeded.Errorf("the push is larger than %s; push fewer commits at a time", text.Size(limit))
	}
	if m.refs == nil {
		if _, err := m.List(ctx); err != nil {
			return err
		}
	}
	push.Forbidden = m.forbidden(push)
	likely, all, err := m.remoteTips(ctx, push)
	if err != nil {
		return err
	}
	// The pack leaves out what the remote has. A clone of one branch must not fetch all others for that without need.
	for _, tips := range [][]string{likely, all} {
		if err := m.fetchMissing(ctx, tips); err != nil {
			return err
		}
		if err = m.takePack(ctx, io.NewSectionReader(file, 0, size)); err == nil {
			err = m.describe(ctx, push, all)
		}
		if !refused(err) {
			return err
		}
	}
	return errs.InvalidArgument.Errorf("the pushed objects did not pass git's checks on the host: %w", err)
}

// remoteTips returns the remote's objects on which a push is likely to build, and all on which it may.
func (m *Mirror) remoteTips(ctx context.Context, push *Push) (likely, all []string, _ error) {
	out, err := m.Remote.repository().run(ctx, "for-each-ref", "--format=%(refname)", "refs/remotes/")
	if err != nil {
		return nil, nil, err
	}
	tracked, values := map[string]bool{"HEAD": true}, map[string]string{}
	for _, name := range strings.Fields(out) {
		if branch, ok := strings.CutPrefix(name, "refs/remotes/"+m.Remote.Name+"/"); ok {
			tracked[branches+branch] = true
		}
	}
	for _, ref := range m.refs {
		values[ref.Name] = ref.ID
		if tracked[ref.Name] {
			likely = append(likely, ref.ID)
		}
		if ref.Pushable() {
			all = append(all, ref.ID)
		}
	}
	for _, u := range push.Updates {
		if u.Old != values[u.Ref] {
			return nil, nil, errs.Conflict.Errorf("the remote's %s is not where the push expects it; fetch first", u.Ref)
		}
		if u.Old != "" {
			likely = append(likely, u.Old)
		}
	}
	return likely, all, nil
}

// Pushable reports whether a remote shows a ref to one who pushes. Hosting services hide those of their reviews.
func (r Ref) Pushable() bool {
	under := func(prefix string) bool { return strings.HasPrefix(r.Name, prefix) }
	return under("refs/") && !slices.ContainsFunc([]string{"refs/pull/", "refs/merge-requests/", "refs/changes/"}, under)
}

// lookUp returns those of the names, which may be expressions, that lead to an object of the mirror's.
func (m *Mirror) lookUp(ctx context.Context, names []string) (map[string]bool, error) {
	out, err := m.local.feed(ctx, strings.NewReader(lines(names)), "cat-file", "--batch-check=%(objectname)")
	found := map[string]bool{}
	for i, answer := range strings.Split(out, "\n") {
		if isObjectName(answer) && i < len(names) {
			found[names[i]] = true
		}
	}
	return found, err
}

func (m *Mirror) missing(ctx context.Context, ids []string) ([]string, error) {
	found, err := m.lookUp(ctx, ids)
	return slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return found[id] }), err
}

func (m *Mirror) fetchMissing(ctx context.Context, tips []string) error {
	missing, err := m.missing(ctx, tips)
	if err != nil || len(missing) == 0 {
		return err
	}
	return m.Fetch(ctx, FetchRequest{Wants: missing})
}

func (m *Mirror) takePack(ctx context.Context, pack *io.SectionReader) error {
	if pack.Size() == 0 { // The push only deletes.
		return nil
	}
	checks := "--strict"
	if m.partial {
		checks = "--fsck-objects" // The same, except that a folder may name files which the clone left out.
	}
	release, err := budget.Take(ctx, budget.Work, maxSharedPack)
	if err != nil {
		return err
	}
	defer release()
	g := m.local
	if m.Remote.shared != nil { // A small pack can describe a huge file.
		g = g.with("GIT_ALLOC_LIMIT=" + strconv.Itoa(maxSharedPack))
		g.flags = []string{"-c", "pack.threads=1"}
	}
	_, err = g.feed(ctx, pack, "index-pack", "--stdin", "--fix-thin", checks)
	if refused(err) && strings.Contains(err.Error(), "attempting to allocate") {
		return errs.LimitExceeded.Errorf("the push has a file larger than %s; take it out of the commits", text.Size(maxSharedPack))
	}
	return err
}

// describe fills in the updates, given the objects that the remote's refs name. The commits of a new ref are those that
// the remote is not known to have, which may be too many, but never too few.
func (m *Mirror) describe(ctx context.Context, push *Push, remoteTips []string) error {
	const peeled = "^{commit}"
	names := slices.Clone(remoteTips)
	for _, u := range push.Updates {
		names = append(names, u.Old+peeled, u.New+peeled)
	}
	found, err := m.lookUp(ctx, names)
	known := slices.DeleteFunc(slices.Clone(remoteTips), func(id string) bool { return !found[id] })
	for i := 0; i < len(push.Updates) && err == nil; i++ {
		switch u := &push.Updates[i]; {
		case u.New == "":
		case u.Old == "":
			u.NoCommit = !found[u.New+peeled]
			u.Gained, err = m.commits(ctx, u.New, known...)
		default:
			if u.Gained, err = m.commits(ctx, u.New, u.Old); err == nil {
				u.Lost, err = m.commits(ctx, u.Old, u.New)
			}
			u.NoCommit = !found[u.New+peeled]
			u.Forced = u.Lost.Count > 0 || u.NoCommit || !found[u.Old+peeled] || strings.HasPrefix(u.Ref, "refs/tags/")
		}
	}
	return err
}

// commits returns those that tip leads to, and the others do not.
func (m *Mirror) commits(ctx context.Context, tip string, others ...string) (found Commits, _ error) {
	format := fmt.Sprintf("--format=%%H %%<(%d,trunc)%%s", maxSubject)
	out, err := m.local.feed(ctx, revisions([]string{tip}, others), "rev-list", "--stdin", "--topo-order", "-n", strconv.Itoa(maxListed), format)
	for line := range strings.Lines(out) {
		if id, subject, _ := strings.Cut(line, " "); isObjectName(id) {
			found.Newest = append(found.Newest, Commit{id, strings.TrimSpace(subject)})
		}
	}
	found.Count = len(found.Newest)
	if err != nil || found.Count < maxListed {
		return found, err
	}
	if out, err = m.local.feed(ctx, revisions([]string{tip}, others), "rev-list", "--stdin", "--count"); err == nil {
		found.Count, err = strconv.Atoi(out)
	}
	return found, err
}

// Pushed is the remote's answer to a push.
type Pushed struct {
	Refusals []string // for each update, why it failed, or ""
	Messages string   // from the remote's hooks, and from git on the host
}

// Push carries out an examined push, and nothing besides. Each ref moves only if it still has its old value. No hook runs
// on the host: the sandbox's git has run the pre-push hook, on the files that are pushed.
func (m *Mirror) Push(ctx context.Context, push *Push) (Pushed, error) {
	args := []string{"push", "--porcelain", "--no-verify", "--no-follow-tags", "--recurse-submodules=no"}
	if push.Atomic {
		args = append(args, "--atomic")
	}
	for _, option := range push.Options {
		args = append(args, "--push-option="+option)
	}
	var refspecs []string
	for _, u := range push.Updates {
		args, refspecs = append(args, "--force-with-lease="+u.Ref+":"+u.Old), append(refspecs, u.New+":"+u.Ref)
	}
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	cmd := m.user.command(ctx, slices.Concat(args, []string{"--", helper}, refspecs)...)
	stdout, stderr := &text.HeadWriter{Limit: maxOutput}, &text.HeadWriter{Limit: maxRemoteOutput}
	cmd.Stdout, cmd.Stderr = stdout, stderr
	failure := cmd.Run()
	if ctx.Err() != nil {
		return Pushed{}, errs.Unavailable.Errorf("the push was interrupted, and may or may not have arrived; fetch to find out: %w", ctx.Err())
	}

	var pushed Pushed
	outcomes := map[string]string{}
	for line := range strings.Lines(stdout.String()) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		if len(fields) != 3 {
			continue
		}
		_, ref, _ := strings.Cut(fields[1], ":")
		_, why, _ := strings.Cut(fields[2], " (")
		outcomes[ref] = ""
		if fields[0] == "!" {
			outcomes[ref] = cmp.Or(strings.TrimSuffix(why, ")"), "rejected")
		}
	}
	for _, u := range push.Updates {
		why, reported := outcomes[u.Ref]
		// A remote may report success under another name, as a review service does for refs/for/main.
		if !reported && failure != nil {
			why = "git on the host failed"
		}
		pushed.Refusals = append(pushed.Refusals, why)
	}
	// The sandbox's git adds its own prefix, summary and hints.
	for line := range strings.Lines(stderr.String()) {
		if !strings.HasPrefix(line, "error: failed to push some refs") && !strings.HasPrefix(line, "hint:") {
			pushed.Messages += strings.TrimRight(strings.TrimPrefix(line, "remote: "), " \r\n") + "\n"
		}
	}
	if len(outcomes) == 0 {
		pushed.Messages = m.Remote.explain(pushed.Messages) + "\n"
	}
	// Other URLs stay whole, since a remote answers a push with a link whose query matters.
	pushed.Messages = strings.ReplaceAll(pushed.Messages, m.Remote.address, m.Remote.URL)
	return pushed, nil
}
