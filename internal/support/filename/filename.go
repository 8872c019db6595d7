// Package filename knows which names a file system may take for the same. A Mac's ignores letter case and Unicode form,
// as do some on Linux. Nothing here writes to a disk.
package filename

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// Fold returns a key that is equal for any two names or paths that some file system takes for the same.
func Fold(name string) string {
	if IsASCII(name) {
		return strings.ToLower(name)
	}
	return norm.NFD.String(cases.Fold().String(norm.NFD.String(WithoutIgnored(name))))
}

// WithoutIgnored drops the invisible characters that HFS+ ignores in a name.
func WithoutIgnored(name string) string {
	return strings.Map(func(r rune) rune {
		if r >= 0x200c && r <= 0x200f || r >= 0x202a && r <= 0x202e || r >= 0x206a && r <= 0x206f || r == 0xfeff {
			return -1
		}
		return r
	}, name)
}

// IsASCII reports whether a name is plain ASCII, and so has only one Unicode form.
func IsASCII(name string) bool {
	return !strings.ContainsFunc(name, func(r rune) bool { return r >= utf8.RuneSelf })
}

// SameButForm reports whether two names differ at most in their Unicode form.
func SameButForm(a, b string) bool { return Decompose(a) == Decompose(b) }

// Compose joins letters with their accents, as git on a Mac does with the names that it reads. Unlike NFC, it replaces
// no single character with another.
func Compose(name string) string {
	var composed strings.Builder
	for name != "" {
		letter := name[:max(norm.NFC.NextBoundaryInString(name, true), 1)]
		name = name[len(letter):]
		if utf8.RuneCountInString(letter) > 1 {
			letter = norm.NFC.String(letter)
		}
		composed.WriteString(letter)
	}
	return composed.String()
}

// Decompose is the reverse of [Compose].
func Decompose(name string) string { return norm.NFD.String(name) }

// IgnoresCase reports whether a folder takes names that differ in letter case for the same. If the folder does not exist
// or has no name to try, the one above it answers.
func IgnoresCase(dir string) bool {
	names := list(dir)
	for _, name := range names {
		if other := swapCase(name); other != name {
			return !slices.Contains(names, other) && exists(filepath.Join(dir, other))
		}
	}
	return dir != filepath.Dir(dir) && IgnoresCase(filepath.Dir(dir))
}

// IgnoresForm is [IgnoresCase] for the Unicode form, which a Mac ignores even where it tells letter case apart.
func IgnoresForm(dir string) bool { return runtime.GOOS == "darwin" || IgnoresCase(dir) }

// Collide reports whether two different names cannot both be in a folder.
func Collide(dir, a, b string) bool {
	if SameButForm(a, b) {
		return IgnoresForm(dir)
	}
	return Fold(a) == Fold(b) && IgnoresCase(dir)
}

// Stored returns the name under which a folder lists the entry that name leads to. If there is none, it returns name.
func Stored(dir, name string) string {
	// Where the name does not work in another case too, it is exact, and the folder need not be listed.
	if !exists(filepath.Join(dir, name)) || IsASCII(name) && !exists(filepath.Join(dir, swapCase(name))) {
		return name
	}
	names := list(dir)
	if slices.Contains(names, name) {
		return name
	}
	if i := slices.IndexFunc(names, func(listed string) bool { return Fold(listed) == Fold(name) }); i >= 0 {
		return names[i]
	}
	return name
}

// StoredPath is [Stored] for each part of a clean, absolute path.
func StoredPath(path string) string {
	if path == filepath.Dir(path) {
		return path
	}
	dir := StoredPath(filepath.Dir(path))
	return filepath.Join(dir, Stored(dir, filepath.Base(path)))
}

// swapCase changes the case of the ASCII letters in a name.
func swapCase(name string) string {
	swapped := []byte(name)
	for i, b := range swapped {
		if lower := b | 0x20; lower >= 'a' && lower <= 'z' {
			swapped[i] ^= 0x20
		}
	}
	return string(swapped)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// list returns no names for a folder that cannot be read.
func list(dir string) []string {
	entries, _ := os.ReadDir(dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}
