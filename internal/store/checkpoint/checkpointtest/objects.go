package checkpointtest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing/iotest"

	"golang.org/x/sync/errgroup"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

func objectCases() map[string]func(*fixture) {
	return map[string]func(*fixture){
		"blobs of every size":          blobsOfEverySize,
		"a batch is all or nothing":    batchIsAllOrNothing,
		"a failed stream stores none":  failedStream,
		"illegal trees are refused":    illegalTrees,
		"any legal name survives":      legalNames,
		"parallel puts":                parallelPuts,
		"kinds of object do not mix":   kindsDoNotMix,
		"a cancelled call stores none": cancelledCall,
	}
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func (f *fixture) hasBlob(b checkpoint.Batch, hash tree.Hash) bool {
	_, ok, err := b.HasBlob(f.ctx, hash)
	f.NoError(err)
	return ok
}

func blobsOfEverySize(f *fixture) {
	b := f.begin()
	var contents [][]byte
	for i, size := range []int{0, 1, 127, 128, 256<<10 - 1, 256 << 10, 256<<10 + 1, 1<<20 + 5} {
		contents = append(contents, noise(byte(i), size), bytes.Repeat([]byte{byte(i)}, size))
	}
	for _, content := range append(contents, contents...) {
		hash, size, err := b.PutBlob(f.ctx, iotest.DataErrReader(bytes.NewReader(content)))
		f.NoError(err)
		f.Equal(tree.Sum(content), hash)
		f.EqualValues(len(content), size)
	}
	check := func(from checkpoint.Batch) {
		for _, content := range contents {
			size, ok, err := from.HasBlob(f.ctx, tree.Sum(content))
			f.NoError(err)
			f.True(ok)
			f.EqualValues(len(content), size)
			f.True(bytes.Equal(content, f.blob(from, tree.Sum(content))))
		}
		f.NoError(from.CheckBlob(f.ctx, tree.Sum(contents[3])))
	}
	check(b)
	early := must(b.OpenBlob(f.ctx, tree.Sum(contents[14])))(f)
	defer early.Close()
	f.NoError(b.Commit(f.ctx))
	f.True(bytes.Equal(contents[14], must(io.ReadAll(early))(f)), "a reader outlives the commit")
	f.store = f.other()
	check(f.begin())
}

func batchIsAllOrNothing(f *fixture) {
	b := f.begin()
	data := []byte("first")
	first := must(b.PutBytes(f.ctx, data))(f)
	clear(data)
	f.ErrorIs(f.store.CheckBlob(f.ctx, first), errs.Corrupt)
	f.NoError(b.Commit(f.ctx))
	kept := f.put(b, files{"a/b": "kept"})
	f.NoError(b.Commit(f.ctx))
	dropped := f.put(b, files{"a/b": string(noise(1, 2<<20))})
	f.True(must(b.HasTree(f.ctx, dropped))(f))
	f.NoError(b.Close())
	f.NoError(b.Close())
	f.Error(b.Commit(f.ctx))

	f.Equal("first", string(f.blob(f.store, first)))
	f.Equal(files{"a/b": "kept"}, f.read(f.store, kept))
	f.ErrorIs(second(f.store.Tree(f.ctx, dropped)), errs.Corrupt)
	b = f.begin()
	f.True(must(b.HasTree(f.ctx, kept))(f))
	f.True(must(b.HasTree(f.ctx, tree.Empty))(f))
	f.False(must(b.HasTree(f.ctx, dropped))(f))
}

func failedStream(f *fixture) {
	b := f.begin()
	before := must(b.PutBytes(f.ctx, []byte("before")))(f)
	for _, size := range []int{10, 2 << 20} {
		part := noise(2, size)
		_, _, err := b.PutBlob(f.ctx, io.MultiReader(bytes.NewReader(part), iotest.ErrReader(io.ErrUnexpectedEOF)))
		f.ErrorIs(err, io.ErrUnexpectedEOF)
		f.False(f.hasBlob(b, tree.Sum(part)))
	}
	after := must(b.PutBytes(f.ctx, []byte("after")))(f)
	f.NoError(b.Commit(f.ctx))
	f.Equal("before", string(f.blob(f.store, before)))
	f.Equal("after", string(f.blob(f.store, after)))
}

func illegalTrees(f *fixture) {
	b := f.begin()
	file := func(name string) tree.Entry { return tree.Entry{Name: name, Kind: tree.File} }
	for _, t := range []tree.Tree{
		{file("")}, {file(".")}, {file("..")}, {file("/a")}, {file("a/b")}, {file("a\x00")}, {file(strings.Repeat("a", tree.MaxName+1))},
		{file("a"), file("a")}, {file("b"), file("a")},
		{file("a"), {Name: "a", Kind: tree.Dir, Hash: tree.Empty}}, // would let a path lie beneath a file
		{{Name: "a", Kind: tree.File, Size: -1}}, {{Name: "a", Kind: tree.Link}}, {{Name: "a"}},
	} {
		f.ErrorIs(second(b.PutTree(f.ctx, t)), checkpoint.ErrInvalidEntry, "%v", t)
	}
}

func legalNames(f *fixture) {
	content := files{}
	for i, name := range []string{"\xff\xfe", "new\nline", `back\slash`, " ", "...", "-rf", "é", "e\u0301", "A", "a", "C:", strings.Repeat("n", 255)} {
		content[name+"/"+name] = strconv.Itoa(i)
	}
	c := f.add("t", "a", content)
	f.Equal(content, f.read(f.other(), c.Root))
}

func parallelPuts(f *fixture) {
	const count = 1500
	content := func(i int) []byte { return fmt.Appendf(nil, "%0*d", 1+i%700, i) }
	// The second round meets a store that has half of it.
	for _, step := range []int{2, 1} {
		b := f.begin()
		var group errgroup.Group
		for range 3 {
			group.Go(func() (err error) {
				for i := 0; i < count && err == nil; i += step {
					_, err = b.PutBytes(f.ctx, content(i))
				}
				return err
			})
		}
		f.NoError(group.Wait())
		f.NoError(b.Commit(f.ctx))
		for i := range count {
			f.Equal(i%step == 0, f.hasBlob(b, tree.Sum(content(i))))
		}
	}
	for i := 0; i < count; i += 37 {
		f.Equal(content(i), f.blob(f.store, tree.Sum(content(i))))
	}
}

func kindsDoNotMix(f *fixture) {
	b := f.begin()
	t := tree.Tree{{Name: "l", Kind: tree.Link, Target: "../x", MTime: -5}}
	hash := must(b.PutBytes(f.ctx, t.Encode()))(f)
	f.NoError(b.Commit(f.ctx))
	f.False(must(b.HasTree(f.ctx, hash))(f))
	f.ErrorIs(second(b.Tree(f.ctx, hash)), errs.Corrupt)
	f.Equal(hash, must(b.PutTree(f.ctx, t))(f))
	t[0].Target = "changed"
	f.NoError(b.Commit(f.ctx))
	f.Equal("../x", must(f.store.Tree(f.ctx, hash))(f)[0].Target)
}

func cancelledCall(f *fixture) {
	b := f.begin()
	c := f.next("t", "a")
	c.Root = f.put(b, files{"a": "1"})
	ended, cancel := context.WithCancel(f.ctx)
	cancel()
	f.refused(context.Canceled, func() error { return f.store.Append(ended, c, "", f.lease("t"), b) })
	f.NoError(f.store.Append(f.ctx, c, "", f.lease("t"), b))
}
