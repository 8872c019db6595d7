package checkpoint_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"sandbox-mcp/internal/store/checkpoint"
	"sandbox-mcp/internal/support/errs"
)

func TestIDsStartWithALetterAndAvoidLookalikes(t *testing.T) {
	for range 500 {
		require.Regexp(t, `^[a-hjkmnp-tv-z][0-9a-hjkmnp-tv-z]{9}$`, checkpoint.NewID())
	}
}

func TestCodesCarryAClass(t *testing.T) {
	for code, class := range map[checkpoint.Code]errs.Class{
		checkpoint.ErrInvalidID: errs.InvalidArgument, checkpoint.ErrInvalidEntry: errs.InvalidArgument,
		checkpoint.ErrWriterLost: errs.Conflict, checkpoint.ErrStaleHead: errs.Conflict,
	} {
		err := code.Errorf("refused")
		require.ErrorIs(t, err, code)
		require.Equal(t, class, errs.ClassOf(err))
		require.ErrorContains(t, err, "SANDBOX_SNAPSHOT_")
	}
}
