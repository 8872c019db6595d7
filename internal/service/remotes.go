package service

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/service/gitserver"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace/gitrepo"
)

const (
	gitService           = "git"
	gitSettingsVariable  = "GIT_CONFIG_PARAMETERS"
	updatesInSubject     = 3
	shortObjectNameWidth = 10

	// These many requests of git may be at work on a team's server, and for one tenant. Each may hold a push on the disk.
	gitTurns, gitTurnsEach = 64, 4
)

// remotes is one connection's way to the project's git remotes.
type remotes struct {
	mu      sync.Mutex
	address string // of the server in the sandbox, once it runs
}

// variables leads a command's git to the server, which starts when the project first has a remote.
func (r *remotes) variables(ctx context.Context, link *Link) ([]string, error) {
	conn := link.Conn
	if len(conn.Remotes()) == 0 {
		return nil, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.address == "" {
		listener, err := link.Listen(ctx, gitService)
		if err != nil {
			return nil, err
		}
		r.address = listener.Addr().String()
		server := &gitserver.Server{Remotes: conn.Remotes, Key: conn.RemotesKey(), Gate: remoteGate{link}, Log: link.backend.service.options.Log}
		link.Go(func() { _ = server.Serve(listener) }) // It fails only when the session ends, which each call reports.
	}
	settings := gitrepo.HelperSettings(conn.RemotesFolder(), r.address, conn.RemotesKey()) + " " + conn.Config().Config.Workspace.Env[gitSettingsVariable]
	return []string{gitSettingsVariable + "=" + strings.TrimSpace(settings)}, nil
}

// A remoteGate takes each fetch and push along the path.
type remoteGate struct{ link *Link }

// Turn implements [gitserver.Gate].
func (r remoteGate) Turn(ctx context.Context) (_ context.Context, release func(), err error) {
	b, tenant := r.link.backend, r.link.scope.Tenant
	if tenant == "" {
		return ctx, func() {}, nil
	}
	release, err = b.gitTurns.Take(ctx, tenant, 1)
	return b.service.options.Memory.For(ctx, tenant), release, err
}

// Read implements [gitserver.Gate]. Reading needs no approval unless a rule about the remote's host asks.
func (r remoteGate) Read(ctx context.Context, request gitserver.Request, what string, run func() error) error {
	loaded, err := r.link.Config()
	if err != nil {
		return err
	}
	remote := request.Remote
	if remote.Host != "" {
		if verdict := loaded.Policy.RemoteHost(remote.Host, remote.Port); verdict.Decision != policy.Allow {
			subject := policy.HostPort(remote.Host, remote.Port)
			_, err := Perform(ctx, r.link, Step[struct{}]{
				Config: loaded, Client: gitService, From: request.From,
				Judge: func() (gate.Action, error) {
					return gate.Action{Subject: subject, Verdict: verdict, Connection: true}, nil
				},
			})
			if err != nil {
				r.link.ReportRefusal(ctx, "The connection to "+text.Line(subject), err)
				return err
			}
		}
	}
	_, err = Perform(ctx, r.link, Step[struct{}]{
		Config: loaded, Client: gitService, Tool: "fetch", OnHost: true,
		Judge: func() (gate.Action, error) {
			subject := fmt.Sprintf("%s %s (%s)", what, remote.Name, remote.URL)
			denial, err := loaded.Policy.Denial(text.Join([]string{"git", "fetch", remote.Name}))
			if denial.Decision == policy.Deny && !request.Push {
				return gate.Action{Subject: subject, Verdict: denial}, nil
			}
			return gate.Action{Subject: subject, Verdict: policy.Allowed(subject, "it is one of the project's git remotes")}, err
		},
		Run: func(*mask.Masker) (struct{}, *audit.Entry, error) {
			began := time.Now()
			if err := run(); err != nil {
				return struct{}{}, gitEnded(began, err.Error()), err
			}
			return struct{}{}, nil, nil
		},
	})
	return err
}

// Push implements [gitserver.Gate]. The approval is bound to the URL, and to each ref's old and new object.
func (r remoteGate) Push(ctx context.Context, request gitserver.Request, push *gitrepo.Push, run func() (gitrepo.Pushed, error)) (gitrepo.Pushed, error) {
	loaded, err := r.link.Config()
	if err != nil {
		return gitrepo.Pushed{}, err
	}
	remote, link := request.Remote, r.link
	if remote.Shared() && !loaded.Config.Workspace.Source.IsPusher(link.scope.Tenant) {
		link = link.backend.newLink(nil, link.scope) // It has no way to the user, so only the operator can approve.
	}
	pushed, err := Perform(ctx, link, Step[gitrepo.Pushed]{
		Config: loaded, Client: gitService, Tool: "push", OnHost: true, From: request.From,
		Judge: func() (gate.Action, error) {
			subject := pushSubject(remote, push)
			verdict, err := r.judgePush(ctx, loaded, remote, push, subject)
			return gate.Action{
				Subject: subject, Gist: pushGist(push), Detail: pushDetail(push), Digest: digest(push, remote.URL),
				Verdict: verdict, Question: fmt.Sprintf("Push to %s from sandbox %q?", remote.Name, r.link.scope.Sandbox),
			}, err
		},
		Run: func(*mask.Masker) (gitrepo.Pushed, *audit.Entry, error) {
			began := time.Now()
			pushed, err := run()
			if err != nil {
				return pushed, gitEnded(began, err.Error()), err
			}
			var failures []string
			for i, why := range pushed.Refusals {
				if why != "" {
					failures = append(failures, push.Updates[i].Ref+": "+why)
				} else if remote.Shared() && link.ownBranches(remote).note(ctx, push.Updates[i]) != nil {
					pushed.Messages += "The server could not record this push as yours, so your next one may need a new branch.\n"
				}
			}
			return pushed, gitEnded(began, strings.Join(failures, "; ")), nil
		},
	})
	if errors.Is(err, errs.ApprovalRequired) || errors.Is(err, errs.Denied) {
		r.link.ReportRefusal(ctx, "The push to "+text.Line(remote.Name), err)
	}
	if waiting, ok := errors.AsType[*gate.ApprovalError](err); ok {
		err = errs.ApprovalRequired.Errorf("Nothing was pushed. %s, then push again.", waiting.Advice())
	}
	return pushed, err
}

func (r remoteGate) judgePush(ctx context.Context, loaded *config.Loaded, remote gitrepo.Remote, push *gitrepo.Push, subject string) (policy.Verdict, error) {
	verdict, err := loaded.Policy.Denial(pushCommands(remote, push)...)
	if err != nil || !remote.Shared() {
		return verdict.MustAsk(subject, "a push uses your credentials, and always asks"), err
	}
	why := push.Forbidden
	if why == "" {
		why, err = r.link.ownBranches(remote).forbidden(ctx, push)
	}
	if why != "" {
		part := policy.Part{Kind: policy.KindBuiltIn, Text: subject, Decision: policy.Deny, Rule: "built-in", Reason: why}
		return policy.Verdict{Decision: policy.Deny, Parts: []policy.Part{part}}, nil
	}
	return verdict.MustAsk(subject, "a push uses the server's credential, and always asks"), err
}

// gitEnded returns the audit entry for the end of git's work on the host.
func gitEnded(began time.Time, failure string) *audit.Entry {
	return &audit.Entry{Kind: audit.HostTool, ExitCode: new(min(len(failure), 1)), Detail: failure, DurationMS: time.Since(began).Milliseconds()}
}

// pushCommands returns the lines that would do what a push does, for the policy's deny rules. Those then hold for a push
// that a script makes, too.
func pushCommands(remote gitrepo.Remote, push *gitrepo.Push) (lines []string) {
	for _, u := range push.Updates {
		plain := []string{remote.Name, u.Name()}
		lines = append(lines, "git push "+text.Join(plain))
		if u.New == "" {
			lines = append(lines, "git push --delete "+text.Join(plain))
		} else if u.Forced {
			lines = append(lines, "git push --force-with-lease "+text.Join(plain))
		}
	}
	return lines
}

// pushSubject sums a push up in a line, which starts with whatever destroys something.
func pushSubject(remote gitrepo.Remote, push *gitrepo.Push) string {
	var destroying, adding []string
	for _, u := range push.Updates {
		if u.Forced || u.New == "" {
			destroying = append(destroying, describeUpdate(u))
		} else {
			adding = append(adding, describeUpdate(u))
		}
	}
	subject := text.Some(slices.Concat(destroying, adding), updatesInSubject)
	if len(destroying) > updatesInSubject {
		subject = fmt.Sprintf("%d refs are FORCED or DELETED: %s", len(destroying), subject)
	}
	return text.Line(subject + " at " + remote.URL)
}

func describeUpdate(u gitrepo.Update) string {
	name, gained := u.Name(), "+"+text.Count(u.Gained.Count, "commit")
	if strings.HasPrefix(u.Ref, "refs/tags/") {
		name = "tag " + name
	}
	if u.NoCommit {
		gained = "files, in no commit"
	}
	switch {
	case u.New == "":
		return "DELETE " + name
	case u.Forced:
		return fmt.Sprintf("FORCE %s (%s, drops %d)", name, gained, u.Lost.Count)
	case u.Old == "":
		return fmt.Sprintf("create %s (%s)", name, gained)
	default:
		return fmt.Sprintf("update %s (%s)", name, gained)
	}
}

// pushGist names the commits in a line: first those that the remote would lose, and the newest first.
func pushGist(push *gitrepo.Push) string {
	var lost, gained, parts []string
	for _, u := range push.Updates {
		for _, commit := range u.Lost.Newest {
			lost = append(lost, commit.Subject)
		}
		for _, commit := range u.Gained.Newest {
			gained = append(gained, commit.Subject)
		}
	}
	if len(lost) > 0 {
		parts = append(parts, "Drops: "+strings.Join(lost, "; "))
	}
	if len(gained) > 0 {
		parts = append(parts, "Adds: "+strings.Join(gained, "; "))
	}
	return strings.Join(parts, ". ")
}

// pushDetail lists the options, then every ref, and then the commits, so that a cut takes only those.
func pushDetail(push *gitrepo.Push) string {
	var refs, commits []string
	for _, option := range push.Options {
		refs = append(refs, "Option for the remote: "+text.Line(option))
	}
	short := func(id string) string {
		if id == "" {
			return "nothing"
		}
		return text.Head(id, shortObjectNameWidth)
	}
	list := func(heading string, some gitrepo.Commits) {
		if some.Count > 0 {
			commits = append(commits, "", text.Line(heading))
		}
		for _, commit := range some.Newest {
			commits = append(commits, "  "+short(commit.ID)+" "+text.Line(commit.Subject))
		}
		if more := some.Count - len(some.Newest); more > 0 {
			commits = append(commits, fmt.Sprintf("  and %d more", more))
		}
	}
	for _, u := range push.Updates {
		refs = append(refs, text.Line(fmt.Sprintf("%s: %s, from %s to %s", describeUpdate(u), u.Ref, short(u.Old), short(u.New))))
		list(u.Name()+" loses:", u.Lost)
		list(u.Name()+" gains:", u.Gained)
	}
	return strings.Join(slices.Concat(refs, commits), "\n")
}
