package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// UniqueSleep returns a long sleep command that [Running] can tell from any other.
func UniqueSleep() string { return fmt.Sprintf("sleep 200.%09d", rand.IntN(1e9)) }

// Running reports whether a process of this machine has exactly these words as its arguments.
func Running(command string) bool {
	want := strings.ReplaceAll(command, " ", "\x00") + "\x00"
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	return slices.ContainsFunc(files, func(file string) bool {
		arguments, _ := os.ReadFile(file)
		return string(arguments) == want
	})
}
