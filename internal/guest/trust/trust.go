// Package trust writes the files through which a sandbox's programs trust the proxy's authorities.
//
// Most programs take such a file in place of their usual roots, so it also holds those: the system's, Java's, and
// any that a variable or the settings of npm, pip or git name. It holds nothing but certificates.
package trust

import (
	"bytes"
	"cmp"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"sandbox-mcp/internal/guest/wire"
	"sandbox-mcp/internal/support/atomicfile"
	"sandbox-mcp/internal/support/errs"
)

// maxSource is the size above which a file is not taken for settings or a list of authorities.
const maxSource = 8 << 20

// Files are one guest's files, in a temporary folder that is made when they are first asked for.
type Files struct {
	Root string // the workspace

	mu      sync.Mutex
	dir     string
	roots   []byte // the host's, if the sandbox has none
	written string // describes the files, and what they were made from
}

// Handle serves [wire.Trust].
func (f *Files) Handle(mux *wire.Mux) { wire.Trust.Handle(mux, f.update) }

// Close removes the files.
func (f *Files) Close() { _ = os.RemoveAll(f.dir) } // What stays holds no secret.

func (f *Files) update(_ context.Context, request wire.TrustRequest) (wire.TrustFiles, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(request.Roots) > 0 {
		f.roots, f.written = request.Roots, ""
	}
	// Commands can delete the folder. It then gets a new name, since another user of this /tmp may have taken the old.
	if _, err := os.Stat(f.dir); err != nil {
		if f.dir, err = os.MkdirTemp("", ".sandbox-mcp-trust-"); err != nil {
			return wire.TrustFiles{}, failure(err)
		}
	}
	files := wire.TrustFiles{PEM: filepath.Join(f.dir, "authorities.pem"), Java: filepath.Join(f.dir, "authorities.jks")}
	files.NeedsRoots = f.roots == nil && describe(wire.SystemRootFiles()...) == ""

	getenv := func(name string) string { return cmp.Or(request.Env[name], os.Getenv(name)) }
	sources, stores := f.pemFiles(getenv), javaStores(getenv)
	inputs := string(request.Authorities) + describe(sources...) + describe(stores...)
	if f.written == inputs+describe(files.PEM, files.Java) {
		return files, nil
	}

	certificates := decodePEM(slices.Concat(request.Authorities, f.roots))
	for _, path := range sources {
		certificates = append(certificates, decodePEM(read(path))...)
	}
	var bundle []byte
	for _, der := range unique(certificates) {
		bundle = append(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	for _, path := range stores {
		certificates = append(certificates, certificatesIn(read(path))...)
	}
	err := errors.Join(atomicfile.Replace(files.PEM, bundle, 0o644), atomicfile.Replace(files.Java, encodeJKS(unique(certificates)), 0o644))
	if err != nil {
		return wire.TrustFiles{}, failure(err)
	}
	f.written = inputs + describe(files.PEM, files.Java)
	return files, nil
}

func failure(err error) error {
	return errs.Unavailable.Errorf("write the certificates that credentials need: %w; the sandbox's /tmp must be writable, and have room", err)
}

// authoritySetting matches the line by which npm, pip or git is told of a file with authorities.
var authoritySetting = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?im)^\s*(?:cafile|cert|sslCAInfo)\s*=\s*"?([^"\r\n]*[^"\s])`)
})

// pemFiles lists the files that programs would use without ours. They need not exist.
func (f *Files) pemFiles(getenv func(string) string) []string {
	paths := wire.SystemRootFiles()
	for _, name := range wire.TrustVariables() {
		paths = append(paths, getenv(name))
	}
	home := getenv("HOME")
	for _, settings := range []string{
		f.Root + "/.npmrc", home + "/.npmrc", "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc",
		home + "/.config/pip/pip.conf", home + "/.pip/pip.conf", "/etc/pip.conf", home + "/.gitconfig", "/etc/gitconfig",
	} {
		for _, match := range authoritySetting().FindAllSubmatch(read(settings), -1) {
			path := string(match[1])
			if rest, ok := strings.CutPrefix(path, "~/"); ok {
				path = filepath.Join(home, rest)
			} else if !filepath.IsAbs(path) {
				path = filepath.Join(f.Root, path)
			}
			paths = append(paths, path)
		}
	}
	return paths
}

func javaStores(getenv func(string) string) []string {
	java, _ := exec.LookPath("java") // Many sandboxes have none.
	java, _ = filepath.EvalSymlinks(java)
	const store = "lib/security/cacerts"
	return []string{filepath.Join(java, "../..", store), filepath.Join(getenv("JAVA_HOME"), store)}
}

// describe returns a text that changes when one of the files does, and is empty if there are none.
func describe(paths ...string) (description string) {
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			description += fmt.Sprintln(path, info.Size(), info.ModTime().UnixNano())
		}
	}
	return description
}

// read gives nothing for a file that commands could not use either.
func read(path string) []byte {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > maxSource {
		return nil
	}
	content, _ := os.ReadFile(path)
	return content
}

func decodePEM(content []byte) (certificates [][]byte) {
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			certificates = append(certificates, block.Bytes)
		}
	}
	return certificates
}

func unique(certificates [][]byte) [][]byte {
	return slices.CompactFunc(slices.SortedFunc(slices.Values(certificates), bytes.Compare), bytes.Equal)
}
