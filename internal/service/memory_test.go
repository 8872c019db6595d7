package service_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/service"
	"sandbox-mcp/internal/support/budget"
	"sandbox-mcp/test/e2e"
)

func TestOnlyTheReadOfAnImageTakesMemory(t *testing.T) {
	memory := budget.NewMemory(640 << 20)
	w, svc := start(t, service.Options{Memory: memory}, e2e.OpenPolicy)
	const image = "\x89PNG\r\n\x1a\n\x00\x00"
	w.Put("image", image)
	w.Put("text", "text\n")
	run(t, svc, agent(), "true")
	caller := agent()
	var sent context.CancelFunc
	caller.Answered, sent = context.WithCancel(t.Context())
	defer sent()
	for i, name := range []string{"text", "image"} {
		read, err := svc.Read(memory.For(t.Context(), "tenant"), caller, service.ReadRequest{Path: name})
		require.NoError(t, err)
		assert.Equal(t, []string{"text\n", image}[i], read.Content+string(read.Image))
		assert.Equal(t, name == "image", memory.Held() > 0)
	}
}
