package checkpointtest

import (
	"strconv"
	"time"

	"sandbox-mcp/internal/store/checkpoint"
)

func pruneCases() map[string]func(*fixture) {
	return map[string]func(*fixture){
		"prune by age":               pruneByAge,
		"prune by size":              pruneBySize,
		"prune keeps what is needed": pruneKeeps,
	}
}

func (f *fixture) prune(rule checkpoint.PruneRule) []string {
	return must(f.store.Prune(f.ctx, "t", f.lease("t"), rule))(f)
}

func pruneByAge(f *fixture) {
	f.Empty(f.prune(checkpoint.PruneRule{MaxAge: 1}))
	f.add("u", "other", nil)
	for _, id := range []string{"a", "b", "c", "d", "e"} {
		f.add("t", id, files{"f": id}, func(c *checkpoint.Checkpoint) { c.Conversation = []checkpoint.Message{{Content: id}} })
		f.advance(time.Hour)
	}
	want := must(f.store.Get(f.ctx, "e"))(f)
	f.Empty(f.prune(checkpoint.PruneRule{}))
	f.Equal([]string{"a", "b"}, f.prune(checkpoint.PruneRule{MaxAge: 3 * time.Hour}))
	f.Equal([]string{"c"}, f.prune(checkpoint.PruneRule{MaxAge: 1, KeepRecent: 2}))
	f.Equal([]string{"d"}, f.prune(checkpoint.PruneRule{MaxAge: 1}))
	want.Parent, want.ParentPruned = "", true
	f.Equal([]checkpoint.Checkpoint{*want}, must(f.store.List(f.ctx, "t"))(f))
	f.Len(must(f.store.BlobReferences(f.ctx))(f), 1)
	f.Equal([]string{"other"}, f.ids("u"))
}

func pruneBySize(f *fixture) {
	shared := string(noise(9, 100_000))
	for i := range 6 {
		f.add("t", strconv.Itoa(i), files{"shared": shared, "own": string(noise(byte(i), 10_000))})
	}
	f.Empty(f.prune(checkpoint.PruneRule{MaxBytes: 1 << 30}))
	f.Empty(f.prune(checkpoint.PruneRule{MaxBytes: 60_000}), "what the head keeps is not counted")
	f.Equal([]string{"0", "1", "2"}, f.prune(checkpoint.PruneRule{MaxBytes: 25_000}))
	f.Equal([]string{"5", "4", "3"}, f.chain("t"))
}

func pruneKeeps(f *fixture) {
	base := f.add("t", "base", files{"a": "base"}).Root
	for _, c := range []checkpoint.Checkpoint{
		{ID: "initial", Reason: checkpoint.Initial}, {ID: "setup", Reason: checkpoint.Setup}, {ID: "fork", Reason: checkpoint.ForkRoot},
		{ID: "named", Reason: checkpoint.Named}, {ID: "labelled", Reason: checkpoint.Automatic, Label: "v"},
		{ID: "old undo", Reason: checkpoint.Automatic}, {ID: "old restore", Reason: checkpoint.Restore, Undo: "old undo"},
		{ID: "old pull", Reason: checkpoint.Pull}, {ID: "old apply", Reason: checkpoint.Apply},
		{ID: "undo", Reason: checkpoint.Automatic}, {ID: "restore", Reason: checkpoint.Restore, Undo: "undo"},
		{ID: "pull", Reason: checkpoint.Pull}, {ID: "apply", Reason: checkpoint.Apply},
		{ID: "auto-pull", Reason: checkpoint.AutoPull}, {ID: "head", Reason: checkpoint.Automatic},
	} {
		f.add("t", c.ID, files{"a": c.ID}, func(to *checkpoint.Checkpoint) {
			to.Reason, to.Label, to.Undo, to.Base = c.Reason, c.Label, c.Undo, base
		})
	}
	f.advance(time.Hour)
	f.Equal([]string{"base", "old undo", "old restore", "old pull", "old apply", "auto-pull"}, f.prune(checkpoint.PruneRule{MaxAge: 1, MaxBytes: 1}))
	f.Equal([]string{"head", "apply", "pull", "restore", "undo", "labelled", "named", "fork", "setup", "initial"}, f.chain("t"))
	f.Equal(files{"a": "base"}, f.read(f.other(), must(f.store.Head(f.ctx, "t"))(f).Base))
}
