package main

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// gcPercent allows about 16 MB of garbage on a small heap, where frequent collections would slow every call.
// A large heap is mostly an index that lives long, and doubling it, as Go would, gains nothing.
func gcPercent(live uint64) int {
	const garbage, least, most = 16 << 20, 30, 400
	return int(min(max(100*garbage/max(live, 1), least), most))
}

// paceCollector sets the percentage now, and again after each collection.
func paceCollector() {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	debug.SetGCPercent(gcPercent(live[0].Value.Uint64()))
	runtime.AddCleanup(new(*int), func(struct{}) { paceCollector() }, struct{}{})
}
