package service

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"

	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/sandbox"
	"sandbox-mcp/internal/text"
)

// secretsIn lists every reference to a secret, those that stay on the host too.
func secretsIn(c *config.Config) []config.Secret {
	secrets := workspaceSecrets(&c.Workspace)
	for _, skill := range c.Workspace.Skills {
		secrets = slices.AppendSeq(secrets, maps.Values(skill.Headers))
	}
	for _, tool := range c.Bridge.Tools {
		secrets = slices.AppendSeq(secrets, maps.Values(tool.Env))
	}
	for _, server := range c.Bridge.Servers {
		secrets = slices.AppendSeq(slices.AppendSeq(secrets, maps.Values(server.Env)), maps.Values(server.Headers))
	}
	for _, route := range c.Bridge.Routes {
		secrets = slices.AppendSeq(secrets, maps.Values(route.Headers))
	}
	return secrets
}

func workspaceSecrets(w *config.Workspace) []config.Secret {
	secrets := append(slices.Collect(maps.Values(w.Secrets)), w.Source.Token)
	for _, skill := range w.Skills {
		secrets = append(secrets, skill.Secret)
	}
	return secrets
}

// maskerOf hides the values that the project's workspaces are or were given or made with, as a fork or a
// restore carries them on. The bridge's own secrets never come near a result, and are often plain words.
func (b *backend) maskerOf(loaded *config.Loaded) *text.Masker {
	return text.NewMasker(b.secrets.with(config.ValuesOf(workspaceSecrets(&loaded.Config.Workspace)))...)
}

// maskFormerSecrets has the guest, which masks output before it cuts it, go on hiding the values that it
// was given earlier. It learns no other: not the token of the source, nor what only other sandboxes had.
func (b *backend) maskFormerSecrets(box *sandbox.Box) {
	var given secretMemory
	box.AddEnv(func(context.Context) (sandbox.Env, error) {
		present := config.ValuesOf(slices.Collect(maps.Values(box.Config().Config.Workspace.Secrets)))
		b.secrets.with(present) // they may have changed since the call began
		return sandbox.Env{Secrets: given.with(present)}, nil
	})
}

const (
	maxFormerSecrets     = 256
	maxFormerSecretBytes = 1 << 20
)

// A secretMemory keeps the values that secrets have had, since files and processes hold one long after
// it was changed or taken out of the configuration. It is never stored, and is safe for parallel use.
type secretMemory struct {
	mu     sync.Mutex
	values []string // the one seen last comes first
}

// with notes the present values, and returns them with the newest of the former ones.
func (m *secretMemory) with(present []string) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	values, room := slices.Clone(present), maxFormerSecretBytes
	for _, former := range m.values {
		if len(values) < len(present)+maxFormerSecrets && len(former) <= room && !slices.Contains(present, former) {
			values, room = append(values, former), room-len(former)
		}
	}
	m.values = values
	return slices.Clone(values)
}

// maskAll masks every string in a result, so that a new field cannot be forgotten.
func maskAll(masker *text.Masker, v reflect.Value) {
	switch v.Kind() {
	case reflect.String:
		v.SetString(masker.Mask(v.String()))
	case reflect.Slice:
		for i := 0; i < v.Len() && v.Type().Elem().Kind() != reflect.Uint8; i++ {
			maskAll(masker, v.Index(i))
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Type().Field(i); field.IsExported() && !madeByUs(field.Name) {
				maskAll(masker, v.Field(i))
			}
		}
	}
}

// madeByUs names the fields that hold ids and fixed words, which a very short secret must not garble.
func madeByUs(field string) bool {
	switch field {
	case "ID", "Parent", "Head", "Version", "Checkpoint", "Undo", "Process", "Approval", "Key",
		"URL", "Kind", "Mode", "Operation", "Status", "Decision":
		return true
	}
	return false
}
