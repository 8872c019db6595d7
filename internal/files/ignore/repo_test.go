package ignore_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/ignore"
	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/internal/files/tree/treetest"
	"sandbox-mcp/internal/support/errs"
	"sandbox-mcp/test/testenv/gittest"
)

func pick(r *rand.Rand, from ...string) string { return from[r.IntN(len(from))] }

func randomPattern(r *rand.Rand) string {
	var parts []string
	for range 1 + r.IntN(3)*r.IntN(2) {
		parts = append(parts, pick(r, "a", "b", "ab", "A", "*", "**", "***", "?", "a*", "*b", "*.o", "?**", "[ab]", "[!a]", "[a-c]*",
			"[]a]", "[a-]", "[^a-b]?", "[[:upper:]]", "[[:alpha:][:digit:]]b", "[[:a]", `\*`, `a\ `, `[\]]`, "[a", "é", "??", `b\`, "[b-a]"))
	}
	return pick(r, "", "", "", "!") + pick(r, "", "", "/") + strings.Join(parts, "/") + pick(r, "", "", "", "/", " ")
}

func randomRules(r *rand.Rand, n int) string {
	var rules strings.Builder
	for range n {
		rules.WriteString(randomPattern(r) + pick(r, "\n", "\n", "\r\n"))
	}
	return rules.String()
}

// both returns matchers for a real folder and for its stored copy.
func both(t *testing.T, dir string, options ignore.Options) []*ignore.Repo {
	root, err := os.OpenRoot(dir)
	require.NoError(t, err)
	t.Cleanup(func() { root.Close() })
	store := treetest.New(t)
	return []*ignore.Repo{
		ignore.NewRepo(ignore.Folder(root), options),
		ignore.NewRepo(ignore.Stored(t.Context(), store, store.Scan(dir)), options),
	}
}

func TestAgreesWithGit(t *testing.T) {
	home := gittest.Isolate(t)
	for seed := range uint64(6) {
		r, files, store := rand.New(rand.NewPCG(seed, 1)), treetest.Files{}, treetest.New(t)
		for c := range 25 {
			top := fmt.Sprint("case", c)
			files[top+"/.gitignore"] = randomRules(r, 4)
			files[top+"/"+pick(r, "a", "b")+"/.gitignore"] = randomRules(r, 2)
			for range 12 {
				path := top
				for range r.IntN(3) {
					path += "/" + pick(r, "a", "b", "ab")
				}
				files[path+"/"+pick(r, "c", "bb", "x.o", "*", "]", "-", "a ", "é", "C", "1b")] = ""
			}
		}
		dir, global := store.Write(store.Build(files, 0)), randomRules(r, 1)
		gittest.Sh(t, dir, "git init -q; git config core.excludesFile ~/ignore; git add -f 'case1*/b/*b'")
		require.NoError(t, os.WriteFile(filepath.Join(home, "ignore"), []byte(global), 0o644))
		require.NoError(t, os.WriteFile(filepath.Join(dir, ".git/info/exclude"), []byte(randomRules(r, 1)), 0o644))

		byGit := map[string]bool{}
		for path := range strings.SplitSeq(gittest.Sh(t, dir, "git ls-files -z --others --ignored --exclude-standard"), "\x00") {
			byGit[path] = true
		}
		for _, repo := range both(t, dir, ignore.Options{Global: ignore.Lines([]byte(global)), Cache: &ignore.Cache{}}) {
			for path := range files {
				top, _, _ := strings.Cut(path, "/")
				require.Equal(t, byGit[path], repo.Ignored(path, false), "seed %d, %q under %q", seed, path, files[top+"/.gitignore"])
			}
			require.NoError(t, repo.Err())
		}
	}
}

func TestTrackedFilesInEveryFormOfIndex(t *testing.T) {
	gittest.Isolate(t)
	for name, c := range map[string]struct{ init, after string }{
		"version 2": {},
		"version 3": {after: "git update-index --skip-worktree out/kept"},
		"version 4": {after: "git update-index --index-version 4"},
		"sha256":    {init: "--object-format=sha256"},
		"sha256 v4": {init: "--object-format=sha256", after: "git update-index --index-version 4"},
		"split":     {after: "git config splitIndex.maxPercentChange 100; git add -f out/loose; git update-index --split-index; git rm -q --cached out/loose"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			gittest.Sh(t, dir, "git init -q "+c.init+"; mkdir -p out/sub ou; echo 'ou*' >.gitignore; touch out/kept out/loose out/sub/x out.txt; git add -f out/kept out.txt; "+c.after)
			for _, repo := range both(t, dir, ignore.Options{}) {
				assert.False(t, repo.Ignored("out/kept", false))
				assert.False(t, repo.Ignored("out", true), "it holds a tracked file")
				assert.True(t, repo.Ignored("out/loose", false))
				assert.True(t, repo.Ignored("out/sub", true))
				assert.True(t, repo.Ignored("ou", true))
			}
		})
	}
}

func TestRepositoryLayouts(t *testing.T) {
	gittest.Isolate(t)
	const library = "git init -q ../lib; (cd ../lib; echo '*.tmp' >.gitignore; touch kept.tmp; git add -f .; git commit -qm lib); "
	for name, c := range map[string]struct{ script, ignored, shown string }{
		"no repository":    {"rm -r .git", "a.log", "a.txt"},
		"nested":           {"git init -q in; echo own >in/.git/info/exclude", "in/own", "in/a.log own"},
		"clone in ignored": {"git init -q x.log; touch x.log/f; git -C x.log add f", "x.log/f", "f"},
		"submodule":        {library + "git submodule -q add -f ../lib lib.log", "lib.log/a.tmp", "lib.log/kept.tmp lib.log/a.log"},
		"inner worktree":   {"git commit -qm a --allow-empty; git worktree add -q w; echo 'gitdir: ../.git/worktrees/w' >w/.git; echo own >.git/info/exclude", "w/own", "w/a.log"},
		"pointer outside":  {"rm -r .git; echo 'gitdir: ../elsewhere' >.git", "a.log", "a.txt"},
		"damaged index":    {"echo DIRC-and-rubbish-of-some-length-after-it >.git/index; git init -q x.log", "a.log x.log/a", "a.txt"},
		"lost split part":  {"git add .; git update-index --split-index; rm .git/sharedindex.*", "a.log", "a.txt"},
		"sparse index":     {"mkdir far; touch far/a.log; git add -f .; git commit -qm a; git sparse-checkout set --sparse-index near", "a.log", "far/a.log"},
		"any letter case":  {"git config core.ignoreCase true; echo '[X]Y' >>.gitignore; touch Kept.log; git add -f Kept.log", "A.LOG xy", "kept.LOG"},
		"rules in a link":  {"mkdir d; echo secret >rules; ln -s ../rules d/.gitignore", "d/a.log", "d/secret"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "project")
			gittest.Sh(t, filepath.Dir(dir), "git init -q project; cd project; echo '*.log' >.gitignore; "+c.script)
			for _, repo := range both(t, dir, ignore.Options{}) {
				for path := range strings.FieldsSeq(c.ignored) {
					assert.True(t, repo.Ignored(path, false), path)
				}
				for path := range strings.FieldsSeq(c.shown) {
					assert.False(t, repo.Ignored(path, false), path)
				}
			}
		})
	}
}

func TestRulesPastALimitAreNamed(t *testing.T) {
	for _, rules := range []string{strings.Repeat("x\n", 20_000), strings.Repeat("#", 1<<20+1)} {
		store := treetest.New(t)
		root := store.Build(treetest.Files{".gitignore": "*.log", "d/.gitignore": rules}, 0)
		repo := ignore.NewRepo(ignore.Stored(t.Context(), store, root), ignore.Options{})
		assert.True(t, repo.Ignored("d/a.log", false))
		require.ErrorIs(t, repo.Err(), errs.LimitExceeded)
		assert.ErrorContains(t, repo.Err(), "d/.gitignore")
	}
}

func TestSides(t *testing.T) {
	gittest.Isolate(t)
	project, workspace := t.TempDir(), t.TempDir()
	gittest.Sh(t, project, "echo '*.log' >.gitignore")
	gittest.Sh(t, workspace, "git init -q; echo '*.tmp' >.gitignore; touch added.log; git add added.log")
	sides := ignore.Sides{both(t, project, ignore.Options{})[1], both(t, workspace, ignore.Options{})[1]}
	assert.True(t, sides.Ignored("a.log", false))
	assert.True(t, sides.Ignored("a.tmp", false))
	assert.False(t, sides.Ignored("added.log", false))
	assert.NoError(t, sides.Err())
}

func TestReadsOnlyWhatItNeeds(t *testing.T) {
	store, cache := treetest.New(t), &ignore.Cache{}
	root := store.Build(treetest.Files{".gitignore": "*.log", ".git/index": "the index"}, 0)
	open := func() *ignore.Repo {
		return ignore.NewRepo(ignore.Stored(t.Context(), store, root), ignore.Options{Cache: cache})
	}
	store.Lose("the index")
	repo := open()
	assert.False(t, repo.Ignored("a.txt", false))
	require.NoError(t, repo.Err(), "no pattern matched, so the index was not read")

	store.Lose("*.log")
	repo = open()
	assert.True(t, repo.Ignored("a.log", false), "without an index the patterns decide")
	require.ErrorIs(t, ignore.Sides{repo}.Err(), errs.Corrupt)
	assert.ErrorContains(t, repo.Err(), tree.Sum([]byte("the index")).String(), "the rules came from the cache")
}

func FuzzIndex(f *testing.F) {
	gittest.Isolate(f)
	for _, form := range []string{"--index-version 2", "--index-version 4", "--split-index"} {
		f.Add(gittest.Sh(f, f.TempDir(), "git init -q; touch a ab; git add .; git update-index "+form+"; cat .git/index"))
	}
	f.Fuzz(func(t *testing.T, index string) {
		store := treetest.New(t)
		root := store.Build(treetest.Files{".gitignore": "*", ".git/index": index}, 0)
		ignore.NewRepo(ignore.Stored(t.Context(), store, root), ignore.Options{}).Ignored("a", true)
	})
}
