package service

import (
	"context"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

const (
	maxFormerSecrets     = 256
	maxFormerSecretBytes = 1 << 20
)

// A secretMemory has all that a backend masks. It is never stored, and is safe for parallel use.
type secretMemory struct {
	configured valueHistory
	project    valueHistory // of the project's .env files

	mu        sync.Mutex
	values    []string // those of masker, which each call needs several times
	masker    *text.Masker
	readers   map[*workspace.Project]*envfile.Reader
	sandboxes map[sandbox.Ref]*sandboxEnv
}

// maskerOf hides the user's own secrets, present and former, as a fork or a restore carries them on.
//
// It leaves out those of a sandbox's .env files. An agent can write anything there, and would so choose
// what a person does not see of an approval or of the audit log.
func (b *backend) maskerOf(loaded *config.Loaded) *text.Masker {
	values := b.secrets.configured.with(loaded.Config.ValuesToMask())
	if w := &loaded.Config.Workspace; !w.ShowEnvSecrets && w.Strategy != config.StrategyNone {
		values = append(values, b.secrets.project.all()...)
	}
	slices.Sort(values)
	m := &b.secrets
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.Equal(values, m.values) {
		m.values, m.masker = values, text.NewMasker(values...)
	}
	return m.masker
}

// maskFormerSecrets has the guest, which masks output before it cuts it, go on hiding the values that it
// was given earlier. It learns no other: not the token of the source, nor what only other sandboxes had.
func (b *backend) maskFormerSecrets(conn *sandbox.Conn) {
	var given valueHistory
	conn.AddEnv(func(context.Context) (sandbox.Env, error) {
		c := &conn.Config().Config
		b.secrets.configured.with(c.ValuesToMask()) // they may have changed since the call began
		return sandbox.Env{Secrets: given.with(config.ValuesOf(slices.Collect(maps.Values(c.Workspace.Secrets))))}, nil
	})
}

// A valueHistory keeps the values that secrets have had, since files and processes hold one long after
// it was changed or taken out. It is safe for parallel use.
type valueHistory struct {
	mu     sync.Mutex
	values []string // the one seen last comes first
}

// with notes the present values, and returns them with the newest of the former ones.
func (h *valueHistory) with(present []string) []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	sorted := slices.Sorted(slices.Values(present))
	values, room := slices.Clone(present), maxFormerSecretBytes
	for _, former := range h.values {
		_, still := slices.BinarySearch(sorted, former)
		if len(values) < len(present)+maxFormerSecrets && len(former) <= room && !still {
			values, room = append(values, former), room-len(former)
		}
	}
	h.values = values
	return slices.Clone(values)
}

func (h *valueHistory) all() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.values)
}

// outputCut matches what the guest puts where it leaves out a part of a command's output.
var outputCut = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[ \n]?\[\.\.\.(?: [^\]\n]*\.\.\.)?\][ \n]?`) })

// maskOutput hides what a cut has left of a secret that the guest did not know when the command began.
func (c *call) maskOutput(result *ExecResult) {
	if c.masker == nil || !result.Truncated {
		return
	}
	for _, output := range []*string{&result.Stdout, &result.Stderr} {
		var masked strings.Builder
		from, lead := 0, ""
		for _, cut := range outputCut().FindAllStringIndex(*output, -1) {
			piece := c.masker.MaskCut(lead + (*output)[from:cut[0]] + "…")
			masked.WriteString(strings.TrimSuffix(strings.TrimPrefix(piece, lead), "…") + (*output)[cut[0]:cut[1]])
			from, lead = cut[1], "…"
		}
		*output = masked.String() + strings.TrimPrefix(c.masker.MaskCut(lead+(*output)[from:]), lead)
	}
}

// maskAll masks every string in a result, so that a new field cannot be forgotten. It passes over only a
// field that is tagged mask:"-", which holds an id or a fixed word that a very short secret must not garble.
func maskAll(masker *text.Masker, v reflect.Value) {
	// A map or a pointer may be shared with whoever supplied it, so it is replaced by a masked copy.
	masked := func(v reflect.Value) reflect.Value {
		c := reflect.New(v.Type()).Elem()
		c.Set(v)
		maskAll(masker, c)
		return c
	}
	switch kind := v.Kind(); {
	case v.IsZero():
	case kind == reflect.String:
		v.SetString(masker.Mask(v.String()))
	case kind == reflect.Slice || kind == reflect.Array:
		for i := 0; i < v.Len() && v.Type().Elem().Kind() != reflect.Uint8; i++ {
			maskAll(masker, v.Index(i))
		}
	case kind == reflect.Map:
		c := reflect.MakeMapWithSize(v.Type(), v.Len())
		for key, value := range v.Seq2() {
			c.SetMapIndex(masked(key), masked(value))
		}
		v.Set(c)
	case kind == reflect.Pointer:
		v.Set(masked(v.Elem()).Addr())
	case kind == reflect.Interface:
		v.Set(masked(v.Elem()))
	case kind == reflect.Struct:
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.IsExported() && field.Tag.Get("mask") != "-" {
				maskAll(masker, v.Field(i))
			}
		}
	}
}
