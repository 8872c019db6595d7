package gitrepo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/text"
)

const (
	listTimeout     = 2 * time.Minute
	transferTimeout = time.Hour
	// wholeHistory is the depth by which git means all of it.
	wholeHistory = 1<<31 - 1
)

// A Mirror is a temporary repository between a sandbox and a [Remote], for one git command of the sandbox's. The user's
// own git fetches into it and pushes from it. It borrows the project's objects, so it holds only what the project lacks,
// and it never writes to the project. It is not safe for parallel use.
type Mirror struct {
	Remote Remote
	Format string // of object names: sha1 or sha256

	dir     string
	local   git      // uses no network, and has none of the user's credentials
	user    git      // reaches the remote
	shallow []string // the commits at which the project's history is cut off
	partial bool     // the project is a partial clone

	refs    []Ref
	fetched string // the last fetch, which each round of a negotiation asks for again
}

// A Ref is one of a remote's.
type Ref struct {
	Name, ID string
	Target   string // of a symbolic ref
	Peeled   string // what an annotated tag names
}

// OpenMirror makes a mirror, which must be closed. It does not contact the remote.
func OpenMirror(ctx context.Context, remote Remote) (_ *Mirror, err error) {
	out, err := remote.repository().run(ctx, "rev-parse", "--show-object-format", "--git-path", "objects", "--git-path", "shallow")
	if err != nil {
		return nil, err
	}
	format, out, _ := strings.Cut(out, "\n")
	objects, shallow, _ := strings.Cut(out, "\n")
	m := &Mirror{Remote: remote, Format: format, shallow: strings.Fields(readHostFile(pathIn(remote.dir, shallow)))}
	m.partial = slices.ContainsFunc(remote.settings, func(s setting) bool {
		return s.section == "remote" && s.key == "promisor" && s.value != "false" || s.is("extensions", "partialclone")
	})
	sweepQuarantines()
	if m.dir, err = os.MkdirTemp("", quarantinePrefix); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			m.Close()
		}
	}()
	// Git runs in the checkout, where a remote's relative path starts, but with the mirror as its repository.
	inMirror := git{dir: remote.dir, env: []string{"GIT_DIR=" + m.dir, "GIT_CONFIG_COUNT=0"}}
	m.local = inMirror.with("GIT_ALLOW_PROTOCOL=none")
	if _, err := m.local.run(ctx, "init", "--quiet", "--bare", "--template=", "--object-format="+format); err != nil {
		return nil, err
	}
	err = os.WriteFile(filepath.Join(m.dir, "objects/info/alternates"), []byte(resolved(pathIn(remote.dir, objects))+"\n"), 0o600)
	if err == nil && len(m.shallow) > 0 {
		err = os.WriteFile(filepath.Join(m.dir, "shallow"), []byte(lines(m.shallow)), 0o600)
	}
	if err != nil {
		return nil, err
	}
	if s := remote.shared; s != nil {
		m.user = s.git.with("GIT_DIR=" + m.dir)
		_, err = m.local.run(ctx, "config", "remote."+helper+".url", remote.address)
		return m, err
	}
	present, err := m.local.run(ctx, "config", "--list", "--null")
	if err != nil {
		return nil, err
	}
	// Nobody would see a prompt. An empty GIT_ASKPASS also overrides core.askPass and SSH_ASKPASS.
	m.user = inMirror.with("GIT_ASKPASS=", "SSH_ASKPASS_REQUIRE=never", "GCM_INTERACTIVE=never").with(m.userSettings(strings.Split(present, "\x00"))...)
	return m, nil
}

// repository returns a git for the repository whose objects a mirror borrows.
func (r Remote) repository() git {
	if r.shared != nil {
		return inProject(r.dir).with("GIT_DIR=" + r.dir) // Git may be set to find no bare repository by itself.
	}
	return inProject(r.dir)
}

