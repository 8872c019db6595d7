//go:build !coverage

package onhost

func coverageEnviron() []string { return []string{} }
func openCoverage()             {}
func writeCoverage()            {}
