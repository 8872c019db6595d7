package gitrepo

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/support/errs"
)

// maxPack bounds the objects that come from a sandbox at once, as packed.
const maxPack = 4 << 30

// revisions is the input for a git command that takes all that tips lead to, and others do not.
func revisions(tips, others []string) io.Reader {
	var input strings.Builder
	input.WriteString(lines(tips))
	for _, other := range others {
		if other != "" {
			input.WriteString("^" + other + "\n")
		}
	}
	return strings.NewReader(input.String())
}

// missing returns those of the objects that neither the project nor the quarantine has.
func (o *objectStore) missing(ctx context.Context, names []string) (missing []string, _ error) {
	headers, err := o.headers(ctx, names)
	for i, h := range headers {
		if h.kind == "" {
			missing = append(missing, names[i])
		}
	}
	return missing, err
}

// fetch brings into the quarantine the objects of tips that the project lacks, from the files of the stored git
// folders. Those files are untrusted, so git first packs them, and only a pack that has passed its checks is used. With
// optional, a tip that no side has is passed over.
func (r *repository) fetch(tips []string, optional bool) error {
	tips, err := r.store.missing(r.Ctx, tips)
	if err != nil || len(tips) == 0 {
		return err
	}
	r.fetched = append(r.fetched, tips...)
	raw := filepath.Join(r.store.quarantine, "unchecked")
	defer os.RemoveAll(raw)
	if err := os.MkdirAll(filepath.Join(raw, "pack"), 0o700); err != nil {
		return err
	}
	packer := r.store.git.with("GIT_OBJECT_DIRECTORY="+raw,
		"GIT_ALTERNATE_OBJECT_DIRECTORIES="+strconv.Quote(r.store.home)+":"+strconv.Quote(r.store.quarantine))

	// Try first with only the files that the sandbox wrote, which is mostly enough. The rest can be large: every pack
	// that the project has since replaced.
	base, project, sandbox := r.At(r.base.dir, "objects"), r.At(r.project.dir, "objects"), r.At(r.sandbox.dir, "objects")
	r.exportObjects(raw, sandbox, project, base)
	if !optional && r.Err == nil {
		if err := r.packAndReceive(packer, raw, tips); !errors.Is(err, errs.Corrupt) {
			return err
		}
	}
	r.exportObjects(raw, sandbox, project)
	r.exportObjects(raw, base, project)
	if optional && r.Err == nil {
		found, err := packer.feed(r.Ctx, revisions(tips, nil), "cat-file", "--batch-check=%(objectname)")
		if err != nil {
			return err
		}
		tips = slices.DeleteFunc(strings.Split(found, "\n"), func(line string) bool { return !isObjectName(line) })
	}
	if r.Err != nil || len(tips) == 0 {
		return r.Err
	}
	return r.packAndReceive(packer, raw, tips)
}

// isObjectFile reports whether a path in a folder of objects is a loose object, a pack or its index.
func isObjectFile(path string) bool {
	dir, name := tree.Split(path)
	if dir == "pack" {
		return strings.HasSuffix(name, ".pack") || strings.HasSuffix(name, ".idx")
	}
	return len(dir) == 2 && isObjectName(dir+name)
}

// exportObjects writes the files of a stored folder of objects that the others lack.
func (r *repository) exportObjects(to string, objects tree.Entry, others ...tree.Entry) {
	r.Diff(others[len(others)-1], objects, func(d tree.Delta) bool {
		if d.New.Kind == tree.File && isObjectFile(d.Path) && !slices.ContainsFunc(others, func(o tree.Entry) bool { return r.At(o, d.Path).Exists() }) {
			r.export(filepath.Join(to, d.Path), d.New)
		}
		return d.New.Kind == tree.Dir && !strings.Contains(d.Path, "/")
	})
}

func (r *repository) packAndReceive(packer git, raw string, tips []string) error {
	name, err := packer.feed(r.Ctx, revisions(tips, r.project.objects()), packObjects(filepath.Join(raw, "out"))...)
	if err != nil {
		return failedChecks(err)
	}
	pack, err := os.Open(filepath.Join(raw, "out-"+name+".pack"))
	if err != nil {
		return err
	}
	defer pack.Close()
	return r.store.receive(r.Ctx, pack, tips)
}

// packObjects is the command that writes one pack of [revisions], and prints its name.
func packObjects(prefix string) []string {
	return []string{"pack-objects", "--max-pack-size=1024g", "-q", "--revs", "--missing=allow-any", "--delta-base-offset", prefix}
}

