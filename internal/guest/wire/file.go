package wire

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"strings"
	"time"
)

// Methods about files. They reach whatever a command could. A missing file is errs.NotFound, which
// also matches [fs.ErrNotExist].
const (
	// Read is the read tool.
	Read Method[ReadRequest, ReadResult] = "file.read"
	// Write replaces a file all at once. It makes parent folders, and writes through a link.
	Write Method[WriteRequest, WriteResult] = "file.write"
	// Edit is the edit tool.
	Edit Method[EditRequest, EditResult] = "file.edit"
	// Search is the search tool.
	Search Method[SearchRequest, SearchResult] = "file.search"

	// Stat follows a link, and Lstat does not.
	Stat  Method[Path, FileInfo] = "file.stat"
	Lstat Method[Path, FileInfo] = "file.lstat"
	// Mkdir makes a folder and its parents. One that exists is no error.
	Mkdir Method[MkdirRequest, None] = "file.mkdir"
	// Remove removes a file, link or folder.
	Remove Method[RemoveRequest, None] = "file.remove"
	// Symlink makes a link, in place of a file or link that is there.
	Symlink Method[SymlinkRequest, None] = "file.symlink"

	// FileList, FileOpen and FileCreate are the methods behind [ReadDir], [Open] and [Create].
	FileList   StreamMethod[Path]          = "file.list"
	FileOpen   StreamMethod[OpenRequest]   = "file.open"
	FileCreate StreamMethod[CreateRequest] = "file.create"
)

// Limits of the file methods.
const (
	DefaultRead   = 24_000 // bytes of content
	MaxImage      = 3_750_000
	MaxEdit       = 64 << 20
	MaxDirEntries = 1_000_000
)

// A Path names a file in the sandbox. Errors and results speak of Name.
type Path struct {
	Dir  string // where a relative Name starts; a relative or empty Dir starts at the workspace's root
	Name string
}

// InHome reports whether a name starts with "~" for the sandbox's home folder.
func InHome(name string) bool { return name == "~" || strings.HasPrefix(name, "~/") }

// FileInfo describes a file.
type FileInfo struct {
	Name    string
	Size    int64
	Mode    fs.FileMode
	ModTime time.Time
	Target  string `cbor:",omitempty"` // of a link
}

// A ReadRequest asks for a page of a file or folder.
type ReadRequest struct {
	Path     Path
	Base64   bool
	Charset  string // of a file without a byte-order mark; empty is UTF-8
	Numbered bool   // the page must leave room for a number before each line
	NoImage  bool   // an image is only named as one, and Image stays empty
	Offset   int64  // lines or entries from 1, where 0 is 1 too; with Base64, bytes from 0
	Limit    int64  // lines, entries or bytes; zero is as many as fit
	MaxBytes int    // of Content or of the entries' names; zero is DefaultRead
}

// The kinds of a [ReadResult].
const (
	KindFile      = "file"
	KindDirectory = "directory"
	KindImage     = "image"
	KindBinary    = "binary"
)

// A ReadResult is a page of a file or folder.
type ReadResult struct {
	Kind       string
	Content    string // text, in which a UTF-8 file keeps its invalid bytes, or base64 if that was asked for
	Image      []byte
	MediaType  string // of an image or binary file
	Charset    string // unless it is UTF-8 without a mark
	Marked     bool   // the file starts with a byte-order mark, which Content lacks
	Invalid    bool   // the page or the file's start has bytes that are no text in the charset
	Size       int64
	Mode       fs.FileMode
	Entries    []FileInfo
	Truncated  bool
	NextOffset int64  // zero at the end
	Note       string // what else the reader should know, such as that a line was cut
}

// A WriteRequest gives a file's new content.
type WriteRequest struct {
	Path    Path
	Content []byte
	Mode    *fs.FileMode // nil keeps that of an existing file
	// Text has Content saved in Charset, with the byte-order mark and line ends of the file that it replaces.
	Text    bool
	Charset string
}

// A WriteResult says what a write did.
type WriteResult struct {
	Created  bool
	KeptCRLF bool   // the text's line ends were changed to the file's
	Path     string // absolute, with links resolved
}

