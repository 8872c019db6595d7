//go:build (darwin && !release) || source

package guestbin

import (
	"io/fs"

	sandboxmcp "sandbox-mcp"
)

func ownSource() fs.FS { return sandboxmcp.Source }