// receive checks a pack into the quarantine, and that it holds all that tips need. It hands the pack to
// index-pack itself, because a fetch from a bundle skips the object checks before git 2.46.
func (o *objectStore) receive(ctx context.Context, pack io.Reader, tips []string) error {
	limited := &io.LimitedReader{R: pack, N: maxPack}
	_, err := o.git.feed(ctx, limited, "index-pack", "--stdin", "--strict")
	if limited.N == 0 {
		return errs.LimitExceeded.Errorf("the sandbox's commits take more than %d GiB", maxPack>>30)
	}
	if err == nil {
		_, err = o.git.feed(ctx, revisions(tips, nil), "rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin", "--not", "--all", "--")
	}
	return failedChecks(err)
}

func failedChecks(err error) error {
	if refused(err) {
		return errs.Corrupt.Errorf("the sandbox's commits fail git's checks; run `git fsck --strict` in it: %w", err)
	}
	return err
}

// pack packs what tips need beyond the project's refs. It returns the pack's files, its index last.
func (r *repository) pack(tips []string) []string {
	prefix := filepath.Join(r.store.quarantine, "outgoing", "pack")
	r.Fail(os.MkdirAll(filepath.Dir(prefix), 0o700))
	name := r.feed(revisions(tips, r.project.objects()), append(packObjects(prefix), "--non-empty")...)
	if name == "" {
		return nil
	}
	return []string{prefix + "-" + name + ".pack", prefix + "-" + name + ".idx"}
}

// incomingFile is where a file is written before it gets its place in a git folder of the project. Only one
// apply runs at a time, and git's own clean-up knows the prefix.
const incomingFile = "tmp_sandbox-mcp"

// removeUnfinished removes what an interrupted [Sides.Publish] left in a folder of objects.
func removeUnfinished(objects string) {
	_ = os.Remove(filepath.Join(objects, incomingFile))
	files, _ := os.ReadDir(filepath.Join(objects, "pack"))
	for _, file := range files {
		if pack, isIndex := strings.CutSuffix(filepath.Join(objects, "pack", file.Name()), ".idx"); isIndex && strings.HasPrefix(file.Name(), "pack-") {
			if _, err := os.Lstat(pack + ".pack"); errors.Is(err, os.ErrNotExist) {
				_ = os.Remove(pack + ".idx") // So would git gc.
			}
		}
	}
}

// install writes a file into the project's git folder, whole and durably, unless it is there.
func (o *objectStore) install(path string, open func() (io.ReadCloser, error)) error {
	if _, err := os.Lstat(path); err == nil {
		return nil
	}
	content, err := open()
	if err != nil {
		return err
	}
	defer content.Close()
	temp := filepath.Join(o.home, incomingFile)
	_ = os.Remove(temp) // A killed apply may have left one.
	file, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	defer os.Remove(temp)
	_, err = io.Copy(file, content)
	if err := errors.Join(err, file.Sync(), file.Close(), os.MkdirAll(filepath.Dir(path), 0o777)); err != nil {
		return err
	}
	if err := os.Rename(temp, path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Publish gives the project the objects and the LFS content of the landings. No ref or index changes.
func (s *Sides) Publish(landings []Landing) error {
	for _, l := range landings {
		r := l.repository
		for _, hash := range l.lfsContent {
			path := filepath.Join(filepath.Dir(r.store.home), lfsPath(hash))
			s.Fail(r.store.install(path, func() (io.ReadCloser, error) { return s.Objects.OpenBlob(s.Ctx, hash) }))
		}
		// The .idx goes before the .pack. After a crash an .idx alone is known to be garbage, while a .pack alone may
		// be one that git is just adding.
		for _, file := range slices.Backward(r.pack(append(slices.Clone(l.staged), l.New))) {
			path := filepath.Join(r.store.home, "pack", filepath.Base(file))
			if s.Err == nil {
				s.Fail(r.store.install(path, func() (io.ReadCloser, error) { return os.Open(file) }))
			}
		}
	}
	return s.Err
}

// maxPointer is the size of the largest file that LFS takes for a pointer.
const maxPointer = 1024

func lfsPath(content tree.Hash) string {
	name := content.String()
	return "lfs/objects/" + name[:2] + "/" + name[2:4] + "/" + name
}

// lfsContent returns the hash of the content that a blob stands for, if it is an LFS pointer. LFS and the
// store both name content by its SHA-256.
func (r *repository) lfsContent(blob tree.Entry) (content tree.Hash, ok bool) {
	const shortest = 100
	if blob.Kind != tree.File || blob.Size < shortest || blob.Size > maxPointer || r.Err != nil {
		return content, false
	}
	data, err := r.store.read(r.Ctx, "blob", r.store.name(blob.Hash))
	r.Fail(err)
	rest, isPointer := strings.CutPrefix(string(data), "version https://git-lfs.github.com/spec/v1\n")
	_, rest, _ = strings.Cut(rest, "oid sha256:")
	name, _, _ := strings.Cut(rest, "\n")
	return content, isPointer && content.UnmarshalText([]byte(name)) == nil
}
