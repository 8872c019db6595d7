package guest

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sandbox-mcp/internal/files/toolcache"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/listening"
)

// createdFile is made in the state folder at an environment's first start. What is older came with the image.
const createdFile = "created"

func handleToolchains(mux *wire.Mux, root, state string) {
	created := filepath.Join(state, createdFile)
	_, _ = createOnce(created) // Without it, a fork is also sent the image's files.

	wire.CachesPack.Handle(mux, func(_ context.Context, _ wire.None, stream *wire.Stream) error {
		var caches []*toolcache.Cache
		for _, dir := range toolCaches(root) {
			// With the dot, a named pipe in its place fails instead of blocking.
			if opened, err := os.OpenRoot(dir + "/."); err == nil {
				defer opened.Close()
				caches = append(caches, &toolcache.Cache{Name: dir, Root: opened, Since: changeTime(created)})
			}
		}
		out := bufio.NewWriterSize(stream, homeBuffer)
		return errors.Join(toolcache.Pack(out, caches), out.Flush())
	})
	wire.CachesUnpack.Handle(mux, func(_ context.Context, _ wire.None, stream *wire.Stream) error {
		in := bufio.NewReaderSize(stream, homeBuffer)
		left, err := toolcache.Unpack(in, toolCaches(root))
		// The host asks for the result only once it has sent all.
		if _, errRest := io.Copy(io.Discard, in); err != nil || errRest != nil {
			return errors.Join(err, errRest)
		}
		return stream.Send(left)
	})
	wire.PortsInUse.Handle(mux, func(ctx context.Context, _ wire.None) (ports []uint16, _ error) {
		for _, address := range listening.OnLoopback(ctx) {
			ports = append(ports, address.Port())
		}
		return ports, nil
	})
	wire.FirstTime.Handle(mux, func(_ context.Context, text string) (bool, error) {
		return createOnce(filepath.Join(state, fmt.Sprintf("seen-%.8x", sha256.Sum256([]byte(text)))))
	})
}

func createOnce(path string) (created bool, _ error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, file.Close()
}

// toolCaches returns where tools keep their caches: in the home folder, or where the image's variables say. None lies
// in another, or in the workspace.
func toolCaches(root string) (dirs []string) {
	var all []string
	for _, name := range append(homeCaches(), ".cache/go-build", ".cache/pip", ".cache/uv", ".cache/pnpm", ".cache/yarn", ".cache/node", ".cache/ms-playwright") {
		if name != ".cache" {
			all = append(all, filepath.Join(os.Getenv("HOME"), name))
		}
	}
	for _, moved := range []string{
		"GOPATH/pkg", "GOMODCACHE", "GOCACHE", "CARGO_HOME/registry", "CARGO_HOME/git", "PIP_CACHE_DIR", "UV_CACHE_DIR",
		"npm_config_cache/_cacache", "NPM_CONFIG_CACHE/_cacache", "GRADLE_USER_HOME/caches", "GRADLE_USER_HOME/wrapper",
	} {
		variable, part, _ := strings.Cut(moved, "/")
		if dir, _, _ := strings.Cut(os.Getenv(variable), ":"); dir != "" {
			all = append(all, filepath.Join(dir, part))
		}
	}
	slices.Sort(all)
	for _, dir := range all {
		inAnother := slices.ContainsFunc(dirs, func(other string) bool { return tree.Within(dir, other) })
		if filepath.IsAbs(dir) && !inAnother && !tree.Within(dir, root) && !tree.Within(root, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
