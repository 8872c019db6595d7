package wire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
)

// Methods about the workspace as a whole.
const (
	// FolderScan is the method behind [Scan]. A [ScanResult] comes first, with an item for each of its Sent. Each
	// [Fetch] after it is answered with one item for each path.
	FolderScan StreamMethod[ScanRequest] = "folder.scan"
	// FolderEdit is the method behind [EditFolder]. Items follow, and a clean end of them commits.
	FolderEdit StreamMethod[EditFolderRequest] = "folder.edit"
	// FolderRefreshGit is [folder.Index.RefreshGit].
	FolderRefreshGit Method[RefreshGitRequest, None] = "folder.refresh-git"
	// FolderPending says whether the workspace may need recovery, without a scan.
	FolderPending Method[None, Pending] = "folder.pending"
	// FolderTrust ends a [Doubt].
	FolderTrust Method[None, None] = "folder.trust"
)

const (
	// MaxHidden is how many hidden paths a scan reports.
	MaxHidden = 20_000
	// MaxListings is how many bytes of trees may come with a scan's result.
	MaxListings = 64 << 10
	// MaxSentFiles is how many files may follow a scan's result unasked.
	MaxSentFiles = 16
	// MaxSentBytes bounds their content. It fits a stream's window, so the guest never waits for a host that has not
	// read them yet.
	MaxSentBytes = 128 << 10

	fetchPaths = 1024
	partSize   = 256 << 10
)

// A RefreshGitRequest with KeepNew leaves an index that the edit brought back as it is, until the next command.
type RefreshGitRequest struct{ KeepNew bool }

// A ScanRequest asks for the workspace's present state.
type ScanRequest struct {
	Rules folder.Rules
	Depth folder.Depth `cbor:",omitempty"`
	// Hidden asks for the paths that the scan left out.
	Hidden bool `cbor:",omitempty"`

	// Outline says that no file will be fetched, so the state need not be that of one moment.
	Outline bool `cbor:",omitempty"`
	// Changing is files that changed between an earlier scan and their fetch. See [folder.Steady].
	Changing []string `cbor:",omitempty"`
	// DeletedCaches asks for those that were deleted since a scan last asked.
	DeletedCaches bool `cbor:",omitempty"`
	// SendChanged asks for the files that changed since the scan before, if they are few and small.
	SendChanged bool `cbor:",omitempty"`
	// EnvFiles asks for the sum of what [EnvFiles] would answer to this query after the scan.
	EnvFiles *envfile.Query `cbor:",omitempty"`

	// After is the head's id, if the state that is found will not be checkpointed. See [Doubt].
	After string `cbor:",omitempty"`
}

// A ScanResult is the state that a scan found.
type ScanResult struct {
	Root    tree.Hash
	Since   int64           // see [folder.Snapshot]
	Held    []uint64        `cbor:",omitempty"` // likewise
	Hidden  []folder.Hidden `cbor:",omitempty"`
	Journal *Journal        `cbor:",omitempty"`
	Doubt   *Doubt          `cbor:",omitempty"`

	DeletedCaches []string `cbor:",omitempty"`
	// Activity helps to tell a call's changes from those of background processes.
	Activity Activity

	// Listings are the encoded trees that the host is likely to need, by path. Fetching them would cost a round trip
	// for each level of folders.
	Listings map[string][]byte `cbor:",omitempty"`
	// Sent are the files whose content follows this result, which saves the round trip of their fetch.
	Sent []string `cbor:",omitempty"`
	// EnvFiles is the [envfile.Sum] that the request asked for.
	EnvFiles tree.Hash
}

// A Journal describes an edit. The guest stores it just before the edit's first change, and keeps only the last one. If
// Head is still the head of the history, the edit was never recorded there. An edit with the zero Journal removes the
// stored one when it completes.
type Journal struct {
	Head     string
	From, To tree.Hash
}

