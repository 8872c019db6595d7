//go:build !coverage && !race

package onhost

func instrumentationEnviron() []string { return []string{} }
func openCoverage()                    {}
func writeCoverage()                   {}
