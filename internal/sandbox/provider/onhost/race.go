//go:build race && !coverage

package onhost

// instrumentationEnviron makes a guest that was built with the race detector end at its first race, since
// no test reads its log. It also spares the second that the detector sleeps before each exit.
func instrumentationEnviron() []string { return []string{"GORACE=halt_on_error=1 atexit_sleep_ms=0"} }

func openCoverage()  {}
func writeCoverage() {}