// An EditRequest replaces text in a file.
type EditRequest struct {
	Path    Path
	Charset string
	Edits   []Replacement // made in order, all or none
	// Whole, if set, is made instead. Its Old is the file's whole text, and its New is taken as it is.
	Whole *Replacement
}

// A Replacement puts New in place of Old, which must occur once unless All is set.
type Replacement struct {
	Old, New string
	All      bool
}

// An EditResult says what an edit did.
type EditResult struct {
	Replacements int
	Line         int    // of the first
	Path         string // absolute, with links resolved
}

// A SearchRequest looks for lines, or without a Pattern for files.
type SearchRequest struct {
	Path       Path   // a folder or file; an empty Name is Dir
	Pattern    string // RE2
	Glob       string // one without a slash matches names at any depth
	IgnoreCase bool
	Context    int // lines before and after each match
	Charset    string
	Ignore     []string // the user's global ignore patterns
	MaxBytes   int      // of paths and text together; zero is DefaultRead
}

// A SearchResult is in the order of a sorted walk. Its paths are relative to Dir within the workspace,
// and absolute outside.
type SearchResult struct {
	Matches   []Match
	Paths     []string
	Truncated bool

	Start      string   // where the search began, as an absolute path
	Files      int      // how many files there fit the glob
	Ignored    []string // the first few folders and files that were left out as ignored
	Unreadable int      // files that are not UTF-8, if the pattern has more than ASCII
}

// A Match is a line, or for a long line the part around the match.
type Match struct {
	Path    string
	Line    int
	Text    string
	Context bool `cbor:",omitempty"` // it does not match, but is near a line that does
}

// A MkdirRequest makes a folder. A zero Mode is 0755.
type MkdirRequest struct {
	Path Path
	Mode fs.FileMode
}

// A RemoveRequest removes a path. With All, a folder need not be empty and the path need not exist.
type RemoveRequest struct {
	Path Path
	All  bool
}

// A SymlinkRequest makes Path a link to Target.
type SymlinkRequest struct {
	Path   Path
	Target string
}

// An OpenRequest reads a regular file.
type OpenRequest struct{ Path Path }

// A CreateRequest is a [WriteRequest] whose content is streamed.
type CreateRequest struct {
	Path    Path
	Mode    *fs.FileMode
	ModTime time.Time // zero is now
}

// ReadDir lists a folder, sorted by name, without following the links in it.
func ReadDir(ctx context.Context, s *Session, path Path) ([]FileInfo, error) {
	const maxName, maxNames = 255, 128 << 20
	stream, err := FileList.Open(ctx, s, path)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	var entries []FileInfo
	for size := 0; len(entries) <= MaxDirEntries && size <= maxNames; {
		var batch []FileInfo
		if err := stream.Recv(&batch); errors.Is(err, io.EOF) {
			return entries, nil
		} else if err != nil {
			return nil, err
		}
		for _, entry := range batch {
			if !validName(entry.Name) || len(entry.Name) > 4*maxName {
				return nil, violation("a file named %.80q", entry.Name)
			}
			size += len(entry.Name) + len(entry.Target)
		}
		entries = append(entries, batch...)
	}
	return nil, violation("an endless folder")
}

func validName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
}

// Open streams a regular file, for as long as ctx lasts. The caller must close the reader.
func Open(ctx context.Context, s *Session, request OpenRequest) (io.ReadCloser, FileInfo, error) {
	stream, err := FileOpen.Open(ctx, s, request)
	if err != nil {
		return nil, FileInfo{}, err
	}
	var info FileInfo
	if err := stream.recvOne(&info); err != nil {
		_ = stream.Close()
		return nil, FileInfo{}, err
	}
	return stream, info, nil
}

// Create is [Write] for content of any size. The file changes only if all of content arrives.
func Create(ctx context.Context, s *Session, request CreateRequest, content io.Reader) (WriteResult, error) {
	var result WriteResult
	stream, err := FileCreate.Open(ctx, s, request)
	if err != nil {
		return result, err
	}
	defer stream.Close()
	if err := stream.recvOne(&None{}); err != nil {
		return result, err
	}
	if _, err := io.Copy(stream, content); err != nil {
		return result, err
	}
	if err := stream.CloseWrite(); err != nil {
		return result, err
	}
	if err := stream.recvOne(&result); err != nil {
		return result, err
	}
	return result, stream.Wait()
}
