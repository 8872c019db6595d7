package wire

import (
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/delta"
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
	// MaxRemoteListings takes its place across a network, for a scan with SendChanged.
	MaxRemoteListings = 2 << 20
	// MaxSentFiles is how many files may follow a scan's result unasked.
	MaxSentFiles = 128
	// MaxSentBytes bounds their content. It fits a stream's window, so the guest never waits for a host that has not
	// read them yet.
	MaxSentBytes = 128 << 10

	fetchPaths = 8192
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

	// FirstCopy, if set, is for an empty workspace: see [folder.Editor.FirstCopy]. The guest then scans it with these
	// rules and refreshes git's indexes, which [FolderPending] waits for.
	FirstCopy *folder.Rules `cbor:",omitempty"`

	// CarefulIfBusy sets Careful if a command may have written since the last scan began, and otherwise Checked.
	CarefulIfBusy bool `cbor:",omitempty"`
}

// A Fetch asks for parts of a scanned state, by path.
type Fetch struct {
	Trees, Files []string `cbor:",omitempty"`
	// Basis describes content that the host has, which the files may be copied from.
	Basis delta.Signature `cbor:",omitempty"`
}

// Scanned is a state of the workspace, whose trees the guest keeps until Close.
type Scanned struct {
	ScanResult
	GuestAhead time.Duration // how far the guest's clock is ahead of this one
	Remote     bool          // see [Session.Remote]

	stream   *Stream
	fetching bool
	known    delta.Signature
	basis    io.ReaderAt
}

// SetBasis offers content that the host has to the fetches from now on. Known is its signature.
func (s *Scanned) SetBasis(known delta.Signature, basis io.ReaderAt) { s.known, s.basis = known, basis }

// Scan scans the workspace. The result lasts as long as ctx, and the caller must close it.
func Scan(ctx context.Context, s *Session, request ScanRequest) (*Scanned, error) {
	stream, err := FolderScan.Open(ctx, s, request)
	if err != nil {
		return nil, err
	}
	return receiveScan(stream, s.Remote())
}

func receiveScan(stream *Stream, remote bool) (*Scanned, error) {
	scanned := &Scanned{Remote: remote, stream: stream}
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
	return s.fetch(paths, func(some []string) Fetch { return Fetch{Files: some, Basis: s.known} }, checked)
}

// receiveSent reads the files that followed the result, which come before the answer to any fetch. It visits each that
// is the next of paths, passes over the others, and returns the paths that are left.
func (s *Scanned) receiveSent(paths []string, visit folder.Visitor) ([]string, error) {
	for ; len(s.Sent) > 0; s.Sent = s.Sent[1:] {
		err := receiveItem(s.stream, nil, func(op folder.Op, content *itemReader) error {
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
			if err := receiveItem(s.stream, s.basis, func(op folder.Op, content *itemReader) error { return visit(path, op.New, content) }); err != nil {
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

// AddCopy is Add for a file whose content the workspace has at a path. See [folder.Editor.AddFrom].
func (e *FolderEditor) AddCopy(op folder.Op, from string) error {
	return e.items.Stream.Send(part{Op: &op, Basis: from, Copy: &delta.Span{Size: op.New.Size}})
}

// AddDelta is Add for a file that replaces one with a known signature. See [folder.Editor.AddFrom].
func (e *FolderEditor) AddDelta(op folder.Op, content io.Reader, known delta.Signature) error {
	return e.items.SendDelta(op, content, op.Path, known.Index())
}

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
