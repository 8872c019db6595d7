//go:build (darwin && !release) || source

// Package sandboxmcp holds the program's own source code, from which a program that cannot be its own guest builds one.
// Only the root of the module can embed all of it. A program for a Mac has it, unless it is a release, which comes with
// its guests. Any other program has it if it is built with the tag "source".
package sandboxmcp

import "embed"

// Source is the module as it was when this program was built.
//
//go:embed go.mod go.sum cmd internal
var Source embed.FS
