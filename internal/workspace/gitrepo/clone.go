package gitrepo

import (
	"cmp"
	"context"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

const (
	// tokenUser is the name that goes with a bare token. GitHub asks for this one, and others take any.
	tokenUser = "x-access-token"
	// credentialHelper answers from the environment, which unlike a command line only its owner can read.
	credentialHelper = `!f() { test "$1" != get || printf 'username=%s\npassword=%s\n' "$SANDBOX_MCP_GIT_USER" "$SANDBOX_MCP_GIT_TOKEN"; }; f`
	shortestName     = 7
)

// A Source is a repository to clone.
type Source struct {
	URL   string
	Ref   string // a branch, a tag, a full ref or a commit; "" for the default branch
	Token string // for HTTP; it goes to the URL's own host alone
	Depth int    // 0 for the whole history
}

// Clone checks a source out into dir, which must be empty or missing, without its submodules. No
// credential is left in the clone, put on a command line or quoted in an error. After a failure dir may
// hold part of a clone.
func Clone(ctx context.Context, source Source, dir string) error {
	if source.URL == "" || strings.HasPrefix(source.Ref, "-") || strings.ContainsAny(source.Ref, ":+* ") || source.Depth < 0 {
		return errs.InvalidArgument.Errorf("a git source needs a URL, a branch, tag or commit as its ref, and a depth that is not negative")
	}
	g, address, secret, err := source.access()
	if err != nil {
		return err
	}
	if err = source.checkOut(ctx, g, address, dir); !refused(err) {
		return err
	}
	complaint := scrubURLs(err.Error())
	if secret != "" {
		complaint = strings.ReplaceAll(complaint, secret, "***")
	}
	class := errs.Unavailable
	if containsAny(complaint, "authentication failed", "could not read username", "permission denied", "error: 403") {
		class = errs.Denied
	} else if containsAny(complaint, "not found", "does not exist", "couldn't find remote ref", "not our ref", "does not appear to be") {
		class = errs.NotFound
	}
	return class.Errorf("clone %s: %s; check the source's URL, ref and token", scrubURLs(address), complaint)
}

// IsRepository reports whether a folder is the top of a repository's working tree.
func IsRepository(folder string) bool {
	_, err := os.Lstat(filepath.Join(folder, ".git"))
	return err == nil
}

// MainGitDir returns the git folder that a checkout shares with the other worktrees of its repository, or "".
func MainGitDir(checkout string) string {
	if !IsRepository(checkout) {
		return ""
	}
	gitDir := filepath.Join(checkout, ".git")
	if target, isLink := strings.CutPrefix(readHostFile(gitDir), "gitdir: "); isLink {
		gitDir = pointsTo(checkout, target)
	}
	return cmp.Or(pointsTo(gitDir, readHostFile(gitDir+"/commondir")), resolved(gitDir))
}

// CloneHead checks the commit that a project has checked out into dir, which must be empty. Nothing else of
// the project comes along: no other commit, ref or object, and no setting, hook or reflog.
func CloneHead(ctx context.Context, project, dir string) error {
	g := git{env: []string{"GIT_ALLOW_PROTOCOL=file", "GIT_NO_LAZY_FETCH=1"}, flags: []string{"-c", "core.logAllRefUpdates=false"}}
	_, err := g.run(ctx, "clone", "--quiet", "--no-local", "--depth", "1", "--no-tags", "--template=", "--origin", "origin", "--", project, dir)
	if err == nil {
		_, err = inProject(dir).run(ctx, "remote", "remove", "origin")
	}
	if err != nil && ctx.Err() == nil {
		return errs.Unavailable.Errorf("copy the files that are committed in the server's folder: %w; its operator can mend that, or set workspace.source", err)
	}
	return err
}

// access returns a git that can log in to the source, the URL without credentials, and the secret to keep out of
// errors.
func (s Source) access() (g git, address, secret string, err error) {
	// Other transports, such as ext, run a program that the URL names.
	g = git{env: []string{"GIT_ALLOW_PROTOCOL=file:git:http:https:ssh"}}
	if lower := strings.ToLower(s.URL); !strings.HasPrefix(lower, "http://") && !strings.HasPrefix(lower, "https://") {
		return g, scrubURLs(s.URL), "", nil
	}
	u, err := url.Parse(s.URL)
	if err != nil || u.RawQuery != "" {
		return g, "", "", errs.InvalidArgument.Errorf("the git source's URL is malformed or has a query; give a credential as its token")
	}
	password, hasPassword := u.User.Password()
	user := u.User.Username()
	if secret = cmp.Or(s.Token, password); secret == "" && !hasPassword {
		user, secret = "", user
	}
	if secret = strings.TrimSpace(secret); strings.ContainsAny(user+secret, "\r\n\x00") {
		return g, "", "", errs.InvalidArgument.Errorf("the git source's token has more than one line")
	}
	u.User = nil
	if secret != "" {
		// The empty value drops the user's own helpers, which would store the token.
		g.flags = []string{"-c", "credential.helper=", "-c", "credential." + u.Scheme + "://" + u.Host + ".helper=" + credentialHelper}
		g = g.with("SANDBOX_MCP_GIT_USER="+cmp.Or(user, tokenUser), "SANDBOX_MCP_GIT_TOKEN="+secret)
	}
	return g, u.String(), secret, nil
}

func (s Source) checkOut(ctx context.Context, g git, address, dir string) error {
	var depth []string
	// No server looks up a shortened name, so such a commit can be found only in the whole history.
	isCommit := len(s.Ref) >= shortestName && isHex(s.Ref)
	isShortened := isCommit && !isObjectName(s.Ref)
	if s.Depth > 0 && !isShortened {
		depth = []string{"--depth", strconv.Itoa(s.Depth)}
	}
	// A local clone would share files with its origin through hard links.
	args := append([]string{"clone", "--quiet", "--no-local", "--origin", "origin"}, depth...)
	detached := isCommit || strings.HasPrefix(s.Ref, "refs/") || s.Ref == "HEAD"
	if detached {
		args = append(args, "--no-checkout")
	} else if s.Ref != "" {
		args = append(args, "--branch", s.Ref)
	}
	if _, err := g.run(ctx, append(args, "--", address, dir)...); err != nil || !detached {
		return err
	}
	g.dir = dir
	if isShortened {
		_, err := g.run(ctx, "checkout", "--quiet", s.Ref, "--")
		return err
	}
	if _, err := g.run(ctx, append(append([]string{"fetch", "--quiet"}, depth...), "origin", s.Ref)...); err != nil {
		return err
	}
	_, err := g.run(ctx, "checkout", "--quiet", "--detach", "FETCH_HEAD")
	return err
}