// A Doubt says that the workspace may have lost writes, since its machine or its disk went down.
type Doubt struct {
	// WholeAfter is set if the workspace is exactly as the last scan with a [ScanRequest.After] found it, and so has
	// lost nothing. It is that scan's After.
	WholeAfter string
}

// Pending is what an earlier guest or host may have left unfinished.
type Pending struct {
	Journal Journal // of the last edit, or the zero one
	InDoubt bool
}

// An EditFolderRequest starts an edit.
type EditFolderRequest struct {
	Journal Journal
	Careful bool     // see [folder.Editor]
	Caches  []string `cbor:",omitempty"` // those that the edit brings in

	// CarefulIfBusy sets Careful if a command may have written since the last scan began, and otherwise Checked.
	CarefulIfBusy bool `cbor:",omitempty"`
}

// A Fetch asks for parts of a scanned state, by path.
type Fetch struct {
	Trees, Files []string `cbor:",omitempty"`
}

// A part is a piece of an item: an op with its content, a file, or an encoded tree.
type part struct {
	Op   *folder.Op `cbor:",omitempty"` // in an item's first part
	Data partData   `cbor:",omitempty"`
	Hole bool       `cbor:",omitempty"` // stands for a full part of zeros
	More bool       `cbor:",omitempty"`
}

// partData is bytes that are decoded into the room that it has already.
type partData []byte

// UnmarshalBinary implements encoding.BinaryUnmarshaler.
func (d *partData) UnmarshalBinary(data []byte) error {
	*d = append((*d)[:0], data...)
	return nil
}

// zeros is never written to.
var zeros [partSize]byte

// An ItemWriter sends items on a stream.
type ItemWriter struct{ Stream *Stream }

// partBuffers spare the guest a garbage collection every few edits.
var partBuffers = sync.Pool{New: func() any { return new([partSize]byte) }}

// Send sends op with all of content, which may be nil. If content fails, the item has no end.
func (w *ItemWriter) Send(op folder.Op, content io.Reader) error {
	next := part{Op: &op}
	if content == nil {
		return w.Stream.Send(next)
	}
	buffer := partBuffers.Get().(*[partSize]byte)
	defer partBuffers.Put(buffer)
	for filled := 0; ; {
		n, err := content.Read(buffer[filled:])
		if err != nil && err != io.EOF {
			return err
		}
		filled += n
		if filled < partSize && err == nil {
			continue
		}
		next.Data, next.More = buffer[:filled], err == nil
		if bytes.Equal(next.Data, zeros[:]) {
			next.Data, next.Hole = nil, true
		}
		if err := w.Stream.Send(next); err != nil || !next.More {
			return err
		}
		next, filled = part{}, 0
	}
}

// ReceiveItem gives the next item to use, and passes over what use leaves of its content. After the
// last item it gives io.EOF.
func ReceiveItem(s *Stream, use func(op folder.Op, content io.Reader) error) error {
	r := itemReader{stream: s}
	if err := r.next(); err != nil {
		return err
	}
	if r.Op == nil {
		return violation("an item with no start")
	}
	if err := use(*r.Op, &r); err != nil {
		return err
	}
	if !r.More {
		return nil
	}
	_, err := io.Copy(io.Discard, io.LimitReader(&r, partSize))
	if err == nil && r.More {
		err = violation("an item is longer than it said")
	}
	return err
}

type itemReader struct {
	stream *Stream
	buffer partData
	part
}

func (r *itemReader) next() error {
	r.part = part{Data: r.buffer[:0]}
	err := r.stream.Recv(&r.part)
	r.buffer = r.Data
	if r.Hole {
		r.Data = zeros[:]
	}
	return err
}

func (r *itemReader) Read(p []byte) (int, error) {
	if len(r.Data) == 0 && r.More {
		if err := r.next(); err != nil {
			return 0, cutShort(err)
		}
		if len(r.Data) == 0 && r.More {
			return 0, violation("an empty part")
		}
	}
	if len(r.Data) == 0 {
		return 0, io.EOF
	}
	n := copy(p, r.Data)
	r.Data = r.Data[n:]
	return n, nil
}

