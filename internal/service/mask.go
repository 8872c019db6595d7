package service

import (
	"maps"
	"reflect"
	"slices"

	"sandbox-mcp/internal/config"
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

// maskerOf hides the values that a workspace is given or made with. One that cannot be read is in no
// sandbox either. The bridge's own secrets never come near a result, and are often plain words.
func maskerOf(loaded *config.Loaded) *text.Masker {
	return config.MaskerOf(workspaceSecrets(&loaded.Config.Workspace))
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
