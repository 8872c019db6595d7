package splice

import "strings"

// noComma is the position of the comma of an item that has none.
const noComma = -1

// Brackets are a pair with items between commas: an object or array of JSON, or an inline table or
// array of TOML. Comments may stand between the items.
type brackets struct {
	span  // with the brackets themselves
	items []item
}

// An item is an element, or a key with its value.
type item struct {
	span
	comma int // the position of the comma after it
}

func (b brackets) multiline(src string) bool { return strings.Contains(src[b.start:b.end], "\n") }

// itemIndent returns the indentation for an item on a line of its own. step is one level of it.
func (b brackets) itemIndent(src, step string) string {
	if n := len(b.items); n > 0 && startOfLine(src, b.items[n-1].start) > b.start {
		return indentAt(src, b.items[n-1].start)
	}
	return indentAt(src, b.start) + step
}

// add appends an item: on a line of its own if the brackets span lines, and with a comma after it if
// the last one has one.
func (b brackets) add(src, text, step string) string {
	var last item
	if len(b.items) > 0 {
		if last = b.items[len(b.items)-1]; last.comma != noComma {
			text += ","
		}
	}
	if b.multiline(src) {
		text = lineEnding(src) + b.itemIndent(src, step) + text
	} else if len(b.items) > 0 {
		text = " " + text
	}
	// It goes after any comment, since that belongs to the item before it.
	src = insert(src, skipBack(src, b.end-1, spaces), text)
	if last.comma == noComma {
		src = insert(src, last.end, ",")
	}
	return src
}

// remove undoes add, and keeps the comments around the item.
func (b brackets) remove(src string, index int) string {
	gone := b.items[index]
	if gone.comma != noComma {
		src = span{gone.comma, gone.comma + 1}.replace(src, "")
	}
	cut := gone.span
	before, after := skipBack(src, cut.start, spaces), skip(src, cut.end, blanks)
	switch {
	case after == endOfLine(src, after):
		cut = span{before, after}
	case index > 0 && !strings.Contains(src[before:cut.start], "\n"):
		cut.start = before
	default: // keep the line end before it, or what follows could become part of a comment
		cut.end = after
	}
	src = cut.replace(src, "")
	if gone.comma == noComma && index > 0 {
		comma := b.items[index-1].comma
		src = span{comma, comma + 1}.replace(src, "")
	}
	if closing := skip(src, b.start+1, spaces); strings.ContainsAny(src[closing:closing+1], "]}") {
		src = span{b.start + 1, closing}.replace(src, "")
	}
	return src
}
