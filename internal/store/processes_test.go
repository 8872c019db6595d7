package store

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/files/tree"
	"sandbox-mcp/test/testenv"
)

// asChild runs the present test again in a new process, in which inChild gives its options and argument.
func asChild(t *testing.T, options Options, argument int) *exec.Cmd {
	name, _, _ := strings.Cut(t.Name(), "/")
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+name+"$")
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", "STORE_CHILD="+strconv.Itoa(argument),
		"STORE_DIR="+options.Dir, "STORE_DATABASE="+options.Database, "STORE_BLOBS="+options.Blobs)
	return cmd
}

func inChild() (options Options, argument int, ok bool) {
	argument, err := strconv.Atoi(os.Getenv("STORE_CHILD"))
	return Options{Dir: os.Getenv("STORE_DIR"), Database: os.Getenv("STORE_DATABASE"), Blobs: os.Getenv("STORE_BLOBS")}, argument, err == nil
}

func TestProcessesCreateOneStoreAtOnce(t *testing.T) {
	const processes = 6
	if options, n, ok := inChild(); ok {
		_, _ = os.Stdin.Read(make([]byte, 1))
		save(t, open(t, options), "t", files{"a": large(n)})
		return
	}
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		gate, start, err := os.Pipe()
		require.NoError(t, err)
		defer gate.Close()
		var children []*exec.Cmd
		for n := range processes {
			child := asChild(t, options, n)
			child.Stdin, child.Stdout = gate, &strings.Builder{}
			require.NoError(t, child.Start())
			children = append(children, child)
		}
		start.Close()
		for _, child := range children {
			require.NoError(t, child.Wait(), child.Stdout)
		}
		report, err := open(t, options).Verify(t.Context())
		require.NoError(t, err)
		require.Empty(t, report.Damage)
		require.Equal(t, processes, report.Checkpoints)
	})
}

func contentFor(n int) files { return files{"large": large(n), "dir/small": strconv.Itoa(n)} }

// The child is killed at each step that changes anything, of a save and then of a collection.
func TestKilledAtEachStep(t *testing.T) {
	testenv.Slow(t)
	if options, n, ok := inChild(); ok {
		s, left := open(t, options), n
		intercept(s, func(step string) error {
			if strings.HasSuffix(step, "commit") || step == "confirm" || step == "sync pack" || step == "remove pack" {
				if left--; left < 0 {
					_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
					select {}
				}
			}
			return nil
		})
		fmt.Println("saved", save(t, s, "t", contentFor(n)).ID)
		gc(t, s, GCOptions{})
		return
	}
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		s := open(t, options)
		for n, killed := 0, true; killed; n++ {
			kept := files{"kept": large(1000 + n)}
			save(t, s, "old", files{"kept": kept["kept"], "garbage": "text"})
			c := save(t, s, "t", kept)
			deleteHistory(t, s, "old")

			out, err := asChild(t, options, n).Output()
			if killed = err != nil; killed {
				require.ErrorContains(t, err, "killed", "%s", out)
			}
			if words := strings.Fields(string(out)); len(words) > 1 {
				requireSaved(t, s, words[1], contentFor(n))
			}
			require.Empty(t, verify(t, s))
			requireSaved(t, s, c.ID, kept)
			// This needs the dead process's lease, and the collection needs its locks.
			deleteHistory(t, s, "t")
			gc(t, s, GCOptions{})
			require.Empty(t, packs(t, s))
		}
	})
}

// The writers keep offering content that has just become garbage, which is what a sweep could lose.
func TestGCRacesWritersInOtherProcesses(t *testing.T) {
	testenv.Slow(t)
	const writers, rounds = 2, 15
	if options, n, ok := inChild(); ok {
		s, history := open(t, options), strconv.Itoa(n)
		for round := range rounds {
			deleteHistory(t, s, history)
			fmt.Println("garbage")
			content := files{"shared": large(round % 3), "dir/own": fmt.Sprint(n, round%2)}
			c, err := trySave(t, s, history, tree.Empty, content)
			require.NoError(t, err)
			requireSaved(t, s, c.ID, content)
		}
		return
	}
	onEachBackend(t, func(t *testing.T, fresh backend) {
		options := fresh(t)
		s := open(t, options)
		progress, w, err := os.Pipe()
		require.NoError(t, err)
		defer progress.Close()
		var children []*exec.Cmd
		for n := range writers {
			child := asChild(t, options, n)
			child.Stdout = w
			require.NoError(t, child.Start())
			children = append(children, child)
		}
		w.Close()
		var output []string
		for lines := bufio.NewScanner(progress); lines.Scan(); {
			output = append(output, lines.Text())
			gc(t, s, GCOptions{})
		}
		for _, child := range children {
			require.NoError(t, child.Wait(), strings.Join(output, "\n"))
		}
		require.Empty(t, verify(t, s))
	})
}
