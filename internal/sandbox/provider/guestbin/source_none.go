//go:build (!darwin || release) && !source

package guestbin

import "io/fs"

func ownSource() fs.FS { return nil }
