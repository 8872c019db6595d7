package service

import (
	"context"
	"errors"
	"reflect"
	"regexp"
	"strings"
	"sync"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/internal/support/text"
	"sandbox-mcp/internal/workspace"
)

// recordMasker returns what to hide in the approvals and audit entries of a call. Unlike the call's own
// masker it never holds what an agent has chosen.
func (c *call) recordMasker() *mask.Masker {
	if c.onHost {
		return c.backend.secrets.ForHost(c.loaded)
	}
	return c.backend.secrets.ForRecords(c.loaded)
}

// masked is the last step of the path. It returns a result or an error as it may leave the service.
func masked[R any](c *call, result R, err error) (R, error) {
	if err == nil {
		if c.masker != nil {
			maskAll(c.masker, reflect.ValueOf(&result).Elem())
		}
		return result, nil
	}
	failed := &callError{cause: err, message: c.masker.MaskCut(err.Error())}
	// The workspace names paths from its root, and the caller from where commands start.
	if conflict, ok := errors.AsType[*workspace.ConflictError](err); ok {
		failed.conflicts = c.layout.allShown(conflict.Paths)
		failed.message = c.masker.Mask(strings.Replace(err.Error(), conflict.Error(), conflict.Naming(failed.conflicts), 1))
	}
	if absent, ok := errors.AsType[*workspace.AbsentError](err); ok {
		failed.message = c.masker.Mask(strings.Replace(err.Error(), absent.Error(), absent.Naming(c.layout.shown(absent.Path)), 1))
	}
	if limit, ok := errors.AsType[*workspace.LimitError](err); ok && c.caller.User {
		failed.message = c.masker.Mask(strings.Replace(err.Error(), limit.Error(), limit.ForPerson(), 1))
	}
	if errors.Is(err, wire.ErrLost) {
		c.note("The sandbox was stopped, evicted, destroyed or killed during the call. The next call starts it again.")
	}
	if errs.ClassOf(err) == errs.Internal && (errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)) {
		failed.cause = errs.Unavailable.Errorf("%w", err)
	}
	failed.notices = c.notices
	maskAll(c.masker, reflect.ValueOf(failed.notices))
	maskAll(c.masker, reflect.ValueOf(failed.conflicts))
	return *new(R), failed
}

// outputCut matches what the guest puts where it leaves out a part of a command's output.
var outputCut = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[ \n]?\[\.\.\.(?: [^\]\n]*\.\.\.)?\][ \n]?`) })

// maskOutput hides what a cut has left of a secret that the guest did not know when the command began. It also
// drops the terminal codes that break up a secret, as grep --color does, since the text for a model has none.
func (c *call) maskOutput(result *ExecResult) {
	if c.masker == nil {
		return
	}
	for _, output := range []*string{&result.Stdout, &result.Stderr} {
		if plain := text.Plain(*output); plain != *output && c.masker.Mask(plain) != plain {
			*output = plain
		}
		if !result.Truncated {
			continue
		}
		var whole strings.Builder
		from, lead := 0, ""
		for _, cut := range outputCut().FindAllStringIndex(*output, -1) {
			piece := c.masker.MaskCut(lead + (*output)[from:cut[0]] + "…")
			whole.WriteString(strings.TrimSuffix(strings.TrimPrefix(piece, lead), "…") + (*output)[cut[0]:cut[1]])
			from, lead = cut[1], "…"
		}
		*output = whole.String() + strings.TrimPrefix(c.masker.MaskCut(lead+(*output)[from:]), lead)
	}
}

// maskAll masks every string in a result, so that a new field cannot be forgotten. It passes over only bytes,
// and a field that is tagged mask:"-", which holds an id or a fixed word that a very short secret must not garble.
func maskAll(masker *mask.Masker, v reflect.Value) {
	// A map or a pointer may be shared with whoever supplied it, so it is replaced by a masked copy.
	maskedCopy := func(v reflect.Value) reflect.Value {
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
			c.SetMapIndex(maskedCopy(key), maskedCopy(value))
		}
		v.Set(c)
	case kind == reflect.Pointer:
		v.Set(maskedCopy(v.Elem()).Addr())
	case kind == reflect.Interface:
		v.Set(maskedCopy(v.Elem()))
	case kind == reflect.Struct:
		for i := range v.NumField() {
			field := v.Type().Field(i)
			// The fields of an embedded struct are shown even if its own type is private.
			shown := field.IsExported() || field.Anonymous && field.Type.Kind() == reflect.Struct
			if shown && field.Tag.Get("mask") != "-" {
				maskAll(masker, v.Field(i))
			}
		}
	}
}
