package guest

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/guest/wire"
)

const (
	// homeMarkFile is written in the state folder once the sandbox is set up. What changed in the home folder before
	// then is generated for each environment, and so is not saved.
	homeMarkFile = "home-mark"
	// homeDoubtFile exists in the state folder from a possible power cut until the home folder has been repaired.
	homeDoubtFile = "home-in-doubt"
	// maybeGenerated is a PAX record on the entries of a home folder that had no mark. Such an entry is unpacked only
	// where no file exists.
	maybeGenerated = "SANDBOX.maybe-generated"

	homeBuffer = 256 << 10
	// maxReported is how many paths the result of an unpacking names.
	maxReported = 20
)

// homeCaches are the usual caches that have no CACHEDIR.TAG.
func homeCaches() []string {
	return []string{
		".cache", ".npm/_cacache", ".npm/_npx", ".local/share/pnpm/store", ".yarn/berry/cache", ".bun/install/cache",
		".cargo/registry", ".cargo/git", "go/pkg", ".m2/repository", ".gradle/caches", ".gradle/wrapper", ".nuget/packages",
	}
}

func handleHome(mux *wire.Mux, root, state string) {
	mark := filepath.Join(state, homeMarkFile)
	// The home folder needs its own record of the doubt, because checking the workspace records the new epoch, and that
	// may come first.
	if same, err := folder.EpochOf(root).Recorded(state); !same && !errors.Is(err, fs.ErrNotExist) {
		_ = os.WriteFile(filepath.Join(state, homeDoubtFile), nil, 0o600) // On a full disk commands must still run.
	}
	wire.HomePack.Handle(mux, func(_ context.Context, _ wire.None, stream *wire.Stream) error {
		out := bufio.NewWriterSize(stream, homeBuffer)
		if err := findHome(os.Getenv("HOME"), root, state).pack(out, changeTime(mark)); err != nil {
			return err
		}
		return out.Flush()
	})
	wire.HomeStat.Handle(mux, func(context.Context, wire.None) (wire.HomeState, error) {
		return findHome(os.Getenv("HOME"), root, state).stat(changeTime(mark))
	})
	wire.HomeUnpack.Handle(mux, func(_ context.Context, request wire.HomeUnpackRequest, stream *wire.Stream) error {
		in := bufio.NewReader(stream)
		var (
			result wire.HomeUnpacked
			err    error
		)
		if !request.Mend {
			err = os.WriteFile(mark, nil, 0o600)
		}
		switch _, none := in.Peek(1); {
		case err != nil || none != nil:
		case request.Mend:
			result.Mended, err = findHome(os.Getenv("HOME"), root, state).mend(in, request.Skip)
		default:
			result.Failed, err = findHome(os.Getenv("HOME"), root, state).unpack(in, request.Skip)
		}
		// The host asks for the result only once it has sent all.
		if _, errRest := io.Copy(io.Discard, in); err != nil || errRest != nil {
			return errors.Join(err, errRest)
		}
		_ = os.Remove(filepath.Join(state, homeDoubtFile)) // If it stays, the home folder is checked again.
		return stream.Send(result)
	})
}

func homeInDoubt(state string) bool { return changeTime(filepath.Join(state, homeDoubtFile)) != 0 }

// changeTime is 0 for a path that does not exist.
func changeTime(path string) int64 {
	var st unix.Stat_t
	if unix.Lstat(path, &st) != nil {
		return 0
	}
	return st.Ctim.Nano()
}

// A home is the sandbox's home folder. Its path is "" if the sandbox has none of its own.
type home struct {
	path     string
	excluded []string // absolute paths that are no part of it, though they may lie in it
}

func findHome(dir, root, state string) home {
	workspace, _ := filepath.EvalSymlinks(root) // One that is gone holds nothing.
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil || !filepath.IsAbs(dir) || dir == "/" || workspace != "" && tree.Within(dir, workspace) {
		return home{}
	}
	return home{dir, append(mountPoints(), workspace, state)}
}

