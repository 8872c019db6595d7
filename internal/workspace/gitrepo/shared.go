package gitrepo

import (
	"context"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	sourceRemote = "origin"
	tagRefs      = "refs/tags/"
	// maxSharedPack bounds a tenant's push, and each object in it, which the server must hold.
	maxSharedPack = 128 << 20
	// packMemory is what a server's budget counts for a git that writes a pack.
	packMemory = 32 << 20
)

// TenantSettings names a tenant's user as the author of commits, unless the sandbox sets another.
func TenantSettings(tenant string) Settings {
	escaped := tenant[strings.LastIndexByte(tenant, '/')+1:]
	name, _ := url.PathUnescape(escaped) // A tenant's name is made by escaping.
	email := name
	if !strings.Contains(name, "@") {
		email = escaped + "@sandbox-mcp.invalid"
	}
	return Settings{Programs: map[string]Program{}, fallback: config{newSetting("user.name", name), newSetting("user.email", email)}}
}

// A SourceCopy is a server's bare copy of its git source. It takes the project's place behind the mirrors of all
// tenants, so the server downloads each commit once. It has only the source's branches and tags, and no request of a
// sandbox is passed on to the source, so those are all that a tenant can read. It is safe for parallel use.
type SourceCopy struct {
	updating *semaphore.Weighted

	mu           sync.Mutex
	dir, address string // "" before it is made
}

// NewSourceCopy returns one that is made when it is first needed.
func NewSourceCopy() *SourceCopy { return &SourceCopy{updating: semaphore.NewWeighted(1)} }

// Close deletes the copy.
func (c *SourceCopy) Close() { c.replace("", "") }

func (c *SourceCopy) replace(dir, address string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = os.RemoveAll(c.dir) // The clean-up of its folder takes what is left.
	c.dir, c.address = dir, address
}

// find returns the copy of the source at an address, or "". It marks the copy as in use.
func (c *SourceCopy) find(address string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.address != address || os.Chtimes(c.dir, time.Time{}, time.Now()) != nil {
		return ""
	}
	return c.dir
}

// Remotes returns the one remote of a clone of a source. The copy goes in folder, whose owner may delete what has long
// been unchanged there. Source is called for each git command, so a token that was replaced is used at once.
func (c *SourceCopy) Remotes(folder string, source func() (Source, error)) Remotes {
	return Remotes{{gitDirs: []string{".git"}, names: []string{sourceRemote}, shared: &sharedSource{copy: c, folder: folder, load: source}}}
}

// A sharedSource is a source that all tenants reach with the server's credential.
type sharedSource struct {
	copy   *SourceCopy
	folder string
	load   func() (Source, error)

	// These are set in a [Remote].
	ref, secret string
	git         git
}

func (s sharedSource) remote(address string) (Remote, error) {
	source, err := s.load()
	if err != nil {
		return Remote{}, err
	}
	r := Remote{Name: sourceRemote, shared: &s}
	if s.git, r.address, s.secret, err = source.access(); err != nil {
		return Remote{}, err
	}
	s.ref, r.URL = source.Ref, scrubURLs(r.address)
	if r.Host, r.Port = hostOf(r.address); r.Host == "" && !strings.Contains(r.address, "://") {
		r.address, address = resolved(r.address), resolved(address) // A clone has the absolute path.
	}
	if address != scrubURLs(r.address) {
		return Remote{}, errs.NotFound.Errorf("%s is reached only at %s; set its URL back, and give another repository a remote of its own", r.Name, r.URL)
	}
	r.dir = s.copy.find(r.address)
	return r, nil
}

// Shared reports whether the remote is a team's source.
func (r Remote) Shared() bool { return r.shared != nil }

// NeedsCopy reports whether [Remote.MakeCopy] must come before [OpenMirror].
func (r Remote) NeedsCopy() bool { return r.dir == "" }

