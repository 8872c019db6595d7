package budget

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A queue starts requests one after the other, and records in which order they are served. Each holds for a second.
type queue struct {
	*Budget
	t      *testing.T
	all    sync.WaitGroup
	lock   sync.Mutex
	served []string
}

func (q *queue) ask(name string, amount int64) {
	q.all.Go(func() {
		release, err := q.Take(q.t.Context(), name, amount)
		if assert.NoError(q.t, err) {
			q.lock.Lock()
			q.served = append(q.served, name)
			q.lock.Unlock()
			time.Sleep(time.Second)
			release()
		}
	})
	synctest.Wait()
	time.Sleep(time.Millisecond)
}

func TestATenantWithinItsShareWaitsForNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &queue{Budget: New(100, 25), t: t}
		for range 20 {
			q.ask("greedy", 1000)
		}
		q.ask("quiet", 50)
		assert.EqualValues(t, 100, q.Held(), "a request counts as half at most")
		q.all.Wait()
		assert.Equal(t, []string{"greedy", "quiet"}, q.served[:2])
		assert.Empty(t, q.tenants)
	})
}

func TestTenantsTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &queue{Budget: New(2, 2), t: t}
		for range 10 {
			q.ask("greedy", 1)
		}
		q.ask("ann", 1)
		q.ask("bob", 1)
		q.all.Wait()
		assert.Equal(t, []string{"greedy", "greedy", "greedy", "ann", "bob", "greedy"}, q.served[:6])
	})
}

func TestSmallRequestsPassALargeOneButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &queue{Budget: New(8, 8), t: t}
		for range 6 {
			q.ask("small", 1)
		}
		q.ask("large", 4)
		for range 100 {
			q.ask("small", 1)
		}
		q.all.Wait()
		assert.Equal(t, "small", q.served[6])
		assert.Contains(t, q.served[:12], "large")
	})
}

func TestAWaiterThatGivesUpLeavesNothingBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(4, 1)
		release, err := b.Take(t.Context(), "ann", 1)
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = b.Take(ctx, "ann", 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		release()
		release()
		assert.Zero(t, b.Held())
		assert.Empty(t, b.tenants)
		assert.Empty(t, b.waiting)
	})
}

// A deadlock would make synctest panic.
func TestCallsThatTakeEveryUseAndMoreAllEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const total = 64 << 20
		m := NewMemory(total)
		var calls sync.WaitGroup
		for n := range uint64(500) {
			calls.Go(func() {
				random := rand.New(rand.NewPCG(1, n))
				ctx, cancel := context.WithCancel(m.For(t.Context(), fmt.Sprint(n%7)))
				defer cancel()
				if n%5 == 0 {
					time.AfterFunc(time.Duration(random.IntN(100))*time.Second, cancel)
				}
				for _, use := range []Use{Request, Result, Work, Work} {
					release, _ := Take(ctx, use, random.Int64N(total>>random.IntN(8)))
					defer release()
					assert.LessOrEqual(t, m.parts[Result].Held(), int64(total/4))
					time.Sleep(time.Second)
				}
			})
		}
		calls.Wait()
		assert.Zero(t, m.Held())
	})
}

func TestSmallAmountsAndOtherContextsNeverWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMemory(64 << 20)
		_, err := Take(m.For(t.Context(), "ann"), Work, 1<<30)
		require.NoError(t, err)
		_, err = Take(m.For(t.Context(), "ann"), Work, Small)
		require.NoError(t, err)
		_, err = Take((*Memory)(nil).For(t.Context(), "ann"), Work, 1<<30)
		require.NoError(t, err)
		assert.EqualValues(t, 16<<20, m.Held())
	})
}
