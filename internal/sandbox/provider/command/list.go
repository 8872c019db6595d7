package command

import (
	"context"
	"encoding/base64"
	"net/url"
	"strings"

	"sandbox-mcp/internal/support/errs"
)

func nameOf(id string) string { return "sandbox-mcp-" + id }

// A label is what the user's engine keeps for an environment, outside it.
type label struct {
	ID       string
	Secret   string // starts each stream to the guest, which knows only its digest
	Settings string // the guest's
	Labels   map[string]string
}

// labelPrefix keeps the keys of [label.Labels] apart from the others.
const labelPrefix = "label."

func (l label) encode() string {
	values := url.Values{"id": {l.ID}, "secret": {l.Secret}, "settings": {l.Settings}}
	for name, value := range l.Labels {
		values.Set(labelPrefix+name, value)
	}
	return base64.RawURLEncoding.EncodeToString([]byte(values.Encode()))
}

func decodeLabel(word string) (label, bool) {
	query, err := base64.RawURLEncoding.DecodeString(word)
	values, _ := url.ParseQuery(string(query)) // What matters is checked below.
	l := label{ID: values.Get("id"), Secret: values.Get("secret"), Settings: values.Get("settings"), Labels: map[string]string{}}
	for key := range values {
		if name, ok := strings.CutPrefix(key, labelPrefix); ok {
			l.Labels[name] = values.Get(key)
		}
	}
	return l, err == nil && isWord(l.ID) && isWord(l.Settings)
}

type environment struct {
	label
	running bool
}

// list refuses a line that it cannot read. Passing over one would have a sandbox taken for gone, and rebuilt.
func (p *Provider) list(ctx context.Context) (all []environment, _ error) {
	output, err := p.run(ctx, "list", nil)
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(output) {
		words := strings.Fields(line)
		if len(words) == 0 {
			continue
		}
		found, ok := decodeLabel(words[len(words)-1])
		if !ok || len(words) < 2 {
			return nil, errs.Unavailable.Errorf("command.list printed %.80q; each line must start with a state, such as running, and end with the label %s",
				strings.TrimSpace(line), placeLabels)
		}
		all = append(all, environment{found, strings.EqualFold(words[0], "running") || strings.EqualFold(words[0], "up")})
	}
	return all, nil
}

func (p *Provider) find(ctx context.Context, id string) (environment, error) {
	all, err := p.list(ctx)
	if err != nil {
		return environment{}, err
	}
	for _, e := range all {
		if e.ID == id {
			return e, nil
		}
	}
	return environment{}, errs.NotFound.Errorf("command.list does not show %s", nameOf(id))
}
