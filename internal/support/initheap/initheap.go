// Package initheap keeps the garbage collector from running while the program initialises its packages. The libraries
// allocate just enough there to start a collection, which would slow every command.
//
// It imports little, so that Go initialises it before them.
package initheap

import "runtime/debug"

var percent = debug.SetGCPercent(400)

// Done puts the collector's setting back. Main calls it first, unless it makes a setting of its own.
func Done() { debug.SetGCPercent(percent) }
