package bridge

import (
	"errors"
	"net/http"
	"strings"

	"sandbox-mcp/internal/bridge/route"
	"sandbox-mcp/internal/config/secrets"
	"sandbox-mcp/internal/policy"
	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/service/auth"
	"sandbox-mcp/internal/service/gate"
	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
)

// routeURL carries its own token, since the only credential that a model's client sends is its made-up key.
func (d *door) routeURL(grant auth.Grant, name string) string {
	return d.base + routePath + grant.Route + "/" + name
}

// serveRoute takes the escaped path after [routePath].
func (d *door) serveRoute(w http.ResponseWriter, r *http.Request, path string) {
	key, path, _ := strings.Cut(path, "/")
	if !admitted(w, d.tokens.Check(r.Context(), auth.Route, key)) {
		return
	}
	name, _, _ := strings.Cut(path, "/")
	if err := d.forward(w, r, name, path[len(name):]); err != nil {
		refuse(w, statusOf(err), err)
	}
}

func (d *door) forward(w http.ResponseWriter, r *http.Request, name, path string) error {
	loaded, err := d.link.Config()
	if err != nil {
		return err
	}
	settings, known := loaded.Config.Bridge.Routes[name]
	if !known {
		return errs.NotFound.Errorf("the bridge has no route %q; only the user can add one, under bridge.routes", text.Shorten(name, maxQuoted))
	}
	var request *route.Request
	_, err = service.Perform(r.Context(), d.link, service.Step[struct{}]{
		Config: loaded, Client: clientName, Tool: "route", OnHost: true,
		Judge: func() (_ gate.Action, err error) {
			request, err = route.Prepare(settings, r, path)
			subject := r.Method + " " + name + path
			return gate.Action{Subject: subject, Verdict: policy.Allowed(subject, "the configuration has this route")}, err
		},
		// The answer is a stream, which is masked as it passes.
		Run: func(*mask.Masker) (struct{}, *audit.Entry, error) {
			return struct{}{}, nil, request.Forward(w, d.transport, secrets.ForRoute(settings))
		},
	})
	return err
}

func statusOf(err error) int {
	switch {
	case errors.Is(err, route.ErrNoSecret): // A model's client would try a 502 again for minutes, and show nothing.
		return http.StatusFailedDependency
	case errors.Is(err, errs.NotFound):
		return http.StatusNotFound
	case errors.Is(err, errs.InvalidArgument):
		return http.StatusBadRequest
	case errors.Is(err, errs.LimitExceeded):
		return http.StatusRequestEntityTooLarge
	}
	return http.StatusBadGateway
}