// userSettings returns the variables that give the mirror its remote, and the project's ways to reach that. Present
// lists the settings that git reads in the mirror anyway. The others may hold credentials, so they go in no file and on no
// command line.
func (m *Mirror) userSettings(present []string) []string {
	var env []string
	count := 0
	set := func(name, value string) {
		env = append(env, fmt.Sprintf("GIT_CONFIG_KEY_%d=%s", count, name), fmt.Sprintf("GIT_CONFIG_VALUE_%d=%s", count, value))
		count++
	}
	for _, s := range m.Remote.settings {
		name, value := s.section+"."+s.key, s.value
		if s.subsection != "" {
			name = s.section + "." + s.subsection + "." + s.key
		}
		listed := name + "\n" + value
		if s.bare {
			listed, value = name, "true"
		}
		switch i := slices.Index(present, listed); {
		case s.section == "remote":
			if s.subsection == m.Remote.Name && slices.Contains([]string{"uploadpack", "receivepack", "proxy", "proxyauthmethod", "vcs", "partialclonefilter"}, s.key) {
				set("remote."+helper+"."+s.key, value)
			}
		case i >= 0:
			present = slices.Delete(present, i, i+1)
		case slices.Contains([]string{"credential", "http", "ssh", "protocol"}, s.section), s.is("core", "sshcommand"), s.is("core", "gitproxy"):
			set(name, value)
		}
	}
	// Git rewrites a URL only once, so this keeps the user's insteadOf rules from being applied to it a second time.
	set("remote."+helper+".url", helper+":")
	set("url."+m.Remote.address+".insteadOf", helper+":")
	set("remote."+helper+".promisor", strconv.FormatBool(m.partial))
	set("credential.interactive", "false")
	set("fetch.writeCommitGraph", "false")
	// Unpacking an object that the project has would touch the project's file.
	set("fetch.unpackLimit", "1")
	return append(env, "GIT_CONFIG_COUNT="+strconv.Itoa(count))
}

// Close deletes the mirror.
func (m *Mirror) Close() { _ = os.RemoveAll(m.dir) } // A later process sweeps what is left.

// contact runs a git command that reaches the remote.
func (r Remote) contact(ctx context.Context, timeout time.Duration, g git, input string, args ...string) (string, error) {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	out, err := g.feed(limited, strings.NewReader(input), args...)
	switch {
	case ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded):
		remedy := fmt.Sprintf("ask the user whether `git fetch %s` works in their own terminal", r.Name)
		if r.shared != nil {
			remedy = "try again, or tell the server's operator"
		}
		return "", errs.Unavailable.Errorf("%s gave no answer within %s; %s", r.URL, timeout, remedy)
	case refused(err):
		return "", errs.Unavailable.Errorf("on the host, %s", r.explain(err.Error()))
	}
	return out, err
}

// explain returns what git said on the host, as a sandbox may read it.
func (r Remote) explain(complaint string) string {
	if s := r.shared; s != nil {
		if s.secret != "" {
			complaint = strings.ReplaceAll(complaint, s.secret, "***")
		}
		return scrubURLs(complaint) + "\nThe server reaches its source with its own workspace.source.token. If this goes on, tell its operator."
	}
	if containsAny(complaint, "terminal prompts disabled", "unable to get password", "authentication failed", "permission denied", "host key verification failed") {
		complaint += fmt.Sprintf("\nGit on the host cannot prompt. Ask the user to make `git fetch %s` work without a prompt, with a credential helper or ssh-agent.", r.Name)
	}
	return scrubURLs(complaint)
}

// List asks the remote for its refs.
func (m *Mirror) List(ctx context.Context) ([]Ref, error) {
	out, err := m.Remote.contact(ctx, listTimeout, m.user, "", "ls-remote", "--symref", helper)
	if err != nil {
		return nil, err
	}
	m.refs = []Ref{}
	var target string
	for line := range strings.Lines(out) {
		value, name, _ := strings.Cut(strings.TrimSuffix(line, "\n"), "\t")
		switch last := len(m.refs) - 1; {
		case strings.HasPrefix(value, "ref: "):
			target = strings.TrimPrefix(value, "ref: ")
		case last >= 0 && name == m.refs[last].Name+"^{}":
			m.refs[last].Peeled = value
		case isObjectName(value):
			m.refs, target = append(m.refs, Ref{Name: name, ID: value, Target: target}), ""
		}
	}
	if s := m.Remote.shared; s != nil {
		m.refs = slices.DeleteFunc(m.refs, func(ref Ref) bool { return !s.shows(ref.Name) })
	}
	return m.refs, nil
}

