package bridge

import (
	"sandbox-mcp/internal/config"
	"sandbox-mcp/internal/text"
)

func maskerOf(c *config.Config) *text.Masker { return text.NewMasker(c.HostValuesToMask()...) }