// mountPoints reads the mount table. Comparing device numbers would miss a bind mount, which has that of its source.
func mountPoints() (paths []string) {
	const field = 4
	table, _ := os.ReadFile("/proc/self/mountinfo") // Only Linux has it, and only there are sandboxes given mounts.
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	for line := range strings.Lines(string(table)) {
		if fields := strings.Split(line, " "); len(fields) > field {
			paths = append(paths, unescape.Replace(fields[field]))
		}
	}
	return paths
}

// pack writes what changed at or after since, each entry after the folders that lead to it.
func (h home) pack(to io.Writer, since int64) error {
	if h.path == "" {
		return nil
	}
	p := packer{home: h, out: tar.NewWriter(to), since: since}
	if err := p.folder(""); err != nil {
		return err
	}
	return p.out.Close()
}

// stat describes what pack would write.
func (h home) stat(since int64) (wire.HomeState, error) {
	if h.path == "" {
		return wire.HomeState{}, nil
	}
	sum := sha256.New()
	p := packer{home: h, out: tar.NewWriter(sum), since: since, outline: true}
	if err := p.folder(""); err != nil || !p.wrote {
		return wire.HomeState{}, err
	}
	return wire.HomeState{Stamp: hex.EncodeToString(sum.Sum(nil)), Size: p.size}, nil
}

type packer struct {
	home
	out     *tar.Writer
	since   int64
	waiting []*tar.Header // the enclosing folders, which are written only once something in them is
	wrote   bool

	outline bool  // write each file's change time in place of its content
	size    int64 // of the files in an outline
}

// skippable reports whether an error is about a path that has gone, or that commands cannot read either.
func skippable(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission)
}

func (p *packer) folder(dir string) error {
	entries, err := os.ReadDir(filepath.Join(p.path, dir))
	if err != nil && !skippable(err) {
		return err
	}
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	if dir != "" && folder.IsCache(filepath.Join(p.path, dir), names) {
		return nil
	}
	for _, name := range names {
		if err := p.entry(path.Join(dir, name)); err != nil && !skippable(err) {
			return err
		}
	}
	return nil
}

func (p *packer) entry(name string) error {
	full := filepath.Join(p.path, name)
	if slices.Contains(p.excluded, full) || slices.Contains(homeCaches(), name) {
		return nil
	}
	info, err := os.Lstat(full)
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	if p.since == 0 {
		header.PAXRecords = map[string]string{maybeGenerated: "1"}
	}
	changedAt := changeTime(full)
	changed := changedAt >= p.since
	switch {
	case info.IsDir():
		if p.outline {
			header.ModTime = time.Time{} // A cache or a temporary file changes it too.
		}
		header.Typeflag, p.waiting = tar.TypeDir, append(p.waiting, header)
		// Making a cache in a folder changes the folder's time too, so its own time counts only if it is empty.
		if err = p.folder(name); err == nil && changed && isEmpty(full) {
			err = p.write(nil)
		}
		p.waiting = p.waiting[:max(len(p.waiting)-1, 0)]
		return err
	case changed && info.Mode().IsRegular() && p.outline:
		header.Typeflag, header.ChangeTime = tar.TypeReg, time.Unix(0, changedAt)
		p.size += info.Size()
		return p.write(header)
	case changed && info.Mode().IsRegular():
		return p.file(full, header)
	case changed && info.Mode().Type() == fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(full); err != nil {
			return err
		}
		return p.write(header)
	}
	return nil
}

func isEmpty(dir string) bool {
	entries, err := os.ReadDir(dir)
	return err == nil && len(entries) == 0
}

// write writes the waiting folders, and then header unless it is nil.
func (p *packer) write(header *tar.Header) error {
	for _, h := range append(p.waiting, header) {
		if h == nil {
			continue
		}
		if err := p.out.WriteHeader(h); err != nil {
			return err
		}
	}
	p.waiting, p.wrote = nil, true
	return nil
}

