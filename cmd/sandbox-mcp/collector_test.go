package main

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTheCollectorFollowsTheHeap(t *testing.T) {
	await := func(settled func(percent uint64) bool) {
		require.Eventually(t, func() bool {
			runtime.GC()
			percent := []metrics.Sample{{Name: "/gc/gogc:percent"}}
			metrics.Read(percent)
			return settled(percent[0].Value.Uint64())
		}, time.Minute, time.Millisecond)
	}
	paceCollector()
	index := make([]byte, 100<<20)
	await(func(percent uint64) bool { return percent == 30 })
	runtime.KeepAlive(index)
	await(func(percent uint64) bool { return percent > 100 })
}