// MakeCopy makes the [SourceCopy].
func (r *Remote) MakeCopy(ctx context.Context) error {
	s := r.shared
	if err := s.copy.updating.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.copy.updating.Release(1)
	if r.dir = s.copy.find(r.address); r.dir != "" {
		return nil
	}
	if err := os.MkdirAll(s.folder, 0o700); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(s.folder, "source-")
	if err != nil {
		return err
	}
	if _, err := r.contact(ctx, transferTimeout, s.git, "", "clone", "--quiet", "--bare", "--no-local", "--template=", "--", r.address, dir); err != nil {
		_ = os.RemoveAll(dir) // The clean-up of its folder takes what is left.
		return err
	}
	s.copy.replace(dir, r.address)
	r.dir = dir
	return nil
}

// shows reports whether a tenant may see a ref. A hosting service has others, such as those of reviews from forks.
func (s *sharedSource) shows(ref string) bool {
	return ref == "HEAD" || ref == s.ref || strings.HasPrefix(ref, branches) || strings.HasPrefix(ref, tagRefs)
}

// updateCopy brings the [SourceCopy] up to date, unless it has these objects.
func (m *Mirror) updateCopy(ctx context.Context, wants []string) error {
	missing, err := m.missing(ctx, wants)
	if err != nil || len(missing) == 0 {
		return err
	}
	s := m.Remote.shared
	if err := s.copy.updating.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.copy.updating.Release(1)
	g := s.git.with("GIT_DIR=" + m.Remote.dir)
	// Git packs the copy anew when that is due, and does not outlive the lock.
	g.flags = append(slices.Clone(g.flags), "-c", "gc.auto=6700", "-c", "maintenance.auto=true", "-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false")
	args := []string{"fetch", "--quiet", "--prune", "--no-write-fetch-head", "--update-shallow", "--", m.Remote.address}
	args = append(args, "+"+branches+"*:"+branches+"*", "+"+tagRefs+"*:"+tagRefs+"*")
	if strings.HasPrefix(s.ref, "refs/") {
		args = append(args, "+"+s.ref+":refs/source")
	}
	if _, err := m.Remote.contact(ctx, transferTimeout, g, "", args...); err != nil {
		return err
	}
	if missing, err = m.missing(ctx, missing); err == nil && len(missing) > 0 {
		return errs.NotFound.Errorf("no branch or tag of %s has %s now; fetch a branch or a tag", m.Remote.Name, missing[0])
	}
	return err
}

// forbidden returns why no tenant may make a push to a team's source, or "". Tenants get only branches, and
// none that decides, or could be mistaken for, what other sandboxes start from.
func (m *Mirror) forbidden(push *Push) string {
	if m.Remote.shared == nil {
		return ""
	}
	if len(push.Options) > 0 { // With one, a service may merge in the server's name.
		return "push options are not passed on; leave them out"
	}
	start := m.Remote.shared.ref
	taken := []string{"HEAD", strings.TrimPrefix(start, branches)}
	for _, ref := range m.refs {
		if tag, ok := strings.CutPrefix(ref.Name, tagRefs); ok {
			taken = append(taken, tag)
		} else if ref.Name == "HEAD" {
			taken, start = append(taken, strings.TrimPrefix(ref.Target, branches)), ref.Name
		}
	}
	if start == "" {
		return "the source has no default branch yet, and its first push must come from elsewhere"
	}
	for _, u := range push.Updates {
		name, isBranch := strings.CutPrefix(u.Ref, branches)
		first, _, _ := strings.Cut(name, "/")
		isLike := func(other string) bool { return strings.EqualFold(name, other) }
		switch {
		case !isBranch:
			return text.Line(u.Ref) + " is not a branch, and only branches can be pushed"
		case slices.ContainsFunc(taken, isLike):
			return text.Line(name) + " is the name of the source's main line or of a tag; " + PushElsewhere
		case isObjectName(name) || slices.Contains([]string{"refs", "heads", "tags", "remotes", sourceRemote}, first):
			return "git could take " + text.Line(name) + " for something else; " + PushElsewhere
		}
	}
	return ""
}

// PushElsewhere is the remedy for a branch that a tenant may not change.
const PushElsewhere = "push to a new branch, with `git push origin HEAD:NAME`"