func (p *packer) file(full string, header *tar.Header) error {
	file, err := os.OpenFile(full, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	if err := p.write(header); err != nil {
		return err
	}
	if _, err = io.CopyN(p.out, file, header.Size); errors.Is(err, io.EOF) {
		return fmt.Errorf("~/%s shrank while it was saved; call again", header.Name)
	}
	return err
}

// unpack puts an archive's entries in place, and names those for which that failed. It writes only into folders that it
// has made or has checked not to be links, so a link cannot lead it into the workspace.
func (h home) unpack(from io.Reader, skip []string) (failed []string, _ error) {
	if h.path == "" {
		return []string{"."}, nil
	}
	in, ready := tar.NewReader(from), map[string]bool{".": true}
	var folders []*tar.Header
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return failed, err
		}
		name, full := header.Name, filepath.Join(h.path, header.Name)
		if !tree.ValidPath(name) || !ready[path.Dir(name)] || slices.Contains(skip, name) {
			continue
		}
		made, err := h.put(full, header, in)
		switch {
		case errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT):
			return failed, err
		case err != nil:
			failed = append(failed, name)[:min(len(failed)+1, maxReported)]
		case header.Typeflag == tar.TypeDir:
			ready[name] = true
			if made {
				folders = append(folders, header)
			}
		}
	}
	// Modes come last, because a read-only folder could not be filled.
	for _, header := range slices.Backward(folders) {
		_ = os.Chmod(filepath.Join(h.path, header.Name), fs.FileMode(header.Mode).Perm()) // It stays private to its owner.
	}
	return failed, nil
}

// mend restores the files that have lost their content, and names some of them. It does not restore a missing file,
// which was more likely deleted than lost. Like unpack, it follows no link.
func (h home) mend(from io.Reader, skip []string) (mended []string, _ error) {
	in, ready := tar.NewReader(from), map[string]bool{".": h.path != ""}
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return mended, nil
		}
		if err != nil {
			return mended, err
		}
		name, full := header.Name, filepath.Join(h.path, header.Name)
		if !tree.ValidPath(name) || !ready[path.Dir(name)] || slices.Contains(skip, name) || slices.Contains(h.excluded, full) {
			continue
		}
		found, err := os.Lstat(full)
		ready[name] = err == nil && found.IsDir()
		if err != nil || !lostContent(full, found, header) {
			continue
		}
		// Replace the file with a rename: if a crash left it missing, it would not be restored again.
		temporary := full + ".sandbox-mcp-tmp"
		header.PAXRecords = nil
		if _, err = h.put(temporary, header, in); err == nil {
			err = os.Rename(temporary, full)
		}
		if err != nil {
			_ = os.Remove(temporary) // The first error is the one to report.
		}
		switch {
		case err == nil:
			mended = append(mended, name)[:min(len(mended)+1, maxReported)]
		case !skippable(err):
			return mended, err
		}
	}
}

// lostContent reports whether a file looks as a power cut leaves one: cut short with its time unchanged, empty, or all zeros.
func lostContent(full string, found fs.FileInfo, saved *tar.Header) bool {
	if !found.Mode().IsRegular() || saved.Typeflag != tar.TypeReg || saved.Size == 0 {
		return false
	}
	if found.Size() < saved.Size && found.ModTime().Equal(saved.ModTime) {
		return true
	}
	file, err := os.OpenFile(full, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	for in := bufio.NewReader(file); ; {
		if b, err := in.ReadByte(); err != nil || b != 0 {
			return errors.Is(err, io.EOF)
		}
	}
}

// put makes one entry, and reports whether it did. An existing folder stays as it is.
func (h home) put(full string, header *tar.Header, content io.Reader) (bool, error) {
	old, err := os.Lstat(full)
	exists, isDir := err == nil, header.Typeflag == tar.TypeDir
	switch {
	case slices.Contains(h.excluded, full) || exists && old.IsDir() != isDir:
		return false, fs.ErrExist
	case exists && (isDir || header.PAXRecords[maybeGenerated] != ""):
		return false, nil
	case isDir:
		return true, os.Mkdir(full, 0o700)
	case exists:
		if err := os.Remove(full); err != nil {
			return false, err
		}
	}
	if header.Typeflag == tar.TypeSymlink {
		return true, os.Symlink(header.Linkname, full)
	}
	file, err := os.OpenFile(full, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return false, err
	}
	_, err = io.Copy(file, content)
	return true, errors.Join(err, file.Chmod(fs.FileMode(header.Mode).Perm()), file.Close(), os.Chtimes(full, header.ModTime, header.ModTime))
}
