package envfile

import (
	"bytes"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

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
	paths := slices.Concat(r.finder.Find(scan, IsName, isThirdParty), query.Also, slices.Collect(maps.Keys(r.ignored)))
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