// cutShort turns a clean end of the stream into an error, for a place where more must come.
func cutShort(err error) error {
	if err == io.EOF { //nolint:errorlint // Only an unwrapped EOF is a clean end.
		return violation("the items ended early")
	}
	return err
}

// Scanned is a state of the workspace, whose trees the guest keeps until Close.
type Scanned struct {
	ScanResult
	GuestAhead time.Duration // how far the guest's clock is ahead of this one

	stream   *Stream
	fetching bool
}

// Scan scans the workspace. The result lasts as long as ctx, and the caller must close it.
func Scan(ctx context.Context, s *Session, request ScanRequest) (*Scanned, error) {
	stream, err := FolderScan.Open(ctx, s, request)
	if err != nil {
		return nil, err
	}
	scanned := &Scanned{stream: stream}
	if err := stream.Recv(&scanned.ScanResult); err != nil {
		return nil, errors.Join(cutShort(err), stream.Close())
	}
	if len(scanned.Sent) > MaxSentFiles {
		return nil, errors.Join(violation("%d files that nobody asked for", len(scanned.Sent)), stream.Close())
	}
	scanned.GuestAhead = time.Duration(scanned.Activity.Now - time.Now().UnixNano())
	return scanned, nil
}

// Close releases the state. It can be repeated.
func (s *Scanned) Close() {
	// Between fetches the handler is waiting for the next, and the stream's end is enough to end it.
	s.stream.idle.Store(!s.fetching && len(s.Sent) == 0)
	_ = s.stream.Close()
}

// Trees is [folder.Snapshot.Trees].
func (s *Scanned) Trees(_ context.Context, paths []string, visit func(tree.Tree) error) error {
	decode := func(data []byte) error {
		t, err := tree.Decode(data)
		if err != nil {
			return violation("%.200s", err.Error())
		}
		return visit(t)
	}
	for ; len(paths) > 0 && s.Listings[paths[0]] != nil; paths = paths[1:] {
		if err := decode(s.Listings[paths[0]]); err != nil {
			return err
		}
	}
	if len(paths) == 0 {
		return nil
	}
	if _, err := s.receiveSent(nil, nil); err != nil {
		return err
	}
	return s.fetch(paths, func(some []string) Fetch { return Fetch{Trees: some} }, func(_ string, _ tree.Entry, content io.Reader) error {
		data, err := io.ReadAll(io.LimitReader(content, tree.MaxEncoded+1))
		if err != nil {
			return err
		}
		return decode(data)
	})
}

// Files is [folder.Snapshot.Files].
func (s *Scanned) Files(_ context.Context, paths []string, visit folder.Visitor) error {
	checked := func(path string, e tree.Entry, content io.Reader) error {
		if e.Exists() && (e.Kind != tree.File || e.Size < 0 || e.Mode > 0o7777) {
			return violation("a file that is none")
		}
		return visit(path, e, io.LimitReader(content, e.Size))
	}
	paths, err := s.receiveSent(paths, checked)
	if err != nil {
		return err
	}
	return s.fetch(paths, func(some []string) Fetch { return Fetch{Files: some} }, checked)
}

// receiveSent reads the files that followed the result, which come before the answer to any fetch. It visits each that
// is the next of paths, passes over the others, and returns the paths that are left.
func (s *Scanned) receiveSent(paths []string, visit folder.Visitor) ([]string, error) {
	for ; len(s.Sent) > 0; s.Sent = s.Sent[1:] {
		err := ReceiveItem(s.stream, func(op folder.Op, content io.Reader) error {
			if len(paths) == 0 || paths[0] != s.Sent[0] {
				return nil
			}
			paths = paths[1:]
			return visit(s.Sent[0], op.New, content)
		})
		if err != nil {
			return nil, cutShort(err)
		}
	}
	return paths, nil
}

