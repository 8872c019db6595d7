package checkpointtest

import (
	"slices"
	"strings"
	"time"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

func historyCases() map[string]func(*fixture) {
	return map[string]func(*fixture){
		"unknown things are none":     unknownThings,
		"values are kept and copied":  valuesAreKeptAndCopied,
		"orders":                      orders,
		"append refuses in order":     appendRefusesInOrder,
		"append refuses bad entries":  appendRefusesBadEntries,
		"delete head":                 deleteHead,
		"delete history":              deleteHistory,
		"references":                  references,
		"fork":                        fork,
		"pins":                        pins,
		"tenants are invisible apart": tenants,
	}
}

func unknownThings(f *fixture) {
	f.Nil(must(f.store.Get(f.ctx, "x"))(f))
	f.Nil(must(f.store.Head(f.ctx, "t"))(f))
	f.Nil(must(f.store.Labelled(f.ctx, "t", "x"))(f))
	f.Empty(must(f.store.List(f.ctx, "t"))(f))
	f.Empty(must(f.store.Recent(f.ctx, "t", 5))(f))
	f.Empty(must(f.store.Pinned(f.ctx, "x"))(f))
	f.Empty(must(f.store.BlobReferences(f.ctx))(f))
	f.lease("t")
	f.Nil(must(f.store.Head(f.ctx, "t"))(f))
}

func (f *fixture) artifact(content string) checkpoint.Artifact {
	b := f.begin()
	defer b.Close()
	hash := must(b.PutBytes(f.ctx, []byte(content)))(f)
	f.NoError(b.Commit(f.ctx))
	return checkpoint.Artifact{ID: "1", Name: "log\xff", MediaType: "text/plain", Size: int64(len(content)), BlobKey: checkpoint.ArtifactKey(hash)}
}

func valuesAreKeptAndCopied(f *fixture) {
	const odd = "a\x00\xff\n'?é"
	first := f.add(odd, "a", files{"a": "1"})
	given := f.add(odd, "é\x00😀", files{"a": "2"}, func(c *checkpoint.Checkpoint) {
		c.CreatedAt = c.CreatedAt.Add(time.Nanosecond).In(time.FixedZone("east", 3600))
		c.Reason, c.Base, c.Minor, c.AutoPullPaused, c.Undo = checkpoint.Restore, first.Root, true, true, "a"
		c.Rewound, c.Background, c.Shared, c.Edited, c.ParentPruned = "a", []string{odd}, true, []string{odd}, true
		c.Label, c.Author, c.Summary = strings.Repeat(odd, 2000), odd, odd
		c.Conversation = []checkpoint.Message{{Role: "tool", Content: odd}, {}}
		c.Artifacts = []checkpoint.Artifact{f.artifact("x")}
	})
	want := given
	want.CreatedAt, want.Conversation, want.Artifacts = given.CreatedAt.UTC(), slices.Clone(given.Conversation), slices.Clone(given.Artifacts)
	spoil := func(c *checkpoint.Checkpoint) { c.Label, c.Conversation[0].Content, c.Artifacts[0].Name = "", "", "" }
	spoil(&given)
	for _, s := range []checkpoint.Store{f.store, f.store, f.other()} {
		for _, got := range []*checkpoint.Checkpoint{
			must(s.Get(f.ctx, want.ID))(f), must(s.Head(f.ctx, odd))(f), must(s.Labelled(f.ctx, odd, want.Label))(f),
			&must(s.List(f.ctx, odd))(f)[1], &must(s.Recent(f.ctx, odd, 1))(f)[0],
		} {
			f.Equal(want, *got)
			spoil(got)
		}
	}
}

func orders(f *fixture) {
	label := func(c *checkpoint.Checkpoint) { c.Label = "v" }
	f.add("t", "😀", nil, label)
	f.add("t", "a", nil)
	f.add("t", "é", nil)
	f.add("t", "z", nil, label, func(c *checkpoint.Checkpoint) { c.CreatedAt = c.CreatedAt.Add(-1) })
	f.add("t", "B", nil)
	f.add("u", "other", nil, label)
	f.Equal([]string{"z", "B", "a", "é", "😀"}, f.ids("t"))
	f.Equal([]string{"B", "z", "é"}, ids(must(f.store.Recent(f.ctx, "t", 3))(f)))
	f.Len(must(f.store.Recent(f.ctx, "t", 99))(f), 5)
	f.Empty(must(f.store.Recent(f.ctx, "t", -1))(f))
	var walked []checkpoint.Checkpoint
	f.NoError(f.store.Walk(f.ctx, "t", 3, func(c checkpoint.Checkpoint) bool { walked = append(walked, c); return c.ID != "z" }))
	f.Equal([]string{"B", "z"}, ids(walked))
	f.Equal("z", must(f.store.Labelled(f.ctx, "t", "v"))(f).ID)
	f.Nil(must(f.store.Labelled(f.ctx, "t", ""))(f))
}

// appendRefusesInOrder starts with everything wrong, and mends one thing at a time.
func appendRefusesInOrder(f *fixture) {
	f.add("t", "head", files{"a": "1"})
	f.add("u", "taken", nil)
	b := f.begin()
	root := f.put(b, files{"b": "2"})
	c := checkpoint.Checkpoint{History: "t", Parent: "wrong", Reason: checkpoint.Named, Root: tree.Sum(nil)}
	expected, lease := "stale", f.lease("u")
	for _, step := range []struct {
		want checkpoint.Code
		mend func()
	}{
		{checkpoint.ErrInvalidID, func() { c.ID = "\xed\xa0\x80" }},
		{checkpoint.ErrInvalidID, func() { c.ID = "taken" }},
		{checkpoint.ErrInvalidEntry, func() { c.CreatedAt = f.now() }},
		{checkpoint.ErrInvalidEntry, func() { c.Root = root }},
		{checkpoint.ErrWriterLost, func() { lease = nil }},
		{checkpoint.ErrWriterLost, func() { lease = f.lease("t") }},
		{checkpoint.ErrDuplicateID, func() { c.ID = "new" }},
		{checkpoint.ErrStaleHead, func() { expected = "" }},
		{checkpoint.ErrStaleHead, func() { expected = "head" }},
		{checkpoint.ErrParentMismatch, func() { c.Parent = "head" }},
	} {
		f.refused(step.want, func() error { return f.store.Append(f.ctx, c, expected, lease, b) })
		f.ErrorIs(second(f.store.Tree(f.ctx, root)), errs.Corrupt, "a refusal commits nothing")
		f.True(strings.HasPrefix(string(step.want), "SANDBOX_SNAPSHOT_"))
		step.mend()
	}
	f.NoError(f.store.Append(f.ctx, c, expected, lease, b))
	f.Equal("new", f.head("t"))
	f.Equal(files{"b": "2"}, f.read(f.other(), root))
}

func appendRefusesBadEntries(f *fixture) {
	good := f.artifact("x")
	digits := strings.TrimPrefix(good.BlobKey, "sandbox-artifacts/sha256/")
	key := func(key string) change { return func(c *checkpoint.Checkpoint) { c.Artifacts[0].BlobKey = key } }
	for _, spoil := range []change{
		key(""), key(digits), key("sandbox-files/sha256/" + digits), key(good.BlobKey + "0"), key(good.BlobKey[:len(good.BlobKey)-2]),
		key("sandbox-artifacts/sha256/" + strings.ToUpper(digits)), key(checkpoint.ArtifactKey(tree.Sum(nil))),
		func(c *checkpoint.Checkpoint) { c.Artifacts[0].Size = -1 },
		func(c *checkpoint.Checkpoint) { c.CreatedAt = time.Unix(-1, 0) },
		func(c *checkpoint.Checkpoint) { c.CreatedAt = c.CreatedAt.AddDate(1000, 0, 0) },
		func(c *checkpoint.Checkpoint) { c.Reason = "whim" },
		func(c *checkpoint.Checkpoint) { c.Root = tree.Hash{} },
		func(c *checkpoint.Checkpoint) { c.Base = tree.Sum([]byte("x")) },
	} {
		c := f.next("t", "a")
		c.Artifacts = []checkpoint.Artifact{good}
		spoil(&c)
		f.refused(checkpoint.ErrInvalidEntry, func() error { return f.store.Append(f.ctx, c, "", f.lease("t"), nil) })
	}
}

func deleteHead(f *fixture) {
	f.add("t", "a", files{"a": "1"})
	f.add("t", "b", files{"a": "2"})
	drop := func(id, leased string) func() error {
		return func() error { return f.store.DeleteHead(f.ctx, "t", id, f.lease(leased)) }
	}
	f.refused(checkpoint.ErrWriterLost, drop("a", "u"))
	f.refused(checkpoint.ErrNotHead, drop("a", "t"))
	f.refused(checkpoint.ErrNotHead, drop("unknown", "t"))
	f.NoError(drop("b", "t")())
	f.Equal("a", f.head("t"))
	f.Nil(must(f.store.Get(f.ctx, "b"))(f))
	f.NoError(drop("a", "t")())
	f.Empty(f.head("t"))
	f.refused(checkpoint.ErrNotHead, drop("", "t"))
	f.add("t", "b", nil)
}

func deleteHistory(f *fixture) {
	f.add("t", "a", files{"a": "1"})
	f.add("t", "b", nil)
	f.add("u", "c", nil)
	f.refused(checkpoint.ErrWriterLost, func() error { return f.store.DeleteHistory(f.ctx, "t", f.lease("u")) })
	for range 2 {
		f.NoError(f.store.DeleteHistory(f.ctx, "t", f.lease("t")))
	}
	f.Empty(f.head("t"))
	f.Empty(f.ids("t"))
	f.Equal([]string{"c"}, f.ids("u"))
	f.Empty(must(f.store.BlobReferences(f.ctx))(f))
	f.lease("t").Release()
	f.Greater(must(f.store.AcquireWriter(f.ctx, "t"))(f).Terms().Fence, f.lease("t").Terms().Fence)
}

func references(f *fixture) {
	artifact := f.artifact("one")
	f.add("t", "a", files{"a": "one", "b": "one", "c/d": "one"})
	f.add("t", "b", files{"a": "one", "b": "two"}, func(c *checkpoint.Checkpoint) { c.Artifacts = []checkpoint.Artifact{artifact, artifact} })
	f.add("u", "c", files{"z": "one"})
	const (
		one = "7692c3ad3540bb803c020b3aee66cd8887123234ea0c6e7143c0add73ff431ed"
		two = "3fc4ccfe745870e2c0d99f71f30ff0656c8dedd41cc1d7d3d376b0dbe685e2f3"
	)
	f.Equal([]checkpoint.Reference{
		{Key: "sandbox-artifacts/sha256/" + one, References: 1},
		{Key: "sandbox-files/sha256/" + two, References: 1},
		{Key: "sandbox-files/sha256/" + one, References: 3},
	}, must(f.store.BlobReferences(f.ctx))(f))
	f.NoError(f.store.DeleteHead(f.ctx, "t", "b", f.lease("t")))
	f.Equal([]checkpoint.Reference{{Key: "sandbox-files/sha256/" + one, References: 2}}, must(f.store.BlobReferences(f.ctx))(f))
}

func fork(f *fixture) {
	base := f.add("t", "a", files{"a": "1"})
	source := f.add("t", "b", files{"a": "2"}, func(c *checkpoint.Checkpoint) {
		c.Base, c.Conversation, c.Artifacts = base.Root, []checkpoint.Message{{Role: "note", Content: "n"}}, []checkpoint.Artifact{f.artifact("x")}
	})
	f.add("t", "c", nil)
	try := func(from, leased string) func() error {
		return func() error { return second(f.store.Fork(f.ctx, from, "u", f.lease(leased))) }
	}
	f.refused(checkpoint.ErrWriterLost, try("unknown", "t"))
	f.refused(errs.NotFound, try("unknown", "u"))
	root := must(f.store.Fork(f.ctx, "b", "u", f.lease("u")))(f)
	f.Equal(&checkpoint.Checkpoint{
		ID: root.ID, History: "u", CreatedAt: f.now(), Reason: checkpoint.ForkRoot, Summary: root.Summary,
		AutoPullPaused: true, Root: source.Root, Base: source.Base, Conversation: source.Conversation, Artifacts: source.Artifacts,
	}, root)
	f.Equal(root, must(f.store.Head(f.ctx, "u"))(f))
	f.Contains(must(f.store.BlobReferences(f.ctx))(f), checkpoint.Reference{Key: checkpoint.FileKey(tree.Sum([]byte("2"))), References: 2})
	f.refused(checkpoint.ErrStaleHead, try("a", "u"))
	f.NoError(f.store.DeleteHistory(f.ctx, "t", f.lease("t")))
	f.Equal(files{"a": "2"}, f.read(f.other(), root.Root))
}

func pins(f *fixture) {
	b := f.begin()
	roots := []tree.Hash{f.put(b, files{"a": "1"}), tree.Empty, f.put(b, files{"b": "2"})}
	f.ErrorIs(f.store.Pin(f.ctx, "p", roots, nil), checkpoint.ErrInvalidEntry)
	f.NoError(f.store.Pin(f.ctx, "p", roots, b))
	other := f.other()
	f.Equal(roots, must(other.Pinned(f.ctx, "p"))(f))
	f.Equal(files{"b": "2"}, f.read(other, roots[2]))
	f.NoError(f.store.Pin(f.ctx, "p", roots[2:], nil))
	f.Equal(roots[2:], must(other.Pinned(f.ctx, "p"))(f))
	f.NoError(f.store.Pin(f.ctx, "p", nil, nil))
	f.Empty(must(other.Pinned(f.ctx, "p"))(f))
}

func tenants(f *fixture) {
	c := f.add("t", "a", files{"a": "secret"})
	f.NoError(f.store.Pin(f.ctx, "p", []tree.Hash{c.Root}, nil))
	f.read(f.store, c.Root)
	blob, annsLease, annsBatch := tree.Sum([]byte("secret")), f.lease("t"), f.begin()

	f.store, f.leases = f.process.Tenant("bob"), map[string]checkpoint.Lease{}
	unknownThings(f)
	f.Nil(must(f.store.Get(f.ctx, "a"))(f))
	f.Empty(must(f.store.Pinned(f.ctx, "p"))(f))
	f.ErrorIs(second(f.store.Tree(f.ctx, c.Root)), errs.Corrupt)
	f.ErrorIs(f.store.CheckBlob(f.ctx, blob), errs.Corrupt)
	f.False(f.hasBlob(f.begin(), blob))
	f.ErrorIs(second(f.store.Fork(f.ctx, "a", "t", f.lease("t"))), errs.NotFound)
	f.ErrorIs(f.store.Append(f.ctx, c, "", f.lease("t"), nil), checkpoint.ErrInvalidEntry)
	f.ErrorIs(f.store.Append(f.ctx, f.next("t", "a"), "", annsLease, nil), checkpoint.ErrWriterLost)
	f.Error(f.store.Append(f.ctx, f.next("t", "a"), "", f.lease("t"), annsBatch))
	f.add("t", "a", files{"a": "secret"})
}
