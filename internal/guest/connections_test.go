package guest

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWhenAGuestExits(t *testing.T) {
	// A visit is a connection, after a second without any.
	type visit struct {
		length time.Duration
		calls  bool
	}
	const never = time.Hour
	working, polling := visit{time.Second, true}, visit{}
	for name, test := range map[string]struct {
		linger bool
		visits []visit
		want   time.Duration
	}{
		"nobody connects":      {false, nil, firstConnectionTimeout},
		"after the last call":  {false, []visit{working, working}, 4*time.Second + exitDelay},
		"not while connected":  {false, []visit{{10 * time.Minute, true}}, time.Second + 10*time.Minute + exitDelay},
		"polling is no reason": {false, []visit{working, polling, polling}, 2*time.Second + exitDelay},
		"lingering":            {true, []visit{working}, never},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				ctx, exit := context.WithTimeout(t.Context(), never)
				defer exit()
				c := newConnections(test.linger, exit)
				defer c.close()
				for _, v := range test.visits {
					time.Sleep(time.Second)
					conn, opened := new(net.UnixConn), time.Now()
					require.NoError(t, c.add(ctx, conn, 0))
					time.Sleep(v.length)
					if v.calls {
						c.noteCall()
					}
					c.remove(conn, opened)
				}
				<-ctx.Done()
				assert.Equal(t, test.want, time.Since(start))
				require.ErrorContains(t, c.add(ctx, new(net.UnixConn), 0), "stopping")
			})
		})
	}
}
