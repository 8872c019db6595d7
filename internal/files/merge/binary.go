package merge

import (
	"bytes"
	"compress/zlib"
	"crypto/sha1"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"

	"sandbox-mcp/internal/files/tree"
)

const (
	shortName = 7
	// A line of a binary patch starts with the letter whose place here is the number of its bytes.
	lengthLetters = " ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	base85Digits  = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
)

// index writes the names of both versions. Git needs them whole to apply a binary patch.
func (p *patch) index(from, to tree.Entry, short bool) error {
	oldName, errOld := p.objectName(from)
	newName, errNew := p.objectName(to)
	if err := errors.Join(errOld, errNew); err != nil {
		return err
	}
	if short {
		oldName, newName = oldName[:shortName], newName[:shortName]
	}
	mode := ""
	if gitMode(from) == gitMode(to) {
		mode = " " + gitMode(to)
	}
	fmt.Fprintf(p.out, "index %s..%s%s\n", oldName, newName, mode)
	return nil
}

func (p *patch) objectName(e tree.Entry) (string, error) {
	if !e.Exists() {
		return hex.EncodeToString(make([]byte, sha1.Size)), nil
	}
	sum := sha1.New()
	fmt.Fprintf(sum, "blob %d\x00", contentSize(e))
	err := p.copy(sum, e)
	return hex.EncodeToString(sum.Sum(nil)), err
}

func contentSize(e tree.Entry) int64 {
	if e.Kind == tree.File {
		return e.Size
	}
	return int64(len(e.Target))
}

func (p *patch) copy(w io.Writer, e tree.Entry) error {
	content, err := open(p.ctx, p.objects, e)
	if err != nil {
		return err
	}
	defer content.Close()
	_, err = io.Copy(w, content)
	return err
}

// binary writes the new content whole, deflated and in base 85.
func (p *patch) binary(to tree.Entry) error {
	var packed bytes.Buffer
	deflate := zlib.NewWriter(&packed)
	if err := errors.Join(p.copy(deflate, to), deflate.Close()); err != nil {
		return err
	}
	fmt.Fprintf(p.out, "GIT binary patch\nliteral %d\n", contentSize(to))
	var line []byte
	for chunk := range slices.Chunk(packed.Bytes(), len(lengthLetters)-1) {
		line = append(line[:0], lengthLetters[len(chunk)])
		for group := range slices.Chunk(chunk, 4) {
			line = appendBase85(line, group)
		}
		fmt.Fprintf(p.out, "%s\n", line)
	}
	fmt.Fprintln(p.out)
	return nil
}

func appendBase85(out, group []byte) []byte {
	var (
		padded [4]byte
		digits [5]byte
	)
	copy(padded[:], group)
	for i, value := len(digits)-1, binary.BigEndian.Uint32(padded[:]); i >= 0; i, value = i-1, value/85 {
		digits[i] = base85Digits[value%85]
	}
	return append(out, digits[:]...)
}
