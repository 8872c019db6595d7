package config

import (
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/docker/go-units"

	"sandbox-mcp/internal/support/errs"
)

// A Size is a number of bytes.
type Size int64

// The units of size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// ParseSize reads a size such as 2GiB, 2g, "512 MB" or 1.5Gi. As in Docker, every unit is a power of
// 1024, however it is spelled. A bare number counts bytes.
func ParseSize(text string) (Size, error) {
	// The library knows neither Kubernetes's "Gi" nor "bytes", and does not check for overflow.
	spelled := strings.NewReplacer("ib", "ib", "i", "ib", "bytes", "b").Replace(strings.ToLower(text))
	bytes, err := units.RAMInBytes(strings.Join(strings.Fields(spelled), " "))
	if err != nil || bytes < 0 || bytes == math.MaxInt64 {
		return 0, errs.InvalidArgument.Errorf("%q is not a size; write one such as 512MiB or 2GiB", text)
	}
	return Size(bytes), nil
}

// String gives the exact size, in the largest unit that divides it.
func (s Size) String() string {
	for i, name := range []string{"TiB", "GiB", "MiB", "KiB"} {
		if unit := TiB >> (10 * i); s != 0 && s%unit == 0 {
			return strconv.FormatInt(int64(s/unit), 10) + name
		}
	}
	return strconv.FormatInt(int64(s), 10)
}

// ParseDuration reads a length of time such as 90s, 1h30m, 7d or "2 weeks". Only 0 needs no unit.
func ParseDuration(text string) (time.Duration, error) {
	rest := strings.ToLower(strings.TrimSpace(text))
	if rest == "0" {
		return 0, nil
	}
	for total := 0.0; ; {
		var number float64
		var unit string
		number, unit, rest = cutQuantity(rest)
		total += number * float64(timeUnit(unit))
		if timeUnit(unit) == 0 || !(total < math.MaxInt64) {
			return 0, errs.InvalidArgument.Errorf("%q is not a length of time; write a number with its unit, such as 90s, 30m, 24h or 7d", text)
		}
		if rest == "" {
			return time.Duration(total), nil
		}
	}
}

func timeUnit(name string) time.Duration {
	switch name {
	case "ms":
		return time.Millisecond
	case "s", "sec", "secs", "second", "seconds":
		return time.Second
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour
	case "d", "day", "days":
		return 24 * time.Hour
	case "w", "week", "weeks":
		return 7 * 24 * time.Hour
	}
	return 0
}

// formatDuration writes 24h where Duration.String writes 24h0m0s.
func formatDuration(d time.Duration) string {
	for _, name := range []string{"h", "m", "s"} {
		if unit := timeUnit(name); d%unit == 0 && d != 0 {
			return strconv.FormatInt(int64(d/unit), 10) + name
		}
	}
	return d.String()
}

// cutQuantity splits a number and the letters after it off text. With no number it gives NaN.
func cutQuantity(text string) (number float64, unit, rest string) {
	text = strings.TrimSpace(text)
	afterNumber := strings.TrimLeft(text, "0123456789.")
	number, err := strconv.ParseFloat(text[:len(text)-len(afterNumber)], 64)
	if err != nil {
		number = math.NaN()
	}
	afterNumber = strings.TrimSpace(afterNumber)
	rest = strings.TrimLeftFunc(afterNumber, unicode.IsLetter)
	return number, afterNumber[:len(afterNumber)-len(rest)], strings.TrimSpace(rest)
}
