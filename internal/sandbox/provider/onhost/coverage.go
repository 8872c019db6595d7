//go:build coverage

package onhost

import (
	"fmt"
	"os"
	"runtime/coverage"
)

// This file is only in the binary that .ci/coverage.sh builds. A guest that lives in a file tree of its
// own cannot reach the folder for counters when it ends, so it reports its start through a handle.

const coverageVariable = "GOCOVERDIR"

var coverageFolder *os.File

func instrumentationEnviron() []string {
	return []string{coverageVariable + "=" + os.Getenv(coverageVariable)}
}

func openCoverage() { coverageFolder, _ = os.Open(os.Getenv(coverageVariable)) }

// writeCoverage closes the handle before any command runs.
func writeCoverage() {
	if coverageFolder != nil {
		_ = coverage.WriteCountersDir(fmt.Sprint("/dev/fd/", coverageFolder.Fd()))
		_ = coverageFolder.Close()
	}
}
