package tree

import "strings"

// MaxName is the longest name in bytes. Linux allows 255; some file systems count characters instead.
const MaxName = 1024

// ValidName reports whether a folder can hold an entry with this name.
func ValidName(name string) bool {
	return name != "" && name != "." && name != ".." && len(name) <= MaxName && !strings.ContainsAny(name, "/\x00")
}

// ValidPath reports whether path is relative and made only of valid names.
func ValidPath(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if !ValidName(name) {
			return false
		}
	}
	return strings.Count(path, "/") < MaxDepth
}

// Join returns the path of name in dir. The root's path is "".
func Join(dir, name string) string {
	if dir == "" {
		return name
	}
	return dir + "/" + name
}

// Split is the reverse of [Join].
func Split(path string) (dir, name string) {
	i := strings.LastIndexByte(path, '/')
	return path[:max(i, 0)], path[i+1:]
}

// Within reports whether path is dir or lies beneath it. Both are clean, and both relative or both absolute.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (dir == "" || dir == "/" || rest == "" || rest[0] == '/')
}

// InGit reports whether any part of path is .git, in any letter case.
func InGit(path string) bool {
	for name := range strings.SplitSeq(path, "/") {
		if strings.EqualFold(name, ".git") {
			return true
		}
	}
	return false
}
