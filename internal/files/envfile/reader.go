// Package envfile finds the secrets in a folder's ignored .env files.
//
// It reads such a file in the dialect of any common loader, and a line that it cannot read costs only
// that line. It gives each secret both as programs get it and as the file spells it.
package envfile

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/joho/godotenv"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
)

const (
	// MaxSize is how much of a file is looked at.
	MaxSize = 256 << 10
	// maxTotal bounds the content of all files together, which travels in one message with their secrets.
	maxTotal = 2 << 20
	// maxSearched bounds the entries that are listed without a scan, of which one folder gets a tenth.
	maxSearched = 200_000
	// coarsestClockStep is the longest step in which a file system counts time.
	coarsestClockStep = 2 * time.Second
)

// A File is an ignored .env file that holds a secret, or did.
type File struct {
	Path    string
	Content []byte
	Secrets []string
}

// Sum returns a hash that differs for any two different lists of files.
func Sum(files []File) tree.Hash {
	var all []byte
	for _, file := range files {
		all = fmt.Appendf(all, "%q %x %q\n", file.Path, tree.Sum(file.Content), file.Secrets)
	}
	return tree.Sum(all)
}

// A parsedFile is a file as it was last read.
type parsedFile struct {
	File
	info os.FileInfo // nil if it changed so recently that another change might not show in its times
}

// A Reader follows the .env files of one folder. It is safe for parallel use.
type Reader struct {
	// Root is the folder, and Open opens a regular file by its path in there.
	Root string
	Open func(path string) (io.ReadCloser, error)

	mu     sync.Mutex
	finder folder.Finder
	parsed map[string]parsedFile
	// ignored caches whether each path is ignored. True is kept for good, so that a change to .gitignore cannot
	// reveal a value. False is kept until the rules change.
	ignored map[string]bool
	global  []string
	rules   map[string]os.FileInfo // nil for an absent file
}

// A Query says what a [Reader] cannot learn from the folder.
type Query struct {
	Also    []string // paths to look at, which a scan may not have seen
	Ignored []string // paths that count as ignored, whatever the folder's own rules say
	Global  []string // the user's global ignore patterns
	Search  bool     // the scan may be out of date, so look for names in the folder too
}

// Read returns the files as they are now. It finds their names in the latest scan that it was given,
// which may be nil this time.
func (r *Reader) Read(scan *folder.Snapshot, query Query) []File {
	if query.Search {
		query.Also = slices.Concat(query.Also, search(r.Root))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rulesChanged(query.Global) {
		if r.ignored == nil {
			r.ignored = map[string]bool{}
		}
		maps.DeleteFunc(r.ignored, func(_ string, yes bool) bool { return !yes })
		r.global, r.rules = query.Global, map[string]os.FileInfo{}
	}
	for _, path := range query.Ignored {
		r.ignored[path] = true
	}
	paths := slices.Concat(Find(&r.finder, scan), query.Also, slices.Collect(maps.Keys(r.ignored)))
	slices.Sort(paths)

	var files []File
	var repo *ignore.Repo
	parsed, room := map[string]parsedFile{}, maxTotal
	for _, path := range slices.Compact(paths) {
		file, ok := r.read(path)
		if !ok {
			continue
		}
		parsed[path] = file
		if _, judged := r.ignored[path]; !judged && len(file.Secrets) > 0 {
			if repo == nil {
				root, err := os.OpenRoot(r.Root)
				if err != nil {
					continue
				}
				defer root.Close()
				repo = ignore.NewRepo(ruleFiles{ignore.Folder(root), r}, ignore.Options{Global: query.Global})
			}
			r.ignored[path] = repo.Ignored(path, false) || repo.Err() != nil
		}
		if r.ignored[path] {
			room -= len(file.Content)
			if room < 0 {
				file.Content = nil
			}
			files = append(files, file.File)
		}
	}
	r.parsed = parsed
	return files
}

// Find returns the paths in a scan that have the name of a .env file. The finder must serve nothing else.
func Find(finder *folder.Finder, scan *folder.Snapshot) []string {
	return finder.Find(scan, IsName, isThirdParty)
}

// search lists the paths with the name of a .env file. The folder may be past any limit, so it goes level by
// level, and gives up after maxSearched entries.
func search(root string) (paths []string) {
	left := maxSearched
	for folders := []string{""}; len(folders) > 0 && left > 0; folders = folders[1:] {
		dir, err := os.OpenFile(filepath.Join(root, folders[0]), os.O_RDONLY|syscall.O_DIRECTORY, 0)
		if err != nil {
			continue
		}
		entries, _ := dir.ReadDir(maxSearched / 10) // What cannot be listed is passed over, as in a scan.
		_ = dir.Close()
		left -= len(entries)
		for _, e := range entries {
			switch name := e.Name(); {
			case e.IsDir() && !isThirdParty(name):
				folders = append(folders, tree.Join(folders[0], name))
			case !e.IsDir() && IsName(name):
				paths = append(paths, tree.Join(folders[0], name))
			}
		}
	}
	return paths
}

// isThirdParty reports whether a folder's .env files are other people's examples.
func isThirdParty(name string) bool {
	return name == "node_modules" || name == "site-packages" || name == ".git"
}

func (r *Reader) read(path string) (parsedFile, bool) {
	if _, name := tree.Split(path); !IsName(name) || !tree.ValidPath(path) {
		return parsedFile{}, false
	}
	info, err := os.Stat(filepath.Join(r.Root, path))
	if err != nil || !info.Mode().IsRegular() {
		return parsedFile{}, false
	}
	file, known := r.parsed[path]
	if file.info != nil && unchanged(file.info, info) {
		return file, true
	}
	file.info = nil
	if time.Since(info.ModTime()) > coarsestClockStep {
		file.info = info
	}
	opened, err := r.Open(path)
	if err != nil {
		return parsedFile{}, false
	}
	defer opened.Close()
	content, err := io.ReadAll(io.LimitReader(opened, MaxSize))
	if !known || !bytes.Equal(file.Content, content) {
		file.File = File{Path: path, Content: content, Secrets: Secrets(content)}
	}
	return file, err == nil
}

func unchanged(then, now os.FileInfo) bool {
	return os.SameFile(then, now) && then.Size() == now.Size() && then.ModTime().Equal(now.ModTime())
}

func (r *Reader) rulesChanged(global []string) bool {
	for path, then := range r.rules {
		now := r.lstat(path)
		if (now == nil) != (then == nil) || now != nil && !now.IsDir() && !unchanged(then, now) {
			return true
		}
	}
	return r.rules == nil || !slices.Equal(global, r.global)
}

func (r *Reader) lstat(path string) os.FileInfo {
	info, _ := os.Lstat(filepath.Join(r.Root, path)) // One that cannot be reached counts as absent.
	return info
}

// ruleFiles notes which files the ignore rules come from.
type ruleFiles struct {
	ignore.Files
	reader *Reader
}

func (f ruleFiles) Stat(path string) (tree.Entry, error) {
	if _, noted := f.reader.rules[path]; !noted {
		f.reader.rules[path] = f.reader.lstat(path)
	}
	return f.Files.Stat(path)
}

// IsName reports whether a file's name is like .env, .env.local, .envrc or prod.env.
func IsName(name string) bool {
	return strings.HasPrefix(name, ".env") || strings.HasSuffix(name, ".env")
}

// An assignment is one variable of a file.
type assignment struct {
	name    string
	lead    string // the text from the name up to the value
	written string // the value as it is spelled, without quotes and comment
	value   string
}

// assignmentStart also finds a variable that is commented out, whose value may still be valid.
var assignmentStart = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?m)(?:^|\r)[ \t#;]*(?:(?:export|set|declare -x)[ \t]+|\$env:)?([A-Za-z_][\w.-]*)[ \t]*[=:][ \t]*`)
})

