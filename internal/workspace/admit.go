package workspace

import "context"

// An Admit may refuse, with errs.LimitExceeded, to add about that many bytes to the store. They are essential if they
// hold work that is about to be replaced, evicted or copied. A nil Admit refuses nothing.
type Admit func(ctx context.Context, bytes int64, essential bool) error

// SmallCheckpoint is the most that an ordinary edit or command adds to the store.
const SmallCheckpoint = 1 << 20

// Check calls a, unless it is nil or nothing is added.
func (a Admit) Check(ctx context.Context, bytes int64, essential bool) error {
	if a == nil || bytes == 0 {
		return nil
	}
	return a(ctx, bytes, essential)
}

// aboutToFetch is told what a scan is going to add to the batch. An automatic checkpoint is refused here, before its
// files are sent. Other operations may only want to read them, and call admitFetched before they store them.
func (t *txn) aboutToFetch(ctx context.Context, bytes int64) error {
	if t.optional {
		return t.admit.Check(ctx, bytes, false)
	}
	t.unadmitted += bytes
	return nil
}

func (t *txn) admitFetched(ctx context.Context) error {
	err := t.admit.Check(ctx, t.unadmitted, true)
	if err == nil {
		t.unadmitted = 0
	}
	return err
}
