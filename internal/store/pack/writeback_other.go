//go:build !linux

package pack

import "os"

func startWriteBack(*os.File, int64, int64) {}
