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

// maskerOf hides the values that the project's workspaces are or were given or made with, as a fork or a
// restore carries them on.
func (b *backend) maskerOf(loaded *config.Loaded) *text.Masker {
	return text.NewMasker(b.secrets.with(loaded.Config.ValuesToMask())...)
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
