package storetest

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"sandbox-mcp/test/testenv"
)

// Restored copies the schema of a database from [Shared] into a new one, through pg_dump, and returns its URL.
func Restored(tb testing.TB, database string) string {
	restored, _ := Shared(tb)
	server, from, to := testenv.NeedEnv(tb, "TEST_DATABASE"), schemaOf(tb, database), schemaOf(tb, restored)
	dump, err := exec.CommandContext(tb.Context(), postgresProgram(tb, "pg_dump"), "--schema", from, server).Output()
	require.NoError(tb, err)
	restore := exec.CommandContext(tb.Context(), postgresProgram(tb, "psql"), "-Xq", "-v", "ON_ERROR_STOP=1", "-c", "DROP SCHEMA "+to, "-f", "-", server)
	restore.Stdin = bytes.NewReader(bytes.ReplaceAll(dump, []byte(from), []byte(to)))
	output, err := restore.CombinedOutput()
	require.NoError(tb, err, "%s", output)
	return restored
}

func schemaOf(tb testing.TB, database string) (schema string) {
	EditURL(tb, database, func(_ *url.URL, query url.Values) { schema = query.Get("search_path") })
	return schema
}

// postgresProgram finds a program of the server that .ci/postgres.sh installs.
func postgresProgram(tb testing.TB, name string) string {
	if found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + name); len(found) > 0 {
		return found[len(found)-1]
	}
	return testenv.NeedProgram(tb, name)
}

// A Cluster is a PostgreSQL server of a test's own.
type Cluster struct {
	URL string

	tb     testing.TB
	dir    string
	server *exec.Cmd
}

// NewCluster starts an empty cluster, which goes with the test.
func NewCluster(tb testing.TB) *Cluster {
	c := newCluster(tb)
	c.run("initdb", "-A", "trust", "-N", "-U", "postgres", "--locale=C", "--wal-segsize=1", "-D", c.dir+"/data")
	c.start()
	return c
}

// Copy starts a physical copy, which follows this cluster if it is a standby.
func (c *Cluster) Copy(standby bool) *Cluster {
	other := newCluster(c.tb)
	args := []string{"--no-sync", "--no-manifest", "--checkpoint=fast", "-d", c.URL, "-D", other.dir + "/data"}
	if standby {
		args = append(args, "--write-recovery-conf")
	}
	other.run("pg_basebackup", args...)
	other.start()
	return other
}

// Promote makes a standby the primary.
func (c *Cluster) Promote() { c.run("pg_ctl", "promote", "-D", c.dir+"/data") }

// Stop ends the server as a crash would. It can be repeated.
func (c *Cluster) Stop() {
	_ = c.server.Process.Signal(syscall.SIGQUIT)
	_ = c.server.Wait()
}

func newCluster(tb testing.TB) *Cluster {
	dir, err := os.MkdirTemp("", "cluster") //nolint:usetesting // The server's user cannot enter the test's own folder.
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	require.NoError(tb, os.Chmod(dir, 0o777))
	return &Cluster{tb: tb, dir: dir}
}

// command runs as the user postgres if this is root, which the server refuses.
func (c *Cluster) command(name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), postgresProgram(c.tb, name), args...)
	cmd.Dir = c.dir
	if os.Getuid() == 0 {
		account, err := user.Lookup("postgres")
		require.NoError(c.tb, err)
		uid, _ := strconv.Atoi(account.Uid)
		gid, _ := strconv.Atoi(account.Gid)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}
	}
	return cmd
}

func (c *Cluster) run(name string, args ...string) {
	output, err := c.command(name, args...).CombinedOutput()
	require.NoError(c.tb, err, "%s: %s", name, output)
}

func (c *Cluster) start() {
	free, err := new(net.ListenConfig).Listen(c.tb.Context(), "tcp", "127.0.0.1:0")
	require.NoError(c.tb, err)
	address := free.Addr().String()
	require.NoError(c.tb, free.Close())
	_, port, _ := strings.Cut(address, ":")
	c.URL = fmt.Sprintf("postgres://postgres@%s/postgres?sslmode=disable", address)
	c.server = c.command("postgres", "-D", c.dir+"/data", "-h", "127.0.0.1", "-p", port, "-k", c.dir, "-F", "-B", "128")
	require.NoError(c.tb, c.server.Start())
	c.tb.Cleanup(c.Stop)
	require.Eventually(c.tb, func() bool {
		conn, err := pgx.Connect(c.tb.Context(), c.URL)
		return err == nil && conn.Close(c.tb.Context()) == nil
	}, time.Minute, 50*time.Millisecond, "the server starts")
}
