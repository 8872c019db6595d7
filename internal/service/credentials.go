package service

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service/credentials"
	"sandbox-mcp/internal/service/egress"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// credentialTool is the name of a credential's use in approvals and the audit log.
const credentialTool = "credential"

func (l *Link) credentials() *credentials.Sandbox {
	return &credentials.Sandbox{Keeper: l.backend.credentials, Tenant: l.scope.Tenant, Config: l.Config, Use: l.useCredential}
}

// useCredential takes a request along the path. Clients rarely show the text of an HTTP error, so a failure also
// goes in the command's result.
func (l *Link) useCredential(ctx context.Context, loaded *config.Loaded, from string, action gate.Action, run func() error) error {
	action.Question = fmt.Sprintf("Send this request from sandbox %q with your credential?", l.scope.Sandbox)
	_, err := Perform(ctx, l, Step[struct{}]{
		Config: loaded, Client: proxyService, Tool: credentialTool, OnHost: true, From: from,
		Judge: func() (gate.Action, error) { return action, nil },
		Run:   func(*mask.Masker) (struct{}, *audit.Entry, error) { return struct{}{}, nil, run() },
	})
	if errors.Is(err, errs.Denied) && action.Verdict.Decision == policy.Deny {
		part := action.Verdict.Parts[0]
		why := l.Secrets.ForHost(loaded).Mask(text.Line(part.Reason))
		if part.Rule != "built-in" {
			why += ". Only the user can allow it, under credentials in the configuration"
		}
		err = errs.Denied.Errorf("the credential's rules deny it: %s.", why)
	}
	if err != nil && ctx.Err() == nil {
		l.ReportRefusal(ctx, "The request "+text.Shorten(text.Line(l.Secrets.ForHost(loaded).Mask(action.Subject)), 200), err)
	}
	return err
}

// withCredentials adds to the proxy's variables those by which a command gets its placeholders, and trusts the
// proxy for the hosts that have credentials. The files are checked for each command, since the last one may have
// installed roots or deleted files.
func (l *Link) withCredentials(ctx context.Context, loaded *config.Loaded, proxy []string) ([]string, error) {
	authorities, variables, err := l.credentials().Inside(ctx, loaded)
	if err != nil || len(authorities) == 0 {
		return proxy, err
	}
	configured := &loaded.Config.Workspace
	request := wire.TrustRequest{Authorities: authorities, Env: configured.Env}
	files, err := wire.Trust.Call(ctx, l.Conn.Session, request)
	if err == nil && files.NeedsRoots {
		// Node and Python bring their own roots to such an image, and our file takes their place.
		for _, path := range wire.SystemRootFiles() {
			if request.Roots, _ = os.ReadFile(path); len(request.Roots) > 0 {
				files, err = wire.Trust.Call(ctx, l.Conn.Session, request)
				break
			}
		}
	}
	if err != nil {
		return nil, err
	}

	maps.DeleteFunc(variables, func(name, _ string) bool {
		_, set := configured.Env[name]
		return set || !configured.Secrets[name].IsZero()
	})
	for _, assignment := range proxy {
		name, value, _ := strings.Cut(assignment, "=")
		variables[name] = value
	}
	for _, name := range wire.TrustVariables() {
		variables[name] = files.PEM
	}
	egress.AddJavaOptions(variables, "-Djavax.net.ssl.trustStore="+files.Java)
	return assignments(variables), nil
}
