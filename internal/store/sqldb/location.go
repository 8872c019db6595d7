package sqldb

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"sandbox-mcp/internal/support/fileid"
)

// A Location is what a database can tell of itself that a copy does not take along.
type Location struct {
	// Tables differs in a database that was restored from a dump. A standby or a copy of the files has the same.
	Tables string
	// Instance names the server's present run, or the file. If it is the same, so is the database.
	Instance string
	// Address is how this process reaches the database.
	Address string
	// Schema keeps apart the stores in one database.
	Schema string
}

// Locate implements [DB].
func (db *Postgres) Locate(ctx context.Context, table string) (Location, error) {
	var l Location
	var cluster string
	_, err := db.Query(ctx, `SELECT system_identifier::text, format('%s %s', d.oid, c.oid), extract(epoch FROM pg_postmaster_start_time())::text, n.nspname::text
		FROM pg_control_system(), pg_database d, pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE d.datname = current_database() AND c.oid = to_regclass(convert_from(?, 'UTF8'))`, table).One(&cluster, &l.Tables, &l.Instance, &l.Schema)
	l.Tables = cluster + " " + l.Tables
	l.Address = fmt.Sprint(cluster, " ", db.host, " ", db.config.Database, " ", l.Schema)
	return l, err
}

// Locate implements [DB].
func (db *SQLite) Locate(context.Context, string) (Location, error) {
	return db.location(), nil
}

// locateFile is asked once, when the file exists. Later its path may lead to another file.
func locateFile(path string) Location {
	resolved, _ := filepath.EvalSymlinks(path)
	return Location{Instance: fileid.Of(path).String(), Address: machine() + " " + cmp.Or(resolved, path)}
}

// machine tells this machine from others. No part is enough alone: Macs have no machine id, containers may share
// that of their image, and many machines have the same host name.
func machine() string {
	host, _ := os.Hostname()
	id, _ := os.ReadFile("/etc/machine-id")
	home, _ := os.UserHomeDir()
	return strings.Join([]string{host, string(id), fileid.Of(home).String()}, " ")
}
