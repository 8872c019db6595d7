package store

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"sandbox-mcp/internal/store/audit"
	"sandbox-mcp/internal/store/sqldb"
	"sandbox-mcp/internal/support/text"
)

// maxAuditBytes bounds a tenant's log when its entries are long.
const maxAuditBytes = 64 << 20

// auditLog implements audit.Log. Each row carries the running total of the tenant's bytes, so both
// bounds are kept without counting.
type auditLog struct{ store *Store }

// auditRow is the stored form of an entry. The tenant and the number are the row's key.
type auditRow struct {
	Nanos int64 `cbor:"1,keyasint"` // Time
	audit.Entry
}

func cut(s string) string {
	head := text.Head(s, audit.MaxText)
	if len(head) == len(s) {
		return s
	}
	return fmt.Sprintf("%s… [cut: %d more bytes]", head, len(s)-len(head))
}

func (l auditLog) encode(e audit.Entry) []byte {
	e.Client, e.Tool, e.Subject, e.Rule, e.Detail = cut(e.Client), cut(e.Tool), cut(e.Subject), cut(e.Rule), cut(e.Detail)
	e.Output = cut(e.Output)
	return l.store.rows.encode(&auditRow{e.Time.UnixNano(), e}, e.Tenant, strconv.FormatInt(e.Seq, 10))
}

// decode gives a damaged entry as one that says so, which keeps the rest of the log readable.
func (l auditLog) decode(tenant string, seq int64, body []byte) (e audit.Entry, whole bool) {
	var row auditRow
	if !l.store.rows.decode(body, &row, tenant, strconv.FormatInt(seq, 10)) {
		return audit.Entry{Seq: seq, Tenant: tenant, Detail: "this entry is damaged"}, false
	}
	row.Seq, row.Time, row.Tenant = seq, time.Unix(0, row.Nanos).UTC(), tenant
	return row.Entry, true
}

func (l auditLog) Append(ctx context.Context, e audit.Entry) error {
	s := l.store
	return s.dbFor(e.Tenant).Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error {
		// Entries commit in the order of their numbers, so a reader that follows the log misses none.
		if err := s.lockInTx(ctx, tx, "audit", e.Tenant); err != nil {
			return err
		}
		var last, total int64
		_, err := tx.Query(ctx, `SELECT seq, total FROM audit WHERE tenant = ? ORDER BY seq DESC LIMIT 1`, e.Tenant).One(&last, &total)
		if err == nil && e.Time.IsZero() {
			e.Time, err = s.now(ctx, tx)
		}
		if err != nil {
			return err
		}
		e.Seq = last + 1
		body := l.encode(e)
		total += int64(len(body))
		err = tx.Exec(ctx, `INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)`,
			e.Tenant, e.Seq, total, e.Time.UnixNano(), e.Project, e.Sandbox, string(e.Kind), e.Decision, body)
		oldSeq, oldTotal := e.Seq-int64(s.options.AuditEntries), total-maxAuditBytes
		if err != nil || oldSeq <= 0 && oldTotal <= 0 {
			return err
		}
		return tx.Exec(ctx, `DELETE FROM audit WHERE tenant = ? AND seq <
			(SELECT seq FROM audit WHERE tenant = ? AND seq > ? AND total > ? ORDER BY seq LIMIT 1)`, e.Tenant, e.Tenant, oldSeq, oldTotal)
	})
}

func (l auditLog) List(ctx context.Context, f audit.Filter) ([]audit.Entry, error) {
	query, args := `SELECT seq, body FROM audit WHERE tenant = ?`, []any{f.Tenant}
	add := func(wanted bool, clause string, value any) {
		if wanted {
			query, args = query+clause, append(args, value)
		}
	}
	add(f.Project != "", ` AND project = ?`, f.Project)
	add(f.Sandbox != "", ` AND sandbox = ?`, f.Sandbox)
	add(f.Kind != "", ` AND kind = ?`, string(f.Kind))
	add(f.Decision != "", ` AND decision = ?`, f.Decision)
	add(f.Since.Unix() > 0, ` AND at >= ?`, f.Since.UnixNano())
	add(f.Before.Unix() > 0, ` AND at < ?`, f.Before.UnixNano())
	add(f.Seq > 0, ` AND seq = ?`, f.Seq)
	query += ` ORDER BY seq DESC`
	add(f.Limit > 0, ` LIMIT ?`, f.Limit)

	var (
		entries []audit.Entry
		seq     int64
		body    []byte
	)
	err := l.store.dbFor(f.Tenant).Query(ctx, query, args...).Each(func() error {
		e, _ := l.decode(f.Tenant, seq, body)
		entries = append(entries, e)
		return nil
	}, &seq, &body)
	slices.Reverse(entries)
	return entries, err
}

func (l auditLog) DropOutput(ctx context.Context, tenant, project, sandbox string) error {
	var (
		db      = l.store.dbFor(tenant)
		emptied = map[int64][]byte{}
		seq     int64
		body    []byte
	)
	err := db.Query(ctx, `SELECT seq, body FROM audit WHERE tenant = ? AND project = ? AND sandbox = ? AND kind = ?`,
		tenant, project, sandbox, string(audit.Command)).Each(func() error {
		if e, _ := l.decode(tenant, seq, body); e.Output != "" {
			e.Output = ""
			emptied[seq] = l.encode(e)
		}
		return nil
	}, &seq, &body)
	if err != nil || len(emptied) == 0 {
		return err
	}
	return db.Write(ctx, sqldb.Relaxed, func(tx sqldb.Tx) error {
		// Append deletes old rows under this lock, and would meet them in another order.
		if err := l.store.lockInTx(ctx, tx, "audit", tenant); err != nil {
			return err
		}
		for seq, body := range emptied {
			if err := tx.Exec(ctx, `UPDATE audit SET body = ? WHERE tenant = ? AND seq = ?`, body, tenant, seq); err != nil {
				return err
			}
		}
		return nil
	})
}