func (s *Scanned) fetch(paths []string, request func([]string) Fetch, visit folder.Visitor) error {
	for some := range slices.Chunk(paths, fetchPaths) {
		s.fetching = true
		if err := s.stream.Send(request(some)); err != nil {
			return err
		}
		for _, path := range some {
			if err := ReceiveItem(s.stream, func(op folder.Op, content io.Reader) error { return visit(path, op.New, content) }); err != nil {
				return cutShort(err)
			}
		}
		s.fetching = false
	}
	return nil
}

// A FolderEditor is a [folder.Editor] in the guest.
type FolderEditor struct{ items ItemWriter }

// EditFolder starts an edit of the workspace, which lasts as long as ctx. The caller must close it.
func EditFolder(ctx context.Context, s *Session, request EditFolderRequest) (*FolderEditor, error) {
	stream, err := FolderEdit.Open(ctx, s, request)
	if err != nil {
		return nil, err
	}
	return &FolderEditor{ItemWriter{Stream: stream}}, nil
}

// Add queues an op. A failure in the guest may show only at Commit.
func (e *FolderEditor) Add(op folder.Op, content io.Reader) error { return e.items.Send(op, content) }

// Commit makes the changes.
func (e *FolderEditor) Commit() error {
	if err := e.items.Stream.CloseWrite(); err != nil {
		return err
	}
	return e.items.Stream.Wait()
}

// Close gives up an edit that was not committed.
func (e *FolderEditor) Close() { _ = e.items.Stream.Close() }

// FolderSetAside is [folder.SetAside] for the workspace.
const FolderSetAside Method[SetAsideRequest, SetAsideResult] = "folder.set-aside"

// A SetAsideRequest gives the limits to get within.
type SetAsideRequest struct {
	Rules    folder.Rules
	LeaveGit bool
}

// A SetAsideResult says what was moved, and where to.
type SetAsideResult struct {
	Folder string
	Paths  []string // at most MaxHidden
	Count  int      // of all paths
}

// EnvFiles gives the workspace's ignored .env files as they are now. It does not scan: it knows those that
// the last scan saw, and those that the request names or has it search for.
const EnvFiles Method[envfile.Query, []envfile.File] = "folder.env-files"

// Methods that carry the home folder from one environment to the next, as a tar archive.
const (
	// HomePack streams what has been written in the home folder since [HomeUnpack], apart from caches,
	// mounts and the workspace. What the image, the provider and the set-up put there is left out, since the
	// next environment gets its own.
	HomePack StreamMethod[None] = "home.pack"

	// HomeStat describes what [HomePack] would stream now. It reads no file.
	HomeStat Method[None, HomeState] = "home.stat"

	// HomeUnpack takes an archive, which may be no bytes at all. A [HomeUnpacked] answers its end.
	HomeUnpack StreamMethod[HomeUnpackRequest] = "home.unpack"
)

// A HomeState stands for the content of a home folder.
type HomeState struct {
	Stamp string // changes whenever the content does; "" if there is nothing to pack
	Size  int64  // of its files
}

// A HomeUnpackRequest says what to put back. Once it is carried out, the home folder is not in doubt.
type HomeUnpackRequest struct {
	Skip []string // paths to leave as they are, relative to the home folder
	Mend bool     // replace only the files that have lost their content
}

// HomeUnpacked names some of the paths that could not be put back, and some of those that were mended.
type HomeUnpacked struct{ Failed, Mended []string }

// IsToolFolder reports whether programs in a sandbox expect to make files right in a folder, which must
// therefore stay writable even if the workspace lies below it.
func IsToolFolder(dir, home string) bool {
	if dir == "/tmp" || dir == "/var/tmp" || dir == home {
		return true
	}
	name, inHome := strings.CutPrefix(dir, home+"/")
	return inHome && (slices.Contains([]string{"go", ".local/share", ".local/state"}, name) || name[0] == '.' && path.Dir(name) == ".")
}
