package docker

import (
	"archive/tar"
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/volume"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/sandbox/provider"
	"sandbox-mcp/internal/sandbox/provider/providertest"
	"sandbox-mcp/test/testenv"
)

const busybox = "localhost/busybox:test"

func environment(pairs ...string) func(string) string {
	return func(name string) string {
		value, _ := lookUpEnv(pairs, name)
		return value
	}
}

// open gives a provider that knows nothing of the user's settings, by default on the tests' engine.
func open(tb testing.TB, options Options) *Provider {
	tb.Helper()
	if options.Getenv == nil {
		options.Getenv = environment("HOME=" + tb.TempDir())
	}
	if options.Address == "" {
		options.Address = testenv.NeedEnv(tb, "DOCKER_HOST")
	}
	if options.Binary == "" {
		options.Binary = testenv.Binary(tb)
	}
	p, err := New(options)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = p.Close() })
	return p.(*Provider)
}

func withConfig(t *testing.T, config string) func(string) string {
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
	return environment("DOCKER_CONFIG=" + folder)
}

func onPath(t *testing.T, name, script string) {
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, name), []byte("#!/bin/sh\n"+script), 0o755))
	t.Setenv("PATH", folder+":"+os.Getenv("PATH"))
}

func newSpec() provider.Spec {
	return provider.Spec{ID: providertest.NewID(), Image: busybox, Root: "/home/someone/project", Linger: true}
}

func assertNothingLeft(t *testing.T, p *Provider, id string) {
	t.Helper()
	mine := filters.NewArgs(filters.Arg("name", id))
	containers, err := p.api.ContainerList(t.Context(), container.ListOptions{All: true, Filters: mine})
	require.NoError(t, err)
	assert.Empty(t, containers)
	volumes, err := p.api.VolumeList(t.Context(), volume.ListOptions{Filters: mine})
	require.NoError(t, err)
	assert.Empty(t, volumes.Volumes)
}

func fileItem(name, content string) item {
	return item{tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}, strings.NewReader(content)}
}

func shellItems(t *testing.T, p *Provider) []item {
	helperContainer, remove, err := p.createHelperContainer(t.Context(), "nobody", "", busybox)
	require.NoError(t, err)
	defer remove()
	_, program, err := p.get(t.Context(), helperContainer, "/bin/busybox", 1<<30)
	require.NoError(t, err)
	return []item{folderItem("bin", 0o755, 0, 0), fileItem("bin/busybox", string(program)), linkItem("bin/sh", "busybox")}
}

func layer(t *testing.T, items ...item) []byte {
	reader, err := archive(items)
	require.NoError(t, err)
	content, err := io.ReadAll(reader)
	require.NoError(t, err)
	return content
}

func removeImageAtEnd(t *testing.T, p *Provider, name string) {
	t.Cleanup(func() { _, _ = p.api.ImageRemove(context.Background(), name, image.RemoveOptions{PruneChildren: true}) })
}

// importImage makes an image from files and lines of a Dockerfile.
func importImage(t *testing.T, p *Provider, lines []string, items ...item) string {
	name := "localhost/test:" + providertest.NewID()
	events, err := p.api.ImageImport(t.Context(), image.ImportSource{Source: bytes.NewReader(layer(t, items...)), SourceName: "-"}, name, image.ImportOptions{Changes: lines})
	require.NoError(t, err)
	defer events.Close()
	require.NoError(t, followPull(events, func(int64, int64) {}))
	removeImageAtEnd(t, p, name)
	return name
}

func TestConformance(t *testing.T) {
	t.Parallel()
	providertest.Run(t, providertest.Subject{
		New:   func(t *testing.T) provider.Provider { return open(t, Options{}) },
		Image: busybox, Properties: Kind.Properties, NoNetwork: true, Binds: true, Limits: true,
	})
}