// A FetchRequest is what a sandbox's git asks for. None of it is trusted.
type FetchRequest struct {
	Wants    []string
	HasNone  bool     // it names no commit that it has
	Shallow  []string // the commits at which its history is cut off
	Depth    int
	Relative bool  // Depth counts from Shallow
	Since    int64 // in place of Depth, a Unix time
}

// Has reports whether the last [Mirror.Fetch] brought all that a request needs.
func (m *Mirror) Has(request FetchRequest) bool { return m.fetched == m.fetchKey(request) }

func (m *Mirror) fetchKey(request FetchRequest) string {
	return fmt.Sprint(request.Wants, m.depthOptions(request))
}

// depthOptions deepens a shallow mirror as far as a request needs. One with the whole history can serve any depth.
func (m *Mirror) depthOptions(request FetchRequest) []string {
	switch {
	case len(m.shallow) == 0:
		return nil
	case request.Since > 0:
		return []string{"--shallow-since=@" + strconv.FormatInt(request.Since, 10) + " +0000"}
	case request.Depth <= 0:
		return nil
	case !request.Relative:
		return []string{"--depth=" + strconv.Itoa(min(request.Depth, wholeHistory))}
	case slices.Equal(slices.Sorted(slices.Values(request.Shallow)), slices.Sorted(slices.Values(m.shallow))):
		return []string{"--deepen=" + strconv.Itoa(min(request.Depth, wholeHistory))}
	default:
		return []string{"--depth=" + strconv.Itoa(wholeHistory)}
	}
}

// Fetch brings the objects that a request needs, and the project lacks, from the remote.
func (m *Mirror) Fetch(ctx context.Context, request FetchRequest) (err error) {
	defer func() {
		if err == nil {
			m.fetched = m.fetchKey(request)
		}
	}()
	if len(request.Wants) == 0 || slices.ContainsFunc(request.Wants, func(id string) bool { return !isObjectName(id) }) {
		return errs.InvalidArgument.Errorf("a fetch must ask for objects by their whole names")
	}
	if m.Remote.shared != nil {
		return m.updateCopy(ctx, request.Wants)
	}
	g := m.user
	if m.partial && request.HasNone {
		// It asks for files that its clone left out. A remote would omit them if it heard of the commits that hold them.
		g.flags = []string{"-c", "fetch.negotiationAlgorithm=noop"}
	}
	refspecs := slices.Clone(request.Wants)
	if request.Relative { // Git deepens only from the commits that a ref leads to.
		for i, id := range refspecs {
			refspecs[i] = id + ":refs/wanted/" + id
		}
	}
	args := []string{"fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head", "--update-shallow", "--stdin"}
	_, err = m.Remote.contact(ctx, transferTimeout, g, lines(refspecs), slices.Concat(args, m.depthOptions(request), []string{helper})...)
	return err
}

// UploadPack has git answer one fetch command of its protocol's version 2.
func (m *Mirror) UploadPack(ctx context.Context, command io.Reader, answer io.Writer) error {
	release, err := budget.Take(ctx, budget.Work, packMemory)
	if err != nil {
		return err
	}
	defer release()
	g := m.local.with("GIT_PROTOCOL=version=2")
	g.flags = []string{"-c", "uploadpack.allowFilter=true"}
	cmd, stderr := g.command(ctx, "upload-pack", "--stateless-rpc", m.dir), &text.HeadWriter{Limit: maxComplaint}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = command, answer, stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("on the host, git upload-pack: %s", cmp.Or(strings.TrimSpace(stderr.String()), err.Error()))
	}
	return nil
}
