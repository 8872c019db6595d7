package folder

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"

	"sandbox-mcp/internal/files/tree"
)

// savedMagic starts a saved index. It is only a cache: one of another format is passed over. So is one
// of another [Epoch], which comes next, since a file can lose its content and keep its times.
const savedMagic = "sandbox-mcp index 2\n"

// Save writes what the index knows to a file, if that changed since it was loaded or saved.
func (x *Index) Save(ctx context.Context, file string) error {
	if err := x.lock(ctx); err != nil {
		return err
	}
	defer x.unlock()
	if !x.unsaved || x.root == nil {
		return nil
	}
	// Another process may be writing too. The checksum tells a torn file, which costs only a slower scan.
	out, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	sum := crc32.NewIEEE()
	w := bufio.NewWriterSize(io.MultiWriter(out, sum), 64<<10)
	_, _ = w.WriteString(savedMagic + EpochOf(x.path).encode()) // Flush reports a failure.
	saveNode(w, x.root)
	if err = w.Flush(); err == nil {
		_, err = out.Write(sum.Sum(nil))
	}
	err = errors.Join(err, out.Close())
	x.unsaved = err != nil
	return err
}

func saveNode(w *bufio.Writer, n *node) {
	encoded := n.entries.Encode()
	out := append(binary.BigEndian.AppendUint32(w.AvailableBuffer(), uint32(len(encoded))), encoded...)
	for _, s := range n.slots {
		out = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(out, uint64(s.ctime)), s.inode)
	}
	_, _ = w.Write(out) // Flush reports a failure.
	for _, s := range n.slots {
		if s.dir != nil {
			saveNode(w, s.dir)
		}
	}
}

// Load starts a new index from what Save wrote. A file that is missing or damaged is passed over.
func (x *Index) Load(file string) {
	data, err := os.ReadFile(file)
	end := len(data) - crc32.Size
	if err != nil || end < len(savedMagic) || string(data[:len(savedMagic)]) != savedMagic ||
		crc32.ChecksumIEEE(data[:end]) != binary.BigEndian.Uint32(data[end:]) {
		return
	}
	data = data[len(savedMagic):end]
	if start := bytes.IndexByte(data, '\n') + 1; EpochOf(x.path).is(string(data[:start])) {
		x.root, _ = loadNode(data[start:], 0)
	}
}

// loadNode returns nil for data that is malformed.
func loadNode(data []byte, depth int) (*node, []byte) {
	const stampSize = 16
	if len(data) < 4 || depth > tree.MaxDepth || int64(binary.BigEndian.Uint32(data)) > int64(len(data)-4) {
		return nil, nil
	}
	end := 4 + int(binary.BigEndian.Uint32(data))
	entries, err := tree.Decode(data[4:end])
	if err != nil || len(data)-end < stampSize*len(entries) {
		return nil, nil
	}
	n := &node{entries: entries, slots: make([]slot, len(entries)), hash: tree.Sum(data[4:end]), sealed: true}
	data = data[end:]
	for i := range n.slots {
		n.slots[i].stamp = stamp{int64(binary.BigEndian.Uint64(data)), binary.BigEndian.Uint64(data[8:])}
		data = data[stampSize:]
	}
	for i := range n.slots {
		if entries[i].Kind == tree.Dir {
			if n.slots[i].dir, data = loadNode(data, depth+1); n.slots[i].dir == nil {
				return nil, nil
			}
		}
	}
	return n, data
}
