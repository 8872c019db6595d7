package team

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/e2e"
	"sandbox-mcp/test/testenv"
)

const clientsAtOnce = 50

// crowd connects users, half on each revision, and has each make a sandbox.
func crowd(d *deployment, r *replica, users int) []*e2e.Client {
	d.Commit("what each user starts from")
	clients := make([]*e2e.Client, clientsAtOnce)
	var secret string
	for i := range clients {
		if i < users {
			secret = d.token(fmt.Sprint("user", i))
		}
		clients[i] = connect(secret, e2e.ClientOptions{Revision: []string{e2e.Legacy, e2e.Modern}[i%2]}, r)
	}
	together(d.t, clients, clientsAtOnce, "exec", func() e2e.Args { return e2e.Args{"command": "true"} })
	return clients
}

func together(t testing.TB, clients []*e2e.Client, calls int, tool string, args func() e2e.Args) {
	var group sync.WaitGroup
	for i, c := range clients {
		group.Go(func() {
			for range (calls + len(clients) - 1 - i) / len(clients) {
				result := c.Try(tool, args())
				assert.False(t, result.Failed, result.Text)
				assert.Empty(t, result.Notices)
			}
		})
	}
	group.Wait()
}

func TestFiftyClientsAtOnce(t *testing.T) {
	testenv.Slow(t)
	onEachStore(t, func(_ *testing.T, d *deployment) { crowd(d, d.replica(Options{}), 3) })
}

func number(b *testing.B, pattern, text string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	require.NotNil(b, match, pattern)
	value, err := strconv.ParseFloat(match[1], 64)
	require.NoError(b, err)
	return value
}

func (r *replica) cpuMillis(b *testing.B) float64 {
	return 1000 * number(b, `\nprocess_cpu_seconds_total (\S+)`, r.get(r.at(metricsPath)).body)
}

func (r *replica) residentMB(b *testing.B) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.cmd.Process.Pid))
	require.NoError(b, err)
	return number(b, `VmRSS:\s+(\d+)`, string(status)) / 1000
}

// databaseUse returns the CPU time of the schema's sessions, which needs PostgreSQL on this machine, and
// the size of its tables.
func (d *deployment) databaseUse(b *testing.B) (cpuMillis, bytes float64) {
	if d.database == "" {
		return 0, 0
	}
	conn, err := pgx.Connect(b.Context(), d.database)
	require.NoError(b, err)
	defer conn.Close(b.Context())
	rows, _ := conn.Query(b.Context(), `SELECT pid FROM pg_stat_activity WHERE application_name = current_schema() AND pid <> pg_backend_pid()`)
	pids, err := pgx.CollectRows(rows, pgx.RowTo[int])
	require.NoError(b, err)
	for _, pid := range pids {
		if stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)); err == nil {
			const millisATick = 10
			cpuMillis += millisATick * (number(b, `\) (?:\S+ ){11}(\d+)`, string(stat)) + number(b, `\) (?:\S+ ){12}(\d+)`, string(stat)))
		}
	}
	require.NoError(b, conn.QueryRow(b.Context(), `SELECT CAST(SUM(pg_total_relation_size(oid)) AS FLOAT) FROM pg_class
		WHERE relkind = 'r' AND relnamespace = CAST(current_schema() AS regnamespace)`).Scan(&bytes))
	return cpuMillis, bytes
}

// BenchmarkFiftyUsers has the real binary serve them at once, each in a sandbox of their own. Any error fails it.
func BenchmarkFiftyUsers(b *testing.B) {
	for _, store := range []struct {
		name  string
		fresh func(testing.TB) *deployment
	}{{"embedded", embedded}, {"shared", shared}} {
		b.Run(store.name, func(b *testing.B) { benchmarkCrowd(b, store.fresh(b)) })
	}
}

func benchmarkCrowd(b *testing.B, d *deployment) {
	r := d.process()
	r.get(r.at(readyPath))
	idle, cpu := r.residentMB(b), r.cpuMillis(b)
	clients := crowd(d, r, clientsAtOnce)
	b.Logf("the replica holds %.0f MB idle and %.0f MB with %d users; connecting and making a sandbox took it %.1f ms of CPU each",
		idle, r.residentMB(b), clientsAtOnce, (r.cpuMillis(b)-cpu)/clientsAtOnce)
	var serial atomic.Int64
	for _, work := range []struct {
		tool string
		args func() e2e.Args
	}{
		{"exec", func() e2e.Args { return e2e.Args{"command": "true"} }},
		{"write", func() e2e.Args { return e2e.Args{"path": "file", "content": incompressible(serial.Add(1))} }},
	} {
		b.Run(work.tool, func(b *testing.B) {
			cpu := r.cpuMillis(b)
			databaseCPU, bytes := d.databaseUse(b)
			b.ResetTimer()
			together(b, clients, b.N, work.tool, work.args)
			b.StopTimer()
			b.ReportMetric((r.cpuMillis(b)-cpu)/float64(b.N), "replica-cpu-ms/op")
			b.ReportMetric(r.residentMB(b), "replica-MB")
			if cpuAfter, bytesAfter := d.databaseUse(b); d.database != "" {
				b.ReportMetric((cpuAfter-databaseCPU)/float64(b.N), "db-cpu-ms/op")
				b.ReportMetric((bytesAfter-bytes)/float64(b.N), "db-bytes/op")
			}
		})
	}
}

// incompressible returns 4 KiB of text that differs for each seed.
func incompressible(seed int64) string {
	raw := make([]byte, 3<<10)
	_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, seed))).Read(raw)
	return base64.StdEncoding.EncodeToString(raw)
}