var lineEnd = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`[\r\n]|[ \t]#`) })

// assignments gives the parser one variable at a time, since it would give up at the first odd line, and
// keep only the last value of a name.
func assignments(content string) (all []assignment) {
	for _, at := range assignmentStart().FindAllStringSubmatchIndex(content, -1) {
		a, rest := assignment{name: content[at[2]:at[3]], lead: content[at[2]:at[1]]}, content[at[1]:]
		// The parser would end a value only at the last of a line's comments.
		statement, start := rest, at[1]-1
		if end := lineEnd().FindStringIndex(content[start:]); end != nil {
			statement = rest[:max(end[0]-1, 0)]
		}
		if end := closingQuote(rest); end > 0 {
			a.lead, statement = a.lead+rest[:1], rest[:end+1]
			if rest[0] == '`' { // Only Node's loader has these, and takes them as single quotes.
				statement = "'" + rest[1:end] + "'"
			}
		}
		a.written, _ = url.PathUnescape(parse(escapeSpecial(statement))) // escapeSpecial leaves no stray percent sign.
		a.value = parse(statement)
		if strings.Contains(a.written, "$") && statement[0] != '\'' {
			a.value = a.written // What it expands to depends on the loader and its environment.
		}
		all = append(all, a)
	}
	return all
}

// closingQuote returns where the quoted text at the start of s ends, or 0.
func closingQuote(s string) int {
	if s == "" || !strings.ContainsAny(s[:1], "\"'`") {
		return 0
	}
	for i := 1; i < len(s); i++ {
		switch {
		case s[i] == '\\':
			i++
		case s[i] == s[0] && endsValue(s[i+1:]):
			return i
		case s[i] == s[0]:
			return 0
		}
	}
	return 0
}

func endsValue(rest string) bool { return rest == "" || strings.ContainsAny(rest[:1], " \t\r\n#;,") }

// parse returns the value that a statement spells. One that the parser refuses is taken as it stands.
func parse(statement string) string {
	variables, err := godotenv.Unmarshal("V=" + statement)
	if err != nil || len(variables) > 1 {
		return strings.Trim(statement, "\"' \t")
	}
	return variables["V"]
}

// escapeSpecial writes as in a URL each byte that the parser would interpret or replace.
func escapeSpecial(s string) string {
	var out []byte
	for i := range len(s) {
		escapedQuote := i > 0 && i < len(s)-1 && s[i-1] == '\\' && (s[i] == '"' || s[i] == '\'')
		if escapedQuote || s[i] >= 0x80 || strings.IndexByte("\\$%\r", s[i]) >= 0 {
			out = fmt.Appendf(out, "%%%02X", s[i])
		} else {
			out = append(out, s[i])
		}
	}
	return string(out)
}
